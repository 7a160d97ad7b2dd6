"""Forward: a program takes a tile of rows through its keys, or through one split of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import steps, walk
from .arguments import UNSPECIALISED, Call, Inputs, Settings, View
from .steps import INF, LOG2_E, Rows
from .walk import Block, Walk


class Extras(NamedTuple):
    lse: Any  # or None, as may be stats
    stats: Any


class Softmax(NamedTuple):
    """The running state of some rows. In memory, (batch, heads, queries, splits, ...) of each."""

    total: Any  # the values, weighted by exp(score - row_max)
    row_max: Any
    row_sum: Any


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend(
    inputs: Inputs, out: View, extras: Extras, parts: Softmax, call_settings: Settings,
    queries: tl.tensor, keys: tl.tensor, start: tl.tensor, stop: tl.tensor, position: tl.tensor,
    kept: tl.tensor, gap_start: tl.tensor, gap: tl.tensor, seed: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `out` and `extras`, or else `parts`. The grid is (blocks, splits)."""
    call = Call(call_settings, queries, keys, start, stop, position, kept, gap_start, gap, seed)
    block = walk.own_block(call, tl.cdiv(queries * config.group, config.row_tile), True)
    row = block.index * config.row_tile + tl.arange(0, config.row_tile)[:, None]
    rows = steps.find_rows(call, block, row, config)
    q = steps.load_rows(inputs.q, rows, config.dim)
    tiles = walk.over_keys(call, block, config)

    total = tl.full((config.row_tile, config.padded_value_dim), 0, tl.float32)
    row_max = tl.full((config.row_tile,), -INF, tl.float32)
    row_sum = tl.full((config.row_tile,), 0, tl.float32)

    begin, end = _own_split(tiles.full_end - tiles.full_begin)
    for tile in range(tiles.full_begin + begin, tiles.full_begin + end):
        state = Softmax(total, row_max, row_sum)
        total, row_max, row_sum, _ = _absorb(
            state, q, inputs, call, block, rows, tile, config, False
        )

    begin, end = _own_split(tiles.partials)
    left_out = tl.full((config.key_tile, 1), 0, tl.int32)
    for number in tl.range(begin, end, num_stages=2):
        tile = walk.partial_tile(call, tiles, number)
        state = Softmax(total, row_max, row_sum)
        total, row_max, row_sum, v = _absorb(
            state, q, inputs, call, block, rows, tile, config, True
        )
        left_out |= steps.has_specials(v).to(tl.int32)
    if tl.max(left_out) > 0:
        total = _add_visible_specials(total, inputs.v, call, block, rows, tiles, config)

    if config.scale_late:
        row_max *= call.settings.scale
    if parts is None:
        _finish(Softmax(total, row_max[:, None], row_sum[:, None]), out, extras, call, rows, config)
    else:
        part = rows.flat * tl.num_programs(1) + tl.program_id(1)
        column = tl.arange(0, config.padded_value_dim)[None, :]
        tl.store(parts.total + part * config.padded_value_dim + column, total, rows.exists)
        tl.store(parts.row_max + part, row_max[:, None], rows.exists)
        tl.store(parts.row_sum + part, row_sum[:, None], rows.exists)


