"""The Triton back end: the `forward` and `backward` of a back end, on tensors.

    weights.py            `weights`, as attention over columns of the identity
    bias.py               the bias's gradient, from the dense weights
    launch.py             grids, workspaces and the launches
    forward_kernels.py    prefill and decode, and the merge of split keys
    backward_kernels.py   the gradient of q, then those of k and v
    steps.py              load, score, hide, drop: what all the kernels share
    walk.py               which tiles a program visits
    tables.py             masks with arrays, sorted into tiles on the host
    arguments.py          the values that the kernels take
    configs.py            tile sizes

A *slab* is one KV head of one batch row. Its *rows* are the queries of every head in the group,
interleaved: row r is query `r // group` of the group's head `r % group`. One tile of K and V thus
serves the whole group, and a decode step fills a tile with heads.
"""

from typing import Any

import torch
from torch import Tensor

from ..._call import Gradients, Plan, Source
from ..._versions import at_least

_FLOOR = "3.6"
_NEEDS = f'CUDA tensors need triton {_FLOOR} or later (pip install "causal-attention[gpu]")'
try:
    import triton
except ImportError as error:
    raise ImportError(f"{_NEEDS}; importing it failed: {error}") from error
if not at_least("triton", _FLOOR):  # ahead of the names that an older one lacks
    raise ImportError(f"{_NEEDS}; found {triton.__version__}")

from . import bias, launch, weights  # noqa: E402
from .configs import INTERPRETED, MAX_DIM, describe  # noqa: E402

_MAX_TOKENS = 2**30  # rows and keys are counted in 32 bits; offsets into memory have 64


def forward(plan: Plan, q: Tensor, source: Source, results: tuple[Any, ...]) -> None:
    _check_supported(plan, q, source)
    with torch.cuda.device_of(q):
        (weights if plan.weights_only else launch).forward(plan, q, source, results)


def backward(
    plan: Plan,
    q: Tensor,
    source: Source,
    saved: tuple[Tensor, ...],
    incoming: tuple[Tensor | None, ...],
    gradients: Gradients,
) -> None:
    with torch.cuda.device_of(q):
        run = (weights if plan.weights_only else launch).backward
        sinks = gradients.sinks
        shares = None if sinks is None else sinks.new_empty(q.shape[:3])  # one for each query
        run(plan, q, source, saved, incoming, gradients._replace(sinks=shares))
        if shares is not None:
            torch.sum(shares, (0, 2), out=sinks)
        if gradients.bias is not None:
            bias.differentiate(plan, q, source, incoming, gradients.bias.zero_())


def _check_capturable(plan: Plan, source: Source) -> None:
    """A CUDA graph replays only the launches, with all that the host worked out frozen in."""
    if plan.options.dropout:
        frozen = "dropout's seed"
    elif source.placement is not None:
        frozen = "a cache's length"
    elif not isinstance(plan.bounds().start, int):
        frozen = "a mask with arrays"
    else:
        return
    raise RuntimeError(
        f"a CUDA graph is being captured, and would freeze {frozen}; expected this call outside it"
    )


def _check_supported(plan: Plan, q: Tensor, source: Source) -> None:
    k, v, placement = source
    if q.is_cpu and not INTERPRETED:
        raise ValueError(
            "q is on the CPU and CAUSAL_ATTENTION_BACKEND is 'triton'; expected a CUDA tensor, "
            "or TRITON_INTERPRET=1 as well"
        )
    describe(q.device)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        _check_capturable(plan, source)
    if q.dtype == torch.float64:
        raise TypeError("q is float64; the Triton back end expects float32, float16 or bfloat16")
    if q.dtype == torch.bfloat16 and INTERPRETED:
        raise TypeError(
            "q is bfloat16, which Triton's interpreter multiplies wrongly; "
            "expected float32 or float16 while TRITON_INTERPRET is set"
        )
    for name, dim in (("q", q.shape[3]), ("v", v.shape[3])):
        if dim > MAX_DIM:
            raise ValueError(f"{name} has dim {dim}; the Triton back end expects at most {MAX_DIM}")
    if placement is not None and (
        placement.pages is not None or placement.query_starts is not None
    ):
        raise NotImplementedError(
            f"pages have no Triton kernel, and q is on {q.device}; expected the CPU back end"
        )
    rows = q.shape[2] * (q.shape[1] // k.shape[1])
    if rows + plan.keys > _MAX_TOKENS:
        raise ValueError(
            f"q has {rows} queries per KV head and k has {plan.keys} keys; "
            "the Triton back end expects at most 2**30 together"
        )
