"""Lowers a pattern's names (window, chunk, documents...) to the one form that kernels know."""

from typing import Any, NamedTuple

import numpy as np

FAR = 2**60  # beyond any index, yet a few of them add up within 64 bits


class Pattern(NamedTuple):
    """What a `Mask` was asked for. A size of 0 and an array of None mean "not given"."""

    window: int = 0
    keep_first: int = 0
    chunk: int = 0
    offset: Any = None  # an integer, () or (batch,)
    prefix: Any = None  # an integer, () or (batch,)
    documents: Any = None  # (keys,) or (batch, keys), as are valid and expiry
    valid: Any = None
    expiry: Any = None
    start: Any = None  # (), (queries,) or (batch, queries); with stop, replaces causality
    stop: Any = None
    positions: Any = None  # (batch, queries); replaces `i + offset` for packed sequences


SIZES = 3  # the fields of a Pattern before its first array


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
    window = pattern.window or 2 * FAR
    if isinstance(offset, int) and not pattern.chunk and all(x is None for x in pattern[4:]):
        return Bounds(offset - window + 1, offset + 1, offset, pattern.keep_first, None)

    position = pattern.positions
    if position is None:
        position = np.arange(queries) + _per_row(offset)
    start = position - window + 1 if pattern.window else np.zeros((1, 1), np.int64)
    stop = position + 1
    kept = pattern.keep_first
    expiry = None if pattern.expiry is None else _rows(pattern.expiry)

    if pattern.start is not None:
        _check_within_keys(pattern, keys)
        start, stop = _rows(pattern.start), _rows(pattern.stop)
    if pattern.chunk:
        origin = _first_valid_key(pattern.valid)
        start = np.maximum(start, position - (position - origin) % pattern.chunk)
    if pattern.documents is not None and queries:
        start = np.maximum(start, _document_starts(_rows(pattern.documents), position))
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


def _document_starts(documents: np.ndarray, position: np.ndarray) -> Any:
    """The first key of the run of equal ids that each query stands in."""
    keys = documents.shape[1]
    if position.size and position.max() >= keys:
        raise ValueError(
            f"offset puts a query at position {position.max()}, where documents has no id; "
            f"expected positions below the {keys} keys"
        )
    if not keys:
        return 0
    first_of_run = np.zeros(documents.shape, np.int64)
    first_of_run[:, 1:] = np.where(documents[:, 1:] != documents[:, :-1], np.arange(1, keys), 0)
    starts = np.maximum.accumulate(first_of_run, axis=1)
    return np.take_along_axis(starts, np.maximum(position, 0), axis=1)
