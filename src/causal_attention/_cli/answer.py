"""Someone's output for `--check`: its numbers, and how precisely they were printed."""

import re
from array import array
from typing import NamedTuple

import numpy as np

from .limits import MAX_DECIMALS
from .messages import CommandError, counted
from .rows import Row, RowReader
from .sources import naming, read_text, suffix

_OWN_LABEL = re.compile(r"^[ \t]*[A-Za-z_]\w*[ \t]*[:=](?=[ \t]*(?:\[|[\w.]+\())", re.MULTILINE)
_FLOAT64_PLACES = 400  # no float64 has a digit further than this from the point


class Answer(NamedTuple):
    numbers: np.ndarray  # (rows, columns)
    decimals: int  # the most in any cell
    digits: int  # the most significant digits in any cell

    def cell_decimals(self) -> np.ndarray:
        """The decimals to which each cell is held.

        Cells are judged together, because prints drop trailing zeros: the `0.5` beside a `0.3302`
        means 0.5000. A print keeps either so many decimals (`%f`) or so many digits (`%g`), and
        a cell is held to the looser of the two.
        """
        with np.errstate(all="ignore"):
            magnitude = np.floor(np.log10(np.abs(self.numbers)))
        by_digits = np.where(np.isfinite(magnitude), self.digits - 1 - magnitude, np.inf)
        return np.asarray(np.minimum(self.decimals, by_digits))


def read_answer(path: str, width: int) -> Answer:
    with naming(path):
        if suffix(path) in (".npy", ".npz", ".safetensors"):
            raise CommandError("--check compares printed numbers; expected text or .csv")
        return parse_answer(read_text(path), width)


def parse_answer(text: str, width: int) -> Answer:
    """NaN is allowed: it makes an answer wrong, not unreadable."""
    reader = RowReader(_OWN_LABEL.sub("", text, count=1), finite=False)
    reader.subject, reader.width = "row 1 of the answer", width
    numbers, rows = array("d"), 0
    decimals, digits = -_FLOAT64_PLACES, 1
    for row in reader:
        if not isinstance(row, Row):
            continue
        if rows and len(row.numbers) != reader.width:
            raise reader.error(
                f"{reader.subject} has {counted(len(row.numbers), 'number')}; "
                f"expected {reader.width}, like the rows before it",
                row.line,
            )
        numbers.extend(row.numbers)
        rows += 1
        reader.subject, reader.width = f"row {rows + 1} of the answer", len(row.numbers)
        for cell in row.cells:
            if not cell[-1].isalpha():  # nan and inf have no precision
                cell_decimals, cell_digits = _precision(cell)
                decimals, digits = max(decimals, cell_decimals), max(digits, cell_digits)
    if not rows:
        raise reader.error(
            "the answer has no numbers; expected one row per query", reader.line or 1
        )
    if decimals == -_FLOAT64_PLACES:  # nothing but nan and inf
        decimals = MAX_DECIMALS
    return Answer(np.frombuffer(numbers).reshape(rows, -1), decimals, digits)


def _precision(cell: str) -> tuple[int, int]:
    mantissa, _, exponent = cell.lower().partition("e")
    whole, _, fraction = mantissa.lstrip("+-").partition(".")
    digits = len((whole + fraction).lstrip("0"))
    shift = float(exponent or 0) if digits else 0  # 0e9 must not stand for anything below 5e8
    decimals = min(max(len(fraction) - shift, -_FLOAT64_PLACES), _FLOAT64_PLACES)
    return int(decimals), digits
