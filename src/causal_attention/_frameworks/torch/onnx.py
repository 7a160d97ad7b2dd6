"""Attention in plain operators, for `torch.onnx.export`: no ONNX runtime has our kernel."""

import torch
from torch import Tensor

from ..._call import Plan
from ..._masks import dense_in_graph
from .devices import sum_type


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    options, given, wide = plan.options, q.dtype, sum_type(q)
    visible, ahead = dense_in_graph(options.mask, q, k)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    scores = _by_group(q * scale, k.transpose(2, 3))
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi is not None:
        scores = scores - options.alibi.to(wide)[..., None, None] * ahead.abs().to(wide)
    if options.bias is not None:
        scores = scores + options.bias.to(wide)
    scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.to(wide)[:, None, None].expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], -1)

    sees_nothing = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
    weights = weights if options.sinks is None else weights[..., :-1]
    if options.dropout:  # ONNX Runtime would optimise a Dropout node away
        weights = weights * (torch.rand_like(weights) >= options.dropout) / (1 - options.dropout)
    out = weights if plan.weights_only else _by_group(weights, v)
    return out.to(given), scores.logsumexp(-1).masked_fill(sees_nothing[..., 0], -torch.inf)


def _by_group(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared`, where consecutive heads of `rows` share one of `shared`."""
    batch, heads, queries, width = rows.shape
    found = rows.reshape(batch, shared.shape[1], -1, width) @ shared
    return found.reshape(batch, heads, queries, shared.shape[3])
