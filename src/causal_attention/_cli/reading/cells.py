"""The numbers on one line of text: their spelling, their separators, and what a comma means."""

import math
import re

from ..._shapes import MAX_DIM
from ...learn.words import quoted

_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+(?:\.[0-9]*)?|(?:\.[0-9]{3})+,[0-9]+)"
)
_SPACED_THOUSANDS = re.compile(r"[0-9]\s(0[0-9]{2})(?![0-9])")
_TIGHT_COMMA = re.compile(r"[0-9],[0-9]")
_LOOSE_COMMA = re.compile(r"(?<![0-9]),|,(?![0-9])")
_EMPTY_CELL = re.compile(r"[,;]\s*[,;]")
_CONTENT = re.compile(r"[^\s,;](?:.*[^\s,;])?")  # a line less its outer empty cells


class CellError(Exception):
    """Completes the sentence "row 2 of K ..."."""


def split_cells(text: str, width: int | None, in_brackets: bool) -> list[str]:
    """The cells of `text`, with decimal points. `width` is how many a row should have, if known."""
    if width is None and (group := _SPACED_THOUSANDS.search(text)):
        raise CellError(
            f"has {quoted(group[1])}, which could be part of a number with a thousands mark; "
            "expected numbers without leading zeros or spaces inside them"
        )
    if "," not in text and ";" not in text:
        return _split(text)
    content = _CONTENT.search(text)
    if content is None:
        return []
    text = content[0]
    if _EMPTY_CELL.search(text):
        raise CellError("has an empty cell; expected a number between every two separators")
    cells = _split(text.replace(",", " ").replace(";", " "))
    if not _TIGHT_COMMA.search(text):
        return cells

    # A comma between two digits may separate numbers, mark decimals or group thousands.
    groups = _split(_LOOSE_COMMA.sub(" ", text).replace(";", " "))
    joined = [group for group in groups if "," in group]
    thousands = [group for group in joined if _THOUSANDS.fullmatch(group)]
    if not all(_DECIMAL_COMMA.fullmatch(group) or group in thousands for group in joined):
        return cells
    only_commas = text.count(",") == len(cells) - 1
    all_in_pairs = len(joined) == len(groups) > 1  # as in `[0,5, 1,5]`
    if only_commas and ((in_brackets and not all_in_pairs) or len(cells) == width):
        return cells
    # Only another separator in the same row shows that its commas are not separators.
    if len(groups) == width and len(groups) > 1 and not thousands:
        return [group.replace(",", ".") for group in groups]
    if only_commas and width is not None and len(groups) != width:
        return cells  # neither reading fits, and the count says so more plainly
    suspect = (thousands or joined)[0]
    roles = "a decimal comma, a thousands mark" if thousands else "a decimal comma"
    raise CellError(
        f"has {quoted(suspect)}, where the comma could be {roles} or a separator; "
        "expected numbers like 1234.5, and a space after each comma that separates"
    )


def to_numbers(cells: list[str], finite: bool) -> list[float]:
    for cell in cells:
        if not _NUMBER.fullmatch(cell) and (finite or not _NOT_FINITE.fullmatch(cell)):
            raise CellError(_not_a_number(cell))
    numbers = list(map(float, cells))
    if finite and (math.inf in numbers or -math.inf in numbers):
        cell = next(cell for cell in cells if math.isinf(float(cell)))
        raise CellError(f"has {quoted(cell)}, which overflows float64; expected a finite number")
    return numbers


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _NOT_FINITE.fullmatch(cell))


def check_length(cells: list[str]) -> None:
    if len(cells) > MAX_DIM:
        raise CellError(f"has too many numbers; expected at most {MAX_DIM:,} in a row")


def _split(text: str) -> list[str]:
    cells = text.split(maxsplit=MAX_DIM)  # an endless line must not become a list
    check_length(cells)
    return cells


def _not_a_number(cell: str) -> str:
    if "..." in cell or "\N{HORIZONTAL ELLIPSIS}" in cell:
        return (
            "has '...', so the print was shortened; expected every number: "
            "print x.tolist() instead, or save an .npz file"
        )
    return f"has {quoted(cell)}; expected a {'finite ' * is_number(cell)}number"
