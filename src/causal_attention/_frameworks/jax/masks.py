"""A mask as the host's operands. What is known is lowered at once, and the rest in the graph."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import Array, is_traced
from ..._call import Plan
from ..._masks import Namespace, as_arrays, lower_traced
from .ffi import Arrays
from .sharding import gathered

_FAR = 2**28  # a few of these add up within 32 bits
_PAST_EVERY_KEY = 4 * _FAR
BAND = ("start", "stop", "position", "kept")


class Graph(Namespace):
    xp = jnp
    has_values = False

    def __init__(self) -> None:
        self.integer = jax.dtypes.canonicalize_dtype(np.int64)
        self.far = Namespace.far if self.integer == np.int64 else _FAR
        self._checks: list[tuple[Array, str, Any]] = []

    def require(self, holds: Any, message: str, value: Any = None) -> None:
        if is_traced(holds):
            self._checks.append((holds, message, 0 if value is None else value))
        else:
            super().require(holds, message, value)

    def asarray(self, array: Array) -> Array:
        return gathered(jnp.asarray(array))

    def running_max(self, rows: Array) -> Array:
        return jax.lax.cummax(rows, 1)

    def counts(self, rows: Array, length: int) -> Array:
        return jax.vmap(functools.partial(jnp.bincount, length=length))(rows)

    def fault(self) -> Arrays:
        """The text and value of the first check that fails, for the host to raise."""
        if not self._checks:
            return {}
        holds, messages, values = zip(*self._checks, strict=True)
        texts = np.array([*messages, ""], "S")[:, None].view(np.uint8)
        first = jnp.stack([*holds, False]).argmin()
        value = jnp.stack([jnp.asarray(x, self.integer) for x in (*values, 0)])[first]
        return {"fault": jnp.asarray(texts)[first], "fault_value": as_words(value)}


def lower(plan: Plan) -> tuple[tuple[int, ...], Arrays]:
    """The `BAND` of `Bounds`, and the arrays that take its place or narrow it. All are 32-bit."""
    graph, options = Graph(), plan.options
    for name, count in (("queries", plan.queries), ("keys", plan.keys)):
        if isinstance(count, int) and count > _FAR:  # a symbolic one cannot be compared
            raise ValueError(f"there are {count:,} {name}; expected at most {_FAR:,} in JAX")
    bounds, dense = lower_traced(options.mask, plan.queries, plan.keys, graph)
    arrays = {"expiry": bounds.expiry, "tiles": bounds.tiles}
    band = 0, 0, 0, min(bounds.kept, _PAST_EVERY_KEY)
    if isinstance(bounds.start, int) and abs(bounds.position) <= _FAR:
        start, stop = max(bounds.start, -_PAST_EVERY_KEY), min(bounds.stop, _PAST_EVERY_KEY)
        band = start, stop, bounds.position, band[3]
    else:
        bounds = as_arrays(bounds, plan.queries)
        arrays |= {"start": bounds.start, "stop": bounds.stop}
    arrays = {
        name: x.clip(0, _PAST_EVERY_KEY).astype(np.int32)
        for name, x in arrays.items()
        if x is not None
    }
    if "start" in arrays and (options.dropout or options.alibi is not None):
        arrays["position"] = as_words(bounds.position)
    arrays["bits"] = bounds.bits
    arrays["dense"] = functools.reduce(jnp.logical_and, dense) if dense else None
    return band, arrays | graph.fault()


def as_words(x: Array) -> Array:
    """Integers with a last axis of their low and high 32 bits, since JAX may hold no more."""
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.stack([x, x >> 31 >> 1], -1).astype(np.int32)
