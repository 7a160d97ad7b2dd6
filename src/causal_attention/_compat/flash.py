"""flash-attn's two differentiable functions: equal rows, and packed sequences."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._arrays import check_integer
from .._frameworks import torch as framework
from .._problem import Problem, Storage, check_arrays, check_weights_size
from . import kernel
from .arguments import check_floats, read_block_table, read_cumulative
from .flash_options import Options, read_options, reads_pages

ROWS = ("batch", "tokens", "heads", "dim")
PAGES = ("pages", "page size", "heads", "dim")
_PACKED = ("total tokens", "heads", "dim")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention with flash-attn's arguments. The last query stands on the last key.

    Args:
        q: (batch, queries, heads, dim).
        k, v: (batch, keys, KV heads, dim).
        window_size: how many keys (before, after) its own a query sees; -1 is all of them.
        softcap: 0 is off.
        alibi_slopes: (heads,) or (batch, heads).
        deterministic: has no effect, as gradients are always deterministic.
        return_attn_probs: return (out, lse, probs), with lse (batch, heads, queries). probs is
            empty without dropout; with it, the weights, negated where they were dropped.

    Returns:
        (batch, queries, heads, dim).
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_floats(tensor, name, q, ROWS)
    options = read_options(
        q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p
    )
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    check_arrays(q, k, v)
    mask = options.mask_for_equal_rows(q.shape[2], k.shape[2])
    problem = kernel.with_seed(options.problem(q, k.shape[2], mask))
    out, lse = framework.attend(q, k, v, problem, return_attn_probs)
    out = out.transpose(1, 2).contiguous()
    if not return_attn_probs:
        return out
    return out, lse, _signed_weights(q, k, problem) if problem.dropout else q.new_empty(0)


@_disable_dynamo  # the lengths are read on the host
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences packed one after another. Any of them may be empty.

    Args:
        q: (total queries, heads, dim).
        k, v: (total keys, KV heads, dim), or with `block_table` (pages, page size, KV heads, dim).
        cu_seqlens_q, cu_seqlens_k: (sequences + 1,) running totals of the lengths, from 0.
        max_seqlen_q, max_seqlen_k: at least the longest lengths.
        block_table: (sequences, pages each), the pages of each sequence in order.
        return_attn_probs: return (out, lse, probs), with lse (heads, total queries).

    Returns:
        (total queries, heads, dim).
    """
    check_floats(q, "q", q, _PACKED)
    for name, tensor in (("k", k), ("v", v)):
        check_floats(tensor, name, q, _PACKED if block_table is None else PAGES)
    query_edges = read_cumulative(cu_seqlens_q, "cu_seqlens_q", len(q))
    key_edges = read_cumulative(cu_seqlens_k, "cu_seqlens_k", len(k) if k.ndim == 3 else None)
    if len(key_edges) != len(query_edges):
        raise ValueError(
            f"cu_seqlens_k has {len(key_edges)} entries; expected cu_seqlens_q's {len(query_edges)}"
        )
    longest = (
        check_integer(max_seqlen_q, "max_seqlen_q", int(np.diff(query_edges).max(initial=0))),
        check_integer(max_seqlen_k, "max_seqlen_k", int(np.diff(key_edges).max(initial=0))),
    )
    sequences = len(query_edges) - 1
    options = read_options(
        q, sequences, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p
    )
    wants_probs = return_attn_probs and options.dropout > 0

    table = None
    if block_table is not None:
        check_pool(q[None], k, v, "k", "v")
        table = read_block_table(block_table, np.diff(key_edges), k)
        if wants_probs or framework.needs_gradient(q, k, v) or not reads_pages(q):
            k, v, table = _gather(k, table, key_edges), _gather(v, table, key_edges), None
    q = q[None].transpose(1, 2)
    k, v = ((x[None] if table is None else x).transpose(1, 2) for x in (k, v))
    if table is None:
        check_arrays(q, k, v)

    # The kernel takes slopes by batch row, so sequences with their own need a call each.
    one_by_one = wants_probs or (options.slopes is not None and options.slopes.ndim == 2)
    parts = _split(q, query_edges, key_edges, table, options, one_by_one)
    results = [framework.attend(part, k, v, problem, return_attn_probs) for part, problem in parts]
    out = _join([out[0].transpose(0, 1) for out, _ in results], 0).contiguous()
    if not return_attn_probs:
        return out
    probs = q.new_zeros((sequences, q.shape[1], *longest) if wants_probs else 0)
    for row, (part, problem), (first, end) in zip(probs, parts, pairwise(key_edges), strict=False):
        row[:, : part.shape[2], : end - first] = _signed_weights(part, k, problem)[
            0, ..., first:end
        ]
    return out, _join([lse[0] for _, lse in results if lse is not None], 1), probs


def check_pool(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str) -> None:
    """`check_arrays` for a cache in flash-attn's layout, whose first axis is not q's batch."""
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}; expected {k_name}'s first three axes, "
            f"{tuple(k.shape[:3])}"
        )
    check_arrays(*(x[:0].transpose(1, 2) for x in (q, k, v)))


def _split(
    q: Tensor,
    query_edges: np.ndarray,
    key_edges: np.ndarray,
    table: np.ndarray | None,
    options: Options,
    one_by_one: bool,
) -> list[tuple[Tensor, Problem]]:
    """The queries and the problem of each kernel call."""
    # Queries past the last sequence are padding: one more sequence, with no keys.
    query_edges, key_edges = np.append(query_edges, q.shape[2]), np.append(key_edges, key_edges[-1])
    counts, lengths = np.diff(query_edges), np.diff(key_edges)
    first_keys = key_edges[:-1] if table is None else np.zeros_like(lengths)
    end_keys = first_keys + lengths
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(len(owners)) + (end_keys - query_edges[1:])[owners]
    keys = int(end_keys.max())
    if table is not None:
        table = np.pad(table, ((0, 1), (0, 0)))

    parts = []
    for first, end in pairwise(range(len(counts) + 1) if one_by_one else (0, len(counts))):
        span = slice(query_edges[first], query_edges[end])
        part, own, own_options = q[:, :, span], owners[span], options
        if options.slopes is not None and options.slopes.ndim == 2:
            slopes = options.slopes[first] if first < len(options.slopes) else None
            own_options = options._replace(slopes=slopes)
        mask = options.mask_at(positions[None, span], first_keys[own], end_keys[own])
        problem = kernel.with_seed(own_options.problem(part, keys, mask))
        if table is not None:
            starts = query_edges[first : end + 1] - query_edges[first]
            storage = Storage(keys, pages=table[first:end], query_starts=starts)
            problem = problem._replace(storage=storage)
        parts.append((part, problem))
    return parts


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _gather(pool: Tensor, table: np.ndarray, key_edges: np.ndarray) -> Tensor:
    """The keys of every sequence, packed."""
    owners = np.repeat(np.arange(len(table)), np.diff(key_edges))
    page, slot = np.divmod(np.arange(len(owners)) - key_edges[owners], pool.shape[1])
    return pool[torch.from_numpy(table[owners, page]), torch.from_numpy(slot)]


def _signed_weights(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    check_weights_size(q, k.shape[2])
    with torch.no_grad():
        weights = kernel.weights_of(q, k, problem)
        return torch.where(kernel.survivors(q, k, problem), weights, -weights)
