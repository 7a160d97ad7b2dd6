"""Continuous batching (`generate_batch`), with its pages read where they lie.

transformers has no registry for this, so two of its methods are wrapped. For any other attention
implementation they run as they were.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import weakref
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from .._arrays import to_numpy
from .._masks import PLAIN_CAUSAL, Mask, causal, placed_last, within_sequences
from .._plan import Placement, Source, reads_in_place
from .._versions import require
from ._cached import CachedPair
from ._calls import is_ours

_PACKAGE = "transformers.generation.continuous_batching"
# Each method's module, class and name, and the parameters that we are written for.
_SWITCH = (
    "continuous_api",
    "ContinuousBatchingManager",
    "switch_to_cb_friendly_attn",
    ("model", "..."),
)
_UPDATE = (
    "cache",
    "PagedAttentionCache",
    "update",
    ("key_states", "value_states", "layer_idx", "kwargs"),
)
_PAGES = (
    "cache_allocators.full_attention",
    "FullAttentionCacheAllocator",
    "get_cache_for_block_table",
    ("layer_idx",),
)

# For each kind of layer, the step that was last seen, and its mask and pages.
_steps: "weakref.WeakKeyDictionary[Any, tuple[Tensor, Mask, Placement | None]]" = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def allow_continuous_batching() -> None:
    try:
        require("continuous batching")
        manager, cache, _ = (_owner_of(*x) for x in (_SWITCH, _UPDATE, _PAGES))
    except ImportError as error:
        # The first would only log an error that the second raises.
        for name in ("generate_batch", "init_continuous_batching"):
            if method := getattr(transformers.GenerationMixin, name, None):
                setattr(transformers.GenerationMixin, name, _refused_if_ours(method, str(error)))
        return
    switch, update = manager.switch_to_cb_friendly_attn, cache.update

    @functools.wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return None if is_ours(model) else switch(self, model, *args, **kwargs)

    @functools.wraps(update)
    def update_in_place_if_ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(self):
            return _update_in_place(update, self, *args, **kwargs)
        return update(self, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = switch_unless_ours
    cache.update = update_in_place_if_ours


def _owner_of(module: str, owner: str, method: str, parameters: tuple[str, ...]) -> Any:
    """The class, if its method is as we know it."""
    with contextlib.suppress(ImportError, AttributeError):
        found = getattr(importlib.import_module(f"{_PACKAGE}.{module}"), owner)
        names = tuple(inspect.signature(getattr(found, method)).parameters)[1:]
        if parameters in (names, (*names[:1], "...")):
            return found
    raise ImportError(
        f"continuous batching (generate_batch) needs {owner}.{method}({', '.join(parameters)}), "
        f"which transformers {transformers.__version__} has changed. Upgrade causal-attention, or "
        "pad the batch and call generate"
    )


def _refused_if_ours(method: Any, reason: str) -> Any:
    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(self):
            raise ImportError(reason)
        return method(self, *args, **kwargs)

    return checked


def _update_in_place(
    update: Any, cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
) -> Any:
    allocator = cache.layer_to_allocator[layer_idx]
    read_index = kwargs["read_index"][allocator.index]
    step = _steps.get(allocator)
    if step is None or step[0] is not read_index:
        step = _steps[allocator] = read_index, *_describe_step(allocator, kwargs, key_states)
    _, mask, placement = step
    if placement is None:
        k, v = update(cache, key_states, value_states, layer_idx, kwargs)
        return CachedPair(lambda: Source(k, v), lambda: (k, v), mask).stand_ins(k, v, k.shape[2])

    # Asked to read nothing, it only writes.
    kwargs["read_index"] = [index[:0] for index in kwargs["read_index"]]
    update(cache, key_states, value_states, layer_idx, kwargs)
    k, v = (x.transpose(1, 2) for x in allocator.get_cache_for_block_table(layer_idx))

    def gather() -> tuple[Tensor, Tensor]:
        place = read_index // k.shape[2], slice(None), read_index % k.shape[2]
        return k[place].transpose(0, 1)[None], v[place].transpose(0, 1)[None]

    pair = CachedPair(lambda: Source(k, v, placement), gather, mask)
    return pair.stand_ins(key_states, value_states, len(read_index))


def _describe_step(allocator: Any, kwargs: Any, k: Tensor) -> tuple[Mask, Placement | None]:
    query_edges = to_numpy(kwargs["cu_seq_lens_q"], "cu_seq_lens_q").astype(np.int64)
    key_edges = to_numpy(kwargs["cu_seq_lens_k"][allocator.layer_type], "cu_seq_lens_k").astype(
        np.int64
    )
    rows = to_numpy(kwargs["read_index"][allocator.index], "read_index")
    # A window's pages are a ring, and latent ones are no K and V, so transformers gathers those.
    is_paged = type(allocator).__name__ == _PAGES[1] and reads_in_place(k)
    if not (is_paged and rows.size and query_edges[-1] == k.shape[2]):
        mask = causal(window=getattr(allocator, "sliding_window", None))
        return within_sequences(mask, query_edges, key_edges, aligned=True), None

    lengths, size = np.diff(key_edges), allocator.tokens_per_page
    pages = [rows[first:end:size] // size for first, end in itertools.pairwise(key_edges)]
    page_starts = np.cumsum([0, *map(len, pages)], dtype=np.int64)
    mask = placed_last(PLAIN_CAUSAL, np.diff(query_edges), lengths)
    return mask, Placement(
        int(lengths.max()), 0, 0, np.concatenate(pages), page_starts, query_edges
    )
