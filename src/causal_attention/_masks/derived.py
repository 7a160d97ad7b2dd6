"""Masks made from other masks, for the caches, the adapters and the ring."""

from functools import reduce
from typing import Any

import numpy as np

from .bounds import Bounds, as_arrays, tiles_within, visible_within
from .mask import Mask, build_mask, check_is_mask, lower, with_values
from .pattern import Pattern


def with_padding(mask: Mask, valid: Any) -> Mask:
    return mask if valid is None else build_mask(mask._pattern._replace(valid=valid))


def window_of(mask: Mask) -> tuple[int, int]:
    """The window, or 0, and how many first keys outlast it."""
    pattern = mask._pattern
    return pattern.window, pattern.keep_first if pattern.window else 0


def within_window(mask: Mask, limit: Mask) -> Mask:
    """`mask`, made to see nothing that a cache with the window of `limit` lets go."""
    check_is_mask(mask)
    pattern, (window, kept) = mask._pattern, window_of(limit)
    if pattern.start is not None or pattern.offset is not None or pattern.prefix is not None:
        raise ValueError(
            f"mask is {mask!r}; a cache with a window expects no offset, prefix or bounds. "
            "For a dense mask or a rule, pass causal() & mask"
        )
    if pattern.window and (pattern.window > window or pattern.keep_first > kept):
        raise ValueError(f"mask is {mask!r}; expected it within the cache's {limit!r}")
    if not pattern.window:
        pattern = pattern._replace(window=window, keep_first=kept)
        if kept and pattern.others:  # the first keys count from the padding of any part
            valid = [x.valid for x in with_values(pattern).parts() if x.valid is not None]
            pattern = pattern._replace(valid=reduce(np.logical_and, valid) if valid else None)
    if pattern.keep_first and (pattern.chunk or pattern.documents is not None):
        raise ValueError(
            f"mask is {mask!r}; a cache with keep_first holds the first keys of each row, and "
            "expects no chunk or documents. Use a cache without a window"
        )
    return mask if mask._pattern.window else Mask(pattern)


def first_real_keys(mask: Mask) -> np.ndarray:
    """Where each row's `keep_first` counts from. A row of padding alone gives its length."""
    valid = with_values(mask._pattern).valid
    if valid is None or not valid.size:
        return np.zeros(1, np.int64)
    return np.atleast_1d(np.where(valid.any(-1), valid.argmax(-1), valid.shape[-1]))


def goes_by_position(mask: Mask) -> bool:
    """Whether a query's position alone says what it sees, as `placed` needs."""
    check_is_mask(mask)
    pattern = mask._pattern
    return pattern.offset is None and pattern._replace(chunk=0).is_banded()


def placed(mask: Mask, positions: np.ndarray, first_key: Any, end_key: Any) -> Mask:
    """For queries at `positions` (batch or 1, queries), each kept to its own range of keys."""
    pattern = mask._pattern._replace(positions=positions)
    start, stop, _, kept, *_ = lower(Mask(pattern), positions.shape[1], 0)
    start, stop = (np.clip(bound, first_key, end_key) for bound in (start, stop))
    return Mask(Pattern(keep_first=kept, start=start, stop=stop, positions=positions))


def placed_last(mask: Mask, counts: np.ndarray, lengths: np.ndarray, shape: Any = (1, -1)) -> Mask:
    """For packed queries, which are the last `counts` tokens of sequences of these `lengths`."""
    positions = np.arange(counts.sum()) + (lengths - counts.cumsum()).repeat(counts)
    return placed(mask, positions.reshape(shape), 0, lengths.repeat(counts).reshape(shape))


def within_sequences(mask: Mask, query_edges: Any, key_edges: Any, aligned: bool) -> Mask:
    """Keeps each query to its own packed sequence.

    `aligned` moves a banded mask so that the last query of each sequence stands on its last key.
    """
    return build_mask(
        mask._pattern._replace(query_edges=query_edges, key_edges=key_edges, aligned=int(aligned))
    )


def after_hidden_keys(mask: Mask, queries: int, keys: int, hidden: int) -> Mask:
    """The same visibility, with so many more keys in front that no query sees."""
    bounds = lower(mask, queries, keys)
    if bounds.tiles is not None or bounds.kept:
        visible = visible_within(bounds, slice(0, queries), slice(0, keys))
        return Mask.from_dense(np.pad(visible, [(0, 0)] * 3 + [(hidden, 0)]))
    if isinstance(bounds.start, int) and bounds.start >= 0:
        return Mask(mask._pattern._replace(offset=bounds.position + hidden))
    start, stop, position, _, expiry, *_ = as_arrays(bounds, queries)
    start, stop = (np.clip(bound, 0, keys) + hidden for bound in (start, stop))
    expiry = None if expiry is None else np.pad(expiry, [(0, 0), (hidden, 0)])
    return Mask(Pattern(start=start, stop=stop, positions=position + hidden, expiry=expiry))


def part_of(bounds: Bounds, queries: slice, keys: slice) -> Mask:
    """The same visibility and distances, counted from the first of `queries` and of `keys`."""

    def local(indices: Any, span: slice) -> Any:
        return np.clip(indices - span.start, 0, span.stop - span.start)

    start, stop, position, kept, expiry, tiles, _ = bounds
    kept = int(local(kept, keys))
    if isinstance(start, int):
        offset = position + queries.start - keys.start
        return Mask(Pattern(position - start + 1, kept, offset=offset, ahead=stop - position - 1))
    pattern = Pattern(
        keep_first=kept,
        start=local(start[:, queries], keys),
        stop=local(stop[:, queries], keys),
        positions=position[:, queries] - keys.start,
        expiry=None if expiry is None else local(expiry[:, keys], queries),
    )
    if tiles is not None:
        tiles, bits = tiles_within(bounds, queries, keys)
        pattern = pattern._replace(tiles=tiles, bits=bits)
    return Mask(pattern)


def fingerprint(mask: Mask) -> str:
    """Text that is equal in two processes just when their masks were made alike."""
    import hashlib  # slow to load, and only the ring comes here

    pattern, digest = with_values(mask._pattern), hashlib.blake2b(digest_size=8)
    for value in (value for part in pattern.parts() for value in part[:-1]):
        array = np.asarray(np.nan if value is None else value)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return f"{Mask(pattern)!r} (checksum {digest.hexdigest()})"
