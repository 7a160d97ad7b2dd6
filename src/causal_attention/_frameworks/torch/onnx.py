"""Attention in plain operators, for `torch.onnx.export`: no ONNX runtime has our kernel."""

import torch
from torch import Tensor

from ..._call import Plan
from ..._masks import dense_in_graph
from ..by_blocks import within_range
from .devices import sum_type


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    options, given, wide = plan.options, q.dtype, sum_type(q)

    def widened(option: Tensor) -> Tensor:
        return within_range(torch, option, wide).to(wide)  # type: ignore[no-any-return]

    visible, ahead = dense_in_graph(options.mask, q, k)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    scores = _by_group(q * scale, k.transpose(2, 3))
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi is not None:
        scores = scores - widened(options.alibi)[..., None, None] * ahead.abs().to(wide)
    if options.bias is not None:
        scores = scores + widened(options.bias)
        visible = visible & (options.bias != -torch.inf)
    scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        sinks = widened(options.sinks)[:, None, None].expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], -1)

    # ONNX leaves open whether a maximum passes over NaN, and a runtime's softmax may lose it too.
    is_spoilt = (~(scores < torch.inf)).to(wide).sum(-1, keepdim=True) > 0
    sees_nothing = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
    weights = weights if options.sinks is None else weights[..., :-1]
    if options.dropout:  # ONNX Runtime would optimise a Dropout node away
        weights = weights * (torch.rand_like(weights) >= options.dropout) / (1 - options.dropout)
    if plan.weights_only:
        out = weights.masked_fill(is_spoilt, torch.nan).masked_fill(~visible, 0)
    else:
        out = _sum_values(weights, visible, v).masked_fill(is_spoilt, torch.nan)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(sees_nothing, -torch.inf)
    return out.to(given), lse.masked_fill(is_spoilt, torch.nan)[..., 0]


def _sum_values(weights: Tensor, visible: Tensor, v: Tensor) -> Tensor:
    """A weight of 0 would not hide NaN or Inf, so those are taken out and counted apart."""
    may_rise, may_fall = ~(v < torch.inf), ~(v > -torch.inf)  # NaN does both
    out = _by_group(weights, v.masked_fill(may_rise | may_fall, 0))
    seen = visible.to(v.dtype).expand_as(weights)
    for special, infinity in ((may_rise, torch.inf), (may_fall, -torch.inf)):
        out = torch.where(_by_group(seen, special.to(v.dtype)) > 0, out + infinity, out)
    return out


def _by_group(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared`, where consecutive heads of `rows` share one of `shared`."""
    batch, heads, queries, width = rows.shape
    found = rows.reshape(batch, shared.shape[1], -1, width) @ shared
    return found.reshape(batch, heads, queries, shared.shape[3])
