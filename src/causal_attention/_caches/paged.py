"""`PagedKVCache`: sequences of different lengths in one pool of pages."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import Array, check_integer
from .._masks import Mask, goes_by_position, placed
from .._plan import Placement
from .pages import PAGE, PageBook, Sequence, pages_for
from .store import Step, Store, check_storage_type, read_step


class PagedKVCache:
    """A fixed pool of keys and values that many sequences share, for serving.

    Args:
        capacity: the pool's size in tokens. A sequence takes whole pages of 32 tokens.
        dtype: as in `KVCache`.

    The pool takes its heads, dims, type and device from the first call of `attend`.
    """

    def __init__(self, capacity: int, *, dtype: Any = None) -> None:
        pages = pages_for(check_integer(capacity, "capacity", 1))
        self._dtype = check_storage_type(dtype)
        self._store: Store | None = None  # (pages, KV heads, PAGE, dim)
        self._book = PageBook(np.zeros(pages, np.int64), {})
        self._next_id = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_users" in state:  # from the first release
            state["_book"] = PageBook(state.pop("_users"), state.pop("_sequences"))
            state["_next_id"] = next(state.pop("_ids"))
            del state["_free"]
        vars(self).update(state)

    def __len__(self) -> int:
        """The number of sequences."""
        return len(self._book.sequences)

    def __repr__(self) -> str:
        return f"<PagedKVCache of {len(self)} sequences, {self.free_tokens} tokens free>"

    @property
    def free_tokens(self) -> int:
        """The room in pages that no sequence holds."""
        return self._book.free_pages * PAGE

    def add(self) -> int:
        """Starts an empty sequence and returns its id. Ids are never reused."""
        return self._register(Sequence())

    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens. The two share pages until one writes."""
        return self._register(self._find(sequence)[1])

    def free(self, sequence: int) -> None:
        """Ends a sequence, and takes back the pages that only it holds."""
        number, found = self._find(sequence)
        self._book.commit({number: None}, released=found.pages)

    def length(self, sequence: int) -> int:
        """The number of tokens in a sequence."""
        return self._find(sequence)[1].length

    def truncate(self, sequence: int, n: int) -> None:
        """Keeps a sequence's first `n` tokens."""
        (number, found), n = self._find(sequence), check_integer(n, "n", 0)
        if n > found.length:
            raise ValueError(f"n is {n}; expected at most the sequence's {found.length} tokens")
        kept, released = np.split(found.pages, [pages_for(n)])
        self._book.commit({number: Sequence(n, kept)}, released=released)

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
        before = [self._find(sequence)[1] for sequence in ids]
        if len(set(ids)) != len(ids):
            raise ValueError(f"sequences is {ids}; expected each id once")
        _check_options(options)
        step = read_step(q, k, v, 0, self._dtype, self._store, options)
        added = _check_counts(counts, len(ids), step)

        after, copies, taken = self._book.grow(before, added)
        store = self._store or _new_pool(step, self._book.capacity)
        # Only free pages and the spare ends of unshared ones are written before the commit below.
        for shared, copy in copies:
            store.write(copy, *store.read(shared))
        found = _write_and_attend(step, store, after, added)

        self._store = store
        released = np.array([shared for shared, _ in copies], np.int64)
        self._book.commit(dict(zip(ids, after, strict=True)), taken=taken, released=released)
        return found

    def _register(self, sequence: Sequence) -> int:
        number = self._next_id
        self._next_id += 1
        self._book.commit({number: sequence}, shared=sequence.pages)
        return number

    def _find(self, sequence: Any) -> tuple[int, Sequence]:
        number = check_integer(sequence, "sequence", 0)
        if number not in self._book.sequences:
            raise ValueError(f"sequence is {number}; expected a live id from add or fork")
        return number, self._book.sequences[number]


def _new_pool(step: Step, pages: int) -> Store:
    """Each head's pages lie together, so that neighbouring pages are read as one stream."""
    heads = step.k.shape[1]
    with step.framework.lasting_buffers():
        k, v = (
            x.reshape(heads, pages, PAGE, x.shape[3]).swapaxes(0, 1)
            for x in step.new_store(1, pages * PAGE)
        )
    return Store(k, v)


def _as_list(integers: Any, name: str) -> list[int]:
    if not isinstance(integers, Iterable):
        raise TypeError(f"{name} is {integers!r}; expected a list of integers")
    return [check_integer(value, f"an entry of {name}", 0) for value in integers]


def _check_options(options: dict[str, Any]) -> None:
    mask = options.get("mask")
    if isinstance(mask, Mask) and not goes_by_position(mask):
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


def _write_and_attend(step: Step, store: Store, sequences: list[Sequence], added: list[int]) -> Any:
    batch, _, tokens, _ = step.k.shape
    # Lists, since most steps add a token or two, and each NumPy call then costs more than a loop.
    new = [
        (sequence.pages[position // PAGE], position % PAGE, position)
        for sequence, count in zip(sequences, added, strict=True)
        for position in range(sequence.length - count, sequence.length)
    ]
    pages, rows, positions = np.array(new, np.int64).T.reshape(3, batch, tokens)
    store.write(np.s_[pages, :, rows], step.k.swapaxes(1, 2), step.v.swapaxes(1, 2))

    lengths = np.array([sequence.length for sequence in sequences], np.int64)
    longest = int(lengths.max(initial=0))
    mask = placed(
        step.plan.options.mask, positions, 0, lengths.repeat(added).reshape(batch, tokens)
    )
    placement = Placement(
        longest,
        pages=np.concatenate([Sequence().pages, *(sequence.pages for sequence in sequences)]),
        page_starts=np.cumsum([0, *(len(sequence.pages) for sequence in sequences)]),
        query_starts=np.cumsum([0, *added]) if batch == 1 else None,
    )
    plan = step.plan.with_options(mask=mask)._replace(keys=longest)
    return step._replace(plan=plan).attend(store, placement)
