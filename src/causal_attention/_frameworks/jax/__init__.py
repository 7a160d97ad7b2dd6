"""JAX arrays: the CPU kernel as a foreign function that works in XLA's own buffers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import FLOAT_BITS, Array, holds_integers, is_traced, type_name
from ..._call import Plan, Source
from ..._usage import is_counting
from .. import numpy
from . import derivatives
from .calls import Operands, flatten
from .older import explicit_axes, type_of
from .sharding import varying_alike

xp = jnp


def convert(value: Any, name: str, like: Any = None) -> Array:
    if not isinstance(value, jax.Array):
        array = numpy.convert(value, name)
        if array.dtype == np.float64:  # JAX may narrow it, and a finite bias must stay finite
            largest = jnp.finfo(jax.dtypes.canonicalize_dtype(np.float64)).max
            array = np.where(np.isinf(array), array, array.clip(-largest, largest))
        return jax.device_put(array)
    if holds_integers(value):
        return value.astype(float)  # float64 only where JAX has it enabled
    if type_name(value) not in FLOAT_BITS:
        raise numpy.wrong_type(name, type_name(value))
    return value


def inputs(q: Array, k: Any, v: Any) -> tuple[Array, Array, Array]:
    return convert(q, "q"), convert(k, "k"), convert(v, "v")


def cast(array: Array, name: str) -> Array:
    return array.astype(name)


def plain_form(q: Array, k: Array, v: Array) -> None:
    return None


def draw_seed() -> None:
    raise ValueError("seed is None; dropout on JAX arrays expects an integer or a PRNG key")


@contextlib.contextmanager
def own_steps() -> Iterator[None]:
    """JAX's checks are for the caller's data. Our options come from the host, and a query that
    sees no key has an lse of -inf."""
    with jax.transfer_guard_host_to_device("allow"), jax.debug_infs(False):
        yield


def attend(plan: Plan, q: Array, source: Source, want_lse: bool) -> Any:
    with own_steps():
        out, lse = _attend(plan, q, source, want_lse)
    if is_counting() and not is_traced(out):  # the caller may drop it before it has been computed
        out.block_until_ready()
    # An infinity in the output is the caller's, and any operation on it lets JAX report that.
    return out.copy() if jax.debug_infs.value else out, lse


def _attend(plan: Plan, q: Array, source: Source, want_lse: bool) -> Any:
    operands = flatten(plan, q, source)
    call = functools.partial(_compiled, plan.weights_only, want_lse)
    if any(map(explicit_axes, jax.tree.leaves(operands))):
        # The kernel takes whole arrays. XLA gathers them, and the result is shared out as q is.
        sharding = type_of(q).sharding
        rows = jax.sharding.PartitionSpec(*sharding.spec[:3])
        call = jax.sharding.auto_axes(call, out_sharding=sharding.update(spec=rows))
    return call(varying_alike(operands))


@functools.partial(jax.jit, static_argnums=(0, 1))  # or each eager call would compile anew
def _compiled(weights_only: bool, want_lse: bool, operands: Operands) -> Any:
    out, lse = derivatives.attend(weights_only, False, operands)
    return out, lse if want_lse else None
