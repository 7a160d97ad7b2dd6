"""Forward and backward around the ring. Queries stay; each block visits every rank once.

The kernel gets q in the sum type, so no partial result is rounded to half precision. Blocks travel
in their own type, and their gradients in the sum type.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._masks import PLAIN_CAUSAL
from .._plan import Plan, Source, differentiate_part, run_part
from ._pairs import Pair
from ._ranks import BLOCK_TAG, GRADIENT_TAG, Ring
from ._zigzag import Zigzag

Block = Sequence[Tensor]  # (k, v), or their gradients

# The sinks join in a call of their own, so they count once whichever pairs were left out.
_NO_KEYS = Pair(slice(None), slice(0), PLAIN_CAUSAL)


class Route(NamedTuple):
    """One rank's part in a call."""

    ring: Ring
    keys: Zigzag
    steps: list[list[Pair]]  # the work on the block held at each step, this rank's own first

    def tokens_at(self, step: int) -> int:
        return self.keys.length(self.ring.owner(step))


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan, route: Route) -> tuple[Tensor, Tensor]:
    """Returns (out, stats) for this rank's queries, over all keys."""
    wide_q = widened(q)
    out = _zeros_like_q(wide_q, v.shape[3])
    stats = wide_q.new_zeros((*q.shape[:3], 2))
    stats[..., 0] = torch.finfo(stats.dtype).min  # not -inf, from which nothing can be subtracted

    def attend(pair: Pair, block: Block, sinks: Tensor | None = None) -> None:
        part, part_stats = run_part(*_call_for(pair, plan, wide_q, block, sinks))
        _merge_into(out[:, :, pair.queries], stats[:, :, pair.queries], part, part_stats)

    for step, block in _circulate((k, v), route):
        for pair in route.steps[step]:
            attend(pair, block)
    if plan.options.sinks is not None:
        attend(_NO_KEYS, (k, v), plan.options.sinks)
    return out.to(q.dtype), stats


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    route: Route,
    saved: tuple[Tensor, Tensor],
    incoming: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of this rank's q, k and v, and its queries' share of the sinks' gradient.

    A block's gradient follows it one step behind, gathers each rank's share, and so comes home.
    """
    wide_q, *per_query = map(widened, (q, *saved, *incoming))
    grad_q = _zeros_like_q(wide_q, q.shape[3])

    def zeros_like(block: Block) -> Block:
        return [wide_q.new_zeros(x.shape) for x in block]

    def differentiate(
        pair: Pair, block: Block, sums: Block, sinks: Tensor | None = None
    ) -> Tensor | None:
        out, stats, grad_out, grad_lse = (x[:, :, pair.queries] for x in per_query)
        call = _call_for(pair, plan, wide_q, block, sinks)
        found = differentiate_part(*call, (out, stats), (grad_out, grad_lse))
        grad_q[:, :, pair.queries].add_(found.q)
        _add_into([x[:, :, pair.keys] for x in sums], (found.k, found.v))
        return None if sinks is None else found.sinks.to(sinks.dtype)

    # Half the work on our own block covers the first transfer, and half covers the last.
    own_first, own_last = route.steps[0][::2], route.steps[0][1::2]
    own_sums, transfer = zeros_like((k, v)), None
    for step, block in _circulate((k, v), route):
        sums = zeros_like(block) if step else own_sums
        for pair in route.steps[step] if step else own_first:
            differentiate(pair, block, sums)
        if transfer is not None:
            _add_into(sums, transfer.wait())
        if step:
            transfer = route.ring.pass_on(sums, route.tokens_at(step + 1), GRADIENT_TAG)
    for pair in own_last:
        differentiate(pair, (k, v), own_sums)
    if transfer is not None:
        _add_into(own_sums, transfer.wait())

    grad_sinks = None
    if plan.options.sinks is not None:
        grad_sinks = differentiate(_NO_KEYS, (k, v), own_sums, plan.options.sinks)
    return grad_q.to(q.dtype), own_sums[0].to(k.dtype), own_sums[1].to(v.dtype), grad_sinks


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _zeros_like_q(q: Tensor, width: int) -> Tensor:
    """Token-major if q is, as `attention`'s results are."""
    batch, heads, queries, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_zeros(batch, queries, heads, width).transpose(1, 2)
    return q.new_zeros(batch, heads, queries, width)


def _call_for(
    pair: Pair, plan: Plan, q: Tensor, block: Block, sinks: Tensor | None
) -> tuple[Plan, Tensor, Source]:
    q, k, v = q[:, :, pair.queries], block[0][:, :, pair.keys], block[1][:, :, pair.keys]
    plan = plan.with_options(mask=pair.mask, sinks=sinks)
    return plan._replace(queries=q.shape[2], keys=k.shape[2]), q, Source(k, v)


def _circulate(block: Block, route: Route) -> Iterator[tuple[int, Block]]:
    """Yields (step, block), and has the next block on its way while the caller computes."""
    last = route.ring.ranks - 1
    held = [x.detach().resolve_neg().contiguous() for x in block] if last else list(block)
    for step in range(last):
        transfer = route.ring.pass_on(held, route.tokens_at(step + 1), BLOCK_TAG)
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
