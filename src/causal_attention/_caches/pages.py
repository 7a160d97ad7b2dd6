"""Which sequence holds which pages of a pool. A change happens whole or not at all."""

import itertools
from typing import NamedTuple

import numpy as np

PAGE = 32  # tokens: little is wasted per sequence, and a head's part of a page is still kilobytes

_NO_PAGES = np.zeros(0, np.int64)


class Sequence(NamedTuple):
    length: int = 0
    pages: np.ndarray = _NO_PAGES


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


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PageBook:
    def __init__(self, users: np.ndarray, sequences: dict[int, Sequence]) -> None:
        self._users = users  # how many sequences hold each page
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

    @property
    def capacity(self) -> int:
        return len(self._users)

    def grow(self, before: list[Sequence], added: list[int]) -> Growth:
        """Changes nothing yet."""
        free_pages = self.free_pages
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
            wanted.append(pages_for(old.length + count) - pages_for(old.length) + copy)
        if sum(wanted) > free_pages:
            raise MemoryError(
                f"the pool is full: this call needs {sum(wanted)} more pages of {PAGE} tokens and "
                f"{free_pages} are free. Free a sequence, or use a larger capacity"
            )

        taken = self._stack[free_pages - sum(wanted) : free_pages][::-1].copy()
        after, copies = [], []
        ends = itertools.accumulate(wanted)
        for old, count, copy, fresh, end in zip(
            before, added, must_copy, wanted, ends, strict=True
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
        pages = users = freed = np.concatenate([taken, shared, released])
        if len(pages):
            gains = np.where(np.arange(len(pages)) < len(taken) + len(shared), 1, -1)
            pages, places = np.unique(pages, return_inverse=True)
            users = self._users[pages] + np.bincount(places, gains).astype(np.int64)
            freed = pages[users == 0][::-1]
        # Ctrl-C may come at any line. From this one on, the next use finishes the change.
        self._pending = _Change(sequences, pages, users, still_free, freed)
        self._settle()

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
