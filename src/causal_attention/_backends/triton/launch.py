"""Sizes the grids, allocates the workspaces and launches the kernels."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._call import Gradients, Plan, Source
from . import configs, tables
from .arguments import Call, Inputs, describe_call, view
from .backward_kernels import Notes, PerRow, Upstream, differentiate_keys, differentiate_rows
from .configs import Config
from .forward_kernels import Extras, Softmax, attend, merge_splits

_MOST_SPLITS = 64  # the merge holds them all in registers
_LEAST_KEYS_PER_SPLIT = 256  # fewer would not repay the merge's launch
_DECODE_ROWS = 32  # tiles this small wait on memory, and two fit on each processor


def forward(plan: Plan, q: Tensor, source: Source, results: tuple[Any, ...]) -> None:
    (k, v, _), (out, lse, stats) = source, results
    if not q.numel():
        return
    config = configs.choose("forward", q, v, plan)
    call, longest = _prepare(q, source, plan, config)
    inputs, targets = Inputs(view(q), view(k), view(v)), (view(out), Extras(lse, stats))
    slabs, rows = k.shape[0] * k.shape[1], q.shape[2] * config.group
    blocks = slabs * _tiles(rows, config.row_tile)
    splits = _count_splits(q, blocks, longest, config)
    if splits == 1:
        _launch(attend, (blocks,), (inputs, *targets, None), call, config)
        return
    shapes = (config.padded_value_dim,), (), ()
    parts = Softmax(*(_floats(q, slabs * rows, splits, *shape) for shape in shapes))
    _launch(attend, (blocks, splits), (inputs, None, None, parts), call, config)
    _launch(merge_splits, (slabs * rows,), (parts, splits, _MOST_SPLITS, *targets), call, config)


def backward(
    plan: Plan,
    q: Tensor,
    source: Source,
    saved: tuple[Tensor, ...],
    incoming: tuple[Any, ...],
    gradients: Gradients,
) -> None:
    (out, stats), (grad_out, grad_lse) = saved, incoming
    (k, v, _), (grad_q, grad_k, grad_v, grad_sinks, _) = source, gradients
    if not q.numel():
        grad_k.zero_()
        grad_v.zero_()
        return
    inputs = Inputs(view(q), view(k), view(v))
    if grad_lse is not None:
        grad_lse = grad_lse.resolve_neg().contiguous()
    upstream = Upstream(view(out), view(grad_out)), PerRow(stats.contiguous(), grad_lse)

    config = configs.choose("grad_q", q, v, plan)
    slabs, blocks = k.shape[0] * k.shape[1], _tiles(q.shape[2] * config.group, config.row_tile)
    rows = blocks * config.row_tile
    notes = Notes(
        q.new_empty((slabs, rows, config.padded_dim)),
        q.new_empty((slabs, rows, config.padded_value_dim)),
        *_floats(q, 3, slabs, rows),
    )
    call, _ = _prepare(q, source, plan, config)
    arguments = (inputs, *upstream, notes, view(grad_q), grad_sinks)
    _launch(differentiate_rows, (slabs * blocks,), arguments, call, config)

    if k.shape[2]:
        config = configs.choose("grad_kv", q, v, plan)
        call, _ = _prepare(q, source, plan, config, by_keys=True)
        grid = (slabs * _tiles(k.shape[2], config.key_tile),)
        targets = view(grad_k), view(grad_v)
        _launch(differentiate_keys, grid, (inputs, notes, rows, *targets), call, config)


def _prepare(
    q: Tensor, source: Source, plan: Plan, config: Config, by_keys: bool = False
) -> tuple[Call, int]:
    """The kernels' description of the call, and about the most keys that a tile of rows visits."""
    bounds, keys = plan.bounds(), plan.keys
    if isinstance(bounds.start, int):
        call = describe_call(q, source, plan, bounds, None)
        return call, min(call.stop - call.start + call.kept + call.queries, keys)
    on_device, longest = tables.on_device(q, keys, plan, bounds, config, by_keys)
    return describe_call(q, source, plan, bounds, on_device), longest * config.key_tile


def _count_splits(q: Tensor, blocks: int, keys: int, config: Config) -> int:
    """Into how many parts to split each block's keys, so that few blocks still fill the GPU."""
    room = configs.describe(q.device).processors * (2 if config.row_tile <= _DECODE_ROWS else 1)
    return max(1, min(room // blocks, keys // _LEAST_KEYS_PER_SPLIT, _MOST_SPLITS))


def compile_options(config: Config) -> dict[str, Any]:
    # A fused `dots * scale - row_max` would keep the product's rounding error, which overflows the
    # exponential when scores are huge. The kernels fuse by hand where it is safe.
    return {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}


def _launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], call: Call, config: Config
) -> None:
    # The interpreter computes in NumPy, which would warn of every hidden score.
    with np.errstate(all="ignore") if configs.INTERPRETED else contextlib.nullcontext():
        kernel[grid](*arguments, *call, config, **compile_options(config))


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
