"""FlexAttention's `BlockMask` as tiles. Its rule runs only where a block is partial."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import to_numpy
from . import rules, tiles
from .mask import Mask
from .pattern import Pattern
from .tiles import EMPTY, FULL, TILE

_PARTIAL = 2
_TILES_AT_ONCE = 32  # so that the rule's temporaries stay small
_NO_LENGTH = 1 << 30  # the block size of a mask that fits any call


class BlockTables(NamedTuple):
    # For each row of blocks, how many are partial, and which; then perhaps the same for full ones.
    tables: Sequence[Any]
    size: Sequence[int]  # the queries and keys of a block
    rule: rules.Rule
    broadcasts: bool = False  # whether the rule takes indices that broadcast, and not only scalars


def is_block_mask(value: Any) -> bool:
    return hasattr(value, "kv_num_blocks") and hasattr(value, "mask_mod")


def read_block_mask(given: Any, queries: int, keys: int) -> BlockTables:
    if not is_block_mask(given):
        raise TypeError(f"block_mask is a {type(given).__name__}; expected a BlockMask")
    made_for = given.shape[-2:]
    if given.BLOCK_SIZE[0] != _NO_LENGTH and (made_for[0] != queries or made_for[1] != keys):
        raise ValueError(
            f"the BlockMask was made for {made_for[0]} queries and {made_for[1]} keys; "
            f"expected this call's {queries} and {keys}"
        )
    tables = [given.kv_num_blocks, given.kv_indices]
    if given.full_kv_num_blocks is not None:
        tables += [given.full_kv_num_blocks, given.full_kv_indices]
    return BlockTables(tables, given.BLOCK_SIZE, given.mask_mod)


def from_blocks(given: BlockTables, sizes: tuple[int, ...]) -> Mask:
    """For a call of these sizes. The rule runs anew each time, since what it reads may change."""
    batch, heads, queries, keys = sizes
    if not batch * heads * queries * keys:
        return Mask.from_dense(np.zeros((1, 1), bool))
    blocks = _kinds_of_blocks(given, batch, heads, queries, keys)
    rule = rules.TileRule(given.rule, given.broadcasts)
    rows = batch if batch > 1 and rule.reads(0) else blocks.shape[0]
    columns = heads if heads > 1 and rule.reads(1) else blocks.shape[1]
    table = _kinds_of_tiles(blocks, given.size, queries, keys)
    table = np.broadcast_to(table, (rows, columns, *table.shape[2:])).astype(np.int64, order="C")
    blocks = np.broadcast_to(blocks, (rows, columns, *blocks.shape[2:]))

    kinds: dict[bytes, int] = {}
    places, height = np.argwhere(table == _PARTIAL), min(queries, TILE)
    for first in range(0, len(places), _TILES_AT_ONCE):
        b, h, row, column = places[first : first + _TILES_AT_ONCE].T
        i = np.minimum(row[:, None] * TILE + np.arange(height), queries - 1)
        j = np.minimum(column[:, None] * TILE + np.arange(TILE), keys - 1)
        visible = rule(b, h, i, j)
        if given.size[0] % TILE or given.size[1] % TILE:  # a tile meets several blocks
            at = i[:, :, None] // given.size[0], j[:, None] // given.size[1]
            found = blocks[b[:, None, None], h[:, None, None], *at]
            visible = (found == FULL) | ((found == _PARTIAL) & visible)
        table[b, h, row, column] = tiles.number(np.packbits(visible, -1, "little"), kinds)
    start = np.zeros((1, queries), np.int64)
    return Mask(
        Pattern(start=start, stop=start + keys, tiles=table, bits=tiles.stack(kinds, height))
    )


def _kinds_of_blocks(
    given: BlockTables, batch: int, heads: int, queries: int, keys: int
) -> np.ndarray:
    """(batch or 1, heads or 1, rows, columns)."""
    arrays = [to_numpy(x, "block_mask") for x in given.tables]
    rows, columns = -(-queries // given.size[0]), -(-keys // given.size[1])
    leading = (1, 1, *arrays[0].shape[:-1])[-2:]
    if leading[0] not in (1, batch) or leading[1] not in (1, heads) or arrays[0].shape[-1] < rows:
        raise ValueError(
            f"the BlockMask has (batch, heads, rows of blocks) = {arrays[0].shape}; "
            f"expected ({batch} or 1, {heads} or 1, {rows})"
        )
    blocks = np.full((*leading, rows, columns), EMPTY, np.int8)
    for kind, counts, indices in zip((_PARTIAL, FULL), arrays[::2], arrays[1::2], strict=False):
        indices = indices.reshape(*leading, *indices.shape[-2:])[:, :, :rows]
        is_listed = np.arange(indices.shape[3]) < counts.reshape(*leading, -1, 1)[:, :, :rows]
        at = np.nonzero(is_listed & (indices >= 0) & (indices < columns))
        blocks[*at[:3], indices[at]] = kind
    return blocks


def _kinds_of_tiles(blocks: np.ndarray, size: Sequence[int], queries: int, keys: int) -> np.ndarray:
    """A tile is partial unless all the blocks that it meets are empty, or all full."""
    least = most = blocks
    for axis, length, step in ((2, queries, size[0]), (3, keys, size[1])):
        starts = np.arange(0, length, TILE)
        first, last = starts // step, (np.minimum(starts + TILE, length) - 1) // step
        least = np.minimum(np.minimum.reduceat(least, first, axis), least.take(last, axis))
        most = np.maximum(np.maximum.reduceat(most, first, axis), most.take(last, axis))
    return np.where(least == most, least, _PARTIAL)
