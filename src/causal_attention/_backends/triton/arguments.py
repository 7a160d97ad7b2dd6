"""The values that the kernels take. Triton compiles a field that is None out of the kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import Plan, Source
from ..._masks import Bounds
from ..._masks.tensors import without_repeats


class View(NamedTuple):
    """A 4-D tensor and its strides."""

    data: Any
    batch: int
    head: int
    token: int
    column: int


class Inputs(NamedTuple):
    q: View
    k: View
    v: View


class Tables(NamedTuple):
    """A mask with arrays, on the device. Its batch axis may have length 1."""

    limits: Any  # int64 (batch, queries, 3): start, stop and position
    expiry: Any  # int32 (batch, keys), or None
    walks: Any  # int32 (batch, blocks, 4): a range of full tiles and a range in `partial_tiles`
    partial_tiles: Any  # int32
    kinds: Any  # a View of the mask's own table of tiles, or None
    bits: Any
    batch_step: int  # 0 where all batch rows share the mask, else 1


class Settings(NamedTuple):
    kv_heads: int
    scale: float
    softcap: Any
    alibi: Any  # a View of (batch, heads, 1, 1), as is sinks
    sinks: Any
    bias: Any  # a View of (batch, heads, queries, keys)
    drop_below: Any  # a 24-bit draw
    tables: Any  # None for plain and windowed masks
    survivor_scale: float  # last: Triton 3.6 loses the type of a tuple that ends its parent


class Call(NamedTuple):
    """One call's `Bounds`, `Placement` and options.

    Kernels take the fields one by one and put them together again. Triton specialises on every
    integer inside a tuple, and would compile anew as these change from step to step.
    """

    settings: Settings
    queries: Any
    keys: Any
    start: Any  # these three are added to the query's index, unless there are tables
    stop: Any
    position: Any
    kept: Any  # keys that stay visible before start
    gap_start: Any  # a cache has let go of `gap` keys from this one on
    gap: Any
    seed: Any


UNSPECIALISED = Call._fields[1:]


def view(tensor: Tensor) -> View:
    tensor = tensor.resolve_neg()
    return View(tensor, *tensor.stride())


def _narrowed(values: Tensor) -> Tensor:
    """The kernels add in float32, where a finite bias must stay finite or it would hide its key."""
    if values.dtype != torch.float64:
        return values
    values, largest = without_repeats(values), torch.finfo(torch.float32).max
    return values.where(values.isinf(), values.clamp(-largest, largest)).float()


def describe_call(
    q: Tensor, source: Source, plan: Plan, bounds: Bounds, tables: Tables | None
) -> Call:
    batch, heads, queries, _ = q.shape
    k, _, placement = source
    keys, gap_start, gap = (k.shape[2], 0, 0) if placement is None else placement[:3]

    def per_head(values: Tensor | None) -> View | None:
        return (
            None
            if values is None
            else view(_narrowed(values)[..., None, None].expand(batch, heads, 1, 1))
        )

    settings = Settings(
        kv_heads=k.shape[1],
        scale=plan.options.scale,
        softcap=plan.options.softcap or None,
        alibi=per_head(plan.options.alibi),
        sinks=per_head(plan.options.sinks),
        bias=None
        if plan.options.bias is None
        else view(_narrowed(plan.options.bias).expand(*q.shape[:3], keys)),
        drop_below=int(plan.options.dropout * 2**24) if plan.options.dropout else None,
        survivor_scale=1 / (1 - plan.options.dropout),
        tables=tables,
    )
    start = stop = position = 0
    if tables is None:
        # Clipped so that they fit in 32 bits and still mean the same for every query.
        start, stop = (min(max(bound, -queries), keys) for bound in bounds[:2])
        position = bounds.position
    seed = plan.options.seed if plan.options.dropout else 0
    kept = min(bounds.kept, keys)
    return Call(
        settings, queries, keys, start, stop, position, kept, min(gap_start, keys), gap, seed
    )
