"""Lowers a pattern's names (window, chunk, documents...) to the one form that kernels know.

The same steps run on NumPy's arrays and in a traced graph; `ns` says which.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from . import tiles
from .namespace import NUMPY, Namespace
from .pattern import Pattern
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


def lower(pattern: Pattern, queries: int, keys: int, ns: Namespace = NUMPY) -> Bounds:
    """`pattern` holds arrays of `ns` whose shapes fit. Only NumPy's may include `dense`."""
    first, *rest = pattern.parts()
    bounds = _lower_alone(first, queries, keys, ns)
    for part in rest:
        bounds = _intersect(bounds, _lower_alone(part, queries, keys, ns), queries, keys, ns)
    for part in (first, *rest) if queries and keys else ():
        if part.dense is not None:
            found = _lower_alone(tiles.from_visible(part.dense, queries, keys), queries, keys, ns)
            bounds = _intersect(bounds, found, queries, keys, ns)
    return bounds


def _lower_alone(pattern: Pattern, queries: int, keys: int, ns: Namespace) -> Bounds:
    offset = keys - queries if pattern.offset is None else pattern.offset
    window, reach = pattern.window or 2 * ns.far, pattern.ahead + 1
    if isinstance(offset, int) and pattern.is_banded():
        return Bounds(offset - window + 1, offset + reach, offset, pattern.keep_first, None)

    xp, position = ns.xp, pattern.positions
    if position is None:
        position = _indices(queries, ns) + _per_row(offset, ns)
    # The keys of each query's row, packed sequence or document.
    first_key, end_key = _per_row(0, ns), _per_row(2 * ns.far, ns)
    if is_packed := pattern.query_edges is not None and queries:
        first_key, end_key, aligned = locate_queries(pattern, queries, keys)
        position = aligned if pattern.aligned else position
    start = position - window + 1 if pattern.window else _per_row(0, ns)
    stop = position + reach
    if pattern.start is not None:
        start, stop = (_within_keys(pattern, name, keys, ns) for name in ("start", "stop"))
    if is_packed and not pattern.aligned:
        _check_covered(pattern, np.minimum(stop[-1], keys), end_key[-1])
    if pattern.documents is not None and queries:
        first, end = _own_document(_rows(pattern.documents, ns), position, ns)
        first_key, end_key = xp.maximum(first_key, first), xp.minimum(end_key, end)

    kept = pattern.keep_first
    expiry = None if pattern.expiry is None else _rows(pattern.expiry, ns)
    has_parts = is_packed or pattern.documents is not None
    if pattern.chunk or pattern.prefix is not None or kept:
        origin = _first_valid_key(pattern.valid, first_key, ns)
        if pattern.chunk:
            start = xp.maximum(start, position - (position - origin) % pattern.chunk)
        lasting = _per_row(kept, ns)
        if pattern.prefix is not None:
            prefix = _per_row(pattern.prefix, ns)
            stop, lasting = xp.maximum(stop, origin + prefix), xp.maximum(lasting, prefix)
        is_moved = pattern.valid is not None and _may_have_any(origin, ns)
        if not pattern.window and pattern.start is None:
            kept = 0
        elif _may_have_any(lasting, ns) and (has_parts or is_moved or pattern.prefix is not None):
            # `kept` is one number for all queries, so expiry says who sees the keys below it.
            lasts = _among_first(origin, lasting, keys, ns)
            kept = (
                int(np.flatnonzero(lasts.any(0)).max(initial=-1)) + 1 if ns.has_values else ns.far
            )
            limits = (_per_query(x, queries, ns) for x in (first_key, xp.maximum(start, first_key)))
            expiry = xp.where(lasts, *(_passed_by(x, keys, ns) for x in limits))
    if has_parts:
        start, stop = xp.maximum(start, first_key), xp.minimum(stop, end_key)
    if pattern.valid is not None:
        expiry = _per_row(ns.far, ns) if expiry is None else expiry
        expiry = xp.where(_rows(pattern.valid, ns), expiry, 0)

    start, stop, position = (_per_query(x, queries, ns) for x in (start, stop, position))
    return Bounds(start, stop, position, kept, expiry, pattern.tiles, pattern.bits)


def _intersect(first: Bounds, second: Bounds, queries: int, keys: int, ns: Namespace) -> Bounds:
    """The pairs that both show, at the positions of the first."""
    are_banded = isinstance(first.start, int) and isinstance(second.start, int)
    if are_banded and (first.position, first.kept) == (second.position, second.kept):
        return first._replace(
            start=max(first.start, second.start), stop=min(first.stop, second.stop)
        )
    xp, first, second = ns.xp, as_arrays(first, queries, ns), as_arrays(second, queries, ns)
    kept, start = first.kept, xp.maximum(first.start, second.start)
    expiries = [x.expiry for x in (first, second) if x.expiry is not None]
    if not _may_have_any(second.start > second.kept, ns):  # its start hides nothing
        start = first.start
    elif not _may_have_any(first.start > first.kept, ns):
        kept, start = second.kept, second.start
    elif first.kept != second.kept:
        # That leaves three ranges of keys, and bounds say two. Only a window keeps first keys,
        # and its start never falls, so expiry can stand in for it.
        other, window = sorted((first, second), key=lambda bounds: bounds.kept)
        kept, start = other.kept, other.start
        is_kept = _indices(keys, ns) < window.kept
        expiries.append(xp.where(is_kept, ns.far, _passed_by(window.start, keys, ns)))
    expiry = functools.reduce(xp.minimum, expiries) if expiries else None
    pairs = tiles.common_tiles(first[5:], second[5:], ns)
    return Bounds(start, xp.minimum(first.stop, second.stop), first.position, kept, expiry, *pairs)


