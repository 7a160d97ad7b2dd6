"""Matrices from text: a header and three runs of rows, or matrices with labels."""

import math
import re
from array import array

import numpy as np

from ..._shapes import MAX_DIM
from ...learn.words import counted, quoted
from ..limits import MAX_NUMBERS
from .matrices import DIRECT, PROJECTED
from .rows import DIRECT_NAME, PROJECTED_NAME, Label, Row, RowReader

_EXPECTED_START = "expected a header 'n d' and then n rows each of Q, K and V, or labels like 'Q:'"
_DATA_FOLLOWS = r'[\s,;"]*(?:[-+.0-9\[#`\u2212]|\w+\s*=|[\w.]+\()'


def parse_matrices(text: str) -> dict[str, np.ndarray]:
    return _Parser(text).parse()


def _is_projected(text: str) -> bool:
    """Where Q has a label, whatever the lines above it say of X and Wq is a title."""

    def has_label(name: str) -> bool:
        label = rf'\b{name}[ \t]*[:=]|(?:^|\r)[ \t,;"]*{name}[ \t,;"]*(?=[#\r\n])'
        return bool(re.search(rf"(?im)(?:{label}){_DATA_FOLLOWS}", text))

    may_be = "w" in text or "W" in text  # spares long texts of numbers the searches
    return may_be and has_label("w_?[qkv]") and has_label("x") and not has_label("q")


class _Matrix:
    """Grows as rows arrive: what a header promises is never allocated."""

    def __init__(self, name: str, label_line: int | None) -> None:
        self.name = name
        self.label_line = label_line
        self.numbers = array("d")
        self.rows = 0
        self.first_row: Row | None = None
        self.shape: tuple[int, ...] = ()


