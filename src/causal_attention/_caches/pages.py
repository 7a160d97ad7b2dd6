"""Which sequence holds which pages of a pool. A change happens whole or not at all."""

import itertools
from typing import NamedTuple

import numpy as np

from .._plan import BLOCK_KEYS
from .blocks import blocks_for

PAGE, pages_for = BLOCK_KEYS, blocks_for  # a page is one block
LOST = -1  # in place of a page that lay behind a window, and has been taken for another use

_NO_PAGES = np.zeros(0, np.int64)


class Sequence(NamedTuple):
    length: int = 0
    pages: np.ndarray = _NO_PAGES
    window: int = 0  # these two are its latest call's
    kept: int = 0
    earliest: int = 0  # it can always be truncated to this length

    def behind_window(self) -> slice:
        """Its pages that no query from `earliest` on sees."""
        end = max(self.earliest - self.window + 1, 0) // PAGE if self.window else 0
        return slice(min(pages_for(self.kept), end), end)

    def check_serves(self, request: str) -> None:
        behind = self._replace(earliest=self.length).behind_window()
        if (
            min(self.pages[: behind.start].min(initial=0), self.pages[behind.stop :].min(initial=0))
            == LOST
        ):
            raise ValueError(
                f"{request}, which needs keys that lay behind an earlier window; "
                "the pool has since used their pages for other tokens"
            )


class Growth(NamedTuple):
    """What some new tokens would do."""

    sequences: list[Sequence]
    copies: list[tuple[int, int]]  # (shared page, its copy)
    taken: np.ndarray  # from the top of the free stack


class _Change(NamedTuple):
    """Values and not differences, so that applying it twice does no harm."""

    sequences: dict[int, Sequence | None]
    pages: np.ndarray
    users: np.ndarray
    still_free: int
    freed: np.ndarray


class PageBook:
    def __init__(self, capacity: int, sequences: dict[int, Sequence]) -> None:
        held = np.concatenate([_NO_PAGES, *(x.pages for x in sequences.values())])
        # How many sequences hold each page.
        self._users = users = np.bincount(held[held != LOST], minlength=capacity)
        self._sequences = sequences
        free = np.flatnonzero(users == 0)[::-1]
        self._stack = np.concatenate([free, np.zeros(len(users) - len(free), np.int64)])
        self._free = len(free)  # so many pages at the bottom of the stack
        self._pending: _Change | None = None

    @property
    def sequences(self) -> dict[int, Sequence]:
        self._settle()
        return self._sequences

    @property
    def free_pages(self) -> int:
        self._settle()
        return self._free

    def behind_windows(
        self, changed: dict[int, Sequence]
    ) -> tuple[dict[int, Sequence], np.ndarray, int]:
        """The sequences without such pages, the pages, and how many of those no other one needs."""
        after, released = {}, [_NO_PAGES]
        for number, sequence in (self.sequences | changed).items():
            behind = sequence.pages[sequence.behind_window()]
            if behind.size and behind.max() != LOST:
                released.append(behind[behind != LOST])
                after[number] = sequence._replace(pages=sequence.pages.copy())
                after[number].pages[sequence.behind_window()] = LOST
        pages, holders = np.unique(np.concatenate(released), return_counts=True)
        return after, np.concatenate(released), int((self._users[pages] == holders).sum())

    def used_pages(self) -> np.ndarray:
        self._settle()
        return np.flatnonzero(self._users)

    @property
    def capacity(self) -> int:
        return len(self._users)

    def grow(self, before: dict[int, Sequence], added: list[int]) -> Growth:
        """Changes nothing yet, but for taking back the pages behind windows if it needs them."""
        self._settle()
        leaving: dict[int, list[int]] = {}  # for a page, how much of it each writer holds
        must_copy, wanted = [], []
        for old, count in zip(before.values(), added, strict=True):
            copy = False
            if count and (held := old.length % PAGE):
                writers = leaving.setdefault(int(old.pages[-1]), [])
                writers.append(held)
                # The last holder needs no copy, unless it would write over another's tokens,
                # which an interrupted call would then have lost.
                copy = len(writers) < int(self._users[old.pages[-1]]) or held < max(writers)
            must_copy.append(copy)
            wanted.append(pages_for(old.length + count) - pages_for(old.length) + copy)
        if sum(wanted) > self._free:
            before = self._reclaim(before, sum(wanted))

        taken = self._stack[self._free - sum(wanted) : self._free][::-1].copy()
        after, copies = [], []
        ends = itertools.accumulate(wanted)
        for old, count, copy, fresh, end in zip(
            before.values(), added, must_copy, wanted, ends, strict=True
        ):
            pages = old.pages
            if copy:
                copies.append((int(pages[-1]), int(taken[end - fresh])))
            if fresh:
                pages = np.concatenate([pages[:-1] if copy else pages, taken[end - fresh : end]])
            after.append(old._replace(length=old.length + count, pages=pages))
        return Growth(after, copies, taken)

    def commit(
        self,
        sequences: dict[int, Sequence | None],
        *,
        taken: np.ndarray = _NO_PAGES,
        shared: np.ndarray = _NO_PAGES,
        released: np.ndarray = _NO_PAGES,
    ) -> None:
        """Sets or ends `sequences`. Pages `taken` or `shared` gain a user; `released` lose one."""
        still_free = self.free_pages - len(taken)
        shared, released = shared[shared != LOST], released[released != LOST]
        pages = users = freed = np.concatenate([taken, shared, released])
        if len(pages):
            gains = np.where(np.arange(len(pages)) < len(taken) + len(shared), 1, -1)
            pages, places = np.unique(pages, return_inverse=True)
            users = self._users[pages] + np.bincount(places, gains).astype(np.int64)
            freed = pages[users == 0][::-1]
        # Ctrl-C may come at any line. From this one on, the next use finishes the change.
        self._pending = _Change(sequences, pages, users, still_free, freed)
        self._settle()

    def _reclaim(self, before: dict[int, Sequence], wanted: int) -> dict[int, Sequence]:
        """As late as possible, since until then a call may still widen its window."""
        after, released, gained = self.behind_windows(before)
        if wanted > self._free + gained:
            raise MemoryError(
                f"the pool is full: this call needs {wanted} more pages of {PAGE} tokens and "
                f"{self._free + gained} are free. Free a sequence, or use a larger capacity"
            )
        self.commit(dict(after), released=released)
        return {number: after.get(number, sequence) for number, sequence in before.items()}

    def _settle(self) -> None:
        if (change := self._pending) is None:
            return
        self._users[change.pages] = change.users
        self._free = change.still_free + len(change.freed)
        self._stack[change.still_free : self._free] = change.freed
        for number, sequence in change.sequences.items():
            if sequence is None:
                self._sequences.pop(number, None)
            else:
                self._sequences[number] = sequence
        self._pending = None
