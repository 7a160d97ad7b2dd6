"""`PagedKVCache`: sequences of different lengths in one pool of pages."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ._api import as_result
from ._arrays import Array, check_integer
from ._bounds import SIZES
from ._mask import Mask
from ._problem import Storage
from ._store import Step, Store, check_storage_type, read_step

PAGE = 32  # tokens: little is wasted per sequence, and a head's part of a page is still kilobytes


class _Sequence(NamedTuple):
    length: int
    pages: np.ndarray


class PagedKVCache:
    """A fixed pool of keys and values that many sequences share, for serving.

    Args:
        capacity: the pool's size in tokens. A sequence takes whole pages of 32 tokens.
        dtype: as in `KVCache`.

    The pool takes its heads, dims, type and device from the first call of `attend`.
    """

    def __init__(self, capacity: int, *, dtype: Any = None) -> None:
        pages = _pages_for(check_integer(capacity, "capacity", 1))
        self._dtype = check_storage_type(dtype)
        self._store: Store | None = None  # (pages, KV heads, PAGE, dim)
        self._users = np.zeros(pages, np.int64)  # how many sequences hold each page
        self._free = list(reversed(range(pages)))
        self._sequences: dict[int, _Sequence] = {}
        self._ids = itertools.count()

    def __len__(self) -> int:
        """The number of sequences."""
        return len(self._sequences)

    def __repr__(self) -> str:
        return f"<PagedKVCache of {len(self)} sequences, {self.free_tokens} tokens free>"

    @property
    def free_tokens(self) -> int:
        """The room in pages that no sequence holds."""
        return len(self._free) * PAGE

    def add(self) -> int:
        """Starts an empty sequence and returns its id. Ids are never reused."""
        return self._register(_Sequence(0, np.zeros(0, np.int64)))

    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens. The two share pages until one writes."""
        parent = self._find(sequence)
        self._users[parent.pages] += 1
        return self._register(parent)

    def free(self, sequence: int) -> None:
        """Ends a sequence, and takes back the pages that only it holds."""
        self._release(self._find(sequence).pages.tolist())
        del self._sequences[sequence]

    def length(self, sequence: int) -> int:
        """The number of tokens in a sequence."""
        return self._find(sequence).length

    def truncate(self, sequence: int, n: int) -> None:
        """Keeps a sequence's first `n` tokens."""
        found, n = self._find(sequence), check_integer(n, "n", 0)
        if n > found.length:
            raise ValueError(f"n is {n}; expected at most the sequence's {found.length} tokens")
        self._release(found.pages[_pages_for(n) :].tolist())
        self._sequences[sequence] = _Sequence(n, found.pages[: _pages_for(n)])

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
                `keep_first` and `chunk`.

        Raises:
            MemoryError: if the pool is full. Like every refusal, it leaves the cache as it was.
        """
        ids = _as_list(sequences, "sequences")
        before = [self._find(sequence) for sequence in ids]
        if len(set(ids)) != len(ids):
            raise ValueError(f"sequences is {ids}; expected each id once")
        _check_options(options)
        step = read_step(q, k, v, 0, self._dtype, self._store, options)
        added = _check_counts(counts, len(ids), step)

        after, copies, taken = self._plan(before, added)
        store = self._store or _new_pool(step, len(self._users))
        # Only free pages and the spare ends of unshared ones are written before the commit below.
        for shared, copy in copies:
            store.write(copy, *store.read(shared))
        out, lse = _write_and_attend(step, store, after, added)

        self._store = store
        for _ in range(taken):
            self._users[self._free.pop()] = 1
        self._release([shared for shared, _ in copies])
        self._sequences.update(zip(ids, after, strict=True))
        return as_result(out, lse, step.rank, step.return_lse)

    def _plan(
        self, before: list[_Sequence], added: list[int]
    ) -> tuple[list[_Sequence], list[tuple[int, int]], int]:
        """The grown sequences, the (shared page, copy) pairs, and how many free pages they take."""
        leaving: dict[int, list[int]] = {}  # for a page, how much of it each writer holds
        must_copy, wanted = [], []
        for old, count in zip(before, added, strict=True):
            copy = False
            if count and (held := old.length % PAGE):
                writers = leaving.setdefault(int(old.pages[-1]), [])
                writers.append(held)
                # The last holder needs no copy, unless it would write over another's tokens,
                # which an interrupted call would then have lost.
                copy = len(writers) < int(self._users[old.pages[-1]]) or held < max(writers)
            must_copy.append(copy)
            wanted.append(_pages_for(old.length + count) - len(old.pages) + copy)
        if sum(wanted) > len(self._free):
            raise MemoryError(
                f"the pool is full: this call needs {sum(wanted)} more pages of {PAGE} tokens and "
                f"{len(self._free)} are free. Free a sequence, or use a larger capacity"
            )

        free = reversed(self._free)
        after, copies = [], []
        for old, count, copy, fresh in zip(before, added, must_copy, wanted, strict=True):
            pages = old.pages
            if fresh:
                new = list(itertools.islice(free, fresh))
                if copy:
                    copies.append((int(pages[-1]), new[0]))
                pages = np.concatenate([pages[:-1] if copy else pages, new])
            after.append(_Sequence(old.length + count, pages))
        return after, copies, sum(wanted)

    def _register(self, sequence: _Sequence) -> int:
        new_id = next(self._ids)
        self._sequences[new_id] = sequence
        return new_id

    def _find(self, sequence: int) -> _Sequence:
        found = self._sequences.get(check_integer(sequence, "sequence", 0))
        if found is None:
            raise ValueError(f"sequence is {sequence}; expected a live id from add or fork")
        return found

    def _release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


def _new_pool(step: Step, pages: int) -> Store:
    """Each head's pages lie together, so that neighbouring pages are read as one stream."""
    heads = step.k.shape[1]
    with step.framework.lasting_buffers():
        k, v = (
            x.reshape(heads, pages, PAGE, x.shape[3]).swapaxes(0, 1)
            for x in step.new_store(1, pages * PAGE)
        )
    return Store(k, v)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _as_list(integers: Any, name: str) -> list[int]:
    if not isinstance(integers, Iterable):
        raise TypeError(f"{name} is {integers!r}; expected a list of integers")
    return [check_integer(value, f"an entry of {name}", 0) for value in integers]


