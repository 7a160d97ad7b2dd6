"""Sizes the grids, allocates the workspaces and launches the kernels."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._problem import Problem
from . import plans, tables
from .arguments import Call, Inputs, describe_call, view
from .backward_kernels import Notes, PerRow, Upstream, differentiate_keys, differentiate_rows
from .forward_kernels import Extras, Softmax, attend, merge_splits
from .plans import Plan

_MOST_SPLITS = 64  # the merge holds them all in registers
_LEAST_KEYS_PER_SPLIT = 256  # fewer would not repay the merge's launch
_DECODE_ROWS = 32  # tiles this small wait on memory, and two fit on each processor


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
) -> None:
    if not q.numel():
        return
    plan = plans.choose("forward", q, v, problem)
    call, longest = _prepare(q, k, problem, plan)
    inputs, results = Inputs(view(q), view(k), view(v)), (view(out), Extras(lse, stats))
    slabs, rows = k.shape[0] * k.shape[1], q.shape[2] * plan.group
    blocks = slabs * _tiles(rows, plan.row_tile)
    splits = _count_splits(q, blocks, longest, plan)
    if splits == 1:
        _launch(attend, (blocks,), (inputs, *results, None), call, plan)
        return
    shapes = (plan.padded_value_dim,), (), ()
    parts = Softmax(*(_floats(q, slabs * rows, splits, *shape) for shape in shapes))
    _launch(attend, (blocks, splits), (inputs, None, None, parts), call, plan)
    _launch(merge_splits, (slabs * rows,), (parts, splits, _MOST_SPLITS, *results), call, plan)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    saved: tuple[Tensor, ...],
    incoming: tuple[Any, ...],
    gradients: tuple[Any, ...],
) -> None:
    (out, stats), (grad_out, grad_lse) = saved, incoming
    grad_q, grad_k, grad_v, grad_sinks = gradients
    if not q.numel():
        grad_k.zero_()
        grad_v.zero_()
        return
    inputs = Inputs(view(q), view(k), view(v))
    if grad_lse is not None:
        grad_lse = grad_lse.resolve_neg().contiguous()
    upstream = Upstream(view(out), view(grad_out)), PerRow(stats.contiguous(), grad_lse)

    plan = plans.choose("grad_q", q, v, problem)
    slabs, blocks = k.shape[0] * k.shape[1], _tiles(q.shape[2] * plan.group, plan.row_tile)
    rows = blocks * plan.row_tile
    notes = Notes(
        q.new_empty((slabs, rows, plan.padded_dim)),
        q.new_empty((slabs, rows, plan.padded_value_dim)),
        *_floats(q, 3, slabs, rows),
    )
    call, _ = _prepare(q, k, problem, plan)
    arguments = (inputs, *upstream, notes, view(grad_q), grad_sinks)
    _launch(differentiate_rows, (slabs * blocks,), arguments, call, plan)

    if k.shape[2]:
        plan = plans.choose("grad_kv", q, v, problem)
        call, _ = _prepare(q, k, problem, plan, by_keys=True)
        grid = (slabs * _tiles(k.shape[2], plan.key_tile),)
        targets = view(grad_k), view(grad_v)
        _launch(differentiate_keys, grid, (inputs, notes, rows, *targets), call, plan)


def _prepare(
    q: Tensor, k: Tensor, problem: Problem, plan: Plan, by_keys: bool = False
) -> tuple[Call, int]:
    """The kernels' description of the call, and about the most keys that a tile of rows visits."""
    bounds = problem.bounds(q, k)
    keys = k.shape[2] if problem.storage is None else problem.storage.keys
    if isinstance(bounds.start, int):
        call = describe_call(q, k, problem, bounds, None)
        return call, min(call.stop - call.start + call.kept + call.queries, keys)
    on_device, longest = tables.on_device(q, keys, problem, bounds, plan, by_keys)
    return describe_call(q, k, problem, bounds, on_device), longest * plan.key_tile


def _count_splits(q: Tensor, blocks: int, keys: int, plan: Plan) -> int:
    """Into how many parts to split each block's keys, so that few blocks still fill the GPU."""
    room = plans.describe(q.device).processors * (2 if plan.row_tile <= _DECODE_ROWS else 1)
    return max(1, min(room // blocks, keys // _LEAST_KEYS_PER_SPLIT, _MOST_SPLITS))


def settings(plan: Plan) -> dict[str, Any]:
    # A fused `dots * scale - row_max` would keep the product's rounding error, which overflows the
    # exponential when scores are huge. The kernels fuse by hand where it is safe.
    return {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False}


def _launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], call: Call, plan: Plan
) -> None:
    # The interpreter computes in NumPy, which would warn of every hidden score.
    with np.errstate(all="ignore") if plans.INTERPRETED else contextlib.nullcontext():
        kernel[grid](*arguments, *call, plan, **settings(plan))


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
