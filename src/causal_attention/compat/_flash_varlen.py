"""flash-attn's call for sequences packed one after another."""

import sys
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import check_integer, is_operand
from .._masks import placed_last, read_edges, within_sequences
from .._older_torch import ON_HOST
from .._plan import Options, Source, framework_of, reads_in_place
from .._torch_internals import in_forward_mode, outside_graph
from ._arguments import check_floats, in_pages, read_block_table
from ._flash import PACKED, PAGES, attend, attend_rows, empty_results, plan_for_pool
from ._flash_options import as_operand, read_options, window_as_tensor
from ._jagged import owners_of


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
    window_size: tuple[int, int] | Tensor = (-1, -1),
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

    Dropout together with `return_attn_probs` breaks a compiled graph. A traced call on pages takes
    gradients only if it was traced with them, and then copies all that the table has room for.

    `alibi_slopes` for each sequence cost one kernel call for each, on a copy of any pages. Traced
    with gradients on, they become a (heads, queries, keys) bias.
    """
    check_floats(q, "q", q, PACKED)
    for name, tensor in (("k", k), ("v", v)):
        check_floats(tensor, name, q, PACKED if block_table is None else PAGES)
    edges = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    given = softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p
    if not any(map(is_operand, (q, *edges.values()))) or (return_attn_probs and dropout_p):
        longest = (max_seqlen_q, max_seqlen_k)
        return _attend_on_host(q, k, v, edges, longest, block_table, given, return_attn_probs)

    query_edges, key_edges = (as_operand(x, name) for name, x in edges.items())
    table = None if block_table is None else as_operand(block_table, "block_table")
    # `jit.trace` checks its graph with gradients off, and must find the same one.
    if torch.is_grad_enabled() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        prefers_host = table is not None and not any(x.requires_grad for x in (q, k, v))
    else:
        prefers_host = table is not None or getattr(alibi_slopes, "ndim", 0) == 2
    if dropout_p or not prefers_host or in_forward_mode():
        return _attend_in_graph(q, k, v, query_edges, key_edges, table, given, return_attn_probs)
    out, lse = _host_operator(
        q, k, v, query_edges, key_edges, table, softmax_scale, bool(causal),
        window_as_tensor(window_size), softcap, alibi_slopes,
    )  # fmt: skip
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


@torch.library.custom_op("causal_attention::flash_varlen", mutates_args=(), **ON_HOST)
def _host_operator(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    block_table: Tensor | None, softmax_scale: float | None, causal: bool, window_size: Tensor,
    softcap: float, alibi_slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Lets a graph read pages in place. It has no gradient."""
    edges = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    given = softmax_scale, causal, window_size, softcap, alibi_slopes
    with torch.no_grad():
        out, lse, _ = _attend_on_host(q, k, v, edges, (sys.maxsize,) * 2, block_table, given, True)
    return out, lse


_host_operator.register_fake(empty_results)


def _attend_in_graph(
    q: Tensor, k: Tensor, v: Tensor, query_edges: Tensor, key_edges: Tensor, table: Tensor | None,
    given: tuple[Any, ...], return_attn_probs: bool,
) -> Any:  # fmt: skip
    """Reads no length, and no shape depends on one."""
    query_edges, key_edges = query_edges.to(q.device), key_edges.to(q.device)
    if table is not None:
        k, v = (_gather(x, table, key_edges, table.numel() * x.shape[1]) for x in (k, v))

    def locate() -> "tuple[Tensor, int]":  # in quotes for older compilers
        query, owners = owners_of(query_edges, q.shape[0])
        return query + (key_edges - query_edges)[1:][owners], k.shape[0]

    options = read_options(q, query_edges.numel() - 1, *given, locate=locate)  # type: ignore[misc]
    if getattr(options.alibi, "ndim", 0) == 2:  # the kernel takes slopes by batch row only
        distance = (locate()[0][:, None] - torch.arange(k.shape[0], device=q.device)).abs()
        slopes = options.alibi[owners_of(query_edges, q.shape[0])[1]].T[..., None]
        slopes = slopes.to(torch.promote_types(q.dtype, torch.float32))
        options = options._replace(alibi=None, bias=-slopes * distance)
    return _attend_packed(q, k, v, query_edges, key_edges, options, return_attn_probs)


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
    block_table: Any, given: tuple[Any, ...], return_attn_probs: bool,
) -> Any:  # fmt: skip
    options = read_options(q, _count_sequences(edges["cu_seqlens_q"]), *given)
    wants_probs = return_attn_probs and options.dropout > 0
    # The kernel takes slopes by batch row, so sequences with their own need a call each.
    one_by_one = wants_probs or getattr(options.alibi, "ndim", 0) == 2
    query_edges, key_edges = _read_lengths(
        edges, q, len(k) if block_table is None else None, longest
    )
    if block_table is not None:
        plan_for_pool(q[None].transpose(1, 2), {"k": k, "v": v}, Options(), 0)
        table = read_block_table(block_table, np.diff(key_edges), k)
        if reads_in_place(q) and not (one_by_one or framework_of(q, k, v).needs_gradient(q, k, v)):
            return _attend_pages(q, k, v, query_edges, key_edges, table, options, return_attn_probs)
        where = torch.from_numpy(table), torch.from_numpy(key_edges), int(key_edges[-1])
        k, v = _gather(k, *where), _gather(v, *where)
    if not one_by_one:
        return _attend_packed(q, k, v, query_edges, key_edges, options, return_attn_probs)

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
    lengths = np.diff(key_edges)
    mask = placed_last(options.mask, np.diff(query_edges), lengths)
    placement = in_pages(np.pad(table, ((0, 1), (0, 0))), lengths, k, query_edges)
    q = q[None].transpose(1, 2)
    plan = plan_for_pool(q, {"k": k, "v": v}, options._replace(mask=mask), placement.keys)
    found = attend(
        plan, q, Source(k.transpose(1, 2), v.transpose(1, 2), placement), return_attn_probs
    )
    return (found[0][0], found[1][0], q.new_empty(0)) if return_attn_probs else found[0]


def _gather(pool: Tensor, table: Tensor, key_edges: Tensor, count: int) -> Tensor:
    """The keys of every sequence, packed, and as many more as make `count`."""
    key, owners = owners_of(key_edges, count)
    is_key = key < key_edges[-1]
    within = torch.where(is_key, key - key_edges[owners], 0)
    pages = torch.where(is_key, table.to(key.device)[owners, within // pool.shape[1]], 0)
    # Indexing would count a negative page from the end. One past the end is refused.
    return pool[torch.where(pages < 0, pool.shape[0], pages), within % pool.shape[1]]
