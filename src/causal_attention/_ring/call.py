"""One `ring_attention` call: each rank's checks, their agreement, and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api import as_result
from .._arrays import check_finite, to_numpy, torch_is_tracing
from .._frameworks import torch as framework
from .._frameworks import torch_backend
from .._mask import PLAIN_CAUSAL, Mask, build_mask
from .._problem import Problem, check_arrays, check_options, with_four_axes
from . import passes
from .agreement import Claims, agree, checksum
from .pairs import visible_pairs
from .ranks import Ring
from .shards import check_tensor, describe_shard
from .zigzag import Zigzag


class Options(NamedTuple):
    """As the caller gave them."""

    mask: Any
    scale: Any
    softcap: Any
    alibi: Any
    sinks: Any
    bias: Any
    dropout: Any
    seed: Any


class _Call(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]  # with four axes
    problem: Problem
    facts: dict[str, str]


def attend(q: Any, k: Any, v: Any, ring: Ring, options: Options, return_lse: bool) -> Any:
    call, tokens = agree(ring, "ring_attention", q, lambda: _check(q, k, v, ring, options))

    # All ranks now know the same things, so any error below is raised by all of them.
    queries, keys = Zigzag.of_shards(tokens["q"], "q"), Zigzag.of_shards(tokens["k"], "k")
    mask = call.problem.mask
    try:
        mask._check_fit(call.inputs[0].shape[0], queries.tokens, keys.tokens)
    except ValueError as error:
        raise ValueError(f"{error}. The mask describes the whole sequence, not a shard") from None
    bounds = mask._lower(queries.tokens, keys.tokens)
    steps = [
        visible_pairs(bounds, queries, ring.rank, keys, ring.owner(step))
        for step in range(ring.ranks)
    ]
    facts = call.facts | {"the length": f"{queries.tokens} queries and {keys.tokens} keys"}
    problem, plan = call.problem, passes.Plan(ring, keys, steps)
    out, lse = _RingAttention.apply(
        *call.inputs, problem.sinks, problem.alibi, problem, plan, facts
    )
    return as_result(out, lse, q.ndim, return_lse)


def _check(q: Any, k: Any, v: Any, ring: Ring, options: Options) -> tuple[_Call, Claims]:
    """All that this rank can check alone."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(tensor, name)
    if torch_is_tracing():
        raise TypeError("q is under a torch.func transform; expected plain tensors and autograd")
    ring.check_carries(q, "q")
    q, k, v = framework.inputs(q, k, v)
    check_arrays(q, k, v)
    facts = {name: describe_shard(x, -2) for name, x in (("q", q), ("k", k), ("v", v))}
    q, k, v = with_four_axes(q), with_four_axes(k), with_four_axes(v)

    problem = _check_options(q, k, options)
    # What the back end refuses must be refused now, even by a rank that will have no work.
    no_q, no_k, no_v = q[:, :, :0].to(torch_backend.sum_type(q)), k[:, :, :0], v[:, :, :0]
    torch_backend.forward(no_q, no_k, no_v, problem._replace(mask=PLAIN_CAUSAL), False, False)
    facts |= {
        "mask": f"{problem.mask!r} (checksum {checksum(problem.mask._pattern)})",
        "scale": repr(problem.scale),
        "softcap": repr(problem.softcap or None),
        "alibi": _describe_values(problem.alibi),
        "sinks": _describe_values(problem.sinks),
        "the need for a gradient": str(framework.needs_gradient(q, k, v, problem.sinks)),
    }
    return _Call((q, k, v), problem, facts), Claims(facts, {"q": q.shape[2], "k": k.shape[2]})


def _check_options(q: Tensor, k: Tensor, options: Options) -> Problem:
    mask, scale, softcap, alibi, sinks, bias, dropout, seed = options
    if bias is not None:
        raise ValueError("bias is given; expected None, as ring_attention takes no dense bias")
    if check_finite(dropout, "dropout"):
        raise ValueError(f"dropout is {dropout}; expected 0, as ring_attention has no dropout")
    if mask is None:
        mask = PLAIN_CAUSAL
    elif not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a Mask from causal() or Mask.from_bounds()"
        )
    elif mask._is_traced():
        mask = build_mask(mask._pattern)  # built inside torch.compile; its values are known now
    problem = check_options(
        q, k.shape[2], framework.convert, None, scale, softcap, alibi, sinks, seed=seed
    )
    if framework.needs_gradient(problem.alibi):
        raise ValueError("alibi needs a gradient, which it cannot take; pass alibi.detach()")
    return problem._replace(mask=mask)


def _describe_values(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"{tuple(tensor.shape)} with checksum {checksum([to_numpy(tensor, 'values')])}"


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        sinks, alibi, problem, ctx.plan, ctx.facts = rest
        out, stats = passes.forward(q, k, v, problem, ctx.plan)
        ctx.problem = problem._replace(sinks=None, alibi=None)
        ctx.save_for_backward(q, k, v, out, stats, sinks, alibi)
        return out, stats[..., 0] + stats[..., 1].log()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        def check() -> tuple[tuple[Tensor, ...], Claims]:
            if torch.is_grad_enabled():
                raise ValueError(
                    "create_graph is True; expected False, as ring_attention has no second "
                    "derivative"
                )
            return ctx.saved_tensors, Claims(ctx.facts, {})

        saved, _ = agree(ctx.plan.ring, "the backward pass of ring_attention", grad_out, check)
        q, k, v, out, stats, sinks, alibi = saved
        problem = ctx.problem._replace(sinks=sinks, alibi=alibi)
        gradients = passes.backward(q, k, v, problem, ctx.plan, (out, stats), (grad_out, grad_lse))
        return *gradients, None, None, None, None
