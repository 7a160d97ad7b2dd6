"""`PagedKVCache`: sequences of different lengths in one pool of pages."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import Array, check_integer, framework_name
from .._masks import goes_by_position, placed_last, window_of
from .._plan import Placement, reads_in_place
from .blocks import BlockStore
from .forms import CENTRES, Form, as_record, check_in_range, check_storage_types, reach_of
from .pages import PAGE, Growth, PageBook, Sequence, pages_for
from .steps import CacheCall, added_to, in_turn, read_call


class PagedKVCache:
    """A fixed pool of keys and values that many sequences share, for serving.

    Args:
        capacity: the pool's size in tokens. A sequence takes whole pages of 32 tokens.
        dtype: as in `KVCache`.

    The pool takes its heads, dims and type from the first call of `attend`. Calls from several
    threads take turns.

    `len(pool)` counts the sequences. CUDA tensors, dense masks and rules are refused.

    Pages behind a sequence's latest window count as free, apart from its `keep_first` keys and what
    it takes to undo 64 tokens of its latest call. They are reused only when the pool has no others.
    From then on, a wider window or a cut that needs them is refused.
    """

    __module__ = "causal_attention"  # pickles name it so, wherever its file moves

    def __init__(self, capacity: int, *, dtype: Any = None) -> None:
        self._book = PageBook(pages_for(check_integer(capacity, "capacity", 1)), {})
        self._types = check_storage_types(dtype)
        self._store: BlockStore | None = None
        self._next_id = 0
        self._lock = threading.RLock()

    @in_turn
    def __len__(self) -> int:
        """The number of sequences."""
        return len(self._book.sequences)

    def __repr__(self) -> str:
        return f"<PagedKVCache of {len(self)} sequences, {self.free_tokens} tokens free>"

    @property
    @in_turn
    def free_tokens(self) -> int:
        """The room in pages that no sequence holds, or that lie behind its latest window."""
        return self._book.spare_pages * PAGE

    @in_turn
    def add(self) -> int:
        """Starts an empty sequence and returns its id. Ids are never reused."""
        return self._register(Sequence())

    @in_turn
    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens. The two share pages until one writes."""
        return self._register(self._find(sequence)[1])

    @in_turn
    def free(self, sequence: int) -> None:
        """Ends a sequence, and takes back the pages that only it holds."""
        self._book.commit({self._find(sequence)[0]: None})

    @in_turn
    def length(self, sequence: int) -> int:
        """The number of tokens in a sequence."""
        return self._find(sequence)[1].length

    @in_turn
    def truncate(self, sequence: int, n: int) -> None:
        """Keeps a sequence's first `n` tokens."""
        (number, found), n = self._find(sequence), check_integer(n, "n", 0)
        if n > found.length:
            raise ValueError(f"n is {n}; expected at most the sequence's {found.length} tokens")
        kept = found.pages if pages_for(n) == len(found.pages) else found.pages[: pages_for(n)]
        after = found._replace(length=n, pages=kept, earliest=min(n, found.earliest))
        after.check_serves(f"n is {n}")
        self._book.commit({number: after})

    @in_turn
    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        sequences: Iterable[int],
        counts: Iterable[int] | None = None,
        **options: Any,
    ) -> Any:
        """Appends new tokens to several sequences and attends, each within its own.

        Args:
            q, k, v: (heads, tokens, dim): the new tokens of the sequences, one after another.
                Or (batch, heads, tokens, dim), with a sequence per batch row and no `counts`.
            sequences: their ids.
            counts: how many of the tokens each has. By default they have equal shares.
            options: those of `attention` apart from `bias`. A mask may have `window`,
                `keep_first` and `chunk`. Pages behind the window count as free.

        Raises:
            MemoryError: if the pool is full. Like every refusal, it leaves the cache as it was.
        """
        ids = _as_list(sequences, "sequences")
        known = self._book.sequences
        for unknown in set(ids).difference(known):
            self._find(unknown)
        if len(set(ids)) != len(ids):
            raise ValueError(f"sequences is {ids}; expected each id once")
        _check_options(options)
        call = read_call(q, k, v, 0, self._types, options)
        added = np.array(_check_counts(counts, len(ids), call), np.int64)
        store = self._store_for(call)
        mask = call.plan.options.mask
        window, kept = window_of(mask)
        reach = reach_of(window, self._types)
        for index, old in enumerate(map(known.__getitem__, ids)):
            if old.window and (old.window != reach or old.kept != kept) and added[index]:
                request = f"sequence {ids[index]} has the mask {mask!r}"
                old.with_window(window, kept).check_serves(request)

        growth = self._book.grow(ids, added, reach, kept)
        # Only free pages and the spare ends of unshared ones are written before the commit below.
        for shared, copy in growth.copies:
            store.copy_slab(shared, copy)
        found = _write_and_attend(call, store, growth, added)
        self._store = store
        self._book.commit(growth.sequences, growth.taken)
        return found

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        sequences = self._book.sequences
        state: dict[str, Any] = {
            "capacity": self._book.capacity,
            "types": self._types,
            "next_id": self._next_id,
            "attributes": added_to(self, PagedKVCache(1)),
        }
        state["sequences"] = {number: x._asdict() for number, x in sequences.items()}
        if self._store is not None:
            used = self._book.used_pages()
            records = self._store.records(PAGE, used)
            # The end of a page may still hold the tokens of a sequence that was freed or cut.
            is_spare = np.arange(PAGE) >= self._book.tokens_by_page()[used, None]
            for name in records.keys() - {CENTRES}:
                records[name].swapaxes(1, 2)[is_spare] = 0
            state |= {"form": self._store.form.describe(), "records": records}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_users" in state:
            state = _first_release_state(state)
        vars(self).update(state.get("attributes", {}))
        sequences = {number: Sequence(**x) for number, x in state["sequences"].items()}
        self._book, self._store = PageBook(state["capacity"], sequences), None
        self._lock = threading.RLock()
        self._types, self._next_id = state["types"], state["next_id"]
        if "form" in state:
            self._store = self._new_store(Form.from_description(state["form"]))
            self._store.restore(state["records"], self._book.used_pages())

    def _store_for(self, call: CacheCall) -> BlockStore:
        if not reads_in_place(call.q):
            raise NotImplementedError(
                f"PagedKVCache has no Triton kernel, and q is on {call.q.device}; "
                "expected the CPU back end, or a KVCache"
            )
        check_in_range(call.k, call.v, self._types)
        if self._store is None:
            return self._new_store(Form.of(call.k, call.v, self._types, call.caller))
        self._store.form.check_takes(call.k, call.v, self._types)
        return self._store

    def _new_store(self, form: Form) -> BlockStore:
        return BlockStore(form, self._book.capacity, PAGE, is_pool=True)

    def _register(self, sequence: Sequence) -> int:
        number = self._next_id
        self._next_id += 1
        self._book.commit({number: sequence})
        return number

    def _find(self, sequence: Any) -> tuple[int, Sequence]:
        number = check_integer(sequence, "sequence", 0)
        if number not in self._book.sequences:
            raise ValueError(f"sequence is {number}; expected a live id from add or fork")
        return number, self._book.sequences[number]


