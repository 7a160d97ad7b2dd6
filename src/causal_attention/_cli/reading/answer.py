"""Someone's output: its numbers, and how precisely they were printed or stored."""

import re
from array import array

import numpy as np

from ...learn.checking.precision import Answer
from ...learn.words import counted
from ..limits import MAX_DECIMALS
from ..paths import naming, suffix
from .rows import Row, RowReader
from .sources import ARRAY_SUFFIXES, read_text

_OWN_LABEL = re.compile(r"^[ \t]*[A-Za-z_]\w*[ \t]*[:=](?=[ \t]*(?:\[|[\w.]+\())", re.MULTILINE)
_FLOAT64_PLACES = 400  # no float64 has a digit further than this from the point


def read_answer(path: str, width: int) -> Answer:
    with naming(path):
        if suffix(path) in ARRAY_SUFFIXES:
            from .array_input import read_result

            return Answer.stored(read_result(path), width)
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
