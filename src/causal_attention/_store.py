"""What both caches share: the pair of buffers, and the checks on one step of generation."""

from typing import Any, NamedTuple

import numpy as np

from . import _frameworks
from ._arrays import FLOAT_BITS, Array, framework_name, is_traced, to_numpy, type_name
from ._problem import (
    Problem,
    Storage,
    check_arrays,
    check_no_wider,
    check_options,
    with_four_axes,
)

_OPTIONS = frozenset(("mask", "scale", "softcap", "alibi", "sinks", "bias", "dropout", "seed"))


class Store(NamedTuple):
    """Keys and values, each (rows, KV heads, room, dim): NumPy arrays or tensors."""

    k: Array
    v: Array

    @property
    def rows(self) -> int:
        return int(self.k.shape[0])

    @property
    def room(self) -> int:
        return int(self.k.shape[2])

    def read(self, place: Any) -> tuple[Array, Array]:
        return self.k[place], self.v[place]

    def write(self, place: Any, k: Array, v: Array) -> None:
        self.k[place], self.v[place] = k, v

    def take(self, rows: np.ndarray) -> "Store":
        with _frameworks.of(self.k, self.k, self.k).lasting_buffers():
            return Store(self.k[rows], self.v[rows])


class Step(NamedTuple):
    """One checked call on a cache, with four axes on every array."""

    q: Array
    k: Array  # the new keys, in the type that the cache stores
    v: Array
    problem: Problem
    rank: int
    return_lse: bool
    framework: Any  # of the arrays above
    caller: Any  # the framework that the result goes back to

    def new_store(self, rows: int, room: int) -> Store:
        def buffer(like: Array) -> Array:
            shape = (rows, like.shape[1], room, like.shape[3])
            return self.framework.xp.empty(shape, dtype=like.dtype, device=like.device)

        with self.framework.lasting_buffers():
            return Store(buffer(self.k), buffer(self.v))

    def attend(self, store: Store, storage: Storage) -> tuple[Array, Array]:
        problem = self.problem._replace(storage=storage)
        out, lse = self.framework.attend(self.q, store.k, store.v, problem, self.return_lse)
        if self.caller is self.framework:
            return out, lse
        return self.caller.convert(out, "out"), lse if lse is None else self.caller.convert(lse, "")


def check_storage_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOAT_BITS:
        raise TypeError(f"dtype is {dtype!r}; expected one of {', '.join(FLOAT_BITS)}")
    return name


def read_step(
    q: Array,
    k: Array,
    v: Array,
    earlier_keys: int,
    dtype: str | None,
    store: Store | None,
    options: dict[str, Any],
) -> Step:
    return_lse = options.pop("return_lse", False)
    if not _OPTIONS.issuperset(options):
        raise TypeError(f"unknown option {min(set(options) - _OPTIONS)!r}; expected attention's")
    caller = framework = _frameworks.of(q, k, v)
    q, k, v = framework.inputs(q, k, v)
    check_arrays(q, k, v)
    if framework is not _frameworks.numpy:
        _refuse_transforms(framework, q, k, v, options.get("sinks"))
        if framework_name(q) == "jax":  # its arrays cannot be appended to in place
            framework = _frameworks.numpy
            q, k, v = to_numpy(q, "q"), to_numpy(k, "k"), to_numpy(v, "v")

    rank = q.ndim
    q, k, v = with_four_axes(q), with_four_axes(k), with_four_axes(v)
    if dtype is not None:
        check_no_wider(dtype, "the cache's dtype", q)
        k, v = framework.cast(k, dtype), framework.cast(v, dtype)
    if store is not None:
        _check_like_stored(k, store.k, "k")
        _check_like_stored(v, store.v, "v")
    problem = check_options(q, earlier_keys + k.shape[2], framework.convert, **options)
    return Step(q, k, v, problem, rank, return_lse, framework, caller)


def _refuse_transforms(framework: Any, *arrays: Array) -> None:
    if any(map(is_traced, arrays)):
        raise TypeError("q, k or v is traced; a cache expects to run outside jit, compile and vmap")
    if framework_name(arrays[0]) == "torch" and framework.needs_gradient(*arrays):
        raise ValueError(
            "q, k, v or sinks needs a gradient, which cannot pass through a cache; "
            "generate under torch.no_grad()"
        )


def _check_like_stored(new: Array, stored: Array, name: str) -> None:
    if new.dtype != stored.dtype or new.device != stored.device:
        found, expected = (
            f"{framework_name(x)} {type_name(x)} on {x.device}" for x in (new, stored)
        )
        raise TypeError(f"{name} is {found}; expected {expected}, as the cache holds")
    if new.shape[1] != stored.shape[1] or new.shape[3] != stored.shape[3]:
        raise ValueError(
            f"{name} has {new.shape[1]} heads of dim {new.shape[3]}; expected "
            f"{stored.shape[1]} of dim {stored.shape[3]}, as the cache holds"
        )
