"""llama-cpp-python's `Llama`, with its attention on our kernel."""

import ctypes
import functools
import sys
from typing import Any

from ._llama_cpp import HOST, precision_number
from ._usage import ROUTES, Tally

try:
    import llama_cpp
except ModuleNotFoundError as error:
    raise ImportError(
        f"causal_attention.llama_cpp needs {error.name}; install the extra `llama-cpp`"
    ) from error

__all__ = ["Llama"]

_Find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def _bind_host() -> Any:
    """Shows the host the ggml that llama-cpp-python has loaded, and returns its `cb_eval`."""
    # Elsewhere a library's handle also finds the functions of those that it links to.
    ggml = ctypes.CDLL("ggml-base.dll") if sys.platform == "win32" else llama_cpp.llama_cpp._lib

    def find(name: bytes) -> int | None:
        return ctypes.cast(getattr(ggml, name.decode(), 0), ctypes.c_void_p).value

    host, tally = ctypes.CDLL(HOST), Tally()
    host.causal_attention_bind.restype = ctypes.c_char_p
    if fault := host.causal_attention_bind(_Find(find), ctypes.byref(tally)):
        raise ImportError(fault.decode())
    ROUTES.append(tally.read)
    return ctypes.cast(host.causal_attention_offer, llama_cpp.ggml_backend_sched_eval_callback)


_OFFER = _bind_host()


class Llama(llama_cpp.Llama):
    """`llama_cpp.Llama`, whose attention runs on our kernel. Other models are left alone.

    It takes the same arguments and one more. Flash attention is on, whatever `flash_attn` says.

    Args:
        precision: One of the names of `set_precision`, whose setting at this moment is the default.
            Here "auto" stands for "high".
    """

    def __init__(self, *args: Any, precision: str | None = None, **options: Any) -> None:
        self._precision = precision
        super().__init__(*args, **options | {"flash_attn": True})

    functools.update_wrapper(__init__, llama_cpp.Llama.__init__, assigned=())  # for its signature

    def __setattr__(self, name: str, value: Any) -> None:
        # The base class makes these and uses them in one step, and has no argument for `cb_eval`.
        if name == "context_params":
            value.cb_eval, value.cb_eval_user_data = _OFFER, precision_number(self._precision)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "precision": self._precision}
