"""Exact causal attention for NumPy, PyTorch and JAX."""

import importlib
from types import ModuleType

from ._api import attention, merge, weights
from ._cache import KVCache
from ._mask import Mask, causal
from ._paged import PagedKVCache
from ._threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "Mask",
    "PagedKVCache",
    "attention",
    "causal",
    "get_num_threads",
    "merge",
    "set_num_threads",
    "weights",
]


def __getattr__(name: str) -> ModuleType:
    """The public modules that need PyTorch are imported on first use."""
    if name in ("compat", "distributed", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
