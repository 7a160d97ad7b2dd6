"""`usage()`: which attention calls ran on our kernel, and why the others did not.

Each route into the kernel keeps running totals. A block reads them at its start and at its end.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._library import kernel

_MOST_SHAPES = 8  # in the table


class Totals(NamedTuple):
    served: Counter[str]  # by shape
    nanoseconds: Counter[str]  # likewise
    passed_on: Counter[str]  # by reason

    @classmethod
    def empty(cls) -> "Totals":
        return cls(Counter(), Counter(), Counter())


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


class _KernelCalls:
    """Python's own calls. While a block is open, a timer stands in for the kernel's function."""

    def __init__(self) -> None:
        self._forward = kernel.forward
        self._lock = threading.Lock()
        self._blocks = 0
        self._totals = Totals.empty()

    def read(self) -> Totals:
        with self._lock:
            return Totals(*map(Counter, self._totals))

    def count_blocks(self, change: int) -> None:
        with self._lock:
            self._blocks += change
            kernel.forward = self._timed if self._blocks else self._forward

    def _timed(self, plan: Any, bounds: Any, q: Any, source: Any, *rest: Any) -> None:
        start = time.perf_counter_ns()
        self._forward(plan, bounds, q, source, *rest)
        spent = time.perf_counter_ns() - start
        _, heads, queries, dim = q.shape
        kind, dtype = "decode" if queries == 1 else "prefill", str(q.dtype).removeprefix("torch.")
        shape = f"{kind}, {heads}/{source.k.shape[1]} heads of {dim}, {dtype}"
        with self._lock:
            self._totals.served[shape] += 1
            self._totals.nanoseconds[shape] += spent


_kernel_calls = _KernelCalls()
ROUTES: list[Callable[[], Totals]] = [_kernel_calls.read]  # a route joins when it is imported


def _read_routes() -> Totals:
    columns = zip(*(read() for read in ROUTES), strict=True)
    return Totals(*(sum(column, Counter[str]()) for column in columns))


@contextlib.contextmanager
def usage() -> Iterator[Usage]:
    """Counts the attention calls that any thread makes in a `with` block.

    It sees the forward passes of `llama_cpp.Llama`, and those of the CPU kernel on NumPy arrays
    and PyTorch tensors. It does not see a GPU's or JAX's.

    Returns:
        An object whose `served` is the number of calls that ran on our kernel, and whose
            `passed_on` is a dict from each reason to the number that were left to their own
            library. `kernel_seconds` is the time of the former. `str` of it is a table of all
            these, by shape.
    """
    seen = Usage(_read_routes)
    _kernel_calls.count_blocks(1)
    try:
        yield seen
    finally:
        _kernel_calls.count_blocks(-1)
        seen.close()
