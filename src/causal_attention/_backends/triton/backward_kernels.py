"""Backward, in two kernels, so that every gradient has one owner and nothing is added atomically.

The first gives each tile of rows its grad_q and leaves `Notes`. The second gives each tile of keys
its grad_k and grad_v. A row is *idle* if it sees no key or its incoming gradient is all zero:
whatever it holds, it then adds nothing to any gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import steps, walk
from .arguments import UNSPECIALISED, Call, Inputs, Settings, View
from .steps import INF, LOG2_E, Rows
from .walk import Block


class Upstream(NamedTuple):
    out: View
    grad_out: View


class PerRow(NamedTuple):
    stats: Any
    grad_lse: Any  # or None


class Notes(NamedTuple):
    """What backward needs to know of some rows. In memory, (slabs, padded rows, ...) of each.

    Stored notes are in row order and free of NaN and Inf in q and grad_out, so the second kernel
    multiplies them as they come, with no masks and no checks.
    """

    q: Any
    grad_out: Any
    row_max: Any
    log_sum: Any  # base 2; +inf for an idle row, which makes its weights 0
    delta: Any  # out . grad_out - grad_lse: what softmax takes from each weight's gradient


@triton.jit(do_not_specialize=UNSPECIALISED)
def differentiate_rows(
    inputs: Inputs, upstream: Upstream, per_row: PerRow, notes: Notes, grad_q: View,
    grad_sinks: tl.tensor, call_settings: Settings,
    queries: tl.tensor, keys: tl.tensor, start: tl.tensor, stop: tl.tensor, position: tl.tensor,
    kept: tl.tensor, gap_start: tl.tensor, gap: tl.tensor, seed: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `notes`, `grad_q` and, if given, each query's share of `grad_sinks`."""
    call = Call(call_settings, queries, keys, start, stop, position, kept, gap_start, gap, seed)
    block = walk.own_block(call, tl.cdiv(queries * config.group, config.row_tile), True)
    row = block.index * config.row_tile + tl.arange(0, config.row_tile)[:, None]
    rows = steps.find_rows(call, block, row, config)
    own = _take_notes(inputs.q, upstream, per_row, rows, config)
    _store_notes(notes, own, block.slab * block.count * config.row_tile + row)
    is_idle = own.log_sum == INF
    if grad_sinks is not None:
        weight = _weights(steps.load_per_head(call.settings.sinks, rows), own)
        tl.store(grad_sinks + rows.flat, tl.where(is_idle, 0.0, -weight * own.delta), rows.exists)

    tiles = walk.over_keys(call, block, config)
    total = tl.full((config.row_tile, config.padded_dim), 0, tl.float32)
    for tile in range(tiles.full_begin, tiles.full_end):
        total = _add_keys(total, own, inputs, call, block, rows, tile, config, False)
    for number in tl.range(tiles.partials, num_stages=2):
        tile = walk.partial_tile(call, tiles, number)
        total = _add_keys(total, own, inputs, call, block, rows, tile, config, True)
    steps.store_rows(grad_q, rows, tl.where(is_idle, 0.0, total * call.settings.scale), config.dim)


