"""Someone's output: its numbers, and how precisely they were printed or stored."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from ...learn.checking.precision import Answer
from ...learn.words import counted
from ..limits import MAX_DECIMALS
from ..paths import naming, suffix
from .rows import Row, RowReader
from .sources import ARRAY_SUFFIXES, read_text

_OWN_LABEL = re.compile(r"^[ \t]*[A-Za-z_]\w*[ \t]*[:=](?=[ \t]*(?:\[|[\w.]+\())", re.MULTILINE)
_SPACED = str.maketrans(",;", "  ")
_FORMS = _SPACED | str.maketrans("23456789", "1" * 8)  # many cells, few forms of one precision
_FLOAT64_PLACES = 400  # no float64 has a digit further than this from the point


def read_answer(path: str, width: int) -> Answer:
    with naming(path):
        if suffix(path) in ARRAY_SUFFIXES:
            from .array_input import read_result

            return Answer.stored(read_result(path), width)
        return parse_answer(read_text(path), width)


def parse_answer(text: str, width: int) -> Answer:
    """NaN is allowed: it makes an answer wrong, not unreadable."""
    numbers = array("d")
    precisions: set[tuple[int, int]] = set()

    def add(cells: Iterable[str], width: int) -> None:
        precisions.update(_precision(cell) for cell in cells if not cell[-1].isalpha())  # not nan
        reader.subject, reader.width = f"row {len(numbers) // width + 1} of the answer", width

    def take_block(block: np.ndarray, printed: str) -> bool:
        numbers.frombytes(block.tobytes())
        has_exponent = "e" in printed or "E" in printed
        add(set(printed.translate(_SPACED if has_exponent else _FORMS).split()), block.shape[1])
        return True

    if ":" in text or "=" in text:  # spares a long text of numbers the search
        text = _OWN_LABEL.sub("", text, count=1)
    reader = RowReader(text, is_input=False, take_block=take_block)
    reader.subject, reader.width = "row 1 of the answer", width
    for row in reader:
        if not isinstance(row, Row):
            continue
        if numbers and len(row.numbers) != reader.width:
            raise reader.error(
                f"{reader.subject} has {counted(len(row.numbers), 'number')}; "
                f"expected {reader.width}, like the rows before it",
                row.line,
            )
        numbers.extend(row.numbers)
        add(row.cells, len(row.numbers))
    if not numbers:
        raise reader.error(
            "the answer has no numbers; expected one row per query", reader.line or 1
        )
    decimals = max((decimals for decimals, _ in precisions), default=MAX_DECIMALS)
    digits = max([1, *(digits for _, digits in precisions)])
    return Answer(np.frombuffer(numbers).reshape(-1, reader.width), decimals, digits)


def _precision(cell: str) -> tuple[int, int]:
    mantissa, _, exponent = cell.lower().partition("e")
    whole, _, fraction = mantissa.lstrip("+-").partition(".")
    digits = len((whole + fraction).lstrip("0"))
    shift = float(exponent or 0) if digits else 0  # 0e9 must not stand for anything below 5e8
    decimals = min(max(len(fraction) - shift, -_FLOAT64_PLACES), _FLOAT64_PLACES)
    return int(decimals), digits
