"""What pickles look for in `causal_attention._store`."""

from typing import Any, NamedTuple


class Store(NamedTuple):
    k: Any
    v: Any
