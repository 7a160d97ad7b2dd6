"""`KVCache`: the keys and values of a batch that grows a few tokens at a time."""

from typing import Any

import numpy as np

from .._arrays import Array, check_integer, holds_integers, to_numpy
from .._masks import Mask, causal, window_of, within_window
from .._plan import Placement
from .store import Step, Store, check_storage_type, read_step

ROLLBACK = 64  # tokens before the latest call that a windowed cache can still be truncated to
_LEAST_ROOM = 64


class KVCache:
    """Appends each call's keys and values, and attends to all so far.

    At the input's type, results have the same bits as one `attention` call on the whole sequence.

    Args:
        window, keep_first: as in `causal`. Keys that no later query can see are let go, so memory
            stays bounded.
        dtype: "float16" or "bfloat16" (or a framework's name for it) stores less than the input.
    """

    def __init__(
        self, *, window: int | None = None, keep_first: int = 0, dtype: Any = None
    ) -> None:
        self._mask = causal(window=window, keep_first=keep_first)
        self._window, self._kept = window_of(self._mask)
        self._dtype = check_storage_type(dtype)
        self._store: Store | None = None  # (batch, KV heads, room, dim)
        self._length = 0
        self._dropped = 0  # how many keys, straight after the kept ones, have been let go

    def __len__(self) -> int:
        """The number of tokens so far, counting those that the window has let go."""
        return self._length

    def __repr__(self) -> str:
        return f"<KVCache of {self._length} tokens, {self._mask!r}>"

    def attend(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        """Appends `k` and `v`, then returns `attention(q, all keys, all values, **options)`.

        A `mask` or `bias` covers all the tokens so far, the new ones included: a padded batch
        passes `mask=causal(valid=...)`. A call that raises leaves the cache as it was.
        """
        mask = self._mask if options.get("mask") is None else options["mask"]
        if self._window and isinstance(mask, Mask):
            options["mask"] = within_window(mask, self._mask)
        step = read_step(q, k, v, self._length, self._dtype, self._store, options)
        batch, _, added, _ = step.k.shape
        if self._store is not None and batch != self._store.rows:
            raise ValueError(f"k has batch size {batch}; expected the cache's {self._store.rows}")
        length = self._length + added

        store, dropped = self._store, self._dropped
        if store is None or length - dropped > store.room or self._is_oversized(store, added):
            store, dropped = self._with_room(step, length)
        self._check_held(length - step.q.shape[2], dropped, f"q has {step.q.shape[2]} queries")
        # Rows past the length are spare, so writing there changes nothing until it is raised.
        place = np.s_[:, :, self._length - dropped : length - dropped]
        store.write(place, step.k, step.v)
        found = step.attend(store, Placement(length, self._kept, dropped))
        self._store, self._dropped, self._length = store, dropped, length
        return found

    def truncate(self, n: int) -> None:
        """Keeps the first `n` tokens, as when a draft is rejected.

        With a window, `n` may lie 64 tokens before the furthest point at which a call has started.
        """
        n = check_integer(n, "n", 0)
        if n > self._length:
            raise ValueError(f"n is {n}; expected at most the cache's {self._length} tokens")
        if n <= self._kept:
            self._dropped = 0
        self._check_held(n, self._dropped, f"n is {n}")
        self._length = n

    def reorder(self, rows: Any) -> None:
        """Makes batch row i a copy of row `rows[i]`, as beam search needs. Rows may repeat."""
        index = to_numpy(rows, "rows")
        if index.ndim != 1 or (index.size and not holds_integers(index)):
            raise TypeError(f"rows is {rows!r}; expected a list of batch rows")
        if self._store is None:
            raise ValueError("rows cannot be reordered before the first call of attend")
        if index.size and not 0 <= index.min() <= index.max() < self._store.rows:
            raise ValueError(f"rows is {index.tolist()}; expected 0 to {self._store.rows - 1}")
        self._store = self._store.take(index.astype(np.int64))

    def _check_held(self, position: int, dropped: int, request: str) -> None:
        earliest = self._kept + dropped + self._window - 1
        if dropped and position < earliest:
            raise ValueError(
                f"{request}, which needs keys that the window has let go; "
                f"the earliest position that it can still serve is {earliest}"
            )

    def _is_oversized(self, store: Store, added: int) -> bool:
        """As after a prompt much longer than the window."""
        return bool(self._window) and store.room > 4 * (
            self._kept + self._window + ROLLBACK + added
        )

    def _with_room(self, step: Step, length: int) -> tuple[Store, int]:
        """A new store with room to spare, which makes appending amortised O(1)."""
        kept, dropped = min(self._kept, self._length), self._dropped
        if self._window:
            dropped = max(dropped, self._length - ROLLBACK - self._window + 1 - self._kept)
        held = length - dropped
        store = step.new_store(step.k.shape[0], held + max(held // 2, _LEAST_ROOM))
        if self._store is not None:
            recent = np.s_[:, :, kept + dropped - self._dropped : self._length - self._dropped]
            store.write(np.s_[:, :, :kept], *self._store.read(np.s_[:, :, :kept]))
            store.write(np.s_[:, :, kept : self._length - dropped], *self._store.read(recent))
        return store, dropped
