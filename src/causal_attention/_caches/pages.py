"""Which sequence holds which pages of a pool. A change happens whole or not at all."""

import functools
from collections.abc import Callable, Iterable, Mapping
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from .._plan import BLOCK_KEYS
from .blocks import blocks_for
from .history import ROLLBACK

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

    def needed_pages(self) -> np.ndarray:
        if not self.window:
            return self.pages
        behind = self.behind_window()
        return np.concatenate([self.pages[: behind.start], self.pages[behind.stop :]])

    def with_window(self, window: int, kept: int) -> "Sequence":
        """As it stands at the start of a call with that window."""
        return Sequence(self.length, self.pages, window, kept, self.length)

    def check_serves(self, request: str) -> None:
        if LOST in self._replace(earliest=self.length).needed_pages():
            raise ValueError(
                f"{request}, which needs keys that lay behind an earlier window; "
                "the pool has since used their pages for other tokens"
            )


_ABSENT = Sequence()
_sequence = functools.partial(tuple.__new__, Sequence)  # from a tuple, with no Python frame


class Growth(NamedTuple):
    """What some new tokens would do."""

    sequences: dict[int, Sequence]
    lengths: np.ndarray
    pages: list[np.ndarray]
    copies: list[tuple[int, int]]  # (shared page, its copy)
    taken: int  # so many pages from the top of the free stack


class _Change(NamedTuple):
    """Values and not differences, so that applying it twice does no harm."""

    sequences: Mapping[int, Sequence | None]
    pages: np.ndarray
    holders: np.ndarray
    needers: np.ndarray
    spare: int
    still_free: int
    freed: np.ndarray


