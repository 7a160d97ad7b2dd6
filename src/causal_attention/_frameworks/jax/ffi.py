"""Calls Python functions on XLA's own buffers, by name, through its foreign function interface.

A host callback would be an object of this process, and keep its program out of `jax.export` and
the persistent compilation cache.
"""

import ctypes
import importlib
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._versions import check_floor

check_floor("jax")

TARGET = "causal_attention"

Arrays = dict[str, Any]
Work = Callable[..., None]

# By XLA's numbers for them.
_TYPES = {
    1: np.bool_, 2: np.int8, 3: np.int16, 4: np.int32, 5: np.int64, 6: np.uint8, 7: np.uint16,
    8: np.uint32, 9: np.uint64, 10: np.float16, 11: np.float32, 12: np.float64, 16: jnp.bfloat16,
}  # fmt: skip
_WORK: dict[str, Work] = {}


def on_host(work: Work) -> Callable[..., Arrays]:
    """Makes `work(results, operands, **constants)`, on NumPy views, a function of JAX arrays.

    That takes the same, with shapes and types for `results`. Entries that are None are left out.
    """
    _WORK[work.__name__] = work

    def call(results: Arrays, operands: Arrays, **constants: Any) -> Arrays:
        if jax.default_backend() != "cpu":
            raise ValueError(
                f"JAX runs on {jax.default_backend()}; expected the CPU for JAX arrays"
            )
        results, operands = (
            {name: x for name, x in named.items() if x is not None} for named in (results, operands)
        )
        described = json.dumps([work.__name__, list(results), list(operands), constants])
        function = jax.ffi.ffi_call(TARGET, list(results.values()), vmap_method="sequential")
        return dict(zip(results, function(*operands.values(), call=described), strict=True))

    return call


def _receive(described: str, operands: list[Any], results: list[Any]) -> None:
    name, result_names, operand_names, constants = json.loads(described)
    _WORK[name](_views(result_names, results), _views(operand_names, operands), **constants)


def _views(names: list[str], buffers: list[Any]) -> Arrays:
    views = {}
    for name, (code, address, shape) in zip(names, buffers, strict=True):
        dtype = np.dtype(_TYPES[code])
        size = math.prod(shape) * dtype.itemsize
        views[name] = np.ndarray(shape, dtype, _memory(address, size, _WRITABLE) if size else None)
    return views


_WRITABLE = 0x200  # PyBUF_WRITE
_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

_handler = importlib.import_module("causal_attention._xla").handler_for(_receive)
jax.ffi.register_ffi_target(TARGET, _handler, platform="cpu")
