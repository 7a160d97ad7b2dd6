"""The steps that forward, decode and backward share.

Row and key indices are 2-D, one a column and the other a row, and broadcast against each other.
The same steps therefore serve scores held as (rows, keys) and as (keys, rows).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._masks import TILE
from .arguments import Call, View
from .configs import padded_length
from .walk import Block

INF = tl.constexpr(float("inf"))
_TILE = tl.constexpr(TILE)
LOG2_E = tl.constexpr(1.4426950408889634)

_padded = triton.constexpr_function(padded_length)


class Rows(NamedTuple):
    exists: Any  # rows past the end repeat the last one, so only stores need this
    batch: Any
    head: Any
    query: Any
    flat: Any  # index into a contiguous (batch, heads, queries)
    start: Any
    stop: Any
    position: Any


@triton.jit
def find_rows(call: Call, block: Block, row: tl.tensor, config: tl.constexpr) -> Rows:
    count = call.queries * config.group
    exists, row = row < count, tl.minimum(row, count - 1)
    query, member = row // config.group, row % config.group
    if call.settings.tables is not None:
        batch = block.batch * call.settings.tables.batch_step
        limits = call.settings.tables.limits + (batch * call.queries + query) * 3
        start, stop = tl.load(limits).to(tl.int32), tl.load(limits + 1).to(tl.int32)
        position = tl.load(limits + 2)
    else:
        start, stop = query + call.start, tl.minimum(query + call.stop, call.keys)
        position = query.to(tl.int64) + call.position
    head = block.kv_head * config.group + member
    flat = (block.slab * config.group + member) * call.queries + query
    return Rows(exists, block.batch, head, query, flat, start, stop, position)


@triton.jit
def address(
    view: View, batch: tl.tensor, head: tl.tensor, token: tl.tensor, column: tl.tensor
) -> tl.tensor:
    start = view.data + batch * view.batch + head * view.head
    return start + token.to(tl.int64) * view.token + column.to(tl.int64) * view.column


@triton.jit
def load_rows(view: View, rows: Rows, dim: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, _padded(dim))[None, :]
    return tl.load(address(view, rows.batch, rows.head, rows.query, column), column < dim, 0.0)


@triton.jit
def store_rows(view: View, rows: Rows, tile: tl.tensor, dim: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    places = address(view, rows.batch, rows.head, rows.query, column)
    tl.store(places, tile, rows.exists & (column < dim))


@triton.jit
def load_keys(
    view: View,
    call: Call,
    block: Block,
    first: tl.tensor,
    dim: tl.constexpr,
    config: tl.constexpr,
    partial: tl.constexpr,
) -> tl.tensor:
    """A tile of K or V from key `first` on, with 0 for keys that are not stored."""
    lane, column = tl.arange(0, config.key_tile)[:, None], tl.arange(0, _padded(dim))[None, :]
    if partial:
        key = first + lane
        before_gap = key < call.gap_start
        stored = (key < call.keys) & (before_gap | (key >= call.gap_start + call.gap))
        token = tl.where(before_gap, key, key - call.gap)
        places = address(view, block.batch, block.kv_head, token, column)
        tile = tl.load(places, stored & (column < dim), 0.0)
    else:
        # A full tile lies on one side of the gap, so only a scalar changes from tile to tile.
        token = tl.where(first < call.gap_start, first, first - call.gap).to(tl.int64)
        places = address(view, block.batch, block.kv_head, lane, column) + token * view.token
        tile = tl.load(places) if dim == _padded(dim) else tl.load(places, column < dim, 0.0)
    return tile


@triton.jit
def load_per_head(view: View, rows: Rows) -> tl.tensor:
    return tl.load(view.data + rows.batch * view.batch + rows.head * view.head).to(tl.float32)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, config: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b`, summed in float32."""
    return tl.dot(a, b, total, input_precision=config.products)


@triton.jit
def without_specials(tile: tl.tensor) -> tl.tensor:
    """0 in place of NaN and Inf, which a weight of 0 would not hide."""
    return tl.where(tl.abs(tile) < INF, tile, 0.0).to(tile.dtype)


