"""Sorts the tiles of a mask with arrays into empty, full and partial, and keeps that on the device.

A *block* is what one program owns: a tile of rows, or for the gradients of k and v a tile of keys.
Each block gets its longest run of full tiles and a list of its other tiles that are not empty.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._call import Plan
from ..._masks import EMPTY, FULL, TILE, Bounds, Mask
from .arguments import Tables, View
from .configs import Config

_TILES_AT_ONCE = 2**22  # bounds the host memory that sorting takes


class Extremes(NamedTuple):
    """The least and the greatest value in each tile."""

    least: np.ndarray
    most: np.ndarray


class Tiling(NamedTuple):
    row_tile: int
    key_tile: int
    group: int
    by_keys: bool  # blocks are tiles of keys
    all_partial: bool  # a bias may hide any key


class _Uploads(NamedTuple):
    bounds: Bounds
    found: dict[Any, Any]


_uploads: "weakref.WeakKeyDictionary[Mask, _Uploads]" = weakref.WeakKeyDictionary()


def on_device(
    q: Tensor, keys: int, plan: Plan, bounds: Bounds, config: Config, by_keys: bool
) -> tuple[Tables, int]:
    """The tables, made once per mask, and the most tiles that any block visits."""
    uploads = _uploads.get(plan.options.mask)
    if uploads is None or uploads.bounds is not bounds:
        uploads = _uploads[plan.options.mask] = _Uploads(bounds, {})
    # Only the stream that made a copy is sure to find it complete.
    place = torch.cuda.current_stream(q.device) if q.is_cuda else None
    tiling = Tiling(
        config.row_tile, config.key_tile, config.group, by_keys, plan.options.bias is not None
    )
    found = uploads.found
    if (place, tiling) not in found:
        limits, expiry = clip(bounds, q.shape[2], keys)
        if place not in found:
            arrays = limits, expiry, bounds.tiles, bounds.bits
            found[place] = [None if x is None else _upload(x, q) for x in arrays]
        walks, partial_tiles = sort_tiles(limits, expiry, bounds.kept, keys, tiling, bounds.tiles)
        *per_token, kinds, bits = found[place]
        if kinds is not None:
            steps = zip(kinds.stride(), kinds.shape, strict=True)
            kinds = View(kinds, *(stride if length > 1 else 0 for stride, length in steps))
        tensors = (*per_token, _upload(walks, q), _upload(partial_tiles, q), kinds, bits)
        longest = (walks[..., 1::2] - walks[..., ::2]).sum(-1).max(initial=0)
        found[place, tiling] = Tables._make((*tensors, int(len(limits) > 1))), int(longest)
    return found[place, tiling]  # type: ignore[no-any-return]


def clip(bounds: Bounds, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray | None]:
    """`Tables.limits` and `Tables.expiry`, within the tokens that exist and with one batch size."""
    start, stop, position, _, expiry, tiles, _ = bounds
    batch = max(len(array) for array in (start, stop, position, expiry, tiles) if array is not None)
    limits = np.empty((batch, queries, 3), np.int64)
    limits[..., 0], limits[..., 1] = start.clip(0, keys), stop.clip(0, keys)
    limits[..., 2] = position
    if expiry is not None:
        expiry = np.broadcast_to(expiry.clip(0, queries), (batch, keys)).astype(np.int32, order="C")
    return limits, expiry


def sort_tiles(
    limits: np.ndarray,
    expiry: np.ndarray | None,
    kept: int,
    keys: int,
    tiling: Tiling,
    kinds: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`Tables.walks` and `Tables.partial_tiles`."""
    batch, queries, _ = limits.shape
    query, start, stop = (
        _extremes(np.repeat(array, tiling.group, axis=1), tiling.row_tile)
        for array in (np.arange(queries)[None], limits[..., 0], limits[..., 1])
    )
    key = _extremes(np.arange(keys + -keys % tiling.key_tile)[None], tiling.key_tile)
    expires = _extremes(np.full((1, keys), queries) if expiry is None else expiry, tiling.key_tile)
    if kinds is not None:  # all heads walk alike
        some, every = (kinds != EMPTY).any(1), (kinds == FULL).all(1)
    blocks, tiles = query.least.shape[1], key.least.shape[1]
    if tiling.by_keys:
        blocks, tiles = tiles, blocks

    walks = np.zeros((batch * blocks, 4), np.int32)
    lists = [np.zeros(1, np.int32)]  # never empty, so that it has an address
    listed = 1
    step = max(_TILES_AT_ONCE // max(tiles, 1), 1)
    for first in range(0, len(walks) if tiles else 0, step):
        chunk = walks[first : first + step]
        owners = np.divmod(np.arange(first, first + len(chunk)), blocks)
        of_rows = [_select(x, *owners, not tiling.by_keys) for x in (query, start, stop)]
        of_keys = [_select(x, *owners, tiling.by_keys) for x in (key, expires)]
        live, full = _classify(of_rows, of_keys, kept)
        if kinds is not None:
            # A tile of keys lies within one of the mask's, and a tile of rows within two.
            row, column = owners[0][:, None] % len(kinds), of_keys[0].least // TILE
            upper, lower = ((row, x // TILE, column) for x in of_rows[0])
            live &= some[upper] | some[lower]
            full &= every[upper] & every[lower]
        begin, end = _longest_runs(full & (not tiling.all_partial))
        tile = np.arange(tiles)
        partial = live & ((tile < begin[:, None]) | (tile >= end[:, None]))
        counts = partial.sum(1)
        ends = listed + counts.cumsum()
        chunk[:] = np.stack([begin, end, ends - counts, ends], axis=1)
        lists.append(partial.nonzero()[1].astype(np.int32))
        listed = int(ends[-1])
    return walks.reshape(batch, blocks, 4), np.concatenate(lists)


def _extremes(values: np.ndarray, tile: int) -> Extremes:
    edges = np.arange(0, values.shape[1], tile)
    return Extremes(np.minimum.reduceat(values, edges, 1), np.maximum.reduceat(values, edges, 1))


def _select(extremes: Extremes, batch: np.ndarray, block: np.ndarray, own: bool) -> Extremes:
    """For each given block, its `own` tile's values as (blocks, 1), or else (blocks, tiles)."""
    batch = batch % len(extremes.least)
    return Extremes(*(x[batch, block, None] if own else x[batch] for x in extremes))


def _classify(
    of_rows: list[Extremes], of_keys: list[Extremes], kept: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where some query may see some key, and where every query sees every key."""
    (query, start, stop), (key, expiry) = of_rows, of_keys
    live = (start.least <= key.most) | (key.least < kept)
    live &= (key.least < stop.most) & (query.least < expiry.most)
    full = (start.most <= key.least) | (key.most < kept)
    full &= (key.most < stop.least) & (query.most < expiry.least)
    return live, full


def _longest_runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The begin and end of each row's longest run of True."""
    count = np.arange(1, flags.shape[1] + 1, dtype=np.int32)
    run_so_far = count - np.maximum.accumulate(np.where(flags, 0, count), axis=1)
    end = run_so_far.argmax(1) + 1
    return end - run_so_far.max(1), end


def _upload(array: np.ndarray, like: Tensor) -> Tensor:
    """From pinned memory, since any other copy makes the host wait for the stream."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor
