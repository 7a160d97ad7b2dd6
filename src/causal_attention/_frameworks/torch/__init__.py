"""PyTorch tensors: conversion, autocast, and the cheapest route that keeps autograd right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from ..._arrays import holds_integers, type_name
from ..._call import ARRAY_OPTIONS, Plan, Source
from ..._torch_internals import (
    ORDINARY,
    has_tangents,
    in_forward_mode,
    is_batched,
    is_profiling,
    is_recording,
    is_watched,
    modes_only_set_a_device,
)
from .. import numpy
from . import devices, operators
from .operands import flatten

xp = torch
replay, transfer = devices.replay, devices.transfer

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE = torch.strided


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


def _is_ready(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in _FLOATS
        and x.layout is _DENSE
        and not x.is_nested
    )


def inputs(q: Tensor, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not (_is_ready(q) and _is_ready(k) and _is_ready(v)):
        q, k, v = convert(q, "q", q), convert(k, "k", q), convert(v, "v", q)
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        low = torch.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == torch.float64 else x.to(low) for x in (q, k, v))
    return q, k, v


def cast(array: Tensor, name: str) -> Tensor:
    dtype = getattr(torch, name)
    return array if array.dtype is dtype else array.to(dtype)


def empty(shape: tuple[int, ...], name: str) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, name), device="cpu")


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def refuse_tangents(*values: Any) -> None:
    if has_tangents(*values):
        raise NotImplementedError("K and V in a cache have no forward-mode derivative")


def draw_seed() -> Tensor:
    """Outside the operator, so that compiled and checkpointed runs replay it."""
    return torch.randint(2**62, (), device="cpu")


def reads_in_place(q: Tensor) -> bool:
    return not devices.uses_triton(q)


def attend(plan: Plan, q: Tensor, source: Source, want_lse: bool) -> tuple[Tensor, Tensor | None]:
    k, v, placement = source
    options = plan.options
    sinks, alibi, bias = options.sinks, options.alibi, options.bias
    if alibi is not None and needs_gradient(alibi):
        raise ValueError("alibi needs a gradient, which it cannot take; pass alibi.detach()")
    if in_forward_mode():
        if placement is None:
            return operators.attend_with_tangents(plan, q, k, v)
        refuse_tangents(q, k, v, sinks, alibi, bias)
    if placement is not None:
        if is_recording():
            raise TypeError("q is traced; K and V in a cache or in pages expect no tracer")
    elif is_watched() or q.is_meta or _are_special(q, k, v, sinks, alibi, bias):
        return operators.attend(plan, q, k, v, not needs_gradient(q, k, v, sinks, bias))
    elif torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad
        or (sinks is not None and sinks.requires_grad) or (bias is not None and bias.requires_grad)
    ):  # fmt: skip
        return _Eager.apply(q, k, v, sinks, alibi, bias, plan)  # type: ignore[no-any-return]
    out, lse, _ = devices.forward(plan, q, source, want_lse, False)
    return out, lse


def plain_form(q: Any, k: Any, v: Any) -> tuple[Any, ...] | None:
    if (
        is_watched()
        or not (type(q) is type(k) is type(v) is Tensor and q.is_cpu and k.is_cpu and v.is_cpu)
        or ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
        or has_torch_function_variadic(q)
        or torch.is_autocast_enabled("cpu")
        or in_forward_mode()
        or devices.BACKEND
        or is_profiling()
    ):
        return None
    try:
        return q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype
    except RuntimeError:  # nested tensors have no shape
        return None


def _are_special(*tensors: Tensor | None) -> bool:
    """Whether a subclass, such as a fake tensor, or a function mode has a say in the call."""
    if not ORDINARY.issuperset(map(type, tensors)):
        return True
    return has_torch_function_variadic(*tensors) and not modes_only_set_a_device()


class _Eager(torch.autograd.Function):
    """Skips the operator's dispatch, and lets the mask keep its lowered bounds."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Any]:
        *arrays, plan = rest
        out, lse, stats = devices.forward(plan, q, Source(k, v), True, True)
        ctx.plan = plan.with_options(**dict.fromkeys(ARRAY_OPTIONS))
        ctx.save_for_backward(q, k, v, out, stats, *arrays)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, stats, *arrays = ctx.saved_tensors
        plan = ctx.plan.with_options(**dict(zip(ARRAY_OPTIONS, arrays, strict=True)))
        learns_bias = ctx.needs_input_grad[5]
        if (
            torch.is_grad_enabled()
            or is_watched()
            or in_forward_mode()
            or _are_special(*incoming)
            or any(map(is_batched, incoming))
        ):
            found = operators.differentiate(
                (out, stats), incoming, flatten(plan, q, k, v), learns_bias
            )
        else:
            source = Source(k, v)
            found = devices.backward(plan, q, source, (out, stats), incoming, learns_bias)
            found = devices.in_own_types(found, plan, source)
        return found.q, found.k, found.v, found.sinks, None, found.bias, None
