"""The calls of SDPA that PyTorch runs step by step: dropout, other than four axes, a narrower V.

There it has derivatives of every order, so a program may count on those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._masks import visible_within
from ..._plan import Plan, Source, differentiate_part, run_part, run_weights, seeded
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
    if q.ndim < 2 or k.ndim < 2 or not is_worth_it(q.numel(), q.shape[-2], k.shape[-2], STEPS):
        return None
    # Despite its name, the switch is the CPU's too: `sdpa_kernel(MATH)` asks for the steps.
    if not torch.backends.cuda.flash_sdp_enabled() or in_forward_mode() or dropout_mask is not None:
        return None
    if attn_mask is not None and (
        is_causal or attn_mask.requires_grad or attn_mask.dtype != q.dtype
    ):
        return None
    # Both runs of a checkpoint must save and drop alike, though `deactivate` came between them.
    if may_be_recomputed() or (dropout_p and not torch.is_grad_enabled()) or dropout_p == 1:
        return None
    weights = q.new_empty(0).as_subclass(_Weights)

    def run(plan: Plan, q: Tensor, source: Source) -> Tensor:
        plan = seeded(plan, q)
        weights.build = lambda: run_weights(plan, q, source.k).reshape(shape)
        return _AnyOrder.apply(q, source.k, source.v, plan)  # type: ignore[no-any-return]

    out = _sdpa.attend(run, q, k, v, attn_mask, dropout_p, is_causal, **keywords)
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


class _AnyOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Any:
        out, stats = run_part(plan, q, Source(k, v))
        bias = plan.options.bias
        if not any(ctx.needs_input_grad):
            return out.contiguous()
        # PyTorch's result is contiguous, and the caller may write to it or to the mask.
        ctx.plan = plan if bias is None else plan.with_options(bias=bias.clone())
        ctx.save_for_backward(q, k, v, out, stats)
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        if torch.is_grad_enabled() or is_watched() or is_batched(grad_out):
            found = _by_steps(ctx.plan, q, k, v, grad_out)
        else:
            found = differentiate_part(ctx.plan, q, Source(k, v), tuple(saved), (grad_out, None))
        return *(x.to(q.dtype) for x in found[:3]), None


def _by_steps(plan: Plan, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> tuple[Tensor, ...]:
    """The gradients, by operators that autograd can differentiate again."""
    options, group = plan.options, q.shape[1] // k.shape[1]
    wide = torch.promote_types(q.dtype, torch.float32)
    q, k, v, grad_out = (x.to(wide) for x in (q, k, v, grad_out))
    with torch.no_grad():
        kept = (run_weights(plan, q, k) != 0).to(wide) / (1 - options.dropout)
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = q @ k.mT * options.scale + (0 if options.bias is None else options.bias)
    hidden = ~torch.tensor(
        visible_within(plan.bounds(), slice(0, plan.queries), slice(0, plan.keys))
    )
    hidden = hidden | scores.isneginf()
    # The lowest float, unlike -inf, leaves no NaN in a row that sees nothing.
    weights = scores.masked_fill(hidden, torch.finfo(wide).min).softmax(-1) * ~hidden
    grad_weights = grad_out @ v.mT * kept
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    grad_scores = grad_scores * options.scale
    by_group = (grad_scores.mT @ q, (weights * kept).mT @ grad_out)
    shape = (q.shape[0], -1, group, plan.keys)
    return grad_scores @ k, *(x.reshape(*shape, x.shape[3]).sum(2) for x in by_group)
