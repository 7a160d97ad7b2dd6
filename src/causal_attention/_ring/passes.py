"""Forward and backward around the ring. Queries stay; each block visits every rank once.

The kernel gets q in the sum type, so no partial result is rounded to half precision. Blocks travel
in their own type, and their gradients in the sum type.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._frameworks import torch_backend
from .._frameworks.torch_backend import empty_like_q, sum_type
from .._mask import PLAIN_CAUSAL
from .._problem import Problem
from .pairs import Pair
from .ranks import BLOCK_TAG, GRADIENT_TAG, Ring
from .zigzag import Zigzag

Block = Sequence[Tensor]  # (k, v), or their gradients

# The sinks join in a call of their own, so they count once whichever pairs were left out.
_NO_KEYS = Pair(slice(None), slice(0), PLAIN_CAUSAL)


class Plan(NamedTuple):
    """One rank's part in a call."""

    ring: Ring
    keys: Zigzag
    steps: list[list[Pair]]  # the work on the block held at each step, this rank's own first

    def tokens_at(self, step: int) -> int:
        return self.keys.length(self.ring.owner(step))


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem, plan: Plan) -> tuple[Tensor, Tensor]:
    """Returns (out, stats) for this rank's queries, over all keys."""
    wide_q = q.to(sum_type(q))
    out = empty_like_q(wide_q, v.shape[3]).zero_()
    stats = wide_q.new_zeros((*q.shape[:3], 2))
    stats[..., 0] = torch.finfo(stats.dtype).min  # not -inf, from which nothing can be subtracted

    def attend(pair: Pair, block: Block, sinks: Tensor | None = None) -> None:
        block_k, block_v = (x[:, :, pair.keys] for x in block)
        options = problem._replace(mask=pair.mask, sinks=sinks)
        part, _, part_stats = torch_backend.forward(
            wide_q[:, :, pair.queries], block_k, block_v, options, want_lse=False, want_stats=True
        )
        _merge_into(out[:, :, pair.queries], stats[:, :, pair.queries], part, part_stats)

    for step, block in _circulate((k, v), plan):
        for pair in plan.steps[step]:
            attend(pair, block)
    if problem.sinks is not None:
        attend(_NO_KEYS, (k, v), problem.sinks)
    return out.to(q.dtype), stats


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    plan: Plan,
    saved: tuple[Tensor, Tensor],
    incoming: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of this rank's q, k and v, and its queries' share of the sinks' gradient.

    A block's gradient follows it one step behind, gathers each rank's share, and so comes home.
    """
    wide = sum_type(q)
    per_query = [x.to(wide) for x in (q, *saved, *incoming)]
    grad_q = empty_like_q(per_query[0], q.shape[3]).zero_()

    def zeros_like(block: Block) -> Block:
        return [x.new_zeros(x.shape, dtype=wide) for x in block]

    def differentiate(
        pair: Pair, block: Block, sums: Block, sinks: Tensor | None = None
    ) -> Tensor | None:
        wide_q, out, stats, grad_out, grad_lse = (x[:, :, pair.queries] for x in per_query)
        block_k, block_v = (x[:, :, pair.keys] for x in block)
        options = problem._replace(mask=pair.mask, sinks=sinks)
        for_q, for_k, for_v, for_sinks = torch_backend.backward(
            wide_q, block_k, block_v, options, (out, stats), (grad_out, grad_lse), keep_wide=True
        )
        grad_q[:, :, pair.queries].add_(for_q)
        _add_into([x[:, :, pair.keys] for x in sums], (for_k, for_v))
        return for_sinks

    # Half the work on our own block covers the first transfer, and half covers the last.
    own_first, own_last = plan.steps[0][::2], plan.steps[0][1::2]
    own_sums, transfer = zeros_like((k, v)), None
    for step, block in _circulate((k, v), plan):
        sums = zeros_like(block) if step else own_sums
        for pair in plan.steps[step] if step else own_first:
            differentiate(pair, block, sums)
        if transfer is not None:
            _add_into(sums, transfer.wait())
        if step:
            transfer = plan.ring.pass_on(sums, plan.tokens_at(step + 1), GRADIENT_TAG)
    for pair in own_last:
        differentiate(pair, (k, v), own_sums)
    if transfer is not None:
        _add_into(own_sums, transfer.wait())

    grad_sinks = None
    if problem.sinks is not None:
        grad_sinks = differentiate(_NO_KEYS, (k, v), own_sums, problem.sinks)
    return grad_q.to(q.dtype), own_sums[0].to(k.dtype), own_sums[1].to(v.dtype), grad_sinks


def _circulate(block: Block, plan: Plan) -> Iterator[tuple[int, Block]]:
    """Yields (step, block), and has the next block on its way while the caller computes."""
    last = plan.ring.ranks - 1
    held = [x.detach().resolve_neg().contiguous() for x in block] if last else list(block)
    for step in range(last):
        transfer = plan.ring.pass_on(held, plan.tokens_at(step + 1), BLOCK_TAG)
        yield step, held
        held[:] = transfer.wait()  # in place, or the caller would keep a third block alive
    yield last, held


def _merge_into(out: Tensor, stats: Tensor, part: Tensor, part_stats: Tensor) -> None:
    """Keeps the maximum and the sum apart: with huge scores, a log-sum-exp would lose the sum."""
    row_max = torch.maximum(stats[..., :1], part_stats[..., :1])
    ours, theirs = (x[..., 1:] * torch.exp(x[..., :1] - row_max) for x in (stats, part_stats))
    row_sum = ours + theirs
    divisor = torch.where(row_sum == 0, 1, row_sum)
    out.mul_(ours / divisor).addcmul_(part, theirs / divisor)
    stats[..., :1], stats[..., 1:] = row_max, row_sum


def _add_into(totals: Block, shares: Block) -> None:
    for total, share in zip(totals, shares, strict=True):
        total.add_(share)
