"""What pickles look for in `causal_attention._bounds`."""

from causal_attention._masks import Bounds as Bounds
from causal_attention._masks.pattern import Pattern as Pattern
