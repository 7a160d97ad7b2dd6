"""Allocates results for concrete tensors and sends them to the back end for their device."""

import os
from typing import Any

import torch
from torch import Tensor

from .. import _cpu, _threads
from .._problem import Problem

BACKEND = os.environ.get("CAUSAL_ATTENTION_BACKEND", "").lower()
if BACKEND not in ("", "triton"):
    raise ValueError(f"CAUSAL_ATTENTION_BACKEND is {BACKEND!r}; expected 'triton' or nothing")


def sum_type(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def empty_like_q(q: Tensor, width: int) -> Tensor:
    """Token-major if q is, as models keep it, so that their transpose back copies nothing."""
    batch, heads, queries, _ = q.shape
    if q.stride(1) < q.stride(2):
        strides = (queries * heads * width, width, heads * width, 1)
        return q.new_empty_strided((batch, heads, queries, width), strides)
    return q.new_empty((batch, heads, queries, width))


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, want_lse: bool, want_stats: bool
) -> tuple[Tensor, Any, Any]:
    """Returns (out, lse or None, stats or None)."""
    out = empty_like_q(q, problem.out_shape(q, k, v)[3])
    lse = q.new_empty(q.shape[:3], dtype=sum_type(q)) if want_lse else None
    stats = q.new_empty((*q.shape[:3], 2), dtype=sum_type(q)) if want_stats else None
    if _uses_triton(q):
        from .. import _triton

        _triton.forward(q, k, v, _with_plain_seed(problem), out, lse, stats)
    else:
        _cpu.forward(
            _share(q), _share(k), _share(v), _share_options(problem),
            _share(out), _share(lse), _share(stats), _thread_count(),
        )  # fmt: skip
    return out, lse, stats


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    saved: tuple[Tensor, ...],
    incoming: tuple[Tensor, ...],
    keep_wide: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the gradients of q, k, v and sinks (or None), in their own types.

    `keep_wide` leaves those of k and v in the sum type, for a caller that has more to add.
    """
    wide = sum_type(q)
    grad_q = empty_like_q(q, q.shape[3])
    grad_k, grad_v = k.new_empty(k.shape, dtype=wide), v.new_empty(v.shape, dtype=wide)
    shares = None if problem.sinks is None else q.new_empty(q.shape[:3], dtype=wide)
    gradients = (grad_q, grad_k, grad_v, shares)
    if _uses_triton(q):
        from .. import _triton

        _triton.backward(q, k, v, _with_plain_seed(problem), saved, incoming, gradients)
    else:
        shared: list[Any] = [tuple(map(_share, group)) for group in (saved, incoming, gradients)]
        _cpu.backward(
            _share(q), _share(k), _share(v), _share_options(problem),
            shared[0], shared[1], shared[2], _thread_count(),
        )  # fmt: skip
    grad_sinks = None if shares is None else shares.sum((0, 2)).to(problem.sinks.dtype)
    if not keep_wide:
        grad_k, grad_v = grad_k.to(k.dtype), grad_v.to(v.dtype)
    return grad_q, grad_k, grad_v, grad_sinks


def _uses_triton(q: Tensor) -> bool:
    if q.is_cpu:
        return BACKEND == "triton"
    if q.is_cuda:
        return True
    raise ValueError(f"q is on {q.device}; expected a CPU or CUDA tensor")


def _thread_count() -> int:
    return _threads.chosen_or(torch.get_num_threads())


def _share(tensor: Tensor | None) -> Any:
    """The same memory as a NumPy array. The kernel reads uint16 as bfloat16."""
    if tensor is None:
        return None
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.resolve_neg().view(torch.uint16)
    return tensor.numpy(force=True)


def _with_plain_seed(problem: Problem) -> Problem:
    if isinstance(problem.seed, Tensor):
        return problem._replace(seed=int(problem.seed) % 2**64)
    return problem


def _share_options(problem: Problem) -> Problem:
    alibi, sinks, bias = problem.alibi, problem.sinks, problem.bias
    if alibi is not None or sinks is not None or bias is not None:
        problem = problem._replace(alibi=_share(alibi), sinks=_share(sinks), bias=_share(bias))
    return _with_plain_seed(problem)
