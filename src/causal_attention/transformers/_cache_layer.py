"""One layer of the transformers cache. It behaves as a layer of `DynamicCache` does."""

import copy
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from .._caches import History, check_rows
from .._plan import BLOCK_KEYS
from .._shapes import check_arrays
from .._torch_internals import is_recording, outside_graph
from ._cached import CachedPair, WriteGuard, as_tensor, detached
from ._older import CROPS_UNANNOUNCED, count_queries

KIND = "causal_attention.transformers.Cache"


class _Tensors(NamedTuple):
    """The keys and values held, as tensors that their user may write to or replace."""

    keys: Any
    values: Any
    length: int  # of a sliding layer, which counts evicted tokens too


class State(NamedTuple):
    """A layer changes by taking a new one, so a change can be undone."""

    history: History
    tensors: _Tensors | None = None  # they overrule the history until the next `update`
    # A reordering that is still to be done. All layers at once would need twice the memory.
    rows: Tensor | None = None
    uncut: History | None = None  # with all that the last step saw, for an unannounced `crop`


class Layer(cache_utils.CacheLayerMixin):
    __module__ = "causal_attention.transformers._cache"  # pickles name it so
    is_croppable = True

    def __init__(self, history: History) -> None:
        self.state = State(history)
        self.is_sliding = bool(history.window)
        self.record_past = False  # whether tokens behind the window wait for the next `crop`
        self._pairs: weakref.WeakSet[CachedPair] = weakref.WeakSet()
        self._guard = WriteGuard()
        if history.window:
            self.sliding_window = history.window
            self._sliding_window_tensor = torch.tensor(history.window, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        return {"contents": self.history.contents(), "record_past": self.record_past}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Layer.__init__(self, History.from_contents(*state["contents"]))
        self.record_past = state["record_past"]

    def __deepcopy__(self, memo: Any) -> "Layer":
        twin = Layer(copy.deepcopy(self.history))
        twin.record_past = self.record_past
        return twin

    @property
    def history(self) -> History:
        """With any reordering done, and any writes to `keys` and `values` taken in."""
        self._guard.check()
        self.finish_reordering()
        history, tensors, *_ = self.state
        if tensors is not None and not _hold_the_same(history, tensors):
            self.state = State(_history_of(tensors, history), tensors)
        return self.state.history

    @property
    def keys(self) -> Any:
        return self._tensors().keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._assign(keys=as_tensor(keys))

    @property
    def values(self) -> Any:
        return self._tensors().values

    @values.setter
    def values(self, values: Any) -> None:
        self._assign(values=as_tensor(values))

    @property
    def cumulative_length(self) -> int:
        if not self.is_sliding:
            raise AttributeError("only a sliding layer has a cumulative_length")
        return self.get_seq_length()

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self._assign(length=int(length))

    def _follows_the_keys(self, _: Any) -> None:
        """Code that assigns `keys` may set these too."""

    def _is_initialized(self) -> bool:
        history, tensors, *_ = self.state
        return (history.store if tensors is None else tensors.keys) is not None

    def _like_keys(self) -> Tensor:
        tensors, store = self.state.tensors, self.state.history.store
        if not self.is_initialized:
            raise AttributeError("a layer has no dtype or device before its first keys")
        if tensors is not None:
            return tensors.keys  # type: ignore[no-any-return]
        return torch.empty(
            0, dtype=getattr(torch, store.form.k.given), device=store.device or "cpu"
        )

    is_initialized = property(_is_initialized, _follows_the_keys)
    dtype = property(lambda self: self._like_keys().dtype, _follows_the_keys)
    device = property(lambda self: self._like_keys().device, _follows_the_keys)

    def lazy_initialization(self, key_states: Tensor, value_states: Any = None) -> None:
        empty = key_states.new_empty(0)
        self._assign(keys=empty, values=empty, length=0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if is_recording():
            return _update_outside_graph(self, key_states, value_states)
        before, first_key = self.history, self._first_key()
        if not before.length:  # then any shape will do
            before = History(before.types, before.window)
        history = before.extended(key_states, value_states)
        after = self._within_window(history) if not self.record_past else history
        inputs = key_states, value_states, *(self.state.tensors or ())[:2]
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            k, v = self._with_gradients(before, history, inputs)
            kept, seen = (slice(x - before.dropped, None) for x in (after.dropped, first_key))
            self.state = State(after, _Tensors(k[:, :, kept], v[:, :, kept], after.length))
            return k[:, :, seen], v[:, :, seen]

        # The kernel reads whole blocks.
        hidden = first_key % BLOCK_KEYS if history.store.device is None else 0
        source = functools.partial(history.source, first_key - hidden)
        read = functools.partial(self._guard.watch, history.read, first_key)
        self._pairs.add(pair := CachedPair(source, read, hidden=hidden))
        self.state = State(after, None, None, history if CROPS_UNANNOUNCED else None)
        return pair.stand_ins(key_states, value_states, history.length - first_key)

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        first_key = self._first_key()
        return self.get_seq_length() - first_key + count_queries(query_length), first_key

    def get_seq_length(self) -> int:
        history, tensors, *_ = self.state
        return history.length if tensors is None else _span(tensors, history).stop

    def get_max_length(self) -> int:
        return self.state.history.window or -1

    get_max_cache_shape = get_max_length  # its earlier name

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        request = f"crop({tokens_to_remove}) comes without activate_past_recording()"
        before = self.history
        if CROPS_UNANNOUNCED and tokens_to_remove >= 0:
            tokens_to_remove = min(tokens_to_remove - before.length, 0)
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; expected 0 or less")
        length = max(before.length + int(tokens_to_remove), 0)
        after = self._within_window((self.state.uncut or before).truncated(length, request))
        for pair in self._pairs:  # the next tokens will take the rows of the cropped ones
            pair.leave_cache()
        tensors = None
        if self.state.tensors and before.length and after.dropped >= before.dropped:
            kept = slice(after.dropped - before.dropped, length - before.dropped)
            tensors = _Tensors(self.keys[:, :, kept], self.values[:, :, kept], length)
        self.state = State(after, tensors)

    def reset(self) -> None:
        history = self.state.history
        self.state = State(History(history.types, history.window))

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self.get_seq_length():
            return
        rows = torch.tensor(check_rows(beam_idx, self._batch_size()), device="cpu").long()
        history, tensors, pending, _ = self.state
        if tensors is not None:
            tensors = tensors._replace(keys=tensors.keys[rows], values=tensors.values[rows])
        self.state = State(history, tensors, rows if pending is None else pending[rows])

    def finish_reordering(self) -> None:
        history, tensors, rows, _ = self.state
        if rows is not None:
            self.state = State(history.with_rows(rows), tensors)

    def batch_select_indices(self, indices: Any) -> None:
        if self.get_seq_length():
            indices = indices.cpu() if isinstance(indices, Tensor) else indices
            self.reorder_cache(torch.arange(self._batch_size(), device="cpu")[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length():
            rows = torch.arange(self._batch_size(), device="cpu")
            self.reorder_cache(rows.repeat_interleave(repeats))

    def _batch_size(self) -> int:
        history, tensors, rows, _ = self.state
        if tensors is None and rows is not None:
            return len(rows)
        return (history if tensors is None else self.history).store.slabs  # type: ignore[no-any-return]

    def _tensors(self) -> _Tensors:
        if (tensors := self.state.tensors) is None:
            history = self.history
            k, v = history.read() if history.store else (None, None)
            tensors = _Tensors(k, v, history.length)
            self.state = self.state._replace(tensors=tensors)
        return tensors

    def _assign(self, **changes: Any) -> None:
        for name in changes.keys() - {"length"}:
            if changes[name] is not None and not isinstance(changes[name], Tensor):
                raise TypeError(f"{name} is a {type(changes[name]).__name__}; expected a tensor")
        tensors = self._tensors()._replace(**changes)
        if "keys" in changes:
            tensors = tensors._replace(length=max(tensors.length, _count(tensors.keys)))
        self.state = self.state._replace(tensors=tensors)

    def _first_key(self) -> int:
        """Of those that the next call sees. Some models have no other window than this."""
        history, tensors, *_ = self.state
        if not history.window:
            return 0
        held = (
            range(history.dropped, history.length) if tensors is None else _span(tensors, history)
        )
        return max(held.stop - history.window + 1, held.start)

    def _within_window(self, history: History) -> History:
        if not (history.window and history.store):
            return history
        return history.without_keys_before(history.length - history.window + 1)

    def _with_gradients(self, before: History, after: History, inputs: Any) -> list[Tensor]:
        """All that was held and the new tokens, with their place in the graph."""
        if after.types != (None, None):
            return [detached(x, *inputs) for x in after.read(before.dropped)]
        if not before.length:
            return [x.clone() for x in inputs[:2]]
        pairs = zip(inputs[2:] or before.read(), inputs[:2], strict=True)
        return [torch.cat([old.to(new.device), new], 2) for old, new in pairs]


@outside_graph
def _update_outside_graph(layer: Layer, key_states: Tensor, value_states: Tensor) -> Any:
    refuse_tracing()
    return layer.update(key_states, value_states)


def refuse_tracing() -> None:
    if is_recording():
        raise TypeError(f"the model is being traced; {KIND} expects to run outside any graph")


def check_tokens(k: Any, v: Any) -> None:
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (k, v)):
        raise TypeError("k or v is not a 4-D tensor; expected (batch, KV heads, tokens, dim)")
    check_arrays(k, k, v.to(k.dtype) if v.dtype != k.dtype else v)


def _count(keys: Any) -> int:
    return keys.shape[2] if getattr(keys, "ndim", 0) == 4 else 0


def _span(tensors: _Tensors, history: History) -> range:
    """The positions of the tokens in `tensors`."""
    count = _count(tensors.keys)
    end = tensors.length if history.window and count else count
    return range(end - count, end)


def _hold_the_same(history: History, tensors: _Tensors) -> bool:
    """By value, since a write through NumPy or `.data` leaves no other trace."""
    if history.store is None or _span(tensors, history) != range(history.dropped, history.length):
        return False
    return all(
        x is not None and (x.dtype, x.device) == (held.dtype, held.device) and x.equal(held)
        for x, held in zip(tensors[:2], history.read(), strict=True)
    )


def _history_of(tensors: _Tensors, like: History) -> History:
    k, v, _ = tensors
    if all(x is None or x.shape == (0,) for x in (k, v)):
        return History(like.types, like.window)
    try:
        check_tokens(k, v)
        if (first := _span(tensors, like).start) < 0:
            raise ValueError(f"k has {_count(k)} keys; expected at most cumulative_length")
    except (TypeError, ValueError) as error:
        raise type(error)(f"the keys and values assigned to a layer do not fit: {error}") from None
    return History.starting_at(first, like.types, like.window).extended(k.detach(), v.detach())
