"""Stands in for PyTorch's fused CPU kernel, below autograd.

Results have PyTorch's meaning and strides, so either backward pass can follow either forward pass,
and a program compiled for its kernel runs on ours.
"""

import torch
from torch import Tensor

from ..._masks import EVERY_KEY, TOP_LEFT_CAUSAL
from ..._plan import Options, Plan, Source, differentiate_part, make_plan, run_part
from .worth import reason_to_pass_on

_MOST_LSE_ERROR = 2.0**-13  # each weight's relative error; float32 reaches it at an lse of 1,024


def forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor] | str:  # fmt: skip
    plan = _plan(q, k, v, dropout_p, is_causal, attn_mask, scale)
    if isinstance(plan, str):
        return plan
    out, stats = run_part(plan, q, Source(k, v))
    row_max, row_sum = stats.unbind(3)
    lse = _token_major(row_sum, row_sum.dtype)
    torch.log(row_sum, out=lse).add_(row_max).masked_fill_(row_sum == 0, 0)
    wanted = torch.empty_like(q)
    return out if out.stride() == wanted.stride() else wanted.copy_(out), lse


def backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dropout_p: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, ...] | str:  # fmt: skip
    plan = _plan(q, k, v, dropout_p, is_causal, attn_mask, scale)
    if isinstance(plan, str):
        return plan
    if attn_mask is not None and (lse.abs() * torch.finfo(lse.dtype).eps > _MOST_LSE_ERROR).any():
        # A mask such as -1e9 covers a whole row, and rounding has taken its sum out of lse.
        stats = run_part(plan, q, Source(k, v))[1]
    else:
        stats = lse.new_ones((*lse.shape, 2))  # with lse for a maximum, every sum is 1
        stats[..., 0] = lse
    found = differentiate_part(plan, q, Source(k, v), (out, stats), (grad_out, None))
    return tuple(
        x if x.dtype == q.dtype and x.transpose(1, 2).is_contiguous()
        else _token_major(x, q.dtype).copy_(x)
        for x in found[:3]
    )  # fmt: skip


def _plan(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool, bias: Tensor | None,
    scale: float | None,
) -> Plan | str:  # fmt: skip
    if reason := reason_to_pass_on(q, k.shape[2], bias):
        return reason
    if dropout_p or k.shape != v.shape or not q.dtype == k.dtype == v.dtype:
        return "a call that PyTorch refuses"
    if bias is not None and (bias.dtype not in (q.dtype, torch.float32) or bias.ndim not in (2, 4)):
        return "an unusual mask"
    mask = TOP_LEFT_CAUSAL if is_causal else EVERY_KEY
    return make_plan(q, k, v, Options(mask, scale, bias=bias))


def _token_major(like: Tensor, dtype: torch.dtype) -> Tensor:
    batch, heads, tokens, *rest = like.shape
    return like.new_empty((batch, tokens, heads, *rest), dtype=dtype).transpose(1, 2)
