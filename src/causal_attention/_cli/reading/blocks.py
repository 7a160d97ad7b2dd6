"""Runs of plain rows, which NumPy reads far faster than the grammar does."""

import re
from typing import NamedTuple

import numpy as np

_PLAIN = re.compile(r"[-+.0-9eE \t,;\r\n]*")
_MOST_CHARACTERS = 2**16  # bounds what must be read again, row by row, to find a fault
_LEAST_CHARACTERS = 64  # fewer are not worth a call


class RowBlock(NamedTuple):
    numbers: np.ndarray | None  # None if the grammar has to read, or refuse, this stretch
    end: int
    lines: int = 0
    text: str = ""


def read_block(text: str, start: int, width: int) -> RowBlock:
    """Whole lines from `start` on, if each has `width` finite numbers and one kind of separator."""
    plain = _PLAIN.match(text, start, start + _MOST_CHARACTERS)
    assert plain is not None
    rows = plain[0][: plain[0].rfind("\n") + 1].rstrip()
    if len(rows) < _LEAST_CHARACTERS:
        return RowBlock(None, plain.end())
    end = text.index("\n", start + len(rows)) + 1
    lines = text[start:end].splitlines()
    separator = next((mark for mark in ",;" if mark in rows), None)
    try:
        numbers = np.loadtxt(lines, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return RowBlock(None, end)
    is_sound = numbers.shape[1] == width and np.isfinite(numbers).all()
    return RowBlock(numbers if is_sound else None, end, len(lines), rows)
