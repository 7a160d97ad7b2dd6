"""The short way to the CPU kernel, for a layer whose call is like the previous layer's.

A layer's matrix products push the interpreter out of the processor's caches, so in a short prompt
or a decode step the checks cost more than attention itself. One layer's checks serve the rest.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _cpu
from .._frameworks import torch_backend
from .._problem import Problem


class CheckedCall(NamedTuple):
    form: tuple[Any, ...]
    problem: Problem
    out_shape: tuple[int, int, int, int]  # (batch, tokens, heads, value dim)


def form_of(q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any) -> tuple[Any, ...] | None:
    """All that the checks depend on; None unless these are plain, untracked CPU tensors."""
    if (
        torch.compiler.is_compiling()
        or not (type(q) is type(k) is type(v) is Tensor and q.is_cpu and k.is_cpu and v.is_cpu)
        or ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch_backend.BACKEND
        or not q.dtype == k.dtype == v.dtype
    ):
        return None
    return q.shape, k.shape, v.shape, q.dtype, scale, softcap


def attend_again(q: Tensor, k: Tensor, v: Tensor, call: CheckedCall) -> Tensor:
    shared = out = q.new_empty(call.out_shape)
    if call.form[3] is torch.bfloat16:  # NumPy lacks it, and the kernel reads uint16 as that
        bits = torch.uint16
        q, k, v, shared = q.view(bits), k.view(bits), v.view(bits), out.view(bits)
    _cpu.forward(
        q.numpy(), k.numpy(), v.numpy(), call.problem, shared.numpy().swapaxes(1, 2), None, None,
        torch_backend._thread_count(),
    )  # fmt: skip
    return out
