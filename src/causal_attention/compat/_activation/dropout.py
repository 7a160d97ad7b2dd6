"""Dropout that drops the weights which PyTorch's SDPA would, with derivatives of every order."""

from typing import Any

import torch
from torch import Tensor

from ..._masks import visible_within
from ..._masks.tensors import split_dense
from ..._plan import Plan, Source, differentiate_part, run, run_part, run_weights
from ..._torch_internals import is_batched, is_watched


def attend(plan: Plan, q: Tensor, source: Source) -> Tensor:
    # PyTorch's own draw. A pass that we leave to it then drops the weights that we would.
    kept_share: float = 1 - plan.options.dropout
    survives = q.new_empty((*q.shape[:3], plan.keys), dtype=torch.bool).bernoulli_(kept_share)
    plan = plan.with_options(dropout=0.0)
    shown = split_dense(survives, plan.queries, plan.keys)[0]
    kept = plan.with_options(mask=plan.options.mask & shown)
    wide = torch.promote_types(q.dtype, torch.float32)
    out: Tensor = _Dropped.apply(q.to(wide), source.k.to(wide), source.v.to(wide), plan, kept)
    return (out * (1 / kept_share)).to(q.dtype)


class _Dropped(torch.autograd.Function):
    """Attention in which only the weights that `kept` shows reach the values.

    One run of the kernel finds each softmax's total, and another sums the values that are kept.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan, kept: Plan) -> Any:
        stats = run_part(plan, q, Source(k, _no_values(k)))[1]
        out, own_stats = run_part(kept, q, Source(k, v))
        (row_max, row_sum), (own_max, own_sum) = stats.unbind(3), own_stats.unbind(3)
        share = (own_max - row_max).exp() * own_sum / row_sum
        out = out * share.masked_fill(row_sum == 0, 0)[..., None]
        ctx.plans = plan, kept
        ctx.save_for_backward(q, k, v, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, stats), (plan, kept) = ctx.saved_tensors, ctx.plans
        if torch.is_grad_enabled() or is_watched() or is_batched(grad_out):
            return *_by_weights(plan, kept, (q, k, v), grad_out), None, None
        # A score's gradient is weight * (its kept weight's gradient - delta). One run takes
        # each term: a gradient of lse is the way to move delta from the first to the second.
        delta = torch.where(grad_out == 0, 0, grad_out * out).sum(3)
        own = differentiate_part(kept, q, Source(k, v), (out, stats), (grad_out, delta))
        zeros = _no_values(q)
        rest = differentiate_part(
            plan, q, Source(k, _no_values(k)), (zeros, stats), (zeros, -delta)
        )
        return own.q + rest.q, own.k + rest.k, own.v, None, None


def _no_values(like: Tensor) -> Tensor:
    return like.new_zeros((*like.shape[:3], 1))


def _by_weights(
    plan: Plan, kept: Plan, inputs: tuple[Tensor, ...], grad_out: Tensor
) -> tuple[Tensor, ...]:
    """`_Dropped`'s gradients, by calls that autograd can differentiate again."""
    goes_on = torch.is_grad_enabled()
    shown = visible_within(kept.bounds(), slice(0, plan.queries), slice(0, plan.keys))
    with torch.enable_grad():
        # Views, since one tensor may be all three.
        q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs)
        share = torch.where(torch.tensor(shown), run_weights(plan, q, k), 0).sum(3, keepdim=True)
        mean = run(kept, q, Source(k, v))
        # A NaN stays out of the product, where a gradient of 0 would not stop it.
        is_sound = (mean * share).isfinite()
        out = torch.where(is_sound, mean, 0) * torch.where(is_sound, share, 0)
    spoilt = torch.where(is_sound | (grad_out == 0), 0, torch.nan).to(mean.dtype)
    return torch.autograd.grad((out, mean), (q, k, v), (grad_out, spoilt), create_graph=goes_on)
