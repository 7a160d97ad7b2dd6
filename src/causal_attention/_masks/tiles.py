"""Patterns that bounds cannot say, as tiles that are empty, full or carry bits.

    tiles   int64 (batch or 1, heads or 1, query tiles, key tiles): each one's index into `bits`
    bits    uint8 (kinds, min(queries, TILE), TILE / 8): key j is bit j % 8 of byte j // 8

Kind 0 is empty and kind 1 is full. Equal tiles share a kind, so a regular pattern stays small.
The C library finds them. It is given a *band* at a time: a dense mask's whole tiles of queries.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._library import Share, kernel, share_nothing
from .._openmp import runtime
from .._threads import get_num_threads
from .namespace import Namespace
from .pattern import Pattern

TILE = 128
EMPTY, FULL = 0, 1

_TILE_BYTES = TILE // 8
_BAND_PAIRS = 2**22  # bounds the memory that a band takes


class Band(NamedTuple):
    start: np.ndarray  # (batch or 1, queries): around the keys that any head shows
    stop: np.ndarray
    tiles: np.ndarray
    bits: np.ndarray
    is_exact: bool  # whether start and stop say all


def spans_of_bands(queries: int, pairs_per_query: int) -> Iterator[slice]:
    step = max(_BAND_PAIRS // max(pairs_per_query, 1) // TILE, 1) * TILE
    return (slice(first, min(first + step, queries)) for first in range(0, queries, step))


def lower_band(dense: Any, threads: int = 0, share: Share = share_nothing) -> Any:
    """The `Band` of 4-D booleans, or of floats that are 0 or -inf. For other floats, None."""
    found = kernel.lower_mask(dense, threads or get_num_threads(), runtime(), share)
    if found is None:
        return None
    start, stop, tiles, bits = (
        np.frombuffer(data, dtype).reshape(shape[:axes])
        for (data, shape), dtype, axes in zip(found[:4], "qqqB", (2, 2, 4, 3), strict=True)
    )
    if start.shape[1] < (queries := dense.shape[2]):  # one row stood for them all
        start, stop = start.repeat(queries, 1), stop.repeat(queries, 1)
        tiles, bits = tiles.repeat(-(-queries // TILE), 2), bits.repeat(min(queries, TILE), 1)
    return Band(start, stop, tiles, bits, found[4])


def from_visible(visible: np.ndarray, queries: int, keys: int) -> Pattern:
    """From 4-D booleans whose last two axes broadcast to (queries, keys), neither of them 0."""
    return from_bands([lower_band(np.broadcast_to(visible, (*visible.shape[:2], queries, keys)))])


def from_bands(bands: Iterable[Band]) -> Pattern:
    start, stop, tiles, bits, is_exact = join(bands)
    if is_exact:
        return Pattern(start=start, stop=stop)
    return Pattern(start=start, stop=stop, tiles=tiles, bits=bits)


def join(bands: Iterable[Band]) -> Band:
    """Holds the bits of one at a time. The kinds are numbered anew, the same way on every run."""
    kinds: dict[bytes, int] = {}
    parts, rows = [], 0
    for start, stop, tiles, bits, is_exact in bands:
        rows = rows or bits.shape[1]
        if bits.shape[1] < rows:
            bits = np.pad(bits, ((0, 0), (0, rows - bits.shape[1]), (0, 0)))
        is_partial, tiles = tiles > FULL, tiles.copy()
        tiles[is_partial] = number(bits[tiles[is_partial]], kinds)
        parts.append((start, stop, tiles, is_exact))
    starts, stops, tables, are_exact = zip(*parts, strict=True)
    start, stop = np.concatenate(starts, axis=1), np.concatenate(stops, axis=1)
    return Band(start, stop, np.concatenate(tables, axis=2), stack(kinds, rows), all(are_exact))


def common_tiles(first: tuple[Any, Any], second: tuple[Any, Any], ns: Namespace) -> tuple[Any, Any]:
    """The (tiles, bits) of the pairs that both show. Either may be (None, None)."""
    if first[0] is None or second[0] is None:
        return second if first[0] is None else first
    if not ns.has_values:  # so every tile may be a kind of its own
        xp, both = ns.xp, first[1][first[0]] & second[1][second[0]]
        bits = xp.concatenate([first[1][:2], both.reshape(-1, *both.shape[4:])])
        own = xp.arange(2, len(bits), dtype=ns.integer).reshape(both.shape[:4])
        kinds_or_full = xp.where((both == 255).all((4, 5)), FULL, own)
        return xp.where(both.any((4, 5)), kinds_or_full, EMPTY), bits
    codes = first[0] * len(second[1]) + second[0]
    pairs, tiles = np.unique(codes, return_inverse=True)
    ours, theirs = np.divmod(pairs, len(second[1]))
    kinds: dict[bytes, int] = {}
    numbers = number(first[1][ours] & second[1][theirs], kinds)
    return numbers[tiles].reshape(codes.shape), stack(kinds, first[1].shape[1])


def unpack(tiles: Any, bits: Any, query: Any, keys: slice, xp: Any) -> Any:
    """Booleans (batch or 1, heads or 1, queries, keys) for the queries of these indices."""
    kinds = tiles[..., keys.start // TILE : -(-keys.stop // TILE)][:, :, query // TILE]
    band = bits[kinds, query[None, None, :, None] % TILE]
    band = band.reshape(*kinds.shape[:3], kinds.shape[3] * _TILE_BYTES)
    first = keys.start % TILE
    visible = xp.unpackbits(band, axis=-1, bitorder="little").view(bool)
    return visible[..., first : first + keys.stop - keys.start]


def number(by_tile: np.ndarray, kinds: dict[bytes, int]) -> np.ndarray:
    """The kind of each (rows, bytes) tile. Those not met before join `kinds`."""
    flat = np.ascontiguousarray(by_tile).reshape(
        *by_tile.shape[:-2], by_tile.shape[-2] * _TILE_BYTES
    )
    words = flat.view(np.int64)
    numbers = np.where(words.any(-1), FULL, EMPTY).astype(np.int64)
    is_partial = (numbers == FULL) & (words != -1).any(-1)
    numbers[is_partial] = [kinds.setdefault(x.tobytes(), len(kinds) + 2) for x in flat[is_partial]]
    return numbers


def stack(kinds: dict[bytes, int], rows: int) -> np.ndarray:
    size = rows * _TILE_BYTES
    joined = bytearray().join([bytes(size), b"\xff" * size, *kinds])
    return np.frombuffer(joined, np.uint8).reshape(-1, rows, _TILE_BYTES)
