"""Exact causal attention for NumPy, PyTorch and JAX."""

import importlib

TYPE_CHECKING = False  # importing `typing` would take longer than the rest of this module
if TYPE_CHECKING:
    from . import compat as compat
    from . import distributed as distributed
    from . import transformers as transformers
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

_HOMES = {
    **dict.fromkeys(("attention", "merge", "weights"), "._api"),
    **dict.fromkeys(("Mask", "causal"), "._mask"),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "._threads"),
    "KVCache": "._cache",
    "PagedKVCache": "._paged",
}
_MODULES = ("compat", "distributed", "transformers")


def __getattr__(name: str) -> object:
    """Imports wait for first use, so that the command can answer for their errors and Ctrl-C."""
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
