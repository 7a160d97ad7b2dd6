"""The two passes as PyTorch operators, for `torch.compile` and `torch.export`.

A traced function crosses as its steps and its captured things, with numbers as tensors.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._masks import EVERY_KEY, BlockTables, from_blocks
from . import passes
from .tracing import Trace, read_steps


def _index(table: Any, *indices: Tensor) -> Any:
    """Arrays of indices broadcast only if they come together, so the first wait for the last."""
    table, *earlier = table if isinstance(table, tuple) else (table,)
    indices = (*earlier, *indices)
    return table[indices] if len(indices) == table.ndim else (table, *indices)


_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] captured, str score_mod, Tensor[] mask_captured, "
    "str mask_mod, Tensor[] block_tables, int[] block_size, float? scale"
)
# The steps that PyTorch has no function for.
_REPLAYED = {
    "index": _index,
    "trunc_divide": lambda input, other: torch.div(input, other, rounding_mode="trunc"),
    "gelu_tanh": lambda input: functional.gelu(input, approximate="tanh"),
}


def attend(q: Tensor, k: Tensor, v: Tensor, traces: Any, tables: Any, scale: Any) -> Any:
    """(out, lse, stats). `traces` are score_mod's and mask_mod's, and either may be None."""
    crossing: list[Any] = []
    for traced in traces:
        captured = [] if traced is None else [_as_tensor(x) for x in traced.captured]
        crossing += [captured, "" if traced is None else traced.steps]
    blocks = ([], []) if tables is None else (list(tables.tables), list(tables.size))
    return _forward(q, k, v, *crossing, *blocks, scale)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    dtype = torch.float64 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else dtype)


def _replay(traced: Trace, *indices: Tensor) -> Any:
    """Calls a traced mask_mod again, on indices that broadcast."""
    results: list[Any] = []
    found: Any
    function: Any
    for name, dtype, numbers, keywords in read_steps(traced.steps):
        if name in ("none", "input", "tensor", "number"):
            found = numbers and (indices if name == "input" else traced.captured)[numbers[0]]
            if name == "number":
                found = found.item()  # it takes the type of the tensor that it meets
        elif name == "cast":
            found = torch.as_tensor(results[numbers[0]], dtype=dtype)
        else:
            function = _REPLAYED.get(name) or getattr(torch, name, None) or vars(functional)[name]
            named = {keyword: results[x] for keyword, x in keywords.items()}
            found = function(*(results[x] for x in numbers), **named)
        results.append(None if name == "none" else found)
    return results[-1]


def _job(q: Tensor, k: Tensor, _: Tensor, *operands: Any) -> passes.Job:
    captured, score_mod, mask_captured, mask_mod, tables, size, scale = operands
    mask = EVERY_KEY
    if mask_mod:
        rule = functools.partial(_replay, Trace(mask_mod, mask_captured))
        blocks = BlockTables(tables, size, rule, broadcasts=True)
        mask = from_blocks(blocks, (*q.shape[:3], k.shape[2]))
    return passes.Job(mask, scale, Trace(score_mod, captured) if score_mod else None)


@torch.library.custom_op(
    "causal_attention::flex_forward",
    mutates_args=(),
    schema=f"({_OPERANDS}) -> (Tensor, Tensor, Tensor)",
)
def _forward(*operands: Any) -> Any:
    return tuple(x.contiguous() for x in passes.forward(_job(*operands), *operands[:3]))


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    lse = q.new_empty(q.shape[:3], dtype=passes.sum_type(q))
    return q.new_empty((*q.shape[:3], v.shape[3])), lse, lse.new_empty((*lse.shape, 2))


@torch.library.custom_op(
    "causal_attention::flex_backward",
    mutates_args=(),
    schema=f"(Tensor[] saved, Tensor[] incoming, bool[] learned, {_OPERANDS}) -> Tensor[]",
)
def _backward(saved: Any, incoming: Any, learned: list[bool], *operands: Any) -> list[Tensor]:
    found = passes.backward(_job(*operands), operands[:3], tuple(saved), incoming, learned)
    return [x.contiguous() for x in found]


@_backward.register_fake
def _(saved: Any, incoming: Any, learned: list[bool], *operands: Any) -> list[Tensor]:
    captured = [x for x, is_learned in zip(operands[3], learned, strict=True) if is_learned]
    return [x.new_empty(x.shape) for x in (*operands[:3], *captured)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    q, k, v, captured, score_mod, mask_captured, mask_mod, tables, *rest = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(output[0], output[2], q, k, v, *captured, *mask_captured, *tables)
    ctx.counts, ctx.rest = (len(captured), len(mask_captured)), (score_mod, mask_mod, *rest)
    ctx.learned = [x.requires_grad for x in captured]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> Any:
    out, stats, q, k, v, *lists = ctx.saved_tensors
    (first, second), (score_mod, mask_mod, *rest) = ctx.counts, ctx.rest
    captured, mask_captured, tables = lists[:first], lists[first:][:second], lists[first + second :]
    operands = q, k, v, captured, score_mod, mask_captured, mask_mod, tables, *rest
    grad_q, grad_k, grad_v, *found = _backward(
        [out, stats], [grad_out, grad_lse], ctx.learned, *operands
    )
    grads = [found.pop(0) if x else None for x in ctx.learned]
    unused: Any = None, [None] * second, None, [None] * len(tables), None if tables else [], None
    return grad_q, grad_k, grad_v, grads, *unused


_forward.register_autograd(_differentiate, setup_context=_save)
