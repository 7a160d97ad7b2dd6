"""Exact causal attention for NumPy, PyTorch and JAX."""

import importlib
import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than the rest of this module
if TYPE_CHECKING:
    from . import compat as compat
    from . import distributed as distributed
    from . import learn as learn
    from . import llama_cpp as llama_cpp
    from . import transformers as transformers
    from ._api import attention, merge, weights
    from ._caches import KVCache, PagedKVCache
    from ._library import get_include, get_library
    from ._masks import Mask, bidirectional, causal
    from ._precision import get_precision, set_precision
    from ._threads import get_num_threads, set_num_threads
    from ._usage import usage

__version__ = "0.3.0"

__all__ = [
    "KVCache",
    "Mask",
    "PagedKVCache",
    "attention",
    "bidirectional",
    "causal",
    "get_include",
    "get_library",
    "get_num_threads",
    "get_precision",
    "merge",
    "set_num_threads",
    "set_precision",
    "usage",
    "weights",
]

_HOMES = {
    **dict.fromkeys(("attention", "merge", "weights"), "._api"),
    **dict.fromkeys(("Mask", "bidirectional", "causal"), "._masks"),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "._threads"),
    **dict.fromkeys(("get_include", "get_library"), "._library"),
    **dict.fromkeys(("get_precision", "set_precision"), "._precision"),
    **dict.fromkeys(("KVCache", "PagedKVCache"), "._caches"),
    "usage": "._usage",
}
_MODULES = ("compat", "distributed", "learn", "llama_cpp", "transformers")

# Pickles name their classes by the modules that once held them.
__path__.append(os.path.join(os.path.dirname(__file__), "_old_names"))

if sys.modules.get("torch") is not None:  # a saved program needs our operators before any call
    from ._versions import is_supported as _is_supported

    if _is_supported("torch"):  # an older one is refused when its tensors arrive
        importlib.import_module("._frameworks.torch", __name__)


def __getattr__(name: str) -> object:
    """Imports wait for first use, so that the command can answer for their errors and Ctrl-C."""
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
