"""What both caches share: the pair of buffers, and the checks on one step of generation."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import (
    FLOAT_BITS,
    Array,
    framework_name,
    is_traced,
    to_numpy,
    type_name,
    with_four_axes,
)
from .._plan import (
    Options,
    Placement,
    Plan,
    Source,
    framework_of,
    make_plan,
    read_inputs,
    run,
)
from .._shapes import check_no_wider


class Store(NamedTuple):
    """Keys and values, each (rows, KV heads, room, dim): NumPy arrays or tensors."""

    k: Array
    v: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return _lasting_store, tuple(self)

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
        with framework_of(self.k, self.k, self.k).lasting_buffers():
            return Store(self.k[rows], self.v[rows])


def _lasting_store(k: Array, v: Array) -> Store:
    with framework_of(k, k, k).lasting_buffers():
        return Store(
            *(x.clone() if framework_name(x) == "torch" and x.is_inference() else x for x in (k, v))
        )


class Step(NamedTuple):
    """One checked call on a cache, with four axes on every array."""

    q: Array
    k: Array  # the new keys, in the type that the cache stores
    v: Array
    plan: Plan
    return_lse: bool
    framework: Any  # of the arrays above
    caller: Any  # the framework that the result goes back to

    def new_store(self, rows: int, room: int) -> Store:
        def buffer(like: Array) -> Array:
            shape = (rows, like.shape[1], room, like.shape[3])
            return self.framework.xp.empty(shape, dtype=like.dtype, device=like.device)

        with self.framework.lasting_buffers():
            return Store(buffer(self.k), buffer(self.v))

    def attend(self, store: Store, placement: Placement) -> Any:
        found = run(self.plan, self.q, Source(store.k, store.v, placement), self.return_lse)
        if self.caller is self.framework:
            return found
        return (
            tuple(self.caller.convert(x, "") for x in found)
            if self.return_lse
            else self.caller.convert(found, "")
        )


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
    if unknown := options.keys() - Options._fields:
        raise TypeError(f"unknown option {min(unknown)!r}; expected attention's")
    caller = framework_of(q, k, v)
    q, k, v = read_inputs(q, k, v)
    _refuse_transforms(caller, q, k, v, options.get("sinks"), options.get("bias"))
    if framework_name(q) == "jax":  # its arrays cannot be appended to in place
        q, k, v = to_numpy(q, "q"), to_numpy(k, "k"), to_numpy(v, "v")
    framework = framework_of(q, k, v)
    plan = make_plan(q, k, v, Options(**options), earlier_keys + (k.shape[-2] if k.ndim > 1 else 0))
    q, k, v = with_four_axes(q), with_four_axes(k), with_four_axes(v)
    if dtype is not None:
        check_no_wider(dtype, "the cache's dtype", q)
        k, v = framework.cast(k, dtype), framework.cast(v, dtype)
    if store is not None:
        _check_like_stored(k, store.k, "k")
        _check_like_stored(v, store.v, "v")
    return Step(q, k, v, plan, return_lse, framework, caller)


def _refuse_transforms(framework: Any, *arrays: Array) -> None:
    if any(map(is_traced, arrays)):
        raise TypeError("q, k or v is traced; a cache expects to run outside jit, compile and vmap")
    if framework_name(arrays[0]) == "torch" and framework.needs_gradient(*arrays):
        raise ValueError(
            "q, k, v, sinks or bias needs a gradient, which cannot pass through a cache; "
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
