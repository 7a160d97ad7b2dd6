"""The calls of SDPA that PyTorch runs step by step: dropout, other than four axes, a narrower V.

There it has derivatives of every order, so a program may count on those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._masks import visible_within
from ..._masks.tensors import split_dense, without_repeats
from ..._plan import Plan, Source, differentiate_part, run, run_part, run_weights
from ..._torch_internals import (
    in_forward_mode,
    is_batched,
    is_watched,
    may_be_recomputed,
    tree_map_only,
)
from .. import _sdpa
from .worth import STEPS, is_worth_it

_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))


def attend(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, dropout_mask: Tensor | None = None, **keywords: Any,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    # Sizes under a tracer are symbols, and comparing them would narrow what its graph takes.
    if is_watched() or not _ORDINARY.issuperset(map(type, (q, k, v, attn_mask))):
        return None
    if not q.is_cpu or q.is_nested or k.is_nested or v.is_nested:
        return None
    if q.ndim < 2 or k.ndim < 2 or not is_worth_it(q.numel(), q.shape[-2], k.shape[-2], STEPS):
        return None
    # Despite its name, the switch is the CPU's too: `sdpa_kernel(MATH)` asks for the steps.
    if not torch.backends.cuda.flash_sdp_enabled() or in_forward_mode() or dropout_mask is not None:
        return None
    if attn_mask is not None and (
        is_causal or attn_mask.requires_grad or attn_mask.dtype != q.dtype
    ):
        return None
    # Both runs of a checkpoint must save alike, though `deactivate` came between them.
    if may_be_recomputed():
        return None
    # Where V alone has an axis, PyTorch drops the same weights all along it.
    if dropout_p and (dropout_p == 1 or k.shape[:-2] != v.shape[:-2]):
        return None
    weights = q.new_empty(0).as_subclass(_Weights)

    def serve(plan: Plan, q: Tensor, source: Source) -> Tensor:
        k, v, _ = source
        # PyTorch's result is contiguous, and the caller may write to it or to the mask.
        if plan.options.bias is not None and torch.is_grad_enabled():
            plan = plan.with_options(bias=without_repeats(plan.options.bias).clone())
        if not dropout_p:
            weights.build = lambda: run_weights(plan, q, k).reshape(shape)
            out: Tensor = run(plan, q, source)
            return (
                out.clone(memory_format=torch.contiguous_format)
                if out.requires_grad
                else out.contiguous()
            )
        # PyTorch's own draw. A pass that we leave to it then drops the weights that we would.
        survives = q.new_empty((*q.shape[:3], plan.keys), dtype=torch.bool).bernoulli_(
            1 - dropout_p
        )
        plan, gain = plan.with_options(dropout=0.0), 1 / (1 - dropout_p)
        shown = split_dense(survives, plan.queries, plan.keys)[0]
        kept = plan.with_options(mask=plan.options.mask & shown)
        weights.build = lambda: (run_weights(plan, q, k) * survives * gain).reshape(shape)
        wide = torch.promote_types(q.dtype, torch.float32)
        out = _Dropped.apply(q.to(wide), k.to(wide), v.to(wide), plan, kept)
        return (out * gain).to(q.dtype).contiguous()

    out = _sdpa.attend(serve, q, k, v, attn_mask, dropout_p, is_causal, **keywords)
    shape = (*out.shape[:-1], k.shape[-2])
    return out, weights


class _Weights(Tensor):
    """The operator's second result. SDPA throws it away, so it is built only when used."""

    build: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.build(), (args, kwargs or {}))
        return function(*args, **kwargs)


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
