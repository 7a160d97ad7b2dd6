"""Lowers a pattern's names (window, chunk, documents...) to the one form that kernels know."""

import functools
from typing import Any, NamedTuple

import numpy as np

from . import tiles
from .pattern import FAR, OPEN, Pattern
from .sequences import locate_queries


class Bounds(NamedTuple):
    """Query i of batch row b sees key j when

        (start[b, i] <= j or j < kept) and j < stop[b, i] and i < expiry[b, j]

    and, if there are `tiles` (see tiles.py), the pair's bit in that head is set.

    `position[b, i]` is where the query stands, for ALiBi and dropout. Arrays are int64 with a
    batch axis that may be 1. An integer n in place of an array stands for `i + n`, so that plain
    and windowed calls build nothing. Kernels clip start and stop to the keys that exist.
    """

    start: Any
    stop: Any
    position: Any
    kept: int
    expiry: Any
    tiles: Any = None
    bits: Any = None


def lower(pattern: Pattern, queries: int, keys: int) -> Bounds:
    """`pattern` holds NumPy arrays whose shapes fit `queries` and `keys`."""
    first, *rest = pattern.parts()
    bounds = _lower_alone(first, queries, keys)
    for part in rest:
        bounds = _intersect(bounds, _lower_alone(part, queries, keys), queries, keys)
    for part in (first, *rest) if queries and keys else ():
        if part.dense is not None:
            found = _lower_alone(tiles.from_visible(part.dense, queries, keys), queries, keys)
            bounds = _intersect(bounds, found, queries, keys)
    return bounds


def _lower_alone(pattern: Pattern, queries: int, keys: int) -> Bounds:
    offset = keys - queries if pattern.offset is None else pattern.offset
    window, reach = pattern.window or OPEN, pattern.ahead + 1
    if isinstance(offset, int) and pattern.is_banded():
        return Bounds(offset - window + 1, offset + reach, offset, pattern.keep_first, None)

    position = pattern.positions
    if position is None:
        position = np.arange(queries) + _per_row(offset)
    # The keys of each query's row, packed sequence or document.
    first_key, end_key = _per_row(0), _per_row(OPEN)
    if is_packed := pattern.query_edges is not None and queries:
        first_key, end_key, aligned = locate_queries(pattern, queries, keys)
        position = aligned if pattern.aligned else position
    start = position - window + 1 if pattern.window else _per_row(0)
    stop = position + reach
    if pattern.start is not None:
        _check_within_keys(pattern, keys)
        start, stop = _rows(pattern.start), _rows(pattern.stop)
    if is_packed and not pattern.aligned:
        _check_covered(pattern, np.minimum(stop[-1], keys), end_key[-1])
    if pattern.documents is not None and queries:
        first, end = _own_document(_rows(pattern.documents), position)
        first_key, end_key = np.maximum(first_key, first), np.minimum(end_key, end)

    kept, expiry = pattern.keep_first, None if pattern.expiry is None else _rows(pattern.expiry)
    has_parts = is_packed or pattern.documents is not None
    if pattern.chunk or pattern.prefix is not None or kept:
        origin = _first_valid_key(pattern.valid, first_key)
        if pattern.chunk:
            start = np.maximum(start, position - (position - origin) % pattern.chunk)
        lasting = _per_row(kept)
        if pattern.prefix is not None:
            prefix = _per_row(pattern.prefix)
            stop, lasting = np.maximum(stop, origin + prefix), np.maximum(lasting, prefix)
        if not pattern.window and pattern.start is None:
            kept = 0
        elif lasting.any() and (has_parts or origin.any() or pattern.prefix is not None):
            # `kept` is one number for all queries, so expiry says who sees the keys below it.
            lasts = _among_first(origin, lasting, keys)
            kept = int(np.flatnonzero(lasts.any(0)).max(initial=-1)) + 1
            limits = (_per_query(x, queries) for x in (first_key, np.maximum(start, first_key)))
            expiry = np.where(lasts, *(_passed_by(x, keys) for x in limits))
    if has_parts:
        start, stop = np.maximum(start, first_key), np.minimum(stop, end_key)
    if pattern.valid is not None:
        expiry = np.where(_rows(pattern.valid), _per_row(FAR) if expiry is None else expiry, 0)

    start, stop, position = (_per_query(x, queries) for x in (start, stop, position))
    return Bounds(start, stop, position, kept, expiry, pattern.tiles, pattern.bits)


def _intersect(first: Bounds, second: Bounds, queries: int, keys: int) -> Bounds:
    """The pairs that both show, at the positions of the first."""
    are_banded = isinstance(first.start, int) and isinstance(second.start, int)
    if are_banded and (first.position, first.kept) == (second.position, second.kept):
        return first._replace(
            start=max(first.start, second.start), stop=min(first.stop, second.stop)
        )
    first, second = as_arrays(first, queries), as_arrays(second, queries)
    kept, start = first.kept, np.maximum(first.start, second.start)
    expiries = [x.expiry for x in (first, second) if x.expiry is not None]
    if second.start.max(initial=0) <= second.kept:  # its start hides nothing
        start = first.start
    elif first.start.max(initial=0) <= first.kept:
        kept, start = second.kept, second.start
    elif first.kept != second.kept:
        # That leaves three ranges of keys, and bounds say two. Only a window keeps first keys,
        # and its start never falls, so expiry can stand in for it.
        other, window = sorted((first, second), key=lambda bounds: bounds.kept)
        kept, start = other.kept, other.start
        expiries.append(
            np.where(np.arange(keys) < window.kept, FAR, _passed_by(window.start, keys))
        )
    expiry = functools.reduce(np.minimum, expiries) if expiries else None
    stop, pairs = np.minimum(first.stop, second.stop), tiles.common_tiles(first[5:], second[5:])
    return Bounds(start, stop, first.position, kept, expiry, *pairs)


