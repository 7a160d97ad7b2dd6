"""Cuts the whole sequence's mask into one for each piece of queries and piece of keys.

Within such a pair positions are consecutive, which ALiBi needs and which lets plain and windowed
masks stay scalars.
"""

from typing import NamedTuple

import numpy as np

from .._masks import Bounds, Mask, as_arrays, lower, part_of
from ._zigzag import Zigzag


class Pair(NamedTuple):
    """One call of the kernel."""

    queries: slice  # of this rank's shard
    keys: slice  # of the block
    mask: Mask


def visible_pairs(
    bounds: Bounds, queries: Zigzag, rank: int, keys: Zigzag, owner: int
) -> list[Pair]:
    """The work of `rank`'s queries on `owner`'s block. Pairs that show no key are left out."""
    pairs = []
    for query_piece in queries.pieces(rank):
        for key_piece in keys.pieces(owner):
            if query_piece.length and key_piece.length:
                mask = part_of(bounds, query_piece.in_whole, key_piece.in_whole)
                if _shows_a_key(mask, query_piece.length, key_piece.length):
                    pairs.append(Pair(query_piece.in_shard, key_piece.in_shard, mask))
    return pairs


def _shows_a_key(mask: Mask, queries: int, keys: int) -> bool:
    """Exact, but for keys that expire among these queries: the kernel skips those by tiles."""
    start, stop, _, kept, expiry, tiles, _ = as_arrays(lower(mask, queries, keys), queries)
    if tiles is not None:
        return bool(tiles.any())
    start, stop = np.clip(start, 0, keys), np.clip(stop, 0, keys)

    def live_before(key: np.ndarray) -> np.ndarray:
        if expiry is None:
            return key
        return np.take_along_axis(np.pad(np.cumsum(expiry > 0, 1), ((0, 0), (1, 0))), key, 1)

    in_interval = live_before(stop) > live_before(start)
    return bool(in_interval.any() or (kept and live_before(np.minimum(stop, kept)).any()))
