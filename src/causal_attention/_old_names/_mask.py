"""What pickles look for in `causal_attention._mask`."""

from causal_attention._masks import Mask as Mask
