"""The checks on one call of a cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from .._arrays import Array, framework_name, is_traced, to_numpy, with_four_axes
from .._plan import (
    Options,
    Plan,
    Source,
    framework_named,
    framework_of,
    make_plan,
    read_inputs,
    run,
)
from .forms import StorageTypes, check_readable

_Method = TypeVar("_Method", bound=Callable[..., Any])


def in_turn(method: _Method) -> _Method:
    """Runs it under its cache's `_lock`. The kernel releases the GIL in the middle of a change."""

    @functools.wraps(method)
    def locked(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


def added_to(cache: object, bare: object) -> dict[str, Any]:
    """The attributes that a subclass or a user has given it, for its pickle."""
    return {name: x for name, x in vars(cache).items() if name not in vars(bare)}


class CacheCall(NamedTuple):
    """With four axes on every array."""

    q: Array
    k: Array  # the new keys
    v: Array
    plan: Plan
    return_lse: bool
    caller: str  # the framework that the result goes back to

    def attend(self, source: Source) -> Any:
        found = run(self.plan, self.q, source, self.return_lse)
        if self.caller != "jax":
            return found
        as_jax = framework_named("jax").xp.asarray
        return tuple(map(as_jax, found)) if self.return_lse else as_jax(found)


def step_form(q: Array, k: Array, v: Array, options: dict[str, Any]) -> Any:
    """All that the checks of a plain step depend on, or None for any other call."""
    scale = options.get("scale")
    if len(options) != (type(scale) is float):
        return None
    form = framework_of(q, k, v).plain_form(q, k, v)
    return form and (type(q), scale, form)


def read_call(
    q: Array, k: Array, v: Array, earlier_keys: int, types: StorageTypes, options: dict[str, Any]
) -> CacheCall:
    return_lse = options.pop("return_lse", False)
    if unknown := options.keys() - Options._fields:
        raise TypeError(f"unknown option {min(unknown)!r}; expected attention's")
    q, k, v = read_inputs(q, k, v)
    caller = framework_name(q)
    if caller != "numpy":
        _refuse_transforms(q, k, v, *map(options.get, ("sinks", "alibi", "bias")))
    if caller == "jax":  # its arrays cannot be appended to in place
        q, k, v = to_numpy(q, "q"), to_numpy(k, "k"), to_numpy(v, "v")
    plan = make_plan(q, k, v, Options(**options), earlier_keys + (k.shape[-2] if k.ndim > 1 else 0))
    check_readable(types, q)
    return CacheCall(
        with_four_axes(q), with_four_axes(k), with_four_axes(v), plan, return_lse, caller
    )


def _refuse_transforms(q: Array, *others: Array) -> None:
    """Now, since a full pool may give up old pages before the kernel is reached."""
    if any(map(is_traced, (q, *others))):
        raise TypeError("q, k or v is traced; a cache expects to run outside jit, compile and vmap")
    if framework_name(q) != "torch":
        return
    framework_named("torch").refuse_tangents(q, *others)
    if framework_named("torch").needs_gradient(q, *others):
        raise ValueError(
            "q, k, v, sinks, alibi or bias needs a gradient, which cannot pass through a cache; "
            "generate under torch.no_grad()"
        )
