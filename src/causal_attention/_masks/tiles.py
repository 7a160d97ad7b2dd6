"""Patterns that bounds cannot say, as tiles that are empty, full or carry bits.

    tiles   int64 (batch or 1, heads or 1, query tiles, key tiles): each one's index into `bits`
    bits    uint8 (kinds, min(queries, TILE), TILE / 8): key j is bit j % 8 of byte j // 8

Kind 0 is empty and kind 1 is full. Equal tiles share a kind, so a regular pattern stays small.
A *band* is some whole tiles of queries, as uint8 (batch, heads, queries, bytes) in that bit order.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .pattern import Pattern

TILE = 128
EMPTY, FULL = 0, 1

_TILE_BYTES = TILE // 8
_BAND_PAIRS = 2**22  # bounds the memory that a band takes on its way to bits


def pack(visible: np.ndarray) -> np.ndarray:
    return np.packbits(visible, axis=-1, bitorder="little")


def spans_of_bands(queries: int, pairs_per_query: int) -> Iterator[slice]:
    step = max(_BAND_PAIRS // max(pairs_per_query, 1) // TILE, 1) * TILE
    return (slice(first, min(first + step, queries)) for first in range(0, queries, step))


def from_visible(visible: np.ndarray, queries: int, keys: int) -> Pattern:
    """From 4-D booleans whose last two axes broadcast to (queries, keys), neither of them 0."""
    band = pack(np.broadcast_to(visible, (*visible.shape[:3], keys)))
    start, stop, valid, is_exact = _enclose([_outline(band)], band.shape[1], keys)
    start, stop = (np.broadcast_to(bound, (len(valid), queries)) for bound in (start, stop))
    if is_exact:
        return Pattern(start=start, stop=stop, valid=None if valid.all() else valid)
    tiles, bits = to_tiles([np.broadcast_to(band, (*band.shape[:2], queries, band.shape[3]))])
    return Pattern(start=start, stop=stop, tiles=tiles, bits=bits)


def from_bands(bands: Iterable[np.ndarray], keys: int) -> Pattern:
    """As `from_visible`, holding one band at a time."""
    outlines = []

    def outlined() -> Iterator[np.ndarray]:
        for band in bands:
            outlines.append(_outline(band))
            yield band

    tiles, bits = to_tiles(outlined())
    start, stop, valid, is_exact = _enclose(outlines, tiles.shape[1], keys)
    if is_exact:
        return Pattern(start=start, stop=stop, valid=None if valid.all() else valid)
    return Pattern(start=start, stop=stop, tiles=tiles, bits=bits)


def to_tiles(bands: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    kinds: dict[bytes, int] = {}
    tables, rows = [], 0
    for band in bands:
        batch, heads, queries, width = band.shape
        rows = rows or min(queries, TILE)
        if queries % rows or width % _TILE_BYTES:
            band = np.pad(band, ((0, 0), (0, 0), (0, -queries % rows), (0, -width % _TILE_BYTES)))
        by_tile = band.reshape(
            batch, heads, -(-queries // rows), rows, -(-width // _TILE_BYTES), -1
        )
        tables.append(_number(by_tile.swapaxes(3, 4), kinds))
    return np.concatenate(tables, axis=2), _stack(kinds, rows)


def common_tiles(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    """The (tiles, bits) of the pairs that both show. Either may be (None, None)."""
    if first[0] is None or second[0] is None:
        return second if first[0] is None else first
    codes = first[0] * len(second[1]) + second[0]
    pairs, tiles = np.unique(codes, return_inverse=True)
    ours, theirs = np.divmod(pairs, len(second[1]))
    kinds: dict[bytes, int] = {}
    numbers = _number(first[1][ours] & second[1][theirs], kinds)
    return numbers[tiles].reshape(codes.shape), _stack(kinds, first[1].shape[1])


def unpack(tiles: np.ndarray, bits: np.ndarray, queries: slice, keys: slice) -> np.ndarray:
    """Booleans (batch or 1, heads or 1, queries, keys) for those spans."""
    query = np.arange(queries.start, queries.stop)
    kinds = tiles[..., keys.start // TILE : -(-keys.stop // TILE)][:, :, query // TILE]
    band = bits[kinds, query[:, None] % TILE]
    band = band.reshape(*kinds.shape[:3], kinds.shape[3] * _TILE_BYTES)
    first = keys.start % TILE
    visible = np.unpackbits(band, axis=-1, bitorder="little").view(bool)
    return visible[..., first : first + keys.stop - keys.start]


def _number(by_tile: np.ndarray, kinds: dict[bytes, int]) -> np.ndarray:
    """The kind of each (rows, bytes) tile. Those not met before join `kinds`."""
    flat = np.ascontiguousarray(by_tile).reshape(*by_tile.shape[:-2], -1)
    words = flat.view(np.int64)
    numbers = np.where(words.any(-1), FULL, EMPTY).astype(np.int64)
    is_partial = (numbers == FULL) & (words != -1).any(-1)
    numbers[is_partial] = [kinds.setdefault(x.tobytes(), len(kinds) + 2) for x in flat[is_partial]]
    return numbers


def _stack(kinds: dict[bytes, int], rows: int) -> np.ndarray:
    size = rows * _TILE_BYTES
    joined = bytearray().join([bytes(size), b"\xff" * size, *kinds])
    return np.frombuffer(joined, np.uint8).reshape(-1, rows, _TILE_BYTES)


def _outline(band: np.ndarray) -> tuple[Any, ...]:
    """Over all heads: where each row's set bits begin and end, the keys seen, and the pairs."""
    rows = np.bitwise_or.reduce(band, axis=1)
    is_set = rows != 0
    first = is_set.argmax(axis=-1, keepdims=True)
    last = rows.shape[-1] - 1 - is_set[..., ::-1].argmax(axis=-1, keepdims=True)
    first_bits, last_bits = (
        np.unpackbits(np.take_along_axis(rows, byte, axis=-1), axis=-1, bitorder="little")
        for byte in (first, last)
    )
    start = 8 * first[..., 0] + first_bits.argmax(axis=-1)
    stop = 8 * last[..., 0] + 8 - last_bits[..., ::-1].argmax(axis=-1)
    seen, pairs = np.bitwise_or.reduce(rows, axis=1), _count_bits(band)
    return start, np.where(last_bits.any(axis=-1), stop, 0), seen, pairs


def _count_bits(band: np.ndarray) -> Any:
    if hasattr(np, "bitwise_count"):  # NumPy 2
        return np.bitwise_count(band).sum(dtype=np.int64)
    return np.count_nonzero(np.unpackbits(band))


def _enclose(outlines: list[tuple[Any, ...]], heads: int, keys: int) -> tuple[Any, ...]:
    """The start, stop and valid keys around a pattern, and whether they say all of it."""
    starts, stops, seen, pairs = zip(*outlines, strict=True)
    start, stop = np.concatenate(starts, axis=1), np.concatenate(stops, axis=1)
    valid = np.unpackbits(np.bitwise_or.reduce(seen), axis=-1, count=keys, bitorder="little")
    # They enclose each row, so they equal it when they hold no more keys than it does.
    valid_before = np.zeros((len(valid), keys + 1), np.int64)
    np.cumsum(valid, axis=1, out=valid_before[:, 1:])
    batch = np.arange(len(valid))[:, None]
    enclosed = (valid_before[batch, stop] - valid_before[batch, start]).sum()
    return start, stop, valid.view(bool), enclosed * heads == sum(pairs)
