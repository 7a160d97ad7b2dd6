"""Runs a `Problem` with two things that drop-in callers need: a learned bias, and the weights."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._bounds import as_arrays
from .._frameworks import torch as framework
from .._frameworks.torch_backend import sum_type
from .._problem import Problem
from .._reference import dropout_survivors


def with_seed(problem: Problem) -> Problem:
    """Fixes the dropout pattern, so that several runs of one problem agree."""
    if problem.dropout and problem.seed is None:
        return problem._replace(seed=torch.randint(2**62, (), device="cpu"))
    return problem


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    """The output. Unlike `attention`, this gives the bias its gradient."""
    bias = problem.bias
    if bias is None or not framework.needs_gradient(bias):
        return framework.attend(q, k, v, problem, False)[0]
    problem = with_seed(problem)._replace(bias=bias.detach())
    out = framework.attend(q, k, v, problem, False)[0]
    kept = survivors(q, k, problem) if problem.dropout else None
    return _BiasGradient.apply(out, bias, q, k, v, kept, problem)  # type: ignore[no-any-return]


def weights_of(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    """(batch, heads, queries, keys), before dropout. No gradient reaches the bias through them."""
    bias = None if problem.bias is None else problem.bias.detach()
    problem = problem._replace(bias=bias, weights_only=True, dropout=0.0, seed=None)
    return framework.attend(q, k, k[..., :0], problem, False)[0]


@_disable_dynamo  # the pattern is hashed on the host
def survivors(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    """Booleans (batch, heads, queries, keys): the weights that a seeded problem keeps."""
    batch, heads, queries, _ = q.shape
    positions = as_arrays(problem.bounds(q, k), queries).position
    kept = dropout_survivors(
        problem.dropout, int(problem.seed), batch, heads, positions, k.shape[2]
    )
    return torch.from_numpy(kept).to(q.device)


class _BiasGradient(torch.autograd.Function):
    """Passes the output through. The bias's gradient is that of the scores, which is dense."""

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, *_: Any) -> Tensor:
        return out.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *tensors, ctx.problem = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        bias, q, k, v, survived = ctx.saved_tensors
        q, v, grad = (x.to(sum_type(q)) for x in (q, v, grad_out))
        weights = weights_of(q, k, ctx.problem)
        kept = weights if survived is None else weights * survived / (1 - ctx.problem.dropout)
        with torch.autocast(q.device.type, enabled=False):
            by_group = grad.unflatten(1, (v.shape[1], -1)) @ v.mT[:, :, None]
        # Selecting keeps a hidden value's NaN out.
        shares = torch.where(kept == 0, 0, kept * by_group.flatten(1, 2))
        grad_scores = shares - weights * shares.sum(-1, keepdim=True)
        return grad_out, grad_scores.sum_to_size(bias.shape).to(bias.dtype), *[None] * 5
