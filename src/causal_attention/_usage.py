"""`usage()`: which attention calls ran on our kernel, and why the others did not.

Each route into the kernel keeps running totals. A block reads them at its start and at its end.
"""

import contextlib
import ctypes
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._library import kernel

_MOST_SHAPES = 8  # in the table

# Reasons of `activate()` that do not hold for the drop-in.
UNSERVED_BY_ACTIVATE = ("nested tensors", "an unfused call in a checkpoint")


class Totals(NamedTuple):
    served: Counter[str]  # by shape
    nanoseconds: Counter[str]  # likewise
    passed_on: Counter[str]  # by reason

    @classmethod
    def empty(cls) -> "Totals":
        return cls(Counter(), Counter(), Counter())


class _Line(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("hash", "is_served", "calls", "nanoseconds")),
        ("text", ctypes.c_char * 96),
    )


class Tally(ctypes.Structure):
    """A host's counts, laid out as in csrc/hosts/tally.hpp."""

    _fields_ = (("lines", _Line * 256),)

    def read(self) -> Totals:
        totals = Totals.empty()
        for line in self.lines:
            if line.calls:
                text = line.text.decode(errors="replace")
                (totals.served if line.is_served else totals.passed_on)[text] += line.calls
                totals.nanoseconds[text] += line.nanoseconds
        return totals


class Usage:
    """What `usage()` has seen. `str` of it is a small table."""

    def __init__(self, read: Callable[[], Totals]) -> None:
        self._read = read
        self._before, self._start = read(), time.perf_counter()
        self._final: tuple[Totals, float] | None = None

    @property
    def served(self) -> int:
        """How many calls ran on our kernel."""
        return self._seen()[0].served.total()

    @property
    def passed_on(self) -> dict[str, int]:
        """For each reason, how many calls were left to the library that made them."""
        return dict(self._seen()[0].passed_on)

    @property
    def kernel_seconds(self) -> float:
        """How long the served calls took."""
        return self._seen()[0].nanoseconds.total() / 1e9

    def close(self) -> None:
        self._final = self._seen()

    def _seen(self) -> tuple[Totals, float]:
        if self._final:
            return self._final
        since = (now - before for now, before in zip(self._read(), self._before, strict=True))
        return Totals(*since), time.perf_counter() - self._start

    def __str__(self) -> str:
        (served, nanoseconds, passed_on), seconds = self._seen()
        spent = nanoseconds.total() / 1e9
        share = f"{spent:.3f} s, {spent / max(seconds, 1e-9):.0%} of {seconds:.3f} s"
        shapes = sorted(served, key=lambda shape: -nanoseconds[shape])
        groups = {shape: [shape] for shape in shapes[:_MOST_SHAPES]}
        if rest := shapes[_MOST_SHAPES:]:
            groups["other shapes"] = rest
        rows = [("served", served.total(), share)]
        for name, group in groups.items():
            spent = sum(nanoseconds[shape] for shape in group) / 1e9
            rows.append((f"  {name}", sum(served[shape] for shape in group), f"{spent:.3f} s"))
        rows.append(("passed on", passed_on.total(), ""))
        rows += [(f"  {reason}", count, "") for reason, count in passed_on.most_common()]
        cells = [("attention", "calls", "in the kernel"), *((a, f"{b:,}", c) for a, b, c in rows)]
        left, middle = (max(len(row[column]) for row in cells) for column in (0, 1))
        return "\n".join(f"{a:<{left}}  {b:>{middle}}  {c}".rstrip() for a, b, c in cells)


_lock = threading.Lock()
_blocks = 0  # that are open
_totals = Totals.empty()  # of Python's own calls


def is_counting() -> bool:
    return _blocks > 0


def pass_on(reason: str, calls: int = 1) -> None:
    if _blocks:
        with _lock:
            _totals.passed_on[reason] += calls


def note_served(is_backward: bool, q: Any, k: Any, nanoseconds: int = 0) -> None:
    _, heads, queries, dim = q.shape
    kind = "backward" if is_backward else "decode" if queries == 1 else "prefill"
    shape = f"{kind}, {heads}/{k.shape[1]} heads of {dim}, {str(q.dtype).removeprefix('torch.')}"
    with _lock:
        _totals.served[shape] += 1
        _totals.nanoseconds[shape] += nanoseconds


def _timed(name: str, plan: Any, bounds: Any, q: Any, source: Any, *rest: Any) -> None:
    start = time.perf_counter_ns()
    _PASSES[name](plan, bounds, q, source, *rest)
    note_served(name == "backward", q, source.k, time.perf_counter_ns() - start)


def _read_own() -> Totals:
    with _lock:
        return Totals(*map(Counter, _totals))


def _count_blocks(change: int) -> None:
    """While a block is open, timers stand in for the kernel's functions."""
    global _blocks
    with _lock:
        _blocks += change
        for name, plain in _PASSES.items():
            setattr(kernel, name, functools.partial(_timed, name) if _blocks else plain)
        for listener in listeners:
            listener()


_PASSES = {"forward": kernel.forward, "backward": kernel.backward}
ROUTES: list[Callable[[], Totals]] = [_read_own]  # a route joins when it is imported
listeners: list[Callable[[], Any]] = []  # for hosts that cannot ask `is_counting`


def _read_routes() -> Totals:
    columns = zip(*(read() for read in ROUTES), strict=True)
    return Totals(*(sum(column, Counter[str]()) for column in columns))


@contextlib.contextmanager
def usage() -> Iterator[Usage]:
    """Counts the attention calls that any thread makes in a `with` block.

    A forward and a backward pass are a call each. A GPU's calls are counted but not timed. JAX
    computes in the background, so the block waits for its arrays at its start and its end.

    Returns:
        An object whose `served` is the number of calls that ran on our kernel, and whose
            `passed_on` is a dict from each reason to the number that were left to their own
            library. `kernel_seconds` is the time of the former. `str` of it is a table of all
            these, by shape.
    """
    seen = Usage(_read_routes)
    _count_blocks(1)
    try:
        yield seen
    finally:
        try:
            seen.close()
        finally:
            _count_blocks(-1)
