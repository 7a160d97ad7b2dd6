"""One `ring_attention` call: each rank's checks, their agreement, and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import check_finite, to_numpy, with_four_axes
from .._masks import PLAIN_CAUSAL, check_fit, check_is_mask, fingerprint, lower
from .._plan import Options, Plan, Source, framework_of, make_plan, read_inputs, run_part, to_rank
from .._torch_internals import refuse_second_derivative
from . import _passes as passes
from ._agreement import Claims, agree, checksum
from ._pairs import visible_pairs
from ._ranks import Ring
from ._shards import check_tensor, check_untraced, describe_shard
from ._zigzag import Zigzag


class _Call(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]  # with four axes
    plan: Plan
    facts: dict[str, str]


def attend(q: Any, k: Any, v: Any, ring: Ring, options: Options, return_lse: bool) -> Any:
    call, tokens, name = agree(ring, "ring_attention", q, lambda: _check(q, k, v, ring, options))

    # All ranks now know the same things, so any error below is raised by all of them.
    queries, keys = Zigzag.of_shards(tokens["q"], "q"), Zigzag.of_shards(tokens["k"], "k")
    mask = options.mask or PLAIN_CAUSAL
    try:
        batch, heads = call.inputs[0].shape[:2]
        check_fit(mask, batch, queries.tokens, keys.tokens, heads)
    except ValueError as error:
        raise ValueError(f"{error}. The mask describes the whole sequence, not a shard") from None
    bounds = lower(mask, queries.tokens, keys.tokens)
    steps = [
        visible_pairs(bounds, queries, ring.rank, keys, ring.owner(step))
        for step in range(ring.ranks)
    ]
    facts = call.facts | {
        "the length": f"{queries.tokens} queries and {keys.tokens} keys",
        "the forward call": name,
    }
    plan, route = call.plan, passes.Route(ring, keys, steps)
    out, lse = _RingAttention.apply(
        *call.inputs, plan.options.sinks, plan.options.alibi, plan, route, facts
    )
    return to_rank(q.ndim, out, lse, return_lse)


def _check(q: Any, k: Any, v: Any, ring: Ring, options: Options) -> tuple[_Call, Claims]:
    """All that this rank can check alone."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(tensor, name)
    check_untraced(q, "q")
    ring.check_carries(q, "q")
    q, k, v = read_inputs(q, k, v)
    plan = make_plan(q, k, v, _without_mask(options))._replace(rank=4)
    facts = {name: describe_shard(x, -2) for name, x in (("q", q), ("k", k), ("v", v))}
    q, k, v = with_four_axes(q), with_four_axes(k), with_four_axes(v)
    needs_gradient, checked = framework_of(q, k, v).needs_gradient, plan.options
    if needs_gradient(checked.alibi):
        raise ValueError("alibi needs a gradient, which it cannot take; pass alibi.detach()")

    # What the back end refuses must be refused now, even by a rank that will have no work.
    no_q, no_k, no_v = passes.widened(q[:, :, :0]), k[:, :, :0], v[:, :, :0]
    run_part(plan._replace(queries=0, keys=0), no_q, Source(no_k, no_v))
    facts |= {
        "mask": fingerprint(options.mask or PLAIN_CAUSAL),
        "scale": repr(checked.scale),
        "softcap": repr(checked.softcap or None),
        "alibi": _describe_values(checked.alibi),
        "sinks": _describe_values(checked.sinks),
        "the need for a gradient": str(needs_gradient(q, k, v, checked.sinks)),
    }
    return _Call((q, k, v), plan, facts), Claims(facts, {"q": q.shape[2], "k": k.shape[2]})


def _without_mask(options: Options) -> Options:
    """The mask is for the whole sequence, whose length this rank does not know yet."""
    if options.bias is not None:
        raise ValueError("bias is given; expected None, as ring_attention takes no dense bias")
    if check_finite(options.dropout, "dropout"):
        raise ValueError(
            f"dropout is {options.dropout}; expected 0, as ring_attention has no dropout"
        )
    if options.mask is not None:
        check_is_mask(options.mask)
    return options._replace(mask=None)


def _describe_values(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"{tuple(tensor.shape)} with checksum {checksum([to_numpy(tensor, 'values')])}"


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        sinks, alibi, plan, ctx.route, ctx.facts = rest
        out, stats = passes.forward(q, k, v, plan, ctx.route)
        ctx.plan = plan.with_options(sinks=None, alibi=None)
        ctx.save_for_backward(q, k, v, out, stats, sinks, alibi)
        return out, stats[..., 0] + stats[..., 1].log()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        def check() -> tuple[tuple[Tensor, ...], Claims]:
            refuse_second_derivative("ring_attention")
            return ctx.saved_tensors, Claims(ctx.facts, {})

        saved, *_ = agree(ctx.route.ring, "the backward pass of ring_attention", grad_out, check)
        q, k, v, out, stats, sinks, alibi = saved
        plan = ctx.plan.with_options(sinks=sinks, alibi=alibi)
        gradients = passes.backward(q, k, v, plan, ctx.route, (out, stats), (grad_out, grad_lse))
        return *gradients, None, None, None, None