def _check_options(options: dict[str, Any]) -> None:
    mask = options.get("mask")
    if isinstance(mask, Mask) and any(x is not None for x in mask._pattern[SIZES:]):
        raise ValueError(f"mask is {mask!r}; a paged cache expects window, keep_first or chunk")
    if options.get("bias") is not None:
        raise ValueError("bias is given; a paged cache expects none, as its sequences differ")


def _check_counts(counts: Iterable[int] | None, sequences: int, step: Step) -> list[int]:
    batch, _, tokens, _ = step.k.shape
    if step.q.shape[2] != tokens:
        raise ValueError(f"q has {step.q.shape[2]} tokens; expected k's {tokens}")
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


def _write_and_attend(
    step: Step, store: Store, sequences: list[_Sequence], added: list[int]
) -> tuple[Array, Array]:
    batch, _, tokens, _ = step.k.shape
    table = np.zeros((len(added), max((len(s.pages) for s in sequences), default=0)), np.int64)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence.pages)] = sequence.pages
    # Lists, since most steps add a token or two, and each NumPy call then costs more than a loop.
    new = [
        (sequence.pages[position // PAGE], position % PAGE, position)
        for sequence, count in zip(sequences, added, strict=True)
        for position in range(sequence.length - count, sequence.length)
    ]
    pages, rows, positions = np.array(new, np.int64).T.reshape(3, batch, tokens)
    store.write(np.s_[pages, :, rows], step.k.swapaxes(1, 2), step.v.swapaxes(1, 2))

    mask = Mask(step.problem.mask._pattern._replace(positions=positions))
    longest = max((sequence.length for sequence in sequences), default=0)
    query_starts = np.array([0, *itertools.accumulate(added)], np.int64) if batch == 1 else None
    storage = Storage(longest, pages=table, query_starts=query_starts)
    return step._replace(problem=step.problem._replace(mask=mask)).attend(store, storage)
