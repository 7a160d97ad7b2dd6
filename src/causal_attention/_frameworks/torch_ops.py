"""Attention as PyTorch operators, for torch.compile, export and the torch.func transforms.

Operators take only tensors and numbers, so a `Problem` crosses as a flat list of those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays import is_integer
from .._bounds import SIZES, Pattern
from .._mask import build_mask
from .._problem import Problem
from . import torch_backend
from .torch_backend import empty_like_q, sum_type

_PROBLEM_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi, Tensor? bias, Tensor? seed, "
    + "".join(f"Tensor? {name}, " for name in Pattern._fields[SIZES:])
    + "".join(f"SymInt {name}, " for name in Pattern._fields[:SIZES])
    + "float scale, float softcap, float dropout, bool weights_only"
)
_TENSORS = 7 + len(Pattern._fields) - SIZES  # how many of those arguments are tensors


def _flatten(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Any, ...]:
    pattern, seed = problem.mask._pattern, problem.seed
    if seed is not None and not isinstance(seed, Tensor) and seed >= 2**63:
        seed -= 2**64
    integers = [_as_tensor(x) for x in (seed, *pattern[SIZES:])]
    scalars = (problem.scale, problem.softcap, problem.dropout, problem.weights_only)
    options = (problem.sinks, problem.alibi, problem.bias)
    return q, k, v, *options, *integers, *pattern[:SIZES], *scalars


def _as_tensor(value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if is_integer(value):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    return torch.as_tensor(value, device="cpu")


def _unflatten(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Problem]:
    q, k, v, sinks, alibi, bias, seed, *arrays = arguments[:_TENSORS]
    *sizes, scale, softcap, dropout, weights_only = arguments[_TENSORS:]
    mask = build_mask(Pattern(*sizes, *arrays))
    mask._check_fit(q.shape[0], q.shape[2], k.shape[2])
    return q, k, v, Problem(mask, scale, softcap, alibi, sinks, bias, dropout, seed, weights_only)


@torch.library.custom_op(
    "causal_attention::forward",
    mutates_args=(),
    schema=f"({_PROBLEM_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def forward_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch_backend.forward(*_unflatten(arguments), want_lse=True, want_stats=True)


@forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights_only = rest[-1]
    out = empty_like_q(q, k.shape[2] if weights_only else v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=sum_type(q))
    return out, lse, lse.new_empty((*lse.shape, 2))


@torch.library.custom_op(
    "causal_attention::backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor grad_out, Tensor grad_lse, {_PROBLEM_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    saved, incoming = arguments[:2], arguments[2:4]
    *grads, grad_sinks = torch_backend.backward(*_unflatten(arguments[4:]), saved, incoming)
    return *grads, saved[0].new_empty(0) if grad_sinks is None else grad_sinks


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, sinks = arguments[4:8]
    grad_sinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    return empty_like_q(q, q.shape[3]), k.new_empty(k.shape), v.new_empty(v.shape), grad_sinks


def _mapped_one_by_one(op: Any) -> Callable[..., Any]:
    """Any operand may be mapped, masks and seeds too, and each slice equals its own call."""

    def rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        def sliced(x: Any, axis: int | None, index: int) -> Any:
            if axis is None:
                return x
            return x.select(axis, index) if info.batch_size else x.sum(axis, dtype=x.dtype)

        slices = [
            op(*(sliced(x, axis, index) for x, axis in zip(arguments, axes, strict=True)))
            for index in range(info.batch_size or 1)
        ]
        results = tuple(torch.stack(x)[: info.batch_size] for x in zip(*slices, strict=True))
        return results, (0,) * len(results)

    return rule


forward_op.register_vmap(_mapped_one_by_one(forward_op))
backward_op.register_vmap(_mapped_one_by_one(backward_op))


class _Backward(torch.autograd.Function):
    """Stays in the graph, so that a second derivative raises instead of coming out as zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return backward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        raise NotImplementedError("attention has no second derivative")


class _Forward(torch.autograd.Function):
    """torch.func needs this around the operator, which alone gives zeros in forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return forward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        out, _, stats = output
        ctx.mark_non_differentiable(stats)
        ctx.save_for_backward(out, stats, *inputs[:_TENSORS])
        ctx.scalars = inputs[_TENSORS:]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> Any:
        if any(ctx.needs_input_grad[4:6]):
            raise ValueError("bias or alibi needs a gradient, which it cannot take; detach it")
        out, stats, *tensors = ctx.saved_tensors
        arguments = (*tensors, *ctx.scalars)
        grads = _differentiate((out, stats), (grad_out, grad_lse), arguments)
        return *grads, *[None] * (len(arguments) - len(grads))


forward_op.register_autograd(_Forward.backward, setup_context=_Forward.setup_context)


def _differentiate(
    saved: tuple[Tensor, ...], incoming: tuple[Tensor, ...], arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    *grads, grad_sinks = _Backward.apply(*saved, *incoming, *arguments)
    return *grads, None if arguments[3] is None else grad_sinks


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    recording = torch.compiler.is_compiling() or torch._C._is_tracing()
    call = forward_op if recording else _Forward.apply
    out, lse, _ = call(*_flatten(q, k, v, problem))
    return out, lse


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    saved: tuple[Tensor, ...],
    incoming: tuple[Tensor, ...],
) -> tuple[Any, ...]:
    return _differentiate(saved, incoming, _flatten(q, k, v, problem))


def is_batched(tensors: tuple[Tensor, ...]) -> bool:
    """Whether vmap, or autograd's `is_grads_batched`, is mapping over these."""
    functorch = torch._C._functorch
    return any(
        functorch.is_batchedtensor(x) or functorch.is_legacy_batchedtensor(x) for x in tensors
    )