@triton.jit(do_not_specialize=("splits", *UNSPECIALISED))
def merge_splits(
    parts: Softmax, splits: tl.tensor, most_splits: tl.constexpr, out: View, extras: Extras,
    call_settings: Settings,
    queries: tl.tensor, keys: tl.tensor, start: tl.tensor, stop: tl.tensor, position: tl.tensor,
    kept: tl.tensor, gap_start: tl.tensor, gap: tl.tensor, seed: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `out` and `extras` from `parts`. A program reads all the splits of one row."""
    call = Call(call_settings, queries, keys, start, stop, position, kept, gap_start, gap, seed)
    block = walk.own_block(call, queries * config.group, False)
    rows = steps.find_rows(call, block, tl.full((1, 1), 0, tl.int32) + block.index, config)
    split, column = (
        tl.arange(0, most_splits)[:, None],
        tl.arange(0, config.padded_value_dim)[None, :],
    )
    part = rows.flat * splits + split
    totals = tl.load(parts.total + part * config.padded_value_dim + column, split < splits, 0.0)
    maxima = tl.load(parts.row_max + part, split < splits, -INF)
    sums = tl.load(parts.row_sum + part, split < splits, 0.0)

    row_max = tl.max(maxima, 0, keep_dims=True)
    shares = tl.exp(maxima - _shift(row_max))
    total = tl.sum(totals * shares, 0, keep_dims=True)
    row_sum = tl.sum(sums * shares, 0, keep_dims=True)
    _finish(Softmax(total, row_max, row_sum), out, extras, call, rows, config)


@triton.jit
def _absorb(
    state: Softmax,
    q: tl.tensor,
    inputs: Inputs,
    call: Call,
    block: Block,
    rows: Rows,
    tile: tl.tensor,
    config: tl.constexpr,
    partial: tl.constexpr,
) -> tl.tuple:
    """Scores a tile, hides, updates the softmax and adds the values. Returns the state and V."""
    first, lane = tile * config.key_tile, tl.arange(0, config.key_tile)[None, :]
    k = steps.load_keys(inputs.k, call, block, first, config.dim, config, partial)
    dots = steps.product(q, tl.trans(k.to(q.dtype)), config)
    scores, _ = steps.score(dots, call, rows, first, lane, config)
    if partial:
        scores = tl.where(steps.sees(call, rows, first + lane), scores, -INF)

    # Subtracting before scaling keeps the greatest exponent at exactly 0, however huge the scores.
    to_base_2 = call.settings.scale * LOG2_E if config.scale_late else LOG2_E
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    shift = _shift(row_max)
    weights = tl.exp2((scores - shift[:, None]) * to_base_2)
    rescale = tl.exp2((state.row_max - shift) * to_base_2)
    row_sum = tl.fma(state.row_sum, rescale, tl.sum(weights, 1))

    if call.settings.drop_below is not None:
        weights = tl.where(steps.survives(call, rows, first + lane), weights, 0.0)
    v = steps.load_keys(inputs.v, call, block, first, config.value_dim, config, partial)
    v = v.to(q.dtype)
    addends = steps.without_specials(v) if partial else v
    total = steps.product(weights.to(q.dtype), addends, config, state.total * rescale[:, None])
    return total, row_max, row_sum, v


@triton.jit
def _add_visible_specials(
    total: tl.tensor,
    values: View,
    call: Call,
    block: Block,
    rows: Rows,
    tiles: Walk,
    config: tl.constexpr,
) -> tl.tensor:
    """Gives the NaN and Inf that partial tiles left out of V to the rows that see them.

    Every other sum keeps its bits. NaN counts as both infinities, which add up to it.
    """
    begin, end = _own_split(tiles.partials)
    for step in tl.range(2 * begin, 2 * end, num_stages=1):
        first = walk.partial_tile(call, tiles, step // 2) * config.key_tile
        sign = tl.where(step % 2 == 0, 1.0, -1.0)
        v = steps.load_keys(values, call, block, first, config.value_dim, config, True)
        is_special = tl.where(v.to(tl.float32) * sign < INF, 0.0, 1.0)
        visible = steps.sees(call, rows, first + tl.arange(0, config.key_tile)[None, :])
        seen = tl.dot(tl.where(visible, 1.0, 0.0).to(tl.float16), is_special.to(tl.float16))
        total = tl.where(seen > 0, total + sign * INF, total)
    return total


@triton.jit
def _finish(
    state: Softmax, out: View, extras: Extras, call: Call, rows: Rows, config: tl.constexpr
) -> None:
    """Adds the sink, divides and stores."""
    row_max, row_sum, factor = state.row_max, state.row_sum, call.settings.survivor_scale
    if call.settings.sinks is not None:
        sink = steps.load_per_head(call.settings.sinks, rows)
        row_max = tl.maximum(row_max, sink)
        rescale = tl.exp(state.row_max - _shift(row_max))
        row_sum = row_sum * rescale + tl.exp(sink - _shift(row_max))
        factor = rescale * factor
    divisor = tl.where(row_sum == 0, 1.0, row_sum)  # a row that sees nothing has a total of 0
    steps.store_rows(out, rows, state.total * tl.div_rn(factor, divisor), config.value_dim)
    if extras.lse is not None:
        tl.store(extras.lse + rows.flat, row_max + tl.log(divisor), rows.exists)
    if extras.stats is not None:
        tl.store(extras.stats + 2 * rows.flat, row_max, rows.exists)
        tl.store(extras.stats + 2 * rows.flat + 1, row_sum, rows.exists)


@triton.jit
def _shift(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from the scores: never -inf, which would turn hidden ones into NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def _own_split(count: tl.tensor) -> tl.tuple:
    """This program's even share of `count` tiles."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    each, spare = count // splits, count % splits
    begin = split * each + tl.minimum(split, spare)
    return begin, begin + each + (split < spare).to(tl.int32)
