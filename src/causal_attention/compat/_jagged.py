"""Jagged nested tensors, as packed sequences with no padding."""

import torch
from torch import Tensor

from .._masks import Mask
from .._torch_internals import assert_in_graph, length_range, ragged_axis


def owners_of(edges: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` tokens, and the sequence of each. Those past the end count to the last sequence."""
    token = torch.arange(count, device=edges.device)
    return token, torch.searchsorted(edges[1:-1].contiguous(), token, right=True)


def unpack(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool
) -> tuple[Tensor, Tensor, Tensor, Mask]:
    """The values of each, (heads, all tokens, dim), and a mask that keeps sequences apart."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.layout != torch.jagged:
            raise TypeError(f"{name} is not jagged; expected three tensors of layout torch.jagged")
        if x.ndim != query.ndim or x.ndim > 4 or ragged_axis(x) != x.ndim - 2:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected (batch, heads, tokens*, dim) "
                "or (batch, tokens*, dim) for all three"
            )
        if x.shape[0] != query.shape[0]:
            raise ValueError(f"{name} has {x.shape[0]} sequences; expected {query.shape[0]}")
    first_query, queries = _extents(query)
    first_key, keys = _extents(key)
    if key.shape[-2] != value.shape[-2] and not all(
        map(torch.equal, (first_key, keys), _extents(value))
    ):
        raise ValueError("value has other offsets or lengths than key; expected a value per key")

    q, k, v = query.values(), key.values(), value.values()
    token, owners = owners_of(query.offsets(), q.shape[-2])  # type: ignore[attr-defined]
    within, start, seen = token - first_query[owners], first_key[owners], keys[owners]
    seen = torch.minimum(seen, within + 1) if is_causal else seen
    is_query = (within >= 0) & (within < queries[owners])
    return q, k, v, Mask.from_bounds(start, start + seen * is_query)


def nested_like(query: Tensor, out: Tensor) -> Tensor:
    """On query's own offsets, so that the two have one ragged size and can be added."""
    offsets, lengths = query.offsets(), query.lengths()  # type: ignore[attr-defined]
    nested = torch.nested.nested_tensor_from_jagged(
        out.movedim(-2, 0).contiguous(), offsets, lengths, 1, *length_range(query)
    )
    return nested.transpose(1, 2) if query.ndim == 4 else nested


def _extents(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where each sequence begins, and its length. There may be gaps between them."""
    offsets, lengths = x.offsets(), x.lengths()  # type: ignore[attr-defined]
    if lengths is None:
        return offsets[:-1], offsets.diff()
    are_apart = (lengths <= offsets.diff()).all()
    message = "a nested tensor's sequences overlap or are out of order; expected gaps"
    if torch.compiler.is_compiling():
        assert_in_graph(are_apart, message)
    elif not are_apart:
        raise ValueError(message)
    return offsets[:-1], lengths
