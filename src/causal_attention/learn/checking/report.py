"""What came of running a solution: on one case, and on all."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..limits import MAX_PRINTED
from ..words import printable, shortened

_MOST_LINES = 32  # of the learner's own text: the largest input appears whole
_MOST_CHARACTERS = 200


class Outcome(NamedTuple):
    output: np.ndarray | None = None  # of any shape
    problem: str = ""  # why there is none
    advice: tuple[str, ...] = ()
    shown: str = ""  # what was printed or returned in its place
    log: str = ""  # a traceback, warnings, or prints for debugging
    is_endless: bool = False  # further cases would only waste time
    progress: tuple[int, ...] = ()  # where in each frame a crash happened
    may_be_misfit: bool = False  # the failure is of a kind that a wrong call causes too
    is_near: bool = False  # it gave the right shape, so it was called as it wants


def too_slow(seconds: float, log: str = "") -> Outcome:
    problem = f"Time limit: it was still running after {seconds:g} s. Is there an endless loop?"
    return Outcome(problem=problem, log=log, is_endless=True)


def too_much_output(start: str) -> Outcome:
    problem = (
        f"Too much output: it was stopped after printing {MAX_PRINTED:,} characters. "
        "Is there a print in a loop that never ends?"
    )
    return Outcome(problem=problem, shown="\n".join(start.split("\n", 3)[:3]), is_endless=True)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if every case passed. Its text says why not.

    Attributes:
        passed: how many cases passed.
        total: how many cases there are, or 0 if no way was found to call the solution.
        text: the report as it prints.
    """

    passed: int
    total: int
    text: str

    @classmethod
    def of(cls, passed: int, total: int, lines: list[str]) -> "Report":
        """Names and messages in the lines are the learner's, and must stay plain text."""
        return cls(passed, total, "\n".join(map(printable, lines)))

    def __bool__(self) -> bool:
        return self.passed == self.total > 0

    def __repr__(self) -> str:
        return self.text


def with_notes(report: Report, notes: list[str]) -> Report:
    return Report.of(report.passed, report.total, report.text.split("\n") + notes)


def excerpt(heading: str, text: str) -> list[str]:
    """Indented lines that are safe for a terminal; none for no text. Long ones lose the middle."""
    lines = text.rstrip().splitlines()
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"({len(lines) - _MOST_LINES:,} more lines)"]
    safe = [printable(shortened(line.expandtabs(), _MOST_CHARACTERS)) for line in lines]
    return [heading, *(f"  {line}".rstrip() for line in safe)] if lines else []
