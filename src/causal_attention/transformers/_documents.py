"""Finds where the documents that are packed into a row begin."""

import functools
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from .._masks import read_edges
from .._torch_internals import assert_in_graph, is_recording

STARTS = "_causal_attention_starts"  # on a cache that holds packed documents
TOKENS = "_causal_attention_tokens"  # on a cache that knows its tokens: _tokens.py


class Packing(NamedTuple):
    """What one call of a model says about its documents."""

    position_ids: Any = None
    query_edges: Any = None  # cu_seq_lens_q
    key_edges: Any = None
    cached_starts: Tensor | None = None  # what `find_starts` gave for the tokens in the cache

    def is_empty(self) -> bool:
        return self.position_ids is self.query_edges is self.key_edges is self.cached_starts is None


def find_starts(
    packing: Packing, queries: Tensor, first_key: int, keys: int, padding: Tensor | None
) -> Tensor | None:
    """Booleans (batch, tokens so far), true where a document follows another. None if none does.

    Args:
        queries: their indices among those tokens, (batch, queries).
        padding: the model's 2-D `attention_mask`.
    """
    batch, tokens = queries.shape[0], first_key + keys
    found = []
    if (cached := packing.cached_starts) is not None:
        if cached.shape[0] not in (1, batch):
            raise ValueError(
                f"the cache holds packed documents in {cached.shape[0]} rows; expected the "
                f"call's {batch}. Select or repeat rows before filling it"
            )
        is_cached = torch.arange(tokens, device=queries.device) < queries[:, :1]
        found.append(with_length(cached, tokens) & is_cached)
    if (positions := _by_token(packing.position_ids, queries)) is not None:
        has_grids = packing.position_ids.ndim == 3 and packing.position_ids.shape[0] == 3
        restarts = _restarts(positions, queries, padding, tokens, has_grids)
        if cached is None and queries.shape[1] == 1 and is_recording():
            # Allowing for it would slow down every compiled step of decoding.
            assert_in_graph(
                ~restarts.any(),
                "causal_attention cannot start a cache's second document in a compiled call of "
                "one token. Pass more of the document, or make this call without compiling",
            )
        else:
            # A query past the keys, as in cross-attention, lands in a column that is cut off.
            nowhere = restarts.new_zeros(batch, tokens + 1)
            found.append(nowhere.scatter(1, queries.clamp(max=tokens), restarts)[:, :tokens])
    if packing.query_edges is not None or packing.key_edges is not None:
        check_edges(packing.query_edges, packing.key_edges, queries.numel(), batch * keys)
        edges = torch.as_tensor(packing.key_edges, device=queries.device).long()
        flags = edges.new_zeros(batch * keys + 1).scatter(0, edges, 1)[:-1].view(batch, keys)
        found.append(torch.nn.functional.pad(flags[:, 1:] > 0, (first_key + 1, 0)))
    if not found:
        return None
    starts = found[0]
    for more in found[1:]:
        starts = starts | more
    return starts if is_recording() or starts.is_meta or starts.any() else None


def may_restart(position_ids: Any) -> bool:
    """A quick test that spares each step of decoding the search. A lone token needs position 0."""
    if not isinstance(position_ids, Tensor) or position_ids.ndim not in (2, 3):
        return False
    if position_ids.shape[-1] != 1:
        return True
    return is_recording() or not (position_ids.is_meta or bool(position_ids.all()))


def check_edges(for_q: Any, for_k: Any, queries: int, keys: int) -> None:
    """`queries` and `keys` count through all the batch rows, as the totals do."""
    if for_q is None or for_k is None:
        missing = "cu_seq_lens_q" if for_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None; expected cu_seq_lens_q and cu_seq_lens_k together")
    if not is_recording():
        end = read_edges({"cu_seq_lens_q": for_q, "cu_seq_lens_k": for_k}, queries, keys)[0][-1]
        if end != queries:
            raise ValueError(f"cu_seq_lens_q ends at {end}; expected all {queries} tokens")


@functools.cache
def follow_cache_rows() -> None:
    """When a cache's rows are chosen anew, their documents and tokens go with them."""
    for name in ("reorder_cache", "batch_select_indices", "batch_repeat_interleave"):
        if method := getattr(transformers.Cache, name, None):
            setattr(transformers.Cache, name, _with_notes(method, "repeat" in name))


def _with_notes(method: Any, repeats: bool) -> Any:
    @functools.wraps(method)
    def moving(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for name in (STARTS, TOKENS):
            if (notes := getattr(self, name, None)) is not None:
                rows = torch.as_tensor((*args, *kwargs.values())[0], device=notes.device)
                setattr(self, name, notes.repeat_interleave(rows, 0) if repeats else notes[rows])
        return result

    return moving


def own_run(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Where the run of equal ids around each token starts and stops."""
    tokens = ids.shape[1]
    index = torch.arange(tokens, device=ids.device)
    starts = torch.where(ids != ids.roll(1, 1), index, 0).cummax(1).values
    stops = torch.where(ids != ids.roll(-1, 1), index + 1, tokens).flip(1).cummin(1).values.flip(1)
    return starts, stops


def with_length(flags: Tensor, tokens: int) -> Tensor:
    """Cut, or filled with False."""
    return torch.nn.functional.pad(flags, (0, tokens - flags.shape[1]))


def _by_token(position_ids: Any, queries: Tensor) -> Tensor | None:
    """One position for each query, or None if these are not the positions of these queries."""
    if not isinstance(position_ids, Tensor):
        return None
    if position_ids.ndim == 3 and position_ids.shape[0] in (3, 4):
        # Time, height and width are all least only where a document starts. A fourth counts tokens.
        position_ids = position_ids[0] if position_ids.shape[0] == 4 else position_ids.amax(0)
    batch, length = queries.shape
    if position_ids.ndim != 2 or position_ids.shape[1] != length or not length:
        return None
    if position_ids.shape[0] != 1 and position_ids.shape[0] != batch:
        return None
    return position_ids.to(queries.device).expand(batch, -1)  # type: ignore[no-any-return]


def _restarts(
    positions: Tensor, queries: Tensor, padding: Tensor | None, tokens: int, has_grids: bool
) -> Tensor:
    """The real tokens whose position goes back, or is the row's least again.

    After cached tokens the least is 0. An image's grid goes back at each of its rows.
    """
    is_real, real_before = torch.ones_like(queries, dtype=torch.bool), queries
    if padding is not None:
        real = with_length(padding.bool(), tokens + 1).expand(queries.shape[0], -1)
        is_real = real.gather(1, queries.clamp(max=tokens))
        real_before = real.long().cumsum(1).gather(1, queries.clamp(max=tokens)) - is_real.long()
    least = positions.masked_fill(~is_real, 2**31 - 1).amin(1, keepdim=True)
    is_least = is_real & (positions == least * (real_before[:, :1] == 0))
    # An image's tokens may share a position. Only in a row that otherwise counts up by one is a
    # repeat of the least a document of one token.
    follows_real = is_real & is_real.roll(1, 1) & (queries != queries[:, :1])
    steps = (positions - positions.roll(1, 1)).where(follows_real, 1)
    counts_up = ((steps == 1) | is_least).all(1, keepdim=True)
    restarts = is_least & (real_before > 0) & (counts_up | (steps != 0))
    return restarts if has_grids else restarts | (steps < 0)
