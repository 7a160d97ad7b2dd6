"""Stands in for SDPA itself, where no tracer or checkpoint needs to see PyTorch's steps.

Here a boolean mask has not yet become floats, and a call costs little more than the drop-in's.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _usage
from ..._masks.tensors import without_repeats
from ..._plan import Plan, Source, framework_of, run
from ..._torch_internals import ORDINARY, in_forward_mode, is_fused, is_watched, may_be_recomputed
from .. import _sdpa
from . import dropout
from .worth import reason_to_pass_on

_NESTED, _CHECKPOINT = _usage.UNSERVED_BY_ACTIVATE


def attend(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, **keywords: Any,
) -> Tensor | str | None:  # fmt: skip
    # Sizes under a tracer are symbols, and comparing them would narrow what its graph takes.
    if is_watched() or not ORDINARY.issuperset(map(type, (q, k, v, attn_mask))):
        return None
    arguments = q, k, v, attn_mask, dropout_p, is_causal
    if reason := _reason_to_pass_on(*arguments):
        # What PyTorch fuses comes to `fused.forward` next, and counts there.
        is_final = _usage.is_counting() and not (q.is_cpu and is_fused(*arguments, **keywords))
        return reason if is_final else None

    if is_fused(*arguments, **keywords):
        out = _sdpa.scaled_dot_product_attention(*arguments, **keywords)
        if out.stride() == q.stride() or out.stride() == (like_q := torch.empty_like(q)).stride():
            return out
        return like_q.copy_(out)
    if attn_mask is not None and is_causal:
        return "both a mask and is_causal"
    # Where V alone has an axis, PyTorch drops the same weights all along it.
    if dropout_p and (dropout_p == 1 or k.shape[:-2] != v.shape[:-2]):
        return "an unusual dropout"
    if dropout_p and attn_mask is not None and attn_mask.requires_grad:
        return "dropout with a mask that needs a gradient"
    out = _sdpa.attend(_as_unfused, *arguments, **keywords)
    # PyTorch's result is then contiguous and no view, and the caller may write to it.
    if out.requires_grad:
        return out.clone(memory_format=torch.contiguous_format)
    return out.contiguous().detach()


def _reason_to_pass_on(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool
) -> str | None:
    if not q.is_cpu:
        return "not on the CPU"
    if q.is_nested or k.is_nested or v.is_nested:
        return _NESTED
    if q.ndim < 2 or k.ndim < 2:
        return "a call that PyTorch refuses"
    if reason := reason_to_pass_on(q, k.shape[-2], mask):
        return reason
    if mask is not None and (
        mask.dtype not in (torch.bool, torch.float32, q.dtype) or mask.ndim < 2
    ):
        return "an unusual mask"
    # Despite its name, the switch is the CPU's too.
    if not torch.backends.cuda.flash_sdp_enabled():
        return "sdpa_kernel asks for another kernel"
    if in_forward_mode():
        return "a forward-mode derivative"
    # Both runs of a checkpoint must save alike, though `deactivate` came between them.
    return _CHECKPOINT if may_be_recomputed() else None


def _as_unfused(plan: Plan, q: Tensor, source: Source) -> Tensor:
    """PyTorch saves copies, so the caller may write to any input before the backward pass."""
    if framework_of(q, q, q).needs_gradient(q, source.k, source.v, bias := plan.options.bias):
        q, source = q.clone(), Source(source.k.clone(), source.v.clone())
        if bias is not None:
            bias = bias if bias.requires_grad else without_repeats(bias)
            plan = plan.with_options(bias=bias.clone())
    if plan.options.dropout:
        return dropout.attend(plan, q, source)
    return run(plan, q, source)  # type: ignore[no-any-return]
