"""Attention on one block of queries, in operators that PyTorch and JAX can differentiate.

The kernels give the output and its first gradients. Every other derivative is taken of this, a
block at a time, so that memory stays linear in the tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._backends.reference import dropout_survivors
from .._call import Plan
from .._masks import as_arrays, visible_within

_BLOCK_PAIRS = 2**18  # a second derivative holds about a hundred arrays of this size
_LEAST_ROWS = 8  # with fewer, reading K and V would outweigh the products


class Terms(NamedTuple):
    """What the mask and the options mean for a block. All broadcast to its scores."""

    visible: Array
    scale: Array
    softcap: Array  # None, or 0, is off
    distance: Array  # for ALiBi, or None
    gain: Array  # dropout's factor on each weight, or None


def rows_per_block(batch: int, heads: int, queries: int, keys: int) -> int:
    return max(min(max(_BLOCK_PAIRS // max(batch * heads * keys, 1), _LEAST_ROWS), queries), 1)


def find_terms(plan: Plan, batch: int, heads: int, rows: slice, with_distance: bool) -> Terms:
    """As NumPy arrays and numbers."""
    options, bounds = plan.options, as_arrays(plan.bounds(), plan.queries)
    position, distance, gain = bounds.position[:, rows], None, None
    if with_distance:
        distance = np.abs(position[:, None, :, None] - np.arange(plan.keys))
    if options.dropout:
        seed = int(options.seed) % 2**64
        survivors = dropout_survivors(options.dropout, seed, batch, heads, position, plan.keys)
        gain = survivors / (1 - options.dropout)
    visible = visible_within(bounds, rows, slice(0, plan.keys))
    return Terms(visible, options.scale, options.softcap or None, distance, gain)


def attend_block(
    xp: Any,
    constant: Callable[[Array], Array],
    terms: Terms,
    arrays: dict[str, Array],
    weights_only: bool,
    incoming: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """(out, lse), from q, k, v and any of sinks, alibi and bias, all in the type of the sums.

    `constant` stops a gradient. A row that sees NaN or Inf has NaN derivatives, unless `incoming`,
    the gradients of out and lse, show that it is padding.
    """
    (batch, heads, rows, _), (_, kv_heads, keys, _) = arrays["q"].shape, arrays["k"].shape
    group = heads // kv_heads

    def by_group(left: Array, right: Array) -> Array:
        found = left.reshape(batch, kv_heads, group * rows, left.shape[3]) @ right
        return found.reshape(batch, heads, rows, right.shape[3])

    # Selecting before each product keeps a hidden NaN out of every derivative.
    finite = {name: xp.isfinite(arrays[name]) for name in "qkv"}
    q, k, v = (xp.where(finite[name], arrays[name], 0) for name in "qkv")
    sound_keys = (finite["k"].all(-1) & finite["v"].all(-1))[:, :, None, None]
    sound = finite["q"].all(-1).reshape(batch, kv_heads, group, rows, 1) & sound_keys
    sound = sound.reshape(batch, heads, rows, keys)
    if incoming is not None:
        sound = sound | ((incoming[0] == 0).all(-1) & (incoming[1] == 0))[..., None]

    visible, scores = terms.visible, by_group(q * terms.scale, k.mT)
    if terms.softcap is not None:
        cap = xp.where(terms.softcap > 0, terms.softcap, 1)
        scores = xp.where(terms.softcap > 0, cap * xp.tanh(scores / cap), scores)
    if "alibi" in arrays:
        scores = scores - arrays["alibi"][..., None, None] * terms.distance
    if "bias" in arrays:
        visible, scores = visible & (arrays["bias"] != -xp.inf), scores + arrays["bias"]
    scores = xp.where(visible, xp.where(sound, scores, xp.nan), -xp.inf)

    sink = xp.zeros_like(q[..., :1])
    sink = sink + (arrays["sinks"][None, :, None, None] if "sinks" in arrays else -xp.inf)
    logits = xp.concatenate([scores, sink], -1)
    row_max = constant(xp.amax(logits, -1))[..., None]
    sees_nothing = row_max == -xp.inf
    powers = xp.exp(logits - xp.where(sees_nothing, 0, row_max))
    row_sum = xp.where(sees_nothing, 1, powers.sum(-1)[..., None])
    weights = xp.where(visible, powers[..., :keys] / row_sum, 0)
    if terms.gain is not None:
        weights = weights * terms.gain
    return weights if weights_only else by_group(weights, v), (row_max + xp.log(row_sum))[..., 0]


def within_range(xp: Any, array: Array, wide: Any) -> Array:
    """Ready for a cast to `wide`. A finite bias must stay finite, or it would hide its key."""
    if array.dtype.itemsize > wide.itemsize:
        most = xp.finfo(wide).max
        array = xp.where(xp.isinf(array), array, xp.clip(array, -most, most))
    return array
