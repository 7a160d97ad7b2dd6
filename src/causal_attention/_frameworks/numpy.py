"""NumPy arrays and nested lists."""

import os
from typing import Any

import numpy as np

from .._arrays import FLOAT_BITS, holds_integers, is_traced, to_numpy, type_name
from .._backends import cpu
from .._call import Plan, Source
from .._library import share_nothing
from .._threads import get_num_threads

xp = np

_READY = frozenset(map(np.dtype, ("float64", "float32", "float16")))


def convert(value: Any, name: str, like: Any = None) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype in _READY:
        return value
    if is_traced(value) or getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is traced or needs a gradient; expected q from its framework")
    array = to_numpy(value, name)
    if holds_integers(array):
        return array.astype(np.float64)
    if type_name(array) not in FLOAT_BITS:
        raise wrong_type(name, type_name(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def wrong_type(name: str, found: str) -> TypeError:
    return TypeError(f"{name} holds {found}; expected {', '.join(FLOAT_BITS)} or integers")


def inputs(q: Any, k: Any, v: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return convert(q, "q"), convert(k, "k"), convert(v, "v")


def cast(array: np.ndarray, name: str) -> np.ndarray:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 - teaches NumPy the name

    return array.astype(name, copy=False)


def draw_seed() -> int:
    return int.from_bytes(os.urandom(8))


def reads_in_place(q: np.ndarray) -> bool:
    return True


def attend(
    plan: Plan, q: np.ndarray, source: Source, want_lse: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    rows = q.shape[:3]
    out = np.empty((*rows, plan.keys if plan.weights_only else source.v.shape[3]), q.dtype)
    lse = np.empty(rows, np.promote_types(q.dtype, np.float32)) if want_lse else None
    cpu.forward(plan, q, source, (out, lse, None), get_num_threads())
    return out, lse


def plain_form(q: Any, k: Any, v: Any) -> tuple[Any, ...] | None:
    if type(q) is type(k) is type(v) is np.ndarray:
        return q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype
    return None


def replay(plan: Plan, q: np.ndarray, v: np.ndarray) -> Any:
    shape, forward = (*q.shape[:3], v.shape[3]), cpu.prepared(plan, share_nothing)

    def again(q: np.ndarray, k: Any, v: Any, placement: Any = None) -> np.ndarray:
        forward(q, k, v, placement, out := np.empty(shape, q.dtype), get_num_threads())
        return out

    return again


def empty(shape: tuple[int, ...], name: str) -> np.ndarray:
    return np.empty(shape, cast(np.empty(0), name).dtype)


def transfer(source: Source, k: np.ndarray, v: np.ndarray, first_keys: Any, stores: bool) -> None:
    cpu.transfer(source, k, v, first_keys, stores, get_num_threads())
