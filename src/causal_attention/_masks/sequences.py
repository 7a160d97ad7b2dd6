"""Sequences packed one after another, as running totals of their lengths describe them."""

from typing import Any

import numpy as np

from .._arrays import holds_integers, to_numpy, type_name
from .pattern import Pattern


def read_edges(
    given: dict[str, Any], queries: int | None, keys: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The totals for queries and for keys, under the caller's names, checked and as int64."""
    found = []
    for (name, value), total in zip(given.items(), (queries, keys), strict=True):
        edges = to_numpy(value, name)
        if not holds_integers(edges):
            raise TypeError(f"{name} holds {type_name(edges)}; expected integers")
        edges = edges.astype(np.int64)
        if edges.ndim != 1 or not edges.size:
            raise ValueError(f"{name} has shape {edges.shape}; expected (sequences + 1,)")
        if edges[0] != 0 or (np.diff(edges) < 0).any():
            raise ValueError(f"{name} is {edges}; expected it to start at 0 and never fall")
        if total is not None and edges[-1] > total:
            raise ValueError(f"{name} ends at {edges[-1]}; expected at most the {total} tokens")
        found.append(edges)
    if len(found[1]) != len(found[0]):
        for_q, for_k = given
        raise ValueError(f"{for_k} has {len(found[1])} entries; expected {for_q}'s {len(found[0])}")
    return found[0], found[1]


def locate_queries(pattern: Pattern, queries: int, keys: int) -> tuple[Any, Any, Any]:
    """For each query, as (batch, queries): where its sequence's keys begin and end, and its
    position if that sequence's last query stands on its last key."""
    given = {"query_edges": pattern.query_edges, "key_edges": pattern.key_edges}
    query_edges, key_edges = read_edges(given, None, None)
    row = np.arange(max(1, -(-query_edges[-1] // queries)))[:, None]
    token = np.arange(queries, dtype=np.int64) + row * queries
    # Queries past the last sequence are padding: one more sequence, with no keys.
    query_edges, key_edges = np.append(query_edges, token.size), np.append(key_edges, key_edges[-1])
    owners = np.searchsorted(query_edges, token, side="right") - 1
    first_key, end_key = key_edges[owners] - row * keys, key_edges[owners + 1] - row * keys
    if (first_key < 0).any() or (end_key > keys).any():
        raise ValueError(
            f"the packed sequences' keys end at {key_edges[1:-1]}; "
            f"expected each within one batch row of {keys} keys"
        )
    return first_key, end_key, end_key - (query_edges[owners + 1] - token)
