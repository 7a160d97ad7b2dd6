"""Allocates results for concrete tensors and sends them to the back end for their device."""

import os
from typing import Any

import torch
from torch import Tensor

from ... import _threads, _usage
from ..._arrays import share_tensor
from ..._backends import cpu
from ..._call import Gradients, Plan, Source
from ..._torch_internals import profiled

BACKEND = os.environ.get("CAUSAL_ATTENTION_BACKEND", "").lower()
if BACKEND not in ("", "triton"):
    raise ValueError(f"CAUSAL_ATTENTION_BACKEND is {BACKEND!r}; expected 'triton' or nothing")


def sum_type(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def empty_like_q(q: Tensor, width: int) -> Tensor:
    """Token-major if q is, as models keep it, so that their transpose back copies nothing."""
    batch, heads, queries, _ = q.shape
    if heads > 1 and queries > 1 and q.stride(1) < q.stride(2):
        strides = (queries * heads * width, width, heads * width, 1)
        return q.new_empty_strided((batch, heads, queries, width), strides)
    return q.new_empty(batch, heads, queries, width)


def forward(
    plan: Plan, q: Tensor, source: Source, want_lse: bool, want_stats: bool
) -> tuple[Tensor, Any, Any]:
    """Returns (out, lse or None, stats or None)."""
    results = (
        empty_like_q(q, plan.keys if plan.weights_only else source.v.shape[3]),
        q.new_empty(q.shape[:3], dtype=sum_type(q)) if want_lse else None,
        q.new_empty((*q.shape[:3], 2), dtype=sum_type(q)) if want_stats else None,
    )
    if plan.options.dropout:
        plan = _with_plain_seed(plan)
    if uses_triton(q):
        from ..._backends import triton

        triton.forward(plan, q, source, results)
        if _usage.is_counting():
            _usage.note_served(False, q, source.k)
    else:
        kernel = profiled(cpu.forward, "causal_attention::kernel_forward")
        kernel(plan, q, source, results, _thread_count(), share_tensor)
    return results


def backward(
    plan: Plan,
    q: Tensor,
    source: Source,
    saved: tuple[Tensor, ...],
    incoming: tuple[Tensor, ...],
    learns_bias: bool = False,
) -> Gradients:
    """All but q's are in the sum type."""
    wide, options = sum_type(q), plan.options
    # Autograd passes some zeros, as after `sgn`, with no memory behind them.
    incoming = tuple(x if x is None or x.data_ptr() else x.clone() for x in incoming)
    found = Gradients(
        empty_like_q(q, q.shape[3]),
        q.new_empty(source.k.shape, dtype=wide),
        q.new_empty(source.v.shape, dtype=wide),
        None if options.sinks is None else q.new_empty(q.shape[1], dtype=wide),
        q.new_empty(options.bias.shape, dtype=wide) if learns_bias else None,
    )
    if options.dropout:
        plan = _with_plain_seed(plan)
    if uses_triton(q):
        from ..._backends import triton

        triton.backward(plan, q, source, saved, incoming, found)
        if _usage.is_counting():
            _usage.note_served(True, q, source.k)
    else:
        kernel = profiled(cpu.backward, "causal_attention::kernel_backward")
        kernel(plan, q, source, saved, incoming, found, _thread_count(), share_tensor)
    return found


def replay(plan: Plan, q: Tensor, v: Tensor) -> Any:
    """`forward` for CPU tensors of these shapes, with all that can be decided now."""
    batch, heads, queries, _ = q.shape
    width, has_one_layout = v.shape[3], heads == 1 or queries == 1

    forward, chosen_or = cpu.prepared(plan, share_tensor), _threads.chosen_or

    def attend(q: Tensor, k: Any, v: Any, placement: Any = None) -> Tensor:
        out = (
            q.new_empty(batch, heads, queries, width) if has_one_layout else empty_like_q(q, width)
        )
        forward(q, k, v, placement, out, chosen_or(torch.get_num_threads()))
        return out

    return attend


def transfer(source: Source, k: Tensor, v: Tensor, first_keys: Any, stores: bool) -> None:
    cpu.transfer(source, k, v, first_keys, stores, _thread_count(), share_tensor)


def in_own_types(found: Gradients, plan: Plan, source: Source) -> Gradients:
    inputs = (found.q, source.k, source.v, plan.options.sinks, plan.options.bias)
    return Gradients(
        *(g if g is None else g.to(x.dtype) for g, x in zip(found, inputs, strict=True))
    )


def uses_triton(q: Tensor) -> bool:
    if q.is_cpu:
        return BACKEND == "triton"
    if q.is_cuda:
        return True
    raise ValueError(f"q is on {q.device}; expected a CPU or CUDA tensor")


def _thread_count() -> int:
    return _threads.chosen_or(torch.get_num_threads())


def _with_plain_seed(plan: Plan) -> Plan:
    return plan.with_options(seed=int(plan.options.seed) % 2**64)