def as_arrays(bounds: Bounds, queries: int) -> Bounds:
    """The same bounds with start, stop and position spelled out as (batch or 1, queries)."""
    if not isinstance(bounds.start, int):
        return bounds
    query = np.arange(queries, dtype=np.int64)[None]
    return bounds._replace(
        start=query + bounds.start, stop=query + bounds.stop, position=query + bounds.position
    )


def visible_within(bounds: Bounds, queries: slice, keys: slice) -> np.ndarray:
    """Booleans (batch or 1, heads or 1, queries, keys) for those spans."""
    start, stop, _, kept, expiry, table, bits = as_arrays(bounds, queries.stop)
    start, stop = (bound[:, None, queries, None] for bound in (start, stop))
    query, key = (np.arange(x.start, x.stop, dtype=np.int64) for x in (queries, keys))
    visible = ((start <= key) | (key < kept)) & (key < stop)
    if expiry is not None:
        visible = visible & (query[:, None] < expiry[:, None, None, keys])
    if table is not None:
        visible = visible & tiles.unpack(table, bits, queries, keys)
    return np.asarray(visible)


def tiles_within(bounds: Bounds, queries: slice, keys: slice) -> tuple[np.ndarray, np.ndarray]:
    """(tiles, bits) that count from the start of those spans, neither of them empty."""
    first, width = queries.start, visible_within(bounds, slice(0, 1), keys).size
    return tiles.join(
        tiles.lower_band(visible_within(bounds, slice(first + band.start, first + band.stop), keys))
        for band in tiles.spans_of_bands(queries.stop - first, width)
    )[2:4]


def _rows(array: Any) -> np.ndarray:
    # On Windows, NumPy 1 would give an int 32 bits.
    return _per_row(array) if isinstance(array, int) else np.atleast_2d(array)


def _per_row(value: Any) -> np.ndarray:
    return np.asarray(value, np.int64).reshape(-1, 1)


def _per_query(array: np.ndarray, queries: int) -> np.ndarray:
    return array if array.shape[1] == queries else np.broadcast_to(array, (len(array), queries))


def _check_within_keys(pattern: Pattern, keys: int) -> None:
    for name, bound in (("start", pattern.start), ("stop", pattern.stop)):
        if np.size(bound) and np.max(bound) > keys:
            raise ValueError(f"{name} reaches {np.max(bound)}; expected at most the {keys} keys")


def _check_covered(pattern: Pattern, stop: np.ndarray, end_key: np.ndarray) -> None:
    if stop.max(initial=0) > end_key.max():
        raise ValueError(
            f"the packed sequences end at key {pattern.key_edges[-1]}; "
            "expected them to cover the cached keys too"
        )


def _first_valid_key(valid: np.ndarray | None, first_key: np.ndarray) -> np.ndarray:
    """The first from each `first_key` on. Any key will do where there is none."""
    if valid is None or not valid.size:
        return first_key
    if not first_key.any():
        return _per_row(valid.argmax(axis=-1))
    keys = valid.shape[-1]
    following = np.where(_rows(valid), np.arange(keys, dtype=np.int64), keys)
    following = np.minimum.accumulate(following[:, ::-1], axis=1)[:, ::-1]
    return np.take_along_axis(following, np.minimum(first_key, keys - 1), axis=1)


def _among_first(origin: np.ndarray, count: np.ndarray, keys: int) -> np.ndarray:
    """Booleans (batch or 1, keys): the `count` keys from each `origin` on."""
    latest = np.full((len(origin), keys + 1), -OPEN, np.int64)
    np.put_along_axis(latest, np.minimum(origin, keys), origin, axis=1)
    return np.asarray(np.arange(keys) < np.maximum.accumulate(latest[:, :keys], axis=1) + count)


def _passed_by(start: np.ndarray, keys: int) -> np.ndarray:
    """For each key, the first query whose `start`, which never falls, lies past it."""
    found = [np.searchsorted(row, np.arange(keys), side="right") for row in start]
    return np.array(found, np.int64).reshape(len(start), keys)


def _own_document(documents: np.ndarray, position: np.ndarray) -> tuple[Any, Any]:
    """Where the run of equal ids that each query stands in begins and ends."""
    keys = documents.shape[1]
    if position.size and position.max() >= keys:
        raise ValueError(
            f"offset puts a query at position {position.max()}, where documents has no id; "
            f"expected positions below the {keys} keys"
        )
    if not keys:
        return 0, 0
    key, changes = np.arange(keys, dtype=np.int64), documents != np.roll(documents, 1, axis=1)
    starts = np.maximum.accumulate(np.where(changes, key, 0), axis=1)
    ends = np.where(np.roll(changes, -1, axis=1), key + 1, keys)
    ends = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    first, end = (np.take_along_axis(x, np.maximum(position, 0), axis=1) for x in (starts, ends))
    return first, np.where(position < 0, 0, end)
