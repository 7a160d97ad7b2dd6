"""Lowers a pattern's names (window, chunk, documents...) to the one form that kernels know."""

from typing import Any, NamedTuple

import numpy as np

from .pattern import FAR, OPEN, Pattern
from .sequences import locate_queries


class Bounds(NamedTuple):
    """Query i of batch row b sees key j when

        (start[b, i] <= j or j < kept) and j < stop[b, i] and i < expiry[b, j]

    `position[b, i]` is where the query stands, for ALiBi and dropout. Arrays are int64 with a
    batch axis that may be 1. An integer n in place of an array stands for `i + n`, so that plain
    and windowed calls build nothing. Kernels clip start and stop to the keys that exist.
    """

    start: Any
    stop: Any
    position: Any
    kept: int
    expiry: Any


def lower(pattern: Pattern, queries: int, keys: int) -> Bounds:
    """`pattern` holds NumPy arrays whose shapes fit `queries` and `keys`."""
    offset = keys - queries if pattern.offset is None else pattern.offset
    window, reach = pattern.window or OPEN, pattern.ahead + 1
    if isinstance(offset, int) and pattern.is_banded():
        return Bounds(offset - window + 1, offset + reach, offset, pattern.keep_first, None)

    position = pattern.positions
    if position is None:
        position = np.arange(queries) + _per_row(offset)
    first_key: Any = 0
    if is_packed := pattern.query_edges is not None and queries:
        first_key, end_key, aligned = locate_queries(pattern, queries, keys)
        position = aligned if pattern.aligned else position
    start = position - window + 1 if pattern.window else np.zeros((1, 1), np.int64)
    stop = position + reach
    kept = pattern.keep_first
    expiry = None if pattern.expiry is None else _rows(pattern.expiry)

    if pattern.start is not None:
        _check_within_keys(pattern, keys)
        start, stop = _rows(pattern.start), _rows(pattern.stop)
    if pattern.chunk:
        origin = np.maximum(first_key, _first_valid_key(pattern.valid))
        start = np.maximum(start, position - (position - origin) % pattern.chunk)
    if pattern.documents is not None and queries:
        first, end = _own_document(_rows(pattern.documents), position)
        start, stop = np.maximum(start, first), np.minimum(stop, end)
    if is_packed:
        if not pattern.aligned and np.minimum(stop[-1], keys).max(initial=0) > end_key[-1].max():
            raise ValueError(
                f"the packed sequences end at key {pattern.key_edges[-1]}; "
                "expected them to cover the cached keys too"
            )
        start, stop = np.maximum(start, first_key), np.minimum(stop, end_key)
    if pattern.prefix is not None:
        prefix = _per_row(pattern.prefix)
        stop = np.maximum(stop, prefix)
        if pattern.window:
            # Rows differ in how many keys outlast the window, so the window moves into expiry.
            key = np.arange(keys)
            expiry = np.where(key < np.maximum(prefix, kept), FAR, key + window - _per_row(offset))
            start, kept = np.zeros_like(start), 0
    if pattern.valid is not None:
        expiry = np.where(_rows(pattern.valid), FAR if expiry is None else expiry, 0)

    start, stop, position = (_per_query(x, queries) for x in (start, stop, position))
    return Bounds(start, stop, position, kept, expiry)


def as_arrays(bounds: Bounds, queries: int) -> Bounds:
    """The same bounds with start, stop and position spelled out as (batch or 1, queries)."""
    if not isinstance(bounds.start, int):
        return bounds
    query = np.arange(queries)[None]
    return bounds._replace(
        start=query + bounds.start, stop=query + bounds.stop, position=query + bounds.position
    )


def to_dense(bounds: Bounds, queries: int, keys: int) -> np.ndarray:
    start, stop, _, kept, expiry = as_arrays(bounds, queries)
    key = np.arange(keys)
    visible = ((start[..., None] <= key) | (key < kept)) & (key < stop[..., None])
    if expiry is not None:
        visible = visible & (np.arange(queries)[:, None] < expiry[:, None, :])
    return np.asarray(visible)


def _rows(array: Any) -> np.ndarray:
    return np.atleast_2d(array)


def _per_row(value: Any) -> np.ndarray:
    return np.asarray(value, np.int64).reshape(-1, 1)


def _per_query(array: np.ndarray, queries: int) -> np.ndarray:
    return array if array.shape[1] == queries else np.broadcast_to(array, (len(array), queries))


def _check_within_keys(pattern: Pattern, keys: int) -> None:
    for name, bound in (("start", pattern.start), ("stop", pattern.stop)):
        if np.size(bound) and np.max(bound) > keys:
            raise ValueError(f"{name} reaches {np.max(bound)}; expected at most the {keys} keys")


def _first_valid_key(valid: np.ndarray | None) -> Any:
    return 0 if valid is None or not valid.size else _per_row(valid.argmax(axis=-1))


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
    key, changes = np.arange(keys), documents != np.roll(documents, 1, axis=1)
    starts = np.maximum.accumulate(np.where(changes, key, 0), axis=1)
    ends = np.where(np.roll(changes, -1, axis=1), key + 1, keys)
    ends = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    first, end = (np.take_along_axis(x, np.maximum(position, 0), axis=1) for x in (starts, ends))
    return first, np.where(position < 0, 0, end)