def _first_release_state(old: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {"capacity": len(old["_users"]), "types": (old["_dtype"],) * 2}
    state["next_id"] = next(old["_ids"])
    state["sequences"] = {number: x._asdict() for number, x in old["_sequences"].items()}
    if old["_store"] is not None:
        k, v = (x[np.flatnonzero(old["_users"])] for x in old["_store"])
        state["form"] = Form.of(k, v, (None, None), framework_name(k)).describe()
        state["records"] = {"k": as_record(k), "v": as_record(v)}
    return state


def _as_list(integers: Any, name: str) -> list[int]:
    if not np.iterable(integers):
        raise TypeError(f"{name} is {integers!r}; expected a list of integers")
    found = integers.tolist() if isinstance(integers, np.ndarray) else list(integers)
    if set(map(type, found)) == {int} and min(found) >= 0:
        return found
    return [check_integer(value, f"an entry of {name}", 0) for value in found]


def _check_options(options: dict[str, Any]) -> None:
    if (mask := options.get("mask")) is not None and not goes_by_position(mask):
        raise ValueError(f"mask is {mask!r}; a paged cache expects window, keep_first or chunk")
    if options.get("bias") is not None:
        raise ValueError("bias is given; a paged cache expects none, as its sequences differ")


def _check_counts(counts: Iterable[int] | None, sequences: int, call: CacheCall) -> list[int]:
    batch, _, tokens, _ = call.k.shape
    if call.q.shape[2] != tokens:
        raise ValueError(f"q has {call.q.shape[2]} tokens; expected k's {tokens}")
    if batch != 1:
        if counts is not None or batch != sequences:
            raise ValueError(f"k has {batch} batch rows; expected as many sequences and no counts")
        return [tokens] * batch
    equal_shares = [tokens // max(sequences, 1)] * sequences
    added = equal_shares if counts is None else _as_list(counts, "counts")
    if len(added) != sequences or sum(added) != tokens:
        raise ValueError(
            f"counts is {counts}; expected {sequences} numbers that add up to k's {tokens} tokens"
        )
    return added


def _write_and_attend(call: CacheCall, store: BlockStore, growth: Growth, added: np.ndarray) -> Any:
    (batch, _, tokens, _), lengths = call.k.shape, growth.lengths
    query_starts = np.concatenate([[0], added.cumsum()])
    pages = np.concatenate([Sequence().pages, *growth.pages])
    placement = Placement(
        int(lengths.max(initial=0)),
        pages=np.maximum(pages, 0),  # the mask hides a lost page, so any will do in its place
        page_starts=np.concatenate([[0], pages_for(lengths).cumsum()]),
        query_starts=query_starts if batch == 1 else None,
    )
    store.write(placement, call.k, call.v, lengths - added)

    mask = placed_last(call.plan.options.mask, added, lengths, (batch, tokens))
    plan = call.plan.with_options(mask=mask)._replace(keys=placement.keys)
    return call._replace(plan=plan).attend(store.source(placement))
