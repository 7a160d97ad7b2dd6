"""Keeps each query to its own sequence, as the `cu_seq_lens_q` and `cu_seq_lens_k` keywords ask."""

from typing import Any

import numpy as np
from torch._compile import _disable_dynamo

from .._bounds import Pattern, as_arrays
from .._compat.arguments import read_cumulative
from .._mask import Mask, build_mask


@_disable_dynamo  # the lengths are read on the host
def within_sequences(
    mask: Mask,
    cu_seq_lens_q: Any,
    cu_seq_lens_k: Any,
    shape: tuple[int, int, int],
    align: bool = False,
    chunk: int = 0,
) -> Mask:
    """The totals run through all rows of `shape` = (batch, queries, keys).

    With `align`, the mask knows nothing of the sequences, and is moved so that the last query of
    each stands on its last key. A causal mask in blocks of `chunk` restarts them in each sequence.
    """
    batch, queries, keys = shape
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        missing = "cu_seq_lens_q" if cu_seq_lens_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None; expected cu_seq_lens_q and cu_seq_lens_k together")
    query_edges = read_cumulative(cu_seq_lens_q, "cu_seq_lens_q", batch * queries)
    key_edges = read_cumulative(cu_seq_lens_k, "cu_seq_lens_k", batch * keys)
    if query_edges[-1] != batch * queries:
        raise ValueError(
            f"cu_seq_lens_q ends at {query_edges[-1]}; expected all {batch * queries} tokens"
        )
    if len(key_edges) != len(query_edges):
        raise ValueError(
            f"cu_seq_lens_k has {len(key_edges)} entries; "
            f"expected cu_seq_lens_q's {len(query_edges)}"
        )
    owners = np.repeat(np.arange(len(query_edges) - 1), np.diff(query_edges)).reshape(
        batch, queries
    )
    row = np.arange(batch)[:, None]
    first_key, end_key = key_edges[owners] - row * keys, key_edges[owners + 1] - row * keys
    if (first_key < 0).any() or (end_key > keys).any():
        raise ValueError(f"cu_seq_lens_k is {key_edges}; expected no sequence to span batch rows")

    start, stop, _, _, expiry = as_arrays(mask._lower(queries, keys), queries)
    if align:
        shift = end_key - (query_edges[owners + 1] - row * queries) - (keys - queries)
        start, stop = start + shift, stop + shift
    elif (np.minimum(stop, keys) + row * keys > key_edges[-1]).any():
        raise ValueError(
            f"cu_seq_lens_k ends at {key_edges[-1]}; expected it to cover the cached keys too"
        )
    if chunk:
        is_valid = True if expiry is None else expiry > 0
        left_padding = np.broadcast_to(is_valid, (batch, keys)).argmax(axis=1)[:, None]
        start = stop - 1 - (stop - 1 - np.maximum(first_key, left_padding)) % chunk
    start, stop = np.clip(start, first_key, end_key), np.clip(stop, first_key, end_key)
    return build_mask(Pattern(start=start, stop=stop, expiry=expiry))