@triton.jit
def has_specials(tile: tl.tensor) -> tl.tensor:
    """Whether each row of `tile` holds NaN or Inf, as a column."""
    return tl.max(tl.where(tl.abs(tile) < INF, 0, 1), 1, keep_dims=True) > 0


@triton.jit
def score(
    dots: tl.tensor, call: Call, rows: Rows, first: tl.tensor, lane: tl.tensor, config: tl.constexpr
) -> tl.tuple:
    """The scores of keys `first + lane`, and the slope of the softcap at each."""
    scores, slope = dots, 1.0
    if call.settings.softcap is not None:
        squashed = _tanh(dots * (call.settings.scale / call.settings.softcap), config.fast_tanh)
        scores, slope = squashed * call.settings.softcap, tl.fma(-squashed, squashed, 1.0)
    elif not config.scale_late:
        scores = dots * call.settings.scale
    if call.settings.alibi is not None:
        distance = tl.abs((rows.position - first).to(tl.float32) - lane.to(tl.float32))
        scores -= load_per_head(call.settings.alibi, rows) * distance
    if call.settings.bias is not None:
        scores += _load_bias(call, rows, first + lane)
    return scores, slope


@triton.jit
def sees(call: Call, rows: Rows, key: tl.tensor) -> tl.tensor:
    visible = ((rows.start <= key) | (key < call.kept)) & (key < rows.stop)
    if call.settings.tables is not None:
        if call.settings.tables.expiry is not None:
            batch = rows.batch * call.settings.tables.batch_step
            expiry = call.settings.tables.expiry + batch * call.keys + key
            visible &= rows.query < tl.load(expiry, key < call.keys, 0)
        if call.settings.tables.kinds is not None:
            visible &= _bit_is_set(call, rows, key)
    if call.settings.bias is not None:
        visible &= _load_bias(call, rows, key) != -INF
    return visible


@triton.jit
def survives(call: Call, rows: Rows, key: tl.tensor) -> tl.tensor:
    """The draws of `reference.dropout_survivors`."""
    seed = call.seed.to(tl.uint64)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    stream, salt = _mix(low ^ 0x9E3779B9, high), _mix(high ^ 0x85EBCA6B, low)
    counters = rows.batch.to(tl.uint32), rows.head.to(tl.uint32), rows.position.to(tl.uint32)
    for index in tl.static_range(3):
        stream, salt = _mix(stream + counters[index], 0), _mix(salt + counters[index], 0)
    draws = _mix(stream + key.to(tl.uint32) * 0x9E3779B9, salt)
    return (draws >> 8).to(tl.int32) >= call.settings.drop_below


@triton.jit
def _mix(word: tl.tensor, salt: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = ((word ^ (word >> 15)) + salt) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _bit_is_set(call: Call, rows: Rows, key: tl.tensor) -> tl.tensor:
    place = address(
        call.settings.tables.kinds, rows.batch, rows.head, rows.query // _TILE, key // _TILE
    )
    row = tl.load(place, key < call.keys, 0) * tl.minimum(call.queries, _TILE) + rows.query % _TILE
    byte = tl.load(call.settings.tables.bits + row * (_TILE // 8) + key % _TILE // 8)
    return ((byte.to(tl.int32) >> (key % 8)) & 1) != 0


@triton.jit
def _load_bias(call: Call, rows: Rows, key: tl.tensor) -> tl.tensor:
    places = address(call.settings.bias, rows.batch, rows.head, rows.query, key)
    return tl.load(places, key < call.keys, 0.0).to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor, fast: tl.constexpr) -> tl.tensor:
    if fast:
        result = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        # The quotient cancels near 0, where five terms of the series reach float32's precision.
        square = x * x
        series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        decay = tl.exp(-2 * tl.abs(x))
        quotient = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        result = tl.where(square < 1 / 16, x + x * square * series, quotient)
    return result
