"""PyTorch tensors: conversion, autocast, and the cheapest route that keeps autograd right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._arrays import FLOAT_BITS, holds_integers, torch_is_tracing, type_name
from .._problem import Problem
from . import numpy, torch_backend, torch_ops

xp = torch

_FLOATS = tuple(getattr(torch, name) for name in FLOAT_BITS)


def convert(value: Any, name: str, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(value, dtype=torch.float64, device=like.device)
        array = numpy.convert(value, name)
        array = np.array(array, np.promote_types(array.dtype, np.float32))
        return torch.from_numpy(array).to(like.device)
    if value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; expected q's device, {like.device}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
    if value.dtype in _FLOATS:
        return value
    if holds_integers(value):
        return value.double()
    raise numpy.wrong_type(name, type_name(value))


def inputs(q: Tensor, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = convert(q, "q", q), convert(k, "k", q), convert(v, "v", q)
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        low = torch.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == torch.float64 else x.to(low) for x in (q, k, v))
    return q, k, v


def cast(array: Tensor, name: str) -> Tensor:
    return array.to(getattr(torch, name))


def lasting_buffers() -> Any:
    """A context for allocating a cache, which must stay writable when inference mode ends."""
    return torch.inference_mode(False)


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, want_lse: bool
) -> tuple[Tensor, Tensor | None]:
    for name, constant in (("bias", problem.bias), ("alibi", problem.alibi)):
        if constant is not None and needs_gradient(constant):
            raise ValueError(f"{name} needs a gradient, which it cannot take; pass {name}.detach()")
    if problem.dropout and problem.seed is None:
        # Drawn outside the operator, so that compiled and checkpointed runs replay it.
        problem = problem._replace(seed=torch.randint(2**62, (), device="cpu"))

    if problem.storage is None and (
        torch_is_tracing() or type(q) is not Tensor or q.is_meta or torch._C._is_tracing()
    ):
        return torch_ops.attend(q, k, v, problem)
    if forward_ad._current_level >= 0:
        _refuse_tangents(q, k, v, problem.sinks, problem.alibi, problem.bias)
    if needs_gradient(q, k, v, problem.sinks):
        out, lse = _Eager.apply(q, k, v, problem.sinks, problem.alibi, problem.bias, problem)
    else:
        out, lse, _ = torch_backend.forward(q, k, v, problem, want_lse, want_stats=False)
    return out, lse


def _refuse_tangents(*tensors: Tensor | None) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("attention has no forward-mode derivative; use reverse mode")


class _Eager(torch.autograd.Function):
    """Skips the operator's dispatch, and lets the mask keep its lowered bounds."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Any]:
        *options, ctx.problem = rest
        out, lse, stats = torch_backend.forward(q, k, v, ctx.problem, True, want_stats=True)
        ctx.problem = ctx.problem._replace(sinks=None, alibi=None, bias=None)
        ctx.save_for_backward(q, k, v, out, stats, *options)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, stats, sinks, alibi, bias = ctx.saved_tensors
        problem = ctx.problem._replace(sinks=sinks, alibi=alibi, bias=bias)
        if torch.is_grad_enabled() or torch_ops.is_batched(incoming):
            gradients = torch_ops.gradients(q, k, v, problem, (out, stats), incoming)
        else:
            gradients = torch_backend.backward(q, k, v, problem, (out, stats), incoming)
        return *gradients, None, None, None