def as_arrays(bounds: Bounds, queries: int, ns: Namespace = NUMPY) -> Bounds:
    """The same bounds with start, stop and position spelled out as (batch or 1, queries)."""
    if not isinstance(bounds.start, int):
        return bounds
    query = _indices(queries, ns)
    return bounds._replace(
        start=query + bounds.start, stop=query + bounds.stop, position=query + bounds.position
    )


def visible_within(bounds: Bounds, queries: slice, keys: slice) -> np.ndarray:
    """Booleans (batch or 1, heads or 1, queries, keys) for those spans."""
    query = np.arange(queries.start, queries.stop, dtype=np.int64)
    return np.asarray(visible_to(as_arrays(bounds, queries.stop), query, keys, np))


def visible_to(bounds: Bounds, query: Array, keys: slice, xp: Any) -> Array:
    """The same for the queries of these indices, from bounds that are spelled out in `xp`."""
    start, stop, _, kept, expiry, table, bits = bounds
    start, stop = (bound[:, query][:, None, :, None] for bound in (start, stop))
    key = xp.arange(keys.start, keys.stop, dtype=query.dtype)[None, None, None]
    visible = ((start <= key) | (key < kept)) & (key < stop)
    if expiry is not None:
        visible = visible & (query[None, None, :, None] < expiry[:, None, None, keys])
    if table is not None:
        visible = visible & tiles.unpack(table, bits, query, keys, xp)
    return visible


def tiles_within(bounds: Bounds, queries: slice, keys: slice) -> tuple[np.ndarray, np.ndarray]:
    """(tiles, bits) that count from the start of those spans, neither of them empty."""
    first, width = queries.start, visible_within(bounds, slice(0, 1), keys).size
    return tiles.join(
        tiles.lower_band(visible_within(bounds, slice(first + band.start, first + band.stop), keys))
        for band in tiles.spans_of_bands(queries.stop - first, width)
    )[2:4]


def _indices(count: int, ns: Namespace) -> Array:
    return ns.xp.arange(count, dtype=ns.integer)[None]


def _rows(array: Any, ns: Namespace) -> Array:
    # On Windows, NumPy 1 would give an int 32 bits.
    return _per_row(array, ns) if isinstance(array, int) else ns.xp.atleast_2d(array)


def _per_row(value: Any, ns: Namespace) -> Array:
    return ns.xp.asarray(value, ns.integer).reshape(-1, 1)


def _per_query(array: Array, queries: int, ns: Namespace) -> Array:
    rows, length = array.shape
    return array if length == queries else ns.xp.broadcast_to(array, (rows, queries))


def _may_have_any(array: Array, ns: Namespace) -> bool:
    return not ns.has_values or bool(array.any())


def _within_keys(pattern: Pattern, name: str, keys: int, ns: Namespace) -> Array:
    bound = _rows(getattr(pattern, name), ns)
    most = bound.max(initial=0)
    ns.require(most <= keys, f"{name} reaches {{}}; expected at most the {keys} keys", most)
    return bound


def _check_covered(pattern: Pattern, stop: np.ndarray, end_key: np.ndarray) -> None:
    if stop.max(initial=0) > end_key.max():
        raise ValueError(
            f"the packed sequences end at key {pattern.key_edges[-1]}; "
            "expected them to cover the cached keys too"
        )


def _first_valid_key(valid: Array | None, first_key: Array, ns: Namespace) -> Array:
    """The first from each `first_key` on. Any key will do where there is none."""
    if valid is None or not valid.size:
        return first_key
    if not _may_have_any(first_key, ns):
        return _per_row(valid.argmax(axis=-1), ns)
    xp, keys = ns.xp, valid.shape[-1]
    following = _least_from_here(xp.where(_rows(valid, ns), _indices(keys, ns), keys), ns)
    return xp.take_along_axis(following, xp.minimum(first_key, keys - 1), axis=1)


def _least_from_here(rows: Array, ns: Namespace) -> Array:
    return -ns.running_max(-rows[:, ::-1])[:, ::-1]


def _at_each_key(indices: Array, keys: int, ns: Namespace) -> Array:
    """How many of a row's indices each key has. Those below 0 count for the first."""
    return ns.counts(indices.clip(0, keys), keys + 1)[:, :keys]


def _among_first(origin: Array, count: Array, keys: int, ns: Namespace) -> Array:
    """Booleans (batch or 1, keys): the `count` keys from each `origin` on."""
    key = _indices(keys, ns)
    latest = ns.running_max(ns.xp.where(_at_each_key(origin, keys, ns) > 0, key, -2 * ns.far))
    return key < latest + count


def _passed_by(start: Array, keys: int, ns: Namespace) -> Array:
    """For each key, the first query whose `start`, which never falls, lies past it."""
    return _at_each_key(start, keys, ns).cumsum(1)


def _own_document(documents: Array, position: Array, ns: Namespace) -> tuple[Any, Any]:
    """Where the run of equal ids that each query stands in begins and ends."""
    xp, keys, last = ns.xp, documents.shape[1], position.max(initial=-1)
    message = "offset puts a query at position {}, where documents has no id; "
    ns.require(last < keys, message + f"expected positions below the {keys} keys", last)
    if not keys:
        return 0, 0
    key, changes = _indices(keys, ns), documents != xp.roll(documents, 1, axis=1)
    starts = ns.running_max(xp.where(changes, key, 0))
    ends = _least_from_here(xp.where(xp.roll(changes, -1, axis=1), key + 1, keys), ns)
    first, end = (xp.take_along_axis(x, position.clip(0, keys - 1), axis=1) for x in (starts, ends))
    return first, xp.where(position < 0, 0, end)
