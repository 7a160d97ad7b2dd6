"""A linear function with a transpose of its own, which JAX has no public way to say under `vmap`.

With it, one `custom_jvp` rule serves forward mode, while reverse mode still reaches the kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..._arrays import Array
from .opaque import jvp_rule
from .sharding import varying_alike

Arrays = Sequence[Array]
Linear = Callable[[Arrays, Arrays], Arrays]  # of (fixed arrays, those that it is linear in)

_primitive = Primitive("causal_attention_tangent")
_primitive.multiple_results = True


def linear(function: Linear, transpose: Linear, fixed: Arrays, given: Arrays, results: int) -> Any:
    """`function(fixed, given)`, whose results are like the first `results` of `fixed`."""
    return _primitive.bind(
        *fixed, *given, function=function, transpose=transpose, count=len(fixed), results=results
    )


def _run(*arrays: Array, function: Linear, count: int, **_: Any) -> Arrays:
    return list(function(arrays[:count], arrays[count:]))


def _transposed(incoming: Arrays, *arrays: Array, transpose: Linear, count: int, **_: Any) -> Any:
    return [None] * count + list(
        transpose(arrays[:count], list(map(ad.instantiate_zeros, incoming)))
    )


def _mapped(
    arrays: Arrays,
    axes: Sequence[Any],
    function: Linear,
    transpose: Linear,
    count: int,
    results: int,
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays, axes = varying_alike(list(arrays)), list(axes)
    for index in (*range(results), *range(count, len(arrays))):
        x, axis, axes[index] = arrays[index], axes[index], 0
        arrays[index] = (
            jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        )

    def over_axis(one: Linear) -> Linear:
        return lambda fixed, given: jax.vmap(one, (list(axes[:count]), 0))(list(fixed), given)

    found = linear(
        over_axis(function), over_axis(transpose), arrays[:count], arrays[count:], results
    )
    return found, [0] * results


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *types, results, **_: list(types[:results]))
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_primitive] = _transposed
ad.primitive_jvps[_primitive] = jvp_rule(_run)
batching.primitive_batchers[_primitive] = _mapped
