"""Which block a program owns and which tiles it visits: all the tile arithmetic of the kernels.

Full tiles lie in one range and need no comparisons. Partial ones are numbered from 0. Plain and
windowed masks work both out on the spot; masks with arrays read them from their tables.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Call

# Slabs that run together, longest blocks first: a short tail, while their K and V stay in L2.
_SLABS_TOGETHER = tl.constexpr(4)


class Block(NamedTuple):
    index: Any
    count: Any  # of blocks per slab
    slab: Any
    batch: Any
    kv_head: Any


class Walk(NamedTuple):
    full_begin: Any
    full_end: Any
    partials: Any  # how many
    kept_tiles: Any  # this many partial tiles lie at the very start...
    resume: Any  # ...and the others from this tile, or this place in the list, on


@triton.jit
def own_block(call: Call, count: tl.tensor, last_first: tl.constexpr) -> Block:
    slabs = tl.num_programs(0) // count
    first_slab = tl.program_id(0) // count // _SLABS_TOGETHER * _SLABS_TOGETHER
    together = tl.minimum(slabs - first_slab, _SLABS_TOGETHER)
    turn = tl.program_id(0) - first_slab * count
    slab, index = first_slab + turn % together, turn // together
    if last_first:
        index = count - 1 - index
    batch, kv_head = slab // call.settings.kv_heads, slab % call.settings.kv_heads
    return Block(index, count, slab.to(tl.int64), batch.to(tl.int64), kv_head.to(tl.int64))


@triton.jit
def over_keys(call: Call, block: Block, config: tl.constexpr) -> Walk:
    """The key tiles that a tile of rows sees."""
    if call.settings.tables is not None:
        walk = _from_tables(call, block)
    else:
        first = block.index * config.row_tile // config.group
        last = tl.minimum(
            ((block.index + 1) * config.row_tile - 1) // config.group, call.queries - 1
        )
        some = first + call.start, last + call.stop
        every = last + call.start, first + call.stop
        walk = _from_ranges(call, some, every, call.kept, call.keys, 1, config.key_tile)
    return walk  # type: ignore[no-any-return]


@triton.jit
def over_rows(call: Call, block: Block, config: tl.constexpr) -> Walk:
    """The row tiles that see a tile of keys."""
    if call.settings.tables is not None:
        walk = _from_tables(call, block)
    else:
        first = block.index * config.key_tile
        last = tl.minimum(first + config.key_tile, call.keys) - 1
        some_end = tl.where(first < call.kept, call.queries, last - call.start + 1)
        every_end = tl.where(last < call.kept, call.queries, first - call.start + 1)
        some, every = (first - call.stop + 1, some_end), (last - call.stop + 1, every_end)
        walk = _from_ranges(call, some, every, 0, call.queries, config.group, config.row_tile)
    return walk  # type: ignore[no-any-return]


@triton.jit
def partial_tile(call: Call, walk: Walk, number: tl.tensor) -> tl.tensor:
    if call.settings.tables is not None:
        tile = tl.load(call.settings.tables.partial_tiles + walk.resume + number)
    else:
        tile = tl.where(number < walk.kept_tiles, number, number - walk.kept_tiles + walk.resume)
        tile = tl.where(tile < walk.full_begin, tile, tile + walk.full_end - walk.full_begin)
    return tile


@triton.jit
def _from_tables(call: Call, block: Block) -> Walk:
    batch = block.batch * call.settings.tables.batch_step
    entry = call.settings.tables.walks + (batch * block.count + block.index) * 4
    listed = tl.load(entry + 2)
    return Walk(tl.load(entry), tl.load(entry + 1), tl.load(entry + 3) - listed, listed * 0, listed)


@triton.jit
def _from_ranges(
    call: Call,
    some: tl.tuple,
    every: tl.tuple,
    kept: tl.tensor,
    tokens: tl.tensor,
    repeat: tl.constexpr,
    tile: tl.constexpr,
) -> Walk:
    """From the ranges of tokens that `some` and that `every` member of the block is paired with."""
    end = (tl.minimum(tl.maximum(some[1], 0), tokens) * repeat + tile - 1) // tile
    begin = tl.minimum(tl.minimum(tl.maximum(some[0], 0), tokens) * repeat // tile, end)
    full_begin = (tl.minimum(tl.maximum(every[0], 0), tokens) * repeat + tile - 1) // tile
    full_begin = tl.minimum(full_begin, end)
    full_end = tl.minimum(tl.maximum(every[1], 0), tokens) * repeat // tile
    full_end = tl.maximum(full_end, full_begin)
    if call.settings.bias is not None:  # it may hide any key
        full_end = full_begin
    kept_tiles = tl.minimum((kept + tile - 1) // tile, begin)
    partials = kept_tiles + (full_begin - begin) + (end - full_end)
    return Walk(full_begin, full_end, partials, kept_tiles, begin)
