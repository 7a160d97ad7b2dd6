"""Keeps a function whole through `scan`, which would strip its `custom_jvp` rule.

After one derivative, the next would then meet a bare foreign function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..._arrays import Array
from .sharding import varying_alike

_primitive = Primitive("causal_attention_call")
_primitive.multiple_results = True


def opaque(function: Callable[..., Any], *trees: Any) -> Any:
    """`function(*trees)`, which may close over no traced array."""
    program, results = jax.make_jaxpr(function, return_shape=True)(*trees)
    found = _primitive.bind(
        *jax.tree.leaves(trees), function=jaxpr_as_fun(program), types=tuple(program.out_avals)
    )
    return jax.tree.unflatten(jax.tree.structure(results), found)


def jvp_rule(run: Callable[..., Any]) -> Callable[..., Any]:
    """For a primitive whose tangents are those of its implementation."""

    def rule(arrays: Sequence[Array], tangents: Sequence[Array], **parameters: Any) -> Any:
        moving = [index for index, x in enumerate(tangents) if type(x) is not ad.Zero]

        def at(*moved: Array) -> Any:
            changes = dict(zip(moving, moved, strict=True))
            return run(*(changes.get(index, x) for index, x in enumerate(arrays)), **parameters)

        return jax.jvp(at, [arrays[x] for x in moving], [tangents[x] for x in moving])

    return rule


def _run(*arrays: Array, function: Callable[..., Any], types: Any) -> Any:
    return function(*arrays)


def _mapped(arrays: Sequence[Array], axes: Sequence[Any], **parameters: Any) -> Any:
    mapped = jax.vmap(functools.partial(_run, **parameters), tuple(axes))
    found = opaque(mapped, *varying_alike(list(arrays)))
    return found, [0] * len(found)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = jvp_rule(_run)
batching.primitive_batchers[_primitive] = _mapped
