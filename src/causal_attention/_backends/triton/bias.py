"""The bias's gradient is that of the scores. Taken from the dense weights, it needs no atomics."""

from typing import Any

import torch
from torch import Tensor

from ..._call import Plan, Source
from . import weights


def differentiate(
    plan: Plan, q: Tensor, source: Source, incoming: tuple[Any, ...], grad_bias: Tensor
) -> None:
    def weights_of(plan: Plan) -> Tensor:
        dense = grad_bias.new_empty((*q.shape[:3], plan.keys))
        weights.forward(plan, q.float(), source, (dense, None, None))
        return dense

    (grad_out, grad_lse), v = incoming, source.v.float()
    kept = weights_of(plan)
    whole = weights_of(plan.with_options(dropout=0.0)) if plan.options.dropout else kept
    grad_kept = grad_out.float()
    if not plan.weights_only:
        with torch.autocast(q.device.type, enabled=False):
            grad_kept = (grad_kept.unflatten(1, (v.shape[1], -1)) @ v.mT[:, :, None]).flatten(1, 2)
    # Selecting keeps out a hidden NaN, and that of a query which no gradient reaches.
    is_idle = (grad_out == 0).all(-1)
    is_idle = is_idle if grad_lse is None else is_idle & (grad_lse == 0)
    shares = torch.where(kept == 0, 0, kept * grad_kept)
    delta = shares.sum(-1) if grad_lse is None else shares.sum(-1) - grad_lse
    grad_scores = torch.where(
        (whole == 0) | is_idle[..., None], 0, shares - whole * delta[..., None]
    )
    grad_bias += grad_scores.sum_to_size(grad_bias.shape)