class PageBook:
    def __init__(self, capacity: int, sequences: dict[int, Sequence]) -> None:
        # For each page, how many sequences hold it, and how many have not left it behind a window.
        self._holders, self._needers = (
            np.bincount(_joined(map(pages_of, sequences.values())), minlength=capacity)
            for pages_of in (_pages_of, Sequence.needed_pages)
        )
        self._sequences = sequences
        free = np.flatnonzero(self._holders == 0)[::-1]
        self._stack = np.concatenate([free, np.zeros(capacity - len(free), np.int64)])
        self._free = len(free)  # so many pages at the bottom of the stack
        self._spare = int((self._needers == 0).sum())
        self._pending: _Change | None = None

    @property
    def sequences(self) -> dict[int, Sequence]:
        self._settle()
        return self._sequences

    @property
    def spare_pages(self) -> int:
        """How many are free, or lie behind the window of each sequence that holds them."""
        self._settle()
        return self._spare

    def used_pages(self) -> np.ndarray:
        self._settle()
        return np.flatnonzero(self._holders)

    def tokens_by_page(self) -> np.ndarray:
        """The most that any sequence has in each page."""
        tokens = np.zeros(self.capacity, np.int64)
        for length, pages, *_ in self.sequences.values():
            held = np.minimum(length - PAGE * np.arange(len(pages)), PAGE)
            np.maximum.at(tokens, pages[pages != LOST], held[pages != LOST])
        return tokens

    @property
    def capacity(self) -> int:
        return len(self._holders)

    def grow(self, numbers: list[int], added: np.ndarray, window: int, kept: int) -> Growth:
        """Changes nothing yet, but for taking back the pages behind windows if it needs them.

        A step may have thousands of sequences, so Python visits only those that take a page.
        """
        before = list(map(self.sequences.__getitem__, numbers))
        lengths = np.array([x.length for x in before], np.int64)
        must_copy = self._must_copy(before, lengths % PAGE * (added > 0))
        wanted = pages_for(lengths + added) - pages_for(lengths) + must_copy
        if (total := int(wanted.sum())) > self._free:
            writers = zip(numbers, before, added.tolist(), strict=True)
            self._reclaim({n: x.with_window(window, kept) for n, x, some in writers if some}, total)
            before = list(map(self._sequences.__getitem__, numbers))

        taken = self._stack[self._free - total : self._free][::-1].copy()
        pages, copies, ends = [x.pages for x in before], [], wanted.cumsum()
        for index in np.flatnonzero(wanted).tolist():
            held, new = pages[index], taken[ends[index] - wanted[index] : ends[index]]
            if must_copy[index]:
                copies.append((int(held[-1]), int(new[0])))
            pages[index] = np.concatenate([held[:-1] if must_copy[index] else held, new])

        earliest, lengths = np.maximum(lengths, lengths + added - ROLLBACK), lengths + added
        fields = lengths.tolist(), pages, repeat(window), repeat(kept), earliest.tolist()
        after = zip(numbers, map(_sequence, zip(*fields, strict=False)), strict=True)
        return Growth(dict(compress(after, added.tolist())), lengths, pages, copies, total)

    def commit(self, sequences: Mapping[int, Sequence | None], taken: int = 0) -> None:
        """Sets or ends `sequences`, which have `taken` so many pages from the free stack."""
        known, before, after = self.sequences, [], []
        for number, new in sequences.items():
            old, new = known.get(number, _ABSENT), new or _ABSENT
            if old.pages is not new.pages or (
                (old.window or new.window) and not _same_pages_are_behind(old, new)
            ):
                before.append(old)
                after.append(new)
        pages = holders = needers = _NO_PAGES
        if before:
            pages = np.unique(_joined(map(_pages_of, before + after)))

            def gains(pages_of: Callable[[Sequence], np.ndarray]) -> np.ndarray:
                lost, won = (
                    np.bincount(pages.searchsorted(_joined(map(pages_of, x))), None, len(pages))
                    for x in (before, after)
                )
                return won - lost

            holders = self._holders[pages] + gains(_pages_of)
            needers = self._needers[pages] + gains(Sequence.needed_pages)
        spare = self._spare + np.count_nonzero(self._needers[pages]) - np.count_nonzero(needers)
        free = self._free - taken, pages[holders == 0][::-1]
        # Ctrl-C may come at any line. From this one on, the next use finishes the change.
        self._pending = _Change(sequences, pages, holders, needers, int(spare), *free)
        self._settle()

    def _must_copy(self, before: list[Sequence], held: np.ndarray) -> np.ndarray:
        """Which of them cannot write on in their last page, of which they hold `held` tokens."""
        must_copy, writers = np.zeros(len(before), bool), np.flatnonzero(held)
        last = np.array([before[index].pages.item(-1) for index in writers.tolist()], np.int64)
        is_shared = self._holders[last] > 1
        leaving: dict[int, list[int]] = {}  # for a page, how much of it each writer holds
        for index, page in zip(writers[is_shared].tolist(), last[is_shared].tolist(), strict=True):
            tokens = leaving.setdefault(page, [])
            tokens.append(held[index])
            # The last holder needs no copy, unless it would write over another's tokens,
            # which an interrupted call would then have lost.
            must_copy[index] = len(tokens) < self._holders[page] or held[index] < max(tokens)
        return must_copy

    def _reclaim(self, writers: dict[int, Sequence], wanted: int) -> None:
        """As late as possible, since until then a call may still widen its window."""
        after, released = {}, []
        for number, sequence in (self._sequences | writers).items():
            behind = sequence.behind_window()
            if behind.start < behind.stop and sequence.pages[behind].max() != LOST:
                released.append(sequence.pages[behind])
                after[number] = sequence._replace(pages=sequence.pages.copy())
                after[number].pages[behind] = LOST
        pages, holders = np.unique(_joined(released), return_counts=True)
        if wanted > (free := self._free + int((self._holders[pages] == holders).sum())):
            raise MemoryError(
                f"the pool is full: this call needs {wanted} more pages of {PAGE} tokens and "
                f"{free} are free. Free a sequence, or use a larger capacity"
            )
        self.commit(after)

    def _settle(self) -> None:
        if (change := self._pending) is None:
            return
        self._holders[change.pages], self._needers[change.pages] = change.holders, change.needers
        self._spare, self._free = change.spare, change.still_free + len(change.freed)
        self._stack[change.still_free : self._free] = change.freed
        for number, sequence in change.sequences.items():
            if sequence is None:
                self._sequences.pop(number, None)
            else:
                self._sequences[number] = sequence
        self._pending = None


def _same_pages_are_behind(old: Sequence, new: Sequence) -> bool:
    window = old.window
    return (
        window == new.window
        and old.kept == new.kept
        and (old.earliest - window + 1) // PAGE == (new.earliest - window + 1) // PAGE
    )


def _pages_of(sequence: Sequence) -> np.ndarray:
    return sequence.pages


def _joined(pages: Iterable[np.ndarray]) -> np.ndarray:
    found = np.concatenate([_NO_PAGES, *pages])
    held: np.ndarray = found[found != LOST]
    return held