@triton.jit(do_not_specialize=UNSPECIALISED)
def differentiate_keys(
    inputs: Inputs, notes: Notes, padded_rows: tl.tensor, grad_k: View, grad_v: View,
    call_settings: Settings,
    queries: tl.tensor, keys: tl.tensor, start: tl.tensor, stop: tl.tensor, position: tl.tensor,
    kept: tl.tensor, gap_start: tl.tensor, gap: tl.tensor, seed: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `grad_k` and `grad_v`. Scores are held as (keys, rows), so no weight is transposed."""
    call = Call(call_settings, queries, keys, start, stop, position, kept, gap_start, gap, seed)
    block = walk.own_block(call, tl.cdiv(keys, config.key_tile), False)
    first = block.index * config.key_tile
    q_type = notes.q.dtype.element_ty
    k = steps.load_keys(inputs.k, call, block, first, config.dim, config, True).to(q_type)
    v = steps.load_keys(inputs.v, call, block, first, config.value_dim, config, True).to(q_type)
    # A row that sees NaN has it in its notes already. Idle rows must not meet it here.
    is_special = steps.has_specials(k)
    k, v = steps.without_specials(k), steps.without_specials(v)

    tiles = walk.over_rows(call, block, config)
    for_k = tl.full((config.key_tile, config.padded_dim), 0, tl.float32)
    for_v = tl.full((config.key_tile, config.padded_value_dim), 0, tl.float32)
    for tile in range(tiles.full_begin, tiles.full_end):
        noted = _load_notes(notes, block.slab * padded_rows + tile * config.row_tile, config)
        for_k, for_v = _add_rows(for_k, for_v, k, v, noted, call, block, tile, config, False)
    for number in tl.range(tiles.partials, num_stages=2):
        tile = walk.partial_tile(call, tiles, number)
        noted = _load_notes(notes, block.slab * padded_rows + tile * config.row_tile, config)
        for_k, for_v = _add_rows(for_k, for_v, k, v, noted, call, block, tile, config, True)

    _store_keys(grad_k, call, block, for_k * call.settings.scale, is_special, config.dim)
    _store_keys(
        grad_v, call, block, for_v * call.settings.survivor_scale, is_special, config.value_dim
    )


@triton.jit
def _add_keys(
    total: tl.tensor,
    own: Notes,
    inputs: Inputs,
    call: Call,
    block: Block,
    rows: Rows,
    tile: tl.tensor,
    config: tl.constexpr,
    partial: tl.constexpr,
) -> tl.tensor:
    first, lane = tile * config.key_tile, tl.arange(0, config.key_tile)[None, :]
    k = steps.load_keys(inputs.k, call, block, first, config.dim, config, partial).to(own.q.dtype)
    v = steps.load_keys(inputs.v, call, block, first, config.value_dim, config, partial).to(k.dtype)
    dots = steps.product(own.q, tl.trans(k), config)
    grad_weights = steps.product(own.grad_out, tl.trans(v), config)
    _, grad_dots = _through_softmax(
        dots, grad_weights, own, call, rows, first, lane, config, partial
    )
    if partial:
        k = steps.without_specials(k)
    return steps.product(grad_dots.to(k.dtype), k, config, total)


@triton.jit
def _add_rows(
    for_k: tl.tensor,
    for_v: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    noted: Notes,
    call: Call,
    block: Block,
    tile: tl.tensor,
    config: tl.constexpr,
    partial: tl.constexpr,
) -> tl.tuple:
    first, lane = block.index * config.key_tile, tl.arange(0, config.key_tile)[:, None]
    row = tile * config.row_tile + tl.arange(0, config.row_tile)[None, :]
    rows = steps.find_rows(call, block, row, config)
    dots = steps.product(k, tl.trans(noted.q), config)
    grad_weights = steps.product(v, tl.trans(noted.grad_out), config)
    weights, grad_dots = _through_softmax(
        dots, grad_weights, noted, call, rows, first, lane, config, partial
    )
    for_v = steps.product(weights.to(k.dtype), noted.grad_out, config, for_v)
    return steps.product(grad_dots.to(k.dtype), noted.q, config, for_k), for_v


@triton.jit
def _through_softmax(
    dots: tl.tensor,
    grad_weights: tl.tensor,
    notes: Notes,
    call: Call,
    rows: Rows,
    first: tl.tensor,
    lane: tl.tensor,
    config: tl.constexpr,
    partial: tl.constexpr,
) -> tl.tuple:
    """The surviving weights and the gradient of `dots`, each still short of its constant scale."""
    scores, slope = steps.score(dots, call, rows, first, lane, config)
    weights = _weights(scores, notes)
    survivors = weights
    if call.settings.drop_below is not None:
        survives = steps.survives(call, rows, first + lane)
        survivors = tl.where(survives, weights, 0.0)
        grad_weights = tl.where(survives, grad_weights * call.settings.survivor_scale, 0.0)
    grad_dots = weights * (grad_weights - notes.delta) * slope
    if partial:
        counts = steps.sees(call, rows, first + lane) & (notes.log_sum != INF)
        survivors, grad_dots = tl.where(counts, survivors, 0.0), tl.where(counts, grad_dots, 0.0)
    return survivors, grad_dots


@triton.jit
def _weights(scores: tl.tensor, notes: Notes) -> tl.tensor:
    return tl.exp2(tl.fma(scores - notes.row_max, LOG2_E, -notes.log_sum))


@triton.jit
def _take_notes(
    queries: View, upstream: Upstream, per_row: PerRow, rows: Rows, config: tl.constexpr
) -> Notes:
    q = steps.load_rows(queries, rows, config.dim)
    out = steps.load_rows(upstream.out, rows, config.value_dim).to(tl.float32)
    grad_out = steps.load_rows(upstream.grad_out, rows, config.value_dim).to(q.dtype)
    row_max = tl.load(per_row.stats + 2 * rows.flat)
    row_sum = tl.load(per_row.stats + 2 * rows.flat + 1)
    delta = tl.sum(out * grad_out.to(tl.float32), 1, keep_dims=True)
    is_asked = tl.max(tl.where(grad_out == 0, 0, 1), 1, keep_dims=True) > 0
    if per_row.grad_lse is not None:
        grad_lse = tl.load(per_row.grad_lse + rows.flat)
        delta -= grad_lse
        is_asked |= ~(grad_lse == 0)
    is_busy = rows.exists & is_asked & ~(row_sum == 0)

    # NaN and Inf move into the sum, from where they reach only the keys that the row sees.
    is_special = steps.has_specials(q) | steps.has_specials(grad_out)
    log_sum = tl.log2(tl.where(is_special, -1.0, row_sum))
    return Notes(
        steps.without_specials(q),
        steps.without_specials(grad_out),
        tl.where(is_busy, row_max, 0.0),
        tl.where(is_busy, log_sum, INF),
        tl.where(is_busy, delta, 0.0),
    )


@triton.jit
def _store_notes(notes: Notes, own: Notes, place: tl.tensor) -> None:
    # An idle row's q may be huge: as 0 it cannot overflow a score.
    q = tl.where(own.log_sum == INF, 0.0, own.q)
    tl.store(notes.q + place * q.shape[1] + tl.arange(0, q.shape[1])[None, :], q)
    column = tl.arange(0, own.grad_out.shape[1])[None, :]
    tl.store(notes.grad_out + place * own.grad_out.shape[1] + column, own.grad_out)
    tl.store(notes.row_max + place, own.row_max)
    tl.store(notes.log_sum + place, own.log_sum)
    tl.store(notes.delta + place, own.delta)


@triton.jit
def _load_notes(notes: Notes, first: tl.tensor, config: tl.constexpr) -> Notes:
    lane = tl.arange(0, config.row_tile)
    q = lane[:, None] * config.padded_dim + tl.arange(0, config.padded_dim)[None, :]
    grad_out = (
        lane[:, None] * config.padded_value_dim + tl.arange(0, config.padded_value_dim)[None, :]
    )
    return Notes(
        tl.load(notes.q + first * config.padded_dim + q),
        tl.load(notes.grad_out + first * config.padded_value_dim + grad_out),
        tl.load(notes.row_max + first + lane)[None, :],
        tl.load(notes.log_sum + first + lane)[None, :],
        tl.load(notes.delta + first + lane)[None, :],
    )


@triton.jit
def _store_keys(
    view: View, call: Call, block: Block, tile: tl.tensor, is_special: tl.tensor, dim: tl.constexpr
) -> None:
    """A key with NaN or Inf was scored without them, so any gradient that it got becomes NaN."""
    tile = tl.where(is_special & (tile != 0), tile * INF * 0.0, tile)
    key = block.index * tile.shape[0] + tl.arange(0, tile.shape[0])[:, None]
    column = tl.arange(0, tile.shape[1])[None, :]
    places = steps.address(view, block.batch, block.kv_head, key, column)
    tl.store(places, tile, (key < call.keys) & (column < dim))
