"""`weights` is attention whose V is the identity, taken a band of columns at a time.

Every band scores all the keys again. That suits a tool for inspection, and needs no third kernel.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._call import Gradients, Plan, Source
from . import launch
from .configs import MAX_DIM, padded_length


def forward(plan: Plan, q: Tensor, source: Source, results: tuple[Any, ...]) -> None:
    k, (out, lse, stats) = source.k, results
    for columns, identity in _bands(k):
        band = q.new_empty((*q.shape[:3], identity.shape[3]))
        launch.forward(plan, q, Source(k, identity), (band, lse, stats))
        out[..., columns] = band[..., : columns.stop - columns.start]


def backward(
    plan: Plan,
    q: Tensor,
    source: Source,
    saved: tuple[Tensor, ...],
    incoming: tuple[Any, ...],
    gradients: Gradients,
) -> None:
    """Gradients are linear in the incoming one, so the bands' add up."""
    (out, stats), (grad_out, grad_lse) = saved, incoming
    k, (grad_q, grad_k, _, grad_sinks, _) = source.k, gradients
    wanted = [grad for grad in (grad_q, grad_k, grad_sinks) if grad is not None]
    totals = [stats.new_zeros(grad.shape) for grad in wanted]
    shares = [stats.new_empty(grad.shape) for grad in wanted]
    for columns, identity in _bands(k):
        spare = (0, identity.shape[3] - (columns.stop - columns.start))
        band, grad_band = (torch.nn.functional.pad(x[..., columns], spare) for x in (out, grad_out))
        unused = stats.new_empty(identity.shape)
        targets = Gradients(shares[0], shares[1], unused, None if grad_sinks is None else shares[2])
        launch.backward(plan, q, Source(k, identity), (band, stats), (grad_band, grad_lse), targets)
        grad_lse = None  # it counts once
        for total, share in zip(totals, shares, strict=True):
            total += share
    for grad, total in zip(wanted, totals, strict=True):
        grad.copy_(total)


def _bands(k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """At least one band. All have one padded width, so that few kernels are compiled."""
    keys = k.shape[2]
    width = min(padded_length(keys), MAX_DIM)
    for first in range(0, max(keys, 1), width):
        identity = k.new_zeros((keys, width))
        identity.diagonal(-first).fill_(1)
        yield slice(first, min(first + width, keys)), identity.expand(*k.shape[:3], width)
