"""Tells what a caller's value is, without importing the framework it might belong to."""

import math
import sys
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ._versions import check_floor, is_supported

check_floor("numpy")

Array: TypeAlias = Any  # a NumPy array, a PyTorch tensor or a JAX array
_Record = TypeVar("_Record")

FLOAT_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16}
_LARGEST = sys.float_info.max

# dtype.name takes longer than a small attention call.
_NUMPY_NAMES = {np.dtype(name): name for name in ("float64", "float32", "float16")}


class _Imported:
    """`sys.modules` by attribute. Shown the dict, `torch.compile` goes through all its entries."""

    torch: Any = None
    jax: Any = None


imported = _Imported()
imported.__dict__ = sys.modules


def framework_name(value: object) -> str:
    """Returns "torch", "jax" or, for everything else, "numpy"."""
    if value is None or isinstance(value, (np.ndarray, int, float, list, tuple)):
        return "numpy"
    if imported.torch is not None and isinstance(value, imported.torch.Tensor):
        return "torch"
    if imported.jax is not None and isinstance(value, imported.jax.Array):
        return "jax"
    return "numpy"


def type_name(array: Array) -> str:
    """The element type as every framework spells it: "float32", "int64", "bool"."""
    if isinstance(array, np.ndarray):
        return _NUMPY_NAMES.get(array.dtype) or array.dtype.type.__name__.rstrip("_")
    return str(array.dtype).removeprefix("torch.")


def holds_integers(array: Array) -> bool:
    return type_name(array).startswith(("int", "uint", "longlong", "ulonglong"))


def torch_is_watched() -> bool:
    if imported.torch is None:
        return False
    try:
        from ._torch_internals import is_watched
    except ImportError:
        if is_supported("torch"):
            raise
        return False  # a PyTorch below the floor must not stop a call on other arrays

    return is_watched()


def as_compiled(value: Any) -> Any:
    """`torch.compile` holds lists and NumPy's arrays as tensors, and cannot read them."""
    torch = imported.torch
    is_compiled = torch is not None and torch.compiler.is_dynamo_compiling()
    return torch.as_tensor(value) if is_compiled else value


def is_traced(value: Any) -> bool:
    """Whether `value` stands for numbers that are unknown, or that a later run will replace."""
    name = framework_name(value)
    if name == "torch":
        from ._torch_internals import is_recording

        return is_recording()
    return name == "jax" and isinstance(value, imported.jax.core.Tracer)


def is_operand(value: Any) -> bool:
    """Whether `value` must reach the operator unread. An unknown dispatch mode may be a tracer."""
    if framework_name(value) != "torch":
        return is_traced(value)
    return torch_is_watched() or value.is_meta or type(value) is not imported.torch.Tensor


def own_copy(operand: Any) -> Any:
    """The caller may change a tensor before the backward pass reads it."""
    return operand.clone() if framework_name(operand) == "torch" else operand


def to_numpy(value: Any, name: str) -> np.ndarray:
    """`value` on the host, shared where possible. A bfloat16 tensor is widened to float32."""
    if framework_name(value) == "torch":
        if is_traced(value):
            raise TypeError(f"{name} is traced, but this call must read it; expected no tracer")
        value = value.float() if type_name(value) == "bfloat16" else value
        # `numpy()` would forbid the caller ever to resize the tensor.
        return np.from_dlpack(value.detach().cpu().resolve_neg())
    if "torch.fx" in sys.modules and isinstance(value, sys.modules["torch.fx"].Proxy):
        raise TypeError(
            f"{name} is a torch.fx proxy; expected the calling function to be a leaf, through "
            "torch.fx.wrap, or to be traced with torch.export"
        )
    if hasattr(value, "filled"):
        raise TypeError(f"{name} is a masked array; expected a plain one, and padding as valid=")
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; expected an array") from None


def with_four_axes(array: Array) -> Array:
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def traceable(record: _Record) -> _Record:
    """For a named tuple. Python's own `_replace` is beyond older compilers."""
    cls: Any = record
    fields = cls._fields

    def replace(self: Any, **changes: Any) -> Any:
        values = [changes.pop(fields[index], value) for index, value in enumerate(self)]
        return cls(*values, **changes)  # any that are left are unknown, and raise

    cls._replace = replace
    return record


def is_integer(value: object) -> bool:
    if isinstance(value, (int, np.integer)):
        return not isinstance(value, bool)
    return imported.torch is not None and isinstance(value, imported.torch.SymInt)


def _unwrap_scalar(value: Any, name: str) -> Any:
    if getattr(value, "shape", None) != ():
        return value
    if is_traced(value) or getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is traced or needs a gradient; expected a plain Python number")
    return value.item()


def check_integer(value: Any, name: str, least: int) -> int:
    if type(value) is not int:
        value = _unwrap_scalar(value, name)
        if not is_integer(value):
            raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return value  # type: ignore[no-any-return]


def check_finite(value: Any, name: str) -> float:
    if type(value) is not float:
        value = _unwrap_scalar(value, name)
        if not (is_integer(value) or isinstance(value, float) or _is_symbolic_float(value)):
            raise TypeError(f"{name} is {value!r}; expected a number")
    if not -math.inf < value < math.inf or abs(value) > _LARGEST:
        raise ValueError(f"{name} is {value}; expected a finite number")
    return float(value)


def _is_symbolic_float(value: object) -> bool:
    return imported.torch is not None and isinstance(value, imported.torch.SymFloat)


def share_tensor(tensor: Any) -> Any:
    """As a DLPack capsule, which has no word for a view that negates its elements."""
    return imported.torch.to_dlpack(tensor.resolve_neg())
