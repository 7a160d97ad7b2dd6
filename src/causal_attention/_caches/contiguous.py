"""`KVCache`: the keys and values of a batch that grows a few tokens at a time."""

import copy
import threading
from typing import Any

import numpy as np

from .._arrays import Array, check_integer, framework_name
from .._masks import Mask, causal, first_real_keys, window_of, within_window
from .._plan import framework_of
from .files import FilePath, Saved, load_histories, save_histories
from .forms import Form, as_record, check_storage_types
from .history import ROLLBACK, History
from .steps import CacheCall, added_to, in_turn, read_call, step_form

_KIND = "causal_attention.KVCache"


class KVCache:
    """Appends each call's keys and values, and attends to all so far.

    In float32 and float64, results are bit-identical to one `attention` call on the whole sequence.

    Args:
        window, keep_first: as in `causal`. Keys that no later query can see are evicted, so memory
            stays bounded.
        dtype: "float16", "bfloat16", "int8" or "int4" stores less than the input. A pair gives one
            type for K and one for V.

    `len(cache)` counts the tokens so far, evicted ones included. The cache reserves a quarter more
    than it holds, and grows a piece at a time, so it never holds its tokens twice.

    A cache with a window adds that to each call's mask, which then may not have `offset`, `prefix`,
    bounds or a wider window. Pass a dense mask or a rule as `causal() & mask`. With `keep_first`,
    the mask may not have `chunk` or `documents` either. Those first keys count from each row's
    first valid key, so pass `valid` from the first call on. The cache also holds the padding before
    them, and evicts nothing until every row has a valid key. With a window, an integer cache holds
    at least 32 keys.
    """

    __module__ = "causal_attention"  # pickles name it so, wherever its file moves
    _history: History
    _mask: Mask
    _checked: tuple[Any, Any] | None  # the form of the last plain step, and its replay

    def __init__(
        self, *, window: int | None = None, keep_first: int = 0, dtype: Any = None
    ) -> None:
        mask = causal(window=window, keep_first=keep_first)
        self._adopt(History(check_storage_types(dtype), *window_of(mask)))

    def __len__(self) -> int:
        """The number of tokens so far, counting those that the window has let go."""
        return self._history.length

    def __repr__(self) -> str:
        return f"<KVCache of {len(self)} tokens, {self._mask!r}>"

    @property
    def nbytes(self) -> int:
        """The bytes of the tokens held, scales included."""
        return self._history.nbytes

    def attend(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        """Appends `k` and `v`, then returns `attention(q, all keys, all values, **options)`.

        A `mask` or `bias` covers all the tokens so far, the new ones included: a padded batch
        passes `mask=causal(valid=...)`. A call that raises leaves the cache as it was.
        """
        with self._lock:
            form = step_form(q, k, v, options)
            if form and self._checked and form == self._checked[0]:
                # Checking a small step would take longer than computing it.
                history = self._history.extended_alike(k, v, self._needed_from())
                found = self._checked[1](q, *history.source())
            else:
                history, found = self._check_and_attend(q, k, v, options, form)
            self._history = history
        return found

    @in_turn
    def append(self, k: Array, v: Array) -> None:
        """Stores `k` and `v`, as `attend` would, without attending."""
        call = read_call(k, k, v, len(self), self._history.types, {})
        self._history = self._extended(call)

    @in_turn
    def read(self) -> tuple[Array, Array]:
        """Copies of the keys and values held, in the kind, type and axes that first came.

        With a window, these are the `keep_first` first ones and then the recent ones.
        """
        k, v = self._history.read()
        first = (0,) * (4 - self._history.store.form.rank) if len(k) == 1 else ()
        return k[first], v[first]

    @in_turn
    def truncate(self, n: int) -> None:
        """Keeps the first `n` tokens, as when a draft is rejected.

        With a window, you can go back 64 tokens before the start of the furthest call so far.

        A cut that needs evicted keys is refused. Memory goes back once half of it is unused.
        """
        n = check_integer(n, "n", 0)
        if n > len(self):
            raise ValueError(f"n is {n}; expected at most the cache's {len(self)} tokens")
        self._history = self._history.truncated(n, f"n is {n}")

    @in_turn
    def reorder(self, rows: Any) -> None:
        """Makes batch row i a copy of row `rows[i]`, as beam search needs. Rows may repeat."""
        self._history, self._checked = self._history.with_rows(rows), None

    @in_turn
    def save(self, path: FilePath) -> None:
        """Writes a safetensors file, whole or not at all, that any CPU and later release opens."""
        save_histories(path, _KIND, Saved([self._history]))

    @classmethod
    def load(cls, path: FilePath) -> "KVCache":
        """The cache that `save` wrote. Any other file raises a ValueError."""
        histories = load_histories(path, _KIND).histories
        if len(histories) != 1 or histories[0] is None:
            raise ValueError(f"{path} is a damaged cache file: it does not hold one layer")
        cache = cls()
        cache._adopt(histories[0])
        return cache

    def __getattr__(self, name: str) -> Any:
        hint = "; transformers takes a causal_attention.transformers.Cache(model.config)"
        is_transformers = name.startswith(("get_", "is_", "layers", "update"))
        raise AttributeError(f"KVCache has no attribute {name!r}{hint * is_transformers}")

    @in_turn
    def __deepcopy__(self, memo: Any) -> "KVCache":
        twin = type(self).__new__(type(self))
        own = {name: x for name, x in vars(self).items() if name not in ("_lock", "_checked")}
        vars(twin).update(copy.deepcopy(own, memo))
        twin._adopt(twin._history)
        return twin

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        return {"contents": self._history.contents(), "attributes": added_to(self, KVCache())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state.get("attributes", {}))
        self._adopt(History.from_contents(*state.get("contents") or _first_release_contents(state)))

    def _adopt(self, history: History) -> None:
        self._history, self._checked, self._lock = history, None, threading.RLock()
        self._mask = causal(
            window=history.window or None, keep_first=history.kept - history.padding
        )

    def _check_and_attend(
        self, q: Array, k: Array, v: Array, options: dict[str, Any], form: Any
    ) -> tuple[History, Any]:
        mask = self._mask if options.get("mask") is None else options["mask"]
        if self._history.window:
            options["mask"] = within_window(mask, self._mask)
        call = read_call(q, k, v, len(self), self._history.types, options)
        history, queries = self._extended(call), call.q.shape[2]
        history.check_serves(history.length - queries, f"q has {queries} queries")
        is_as_given = call.q is q and call.k is k and call.v is v
        if form and is_as_given and queries <= k.shape[2] and history.store is self._history.store:
            self._checked = form, framework_of(q, k, v).replay(call.plan, q, v)
        return history, call.attend(history.source())

    def _needed_from(self) -> int:
        window = self._history.window
        return window and self._history.length - ROLLBACK - window + 1

    def _extended(self, call: CacheCall) -> History:
        history, self._checked = self._history, None
        if history.kept:
            history = history.keeping_from(first_real_keys(call.plan.options.mask), call.plan.keys)
        return history.extended(call.k, call.v, self._needed_from(), call.caller, call.plan.rank)


def _first_release_contents(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    described = {name: state[f"_{name}"] for name in ("window", "kept", "length", "dropped")}
    described |= {"types": (state["_dtype"],) * 2, "form": None}
    if state["_store"] is None:
        return described, {}
    k, v = (x[:, :, : described["length"] - described["dropped"]] for x in state["_store"])
    form = Form.of(k, v, (None, None), framework_name(k))
    return described | {"form": form.describe()}, {"k": as_record(k), "v": as_record(v)}