class _Parser:
    def __init__(self, text: str) -> None:
        self.names = PROJECTED if _is_projected(text) else DIRECT
        name = DIRECT_NAME if self.names == DIRECT else PROJECTED_NAME
        self.reader = RowReader(text, name=name, take_block=self._take_block)
        self.declared: tuple[int, int] | None = None
        self.matrices: dict[str, _Matrix] = {}
        self.current: _Matrix | None = None

    @property
    def header(self) -> tuple[int, int] | None:
        """The size declared for the current matrix. A header says nothing of Wq, Wk and Wv."""
        return None if self.current and self.current.name in PROJECTED[1:] else self.declared

    def parse(self) -> dict[str, np.ndarray]:
        self.reader.subject, self.reader.width = "the header", 2
        for item in self.reader:
            if isinstance(item, Label):
                self._start_labelled(item)
            elif self.current is None:
                self._read_header(item)
            else:
                self._add_row(self.current, item)
            self._announce_next_row()
        if self.current is None:
            found = "the input is empty" if self.reader.title is None else "no numbers were found"
            raise self.reader.error(
                f"{found}; {_EXPECTED_START}{self._title_note()}", self.reader.line or 1
            )
        self._finish(self.current, "the input ends")
        for name in self.names:
            if name not in self.matrices:
                raise self.reader.error(
                    f"the input ends without {name}; expected a label '{name}:'"
                )
        self._check_stated_dim(self.matrices[self.names[-2]])
        return {name: _to_array(self.matrices[name]) for name in self.names}

    def _check_stated_dim(self, keys: _Matrix) -> None:
        line, dim = self.reader.stated_dim or (0, keys.shape[-1])
        if dim != keys.shape[-1]:
            raise self.reader.error(
                f"the keys are said to have {dim:,} columns, but {keys.name} has "
                f"{keys.shape[-1]:,}; remove that, and give --scale if another is meant",
                line,
            )

    def _read_header(self, row: Row) -> None:
        found = f"the header is {quoted(' '.join(row.cells))}"
        if len(row.numbers) != 2 or row.depth > 1:
            message = f"{found}; {_EXPECTED_START}"
        elif not all(number >= 1 and number.is_integer() for number in row.numbers):
            message = f"{found}; expected 'n d', two whole numbers of at least 1"
        elif 3 * row.numbers[0] * row.numbers[1] > MAX_NUMBERS:
            message = f"{found}; expected at most {MAX_NUMBERS:,} numbers in Q, K and V together"
        elif row.numbers[1] > MAX_DIM:
            message = f"{found}; expected a d of at most {MAX_DIM:,}"
        else:
            self.declared = int(row.numbers[0]), int(row.numbers[1])
            self._start([self.names[0]], None)
            return
        raise self.reader.error(message + self._title_note(), row.line)

    def _start(self, names: list[str], label_line: int | None) -> None:
        self.current = _Matrix(names[0], label_line)
        for name in names:
            if name in self.matrices:
                raise self.reader.error(f"{name} appears twice; expected each matrix once")
            self.matrices[name] = self.current

    def _start_labelled(self, label: Label) -> None:
        current = self.current
        if current is not None and current.label_line is None and not current.rows:
            del self.matrices[current.name]  # it was only the next in order
        elif current is not None:
            self._finish(current, f"{label.names[0]} starts")
        self._start(label.names, label.line)

    def _add_row(self, matrix: _Matrix, row: Row) -> None:
        if self.header and matrix.rows == self.header[0] and row.depth < 3:
            raise self.reader.error(
                f"{matrix.name} has too many rows; expected {self.header[0]:,}, as the header says"
                + self._title_note(),
                row.line,
            )
        width = self.reader.width
        if width is not None and len(row.numbers) != width:
            source = "as the header says" if self.header else "like the rows before it"
            hint = " (give each row its own line or brackets)" if row.broken else self._title_note()
            raise self.reader.error(
                f"{self.reader.subject} has {counted(len(row.numbers), 'number')}; "
                f"expected {width:,}, {source}{hint}",
                row.line,
            )
        if not self.header and row.broken and not row.depth:
            raise self.reader.error(
                f"{self.reader.subject} mixes ';' with other separators, so it could be several "
                "rows; expected a line for each row"
            )
        matrix.numbers.extend(row.numbers)
        matrix.rows += 1
        matrix.first_row = matrix.first_row or row
        in_order = matrix.label_line is None and matrix.name in DIRECT[:-1]
        if in_order and self.header and matrix.rows == self.header[0]:
            self._finish(matrix, "")
            self._start([DIRECT[len(self.matrices)]], None)

    def _take_block(self, block: np.ndarray, _text: str) -> bool:
        if self.current is None or len(block) > self._rows_left(self.current):
            return False
        while len(block):
            matrix = self.current
            count = min(len(block), self.header[0] - matrix.rows) if self.header else len(block)
            matrix.numbers.frombytes(block[: count - 1].tobytes())
            matrix.rows += count - 1
            # The last row takes the usual way, which moves on to the next matrix.
            self._add_row(matrix, Row(self.reader.line, [], block[count - 1].tolist(), 0, False))
            block = block[count:]
        self._announce_next_row()
        return True

    def _rows_left(self, matrix: _Matrix) -> float:
        if not self.header:
            return math.inf
        in_order = matrix.label_line is None and matrix.name in DIRECT
        matrices_left = len(DIRECT) - DIRECT.index(matrix.name) if in_order else 1
        return matrices_left * self.header[0] - matrix.rows

    def _announce_next_row(self) -> None:
        matrix = self.current
        assert matrix is not None
        self.reader.subject = f"row {matrix.rows + 1} of {matrix.name}"
        if self.header:
            self.reader.width = self.header[1]
        else:
            self.reader.width = len(matrix.first_row.numbers) if matrix.first_row else None

    def _finish(self, matrix: _Matrix, event: str) -> None:
        """Settles the shape of a matrix whose last row has been read."""
        first = matrix.first_row
        nested = first is not None and first.depth > 2 and matrix.label_line is not None
        axes = self.reader.shape if nested else (matrix.rows,)
        if math.prod(axes) != matrix.rows or not axes:
            raise self.reader.error(f"{matrix.name} has rows outside its brackets; expected none")
        if first is None or (self.header and axes[-1] != self.header[0]):
            expected = f"{self.header[0]:,}, as the header says" if self.header else "at least 1"
            raise self.reader.error(
                f"{event} after {counted(axes[-1], 'row')} of {matrix.name}; "
                f"expected {expected}{self._title_note()}"
            )
        is_flat_list = matrix.rows == 1 and first.depth == 1 and len(first.numbers) > 1
        if not self.header and is_flat_list and (first.broken or first.line == matrix.label_line):
            raise self.reader.error(
                f"{matrix.name} is a flat list, which could be one row or several; "
                "expected brackets around each row, like [[1, 0], [0, 1]]",
                first.line,
            )
        matrix.shape = (*axes, len(first.numbers))

    def _title_note(self) -> str:
        """A mistyped header passes for a title, and the error then comes from a later line."""
        title = self.reader.title
        return f" (line {title[0]}, {quoted(title[1])}, was read as a title)" if title else ""


def _to_array(matrix: _Matrix) -> np.ndarray:
    return np.frombuffer(matrix.numbers, np.float64).reshape(matrix.shape)
