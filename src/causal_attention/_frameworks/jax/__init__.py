"""JAX arrays: the CPU kernel as a foreign function that works in XLA's own buffers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import FLOAT_BITS, Array, holds_integers, type_name
from ..._call import Plan, Source
from .. import numpy
from . import derivatives
from .calls import Operands, flatten
from .sharding import has_explicit_axes, type_of, varying_alike

xp = jnp


def convert(value: Any, name: str, like: Any = None) -> Array:
    if not isinstance(value, jax.Array):
        array = numpy.convert(value, name)
        if array.dtype == np.float64:  # JAX may narrow it, and a finite bias must stay finite
            largest = jnp.finfo(jax.dtypes.canonicalize_dtype(np.float64)).max
            array = np.where(np.isinf(array), array, array.clip(-largest, largest))
        return jnp.asarray(array)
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


def attend(plan: Plan, q: Array, source: Source, want_lse: bool) -> Any:
    operands = flatten(plan, q, source)
    call = functools.partial(_compiled, plan.weights_only)
    if any(map(has_explicit_axes, jax.tree.leaves(operands))):
        # The kernel takes whole arrays. XLA gathers them, and the result is shared out as q is.
        sharding = type_of(q).sharding
        rows = jax.sharding.PartitionSpec(*sharding.spec[:3])
        call = jax.sharding.auto_axes(call, out_sharding=(sharding.update(spec=rows),) * 2)
    try:
        return call(varying_alike(operands))
    except jax.errors.JaxRuntimeError as error:
        if "KeyboardInterrupt" in str(
            error
        ):  # XLA keeps only the text of a foreign function's error
            raise KeyboardInterrupt from None
        raise


@functools.partial(jax.jit, static_argnums=0)  # or every eager call would compile its own program
def _compiled(weights_only: bool, operands: Operands) -> Any:
    return derivatives.attend(weights_only, operands)[:2]
