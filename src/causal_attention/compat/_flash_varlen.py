"""flash-attn's call for sequences packed one after another."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import check_integer, is_operand
from .._masks import placed, read_edges, within_sequences
from .._plan import (
    Options,
    Source,
    framework_of,
    reads_in_place,
)
from .._torch_internals import outside_graph
from ._arguments import check_floats, in_pages, read_block_table
from ._flash import PAGES, attend, attend_rows, plan_for_pool
from ._flash_options import read_options

_PACKED = ("total tokens", "heads", "dim")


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
    edges = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options = read_options(
        q,
        _count_sequences(cu_seqlens_q),
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        dropout_p,
    )
    # The kernel takes slopes by batch row, so sequences with their own need a call each.
    one_by_one = (return_attn_probs and options.dropout > 0) or getattr(
        options.alibi, "ndim", 0
    ) == 2
    if one_by_one or block_table is not None:
        longest = (max_seqlen_q, max_seqlen_k)
        return _attend_on_host(
            q, k, v, edges, longest, block_table, options, one_by_one, return_attn_probs
        )
    if not any(map(is_operand, (q, *edges.values()))):
        _read_lengths(edges, q, len(k), (max_seqlen_q, max_seqlen_k))
    return _attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options, return_attn_probs)


def _count_sequences(edges: Any) -> int:
    return int(edges.numel() if isinstance(edges, Tensor) else np.size(edges)) - 1


def _read_lengths(
    edges: dict[str, Any], q: Tensor, keys: int | None, longest: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    found = read_edges(edges, len(q), keys)
    for name, most, totals in zip(("max_seqlen_q", "max_seqlen_k"), longest, found, strict=True):
        check_integer(most, name, int(np.diff(totals).max(initial=0)))
    return found


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_edges: Any,
    key_edges: Any,
    options: Options,
    return_attn_probs: bool,
) -> Any:
    mask = within_sequences(options.mask, query_edges, key_edges, aligned=True)
    found = attend_rows(q[None], k[None], v[None], options._replace(mask=mask), return_attn_probs)
    return (found[0][0], found[1][0], found[2]) if return_attn_probs else found[0]


@outside_graph
def _attend_on_host(
    q: Tensor, k: Tensor, v: Tensor, edges: dict[str, Any], longest: tuple[int, int],
    block_table: Any, options: Options, one_by_one: bool, return_attn_probs: bool,
) -> Any:  # fmt: skip
    """The calls whose very shapes depend on the lengths."""
    query_edges, key_edges = _read_lengths(
        edges, q, len(k) if block_table is None else None, longest
    )
    if block_table is not None:
        plan_for_pool(q[None].transpose(1, 2), {"k": k, "v": v}, Options(), 0)
        table = read_block_table(block_table, np.diff(key_edges), k)
        if reads_in_place(q) and not (one_by_one or framework_of(q, k, v).needs_gradient(q, k, v)):
            return _attend_pages(q, k, v, query_edges, key_edges, table, options, return_attn_probs)
        k, v = _gather(k, table, key_edges), _gather(v, table, key_edges)
    if not one_by_one:
        return _attend_packed(q, k, v, query_edges, key_edges, options, return_attn_probs)

    wants_probs = return_attn_probs and options.dropout > 0
    probs = q.new_zeros((len(query_edges) - 1, q.shape[1], *longest) if wants_probs else 0)
    outs, lses = [], []
    for index, (rows, keys) in enumerate(
        zip(*map(pairwise, _with_padding(query_edges, key_edges, q)), strict=True)
    ):
        is_padding, own = index == len(query_edges) - 1, options
        if getattr(options.alibi, "ndim", 0) == 2:
            own = options._replace(alibi=None if is_padding else options.alibi[index])
        parts = q[None, slice(*rows)], k[None, slice(*keys)], v[None, slice(*keys)]
        found = attend_rows(*parts, own, return_attn_probs)
        out, lse, weights = found if return_attn_probs else (found, found, found)
        outs.append(out[0])
        lses.append(lse)
        if wants_probs and not is_padding:
            probs[index, :, : weights.shape[2], : weights.shape[3]] = weights[0]
    return (torch.cat(outs), torch.cat(lses, 2)[0], probs) if return_attn_probs else torch.cat(outs)


def _with_padding(query_edges: np.ndarray, key_edges: np.ndarray, q: Tensor) -> tuple[Any, Any]:
    """Queries past the last sequence are one more sequence, with no keys."""
    return np.append(query_edges, len(q)), np.append(key_edges, key_edges[-1])


def _attend_pages(
    q: Tensor, k: Tensor, v: Tensor, query_edges: np.ndarray, key_edges: np.ndarray,
    table: np.ndarray, options: Options, return_attn_probs: bool,
) -> Any:  # fmt: skip
    query_edges, key_edges = _with_padding(query_edges, key_edges, q)
    counts, lengths = np.diff(query_edges), np.diff(key_edges)
    positions = np.arange(len(q)) + (lengths - query_edges[1:]).repeat(counts)
    mask = placed(options.mask, positions[None], 0, lengths.repeat(counts))
    placement = in_pages(np.pad(table, ((0, 1), (0, 0))), lengths, k, query_edges)
    q = q[None].transpose(1, 2)
    plan = plan_for_pool(q, {"k": k, "v": v}, options._replace(mask=mask), placement.keys)
    found = attend(
        plan, q, Source(k.transpose(1, 2), v.transpose(1, 2), placement), return_attn_probs
    )
    return (found[0][0], found[1][0], q.new_empty(0)) if return_attn_probs else found[0]


def _gather(pool: Tensor, table: np.ndarray, key_edges: np.ndarray) -> Tensor:
    """The keys of every sequence, packed."""
    owners = np.repeat(np.arange(len(table)), np.diff(key_edges))
    page, slot = np.divmod(np.arange(len(owners)) - key_edges[owners], pool.shape[1])
    return pool[torch.from_numpy(table[owners, page]), torch.from_numpy(slot)]
