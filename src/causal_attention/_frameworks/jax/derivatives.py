"""Attention's derivatives: the kernel for a first gradient, and blocks of queries for the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ..._arrays import Array
from ..by_blocks import attend_block, rows_per_block, within_range
from . import calls
from .calls import Operands
from .ffi import Arrays
from .linear import linear
from .older import type_of
from .opaque import opaque
from .terms import terms_of


def attend(weights_only: bool, want_stats: bool, operands: Operands) -> Any:
    """(out, lse), and perhaps stats."""
    return opaque(functools.partial(_attend, weights_only, want_stats), operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(weights_only: bool, want_stats: bool, operands: Operands) -> Any:
    return calls.run_forward(weights_only, want_stats, operands)


def _attend_with_tangents(weights_only: bool, want_stats: bool, primals: Any, tangents: Any) -> Any:
    (operands,), moving = primals, _moving(tangents[0])
    results = attend(weights_only, True, operands)
    # `jax.debug_infs` checks what is saved for the backward pass. That needs only lse's type, and
    # knows an empty row by its sum of 0.
    out, lse, stats = results
    saved = out, jnp.zeros_like(lse), jnp.maximum(stats, jnp.finfo(stats.dtype).min)
    # An operand saved as it came may be a NumPy array, which the transfer guard would refuse.
    operands = jax.tree.map(lambda x: jnp.copy(x) if x.dtype.kind in "biu" else x, operands)
    fixed, structure = jax.tree.flatten((saved, operands))
    names = tuple(moving)

    def push(fixed: Any, given: Any) -> Any:
        _, operands = jax.tree.unflatten(structure, fixed)
        function = functools.partial(_by_blocks, weights_only, operands, None)
        return jax.jvp(
            function, (_chosen(operands, names),), (dict(zip(names, given, strict=True)),)
        )[1]

    def pull(fixed: Any, incoming: Any) -> Any:
        (out, _, stats), operands = jax.tree.unflatten(structure, fixed)
        gradients = functools.partial(_gradients, weights_only, names)
        found = opaque(gradients, operands, (out, stats), tuple(incoming))
        return [found[name] for name in names]

    found = linear(push, pull, fixed, list(moving.values()), 2)
    count = 2 + want_stats
    return results[:count], (*found, SymbolicZero(type_of(stats)))[:count]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gradients(
    weights_only: bool, names: tuple[str, ...], operands: Operands, saved: Any, incoming: Any
) -> Arrays:
    found = calls.run_backward(weights_only, operands, saved, incoming, "bias" in names)
    return {name: found[name] for name in names}


def _gradients_with_tangents(
    weights_only: bool, names: tuple[str, ...], primals: Any, tangents: Any
) -> Any:
    """The saved results follow from the operands, so their own tangents are not needed."""
    (operands, _, incoming), moving = primals, _moving(tangents[0])

    def gradients(moved: Arrays, incoming: Any) -> Any:
        def function(chosen: Arrays) -> Any:
            return _by_blocks(weights_only, operands, incoming, moved | chosen)

        at = {name: moved.get(name, x) for name, x in _chosen(operands, names).items()}
        return jax.vjp(function, at)[1](incoming)[0]

    turning = tuple(
        jnp.zeros_like(x) if isinstance(tangent, SymbolicZero) else tangent
        for x, tangent in zip(incoming, tangents[2], strict=True)
    )
    found = jax.jvp(gradients, (_chosen(operands, tuple(moving)), incoming), (moving, turning))[1]
    return opaque(functools.partial(_gradients, weights_only, names), *primals), found


_attend.defjvp(_attend_with_tangents, symbolic_zeros=True)
_gradients.defjvp(_gradients_with_tangents, symbolic_zeros=True)


def _chosen(operands: Operands, names: tuple[str, ...]) -> Arrays:
    named = calls.by_name(operands)
    return {name: named[name] for name in names if named.get(name) is not None}


def _moving(tangents: Operands) -> Arrays:
    found = _chosen(tangents, ("q", "k", "v", "sinks", "bias", "alibi", "scale"))
    found = {name: x for name, x in found.items() if not isinstance(x, SymbolicZero)}
    for name in ("alibi", "scale"):
        if name in found and found.pop(name).dtype != jax.dtypes.float0:
            raise ValueError(f"{name} needs a gradient, which it cannot take; use stop_gradient")
    return found


def _by_blocks(weights_only: bool, operands: Operands, incoming: Any, moved: Arrays) -> Any:
    """(out, lse) with `moved` in place of those operands. See `attend_block` for `incoming`."""
    q, keys = operands.q, operands.k.shape[2]
    wide, (batch, heads, queries, _) = calls.sum_type(q), q.shape
    rows = rows_per_block(batch, heads, queries, keys)
    blocks = -(-queries // rows)
    shared = _chosen(operands, ("q", "k", "v", "sinks", "alibi", "bias")) | moved
    shared = {name: within_range(jnp, x, wide).astype(wide) for name, x in shared.items()}
    by_row = {
        x: shared.pop(x) for x in ("q", "bias") if x in shared and shared[x].shape[2] == queries
    }

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, blocks * rows - queries if axis == 2 else 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], blocks, rows, *x.shape[3:]), 2, 0)

    def joined(x: Array) -> Array:
        x = jnp.moveaxis(x, 0, 2)
        return x.reshape(batch, heads, blocks * rows, *x.shape[4:])[:, :, :queries]

    def on_block(block: Any) -> Any:
        first, (own, incoming) = block
        terms = terms_of(operands, first, rows)
        return attend_block(jnp, jax.lax.stop_gradient, terms, shared | own, weights_only, incoming)

    each = jnp.arange(blocks) * rows, jax.tree.map(cut, (by_row, incoming))
    out, lse = jax.lax.map(jax.checkpoint(on_block), each)
    return joined(out).astype(q.dtype), joined(lse)
