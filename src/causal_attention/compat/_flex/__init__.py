"""`torch.nn.attention.flex_attention.flex_attention`, with no compiler.

operators.py     the two passes as operators, for compiled programs
passes.py        the forward and the backward pass
assembly.py      a graph as the kernel's code: csrc/score_program.hpp
derivatives.py   the graph of its gradients
lowering.py      a trace as a graph
tracing.py       what a user's function does, step by step
hidden.py        the steps that a compiler does not show
names.py         the names under which PyTorch shows each step
functions.py     PyTorch's functions in the graph's operations
values.py        the graph
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._masks import EVERY_KEY, from_blocks, read_block_mask
from ..._plan import Options, make_plan, read_inputs, reads_in_place
from ..._torch_internals import is_watched
from ..._usage import pass_on
from .._arguments import check_floats
from . import operators, passes
from .tracing import trace

_INDICES = (torch.int64,) * 4


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """FlexAttention with PyTorch's arguments, fused on the CPU, forward and backward.

    Args:
        query: (batch, heads, queries, dim).
        key: (batch or 1, heads, keys, dim).
        value: (batch or 1, heads, keys, value dim).
        score_mod: `score_mod(score, b, h, i, j)` gives the new score of query i and key j. The
            tensors that it uses get gradients.
        block_mask: a `BlockMask`. Without one, every query sees every key.
        scale: `1 / sqrt(dim)` by default.
        enable_gqa: lets key and value have fewer heads than query.
        return_lse: also returns the natural log of each softmax's denominator.
        kernel_options: has no effect on the CPU.
        return_aux: an `AuxRequest`, for an `AuxOutput` as the second result.

    Raises:
        NotImplementedError: `score_mod` uses an operation that cannot be fused.
        IndexError: it indexes a tensor out of range on a pair that the mask shows.
    """
    if isinstance(query, Tensor) and not (query.is_cpu and reads_in_place(query)):
        if not is_watched():
            pass_on("flex_attention on a GPU")
        from torch.nn.attention.flex_attention import flex_attention as theirs

        more = {} if return_aux is None else {"return_aux": return_aux}
        given = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
        return theirs(*given, kernel_options, **more)

    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected one")
    q, k, v = _checked(query, key, value, enable_gqa)
    make_plan(q, k, v, Options(EVERY_KEY, scale))
    tables = None if block_mask is None else read_block_mask(block_mask, q.shape[2], k.shape[2])
    traced = None
    if score_mod is not None:
        types = passes.sum_type(q), *_INDICES
        traced = trace(score_mod, "score_mod", types, q if q.requires_grad else k)
    if is_watched():
        rule = None if tables is None else trace(tables.rule, "mask_mod", _INDICES)
        out, lse, stats = operators.attend(q, k, v, (traced, rule), tables, scale)
    else:
        mask = EVERY_KEY if tables is None else from_blocks(tables, (*q.shape[:3], k.shape[2]))
        captured = traced.captured if traced else ()
        out, lse, stats = passes.Attend.apply(passes.Job(mask, scale, traced), q, k, v, *captured)

    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    largest = torch.where(stats[..., 1] == 0, -torch.inf, stats[..., 0])
    return out, AuxOutput(
        lse if return_aux.lse else None, largest if return_aux.max_scores else None
    )


def _checked(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_floats(tensor, name, query, ("batch", "heads", "tokens", "dim"))
    q, k, v = read_inputs(query, key, value)
    if not enable_gqa and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"query has {q.shape[1]} heads and key has {k.shape[1]}; "
            "expected equal numbers, or enable_gqa=True"
        )
    if k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    return q, k, v
