"""The one grammar for text, which turns it into labels and rows of numbers.

    text    = title lines, then labels and rows
    label   = a matrix's name, followed by ":" or "=" or alone on its line
    row     = numbers up to the end of the line or, within brackets, up to the "]"
    ignored = "#" comments, Markdown fences, and "array(" or "tensor(" with its keywords and ")"

Each character is looked at a fixed number of times, and only one row or block is held at once.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...learn.words import counted, quoted, shortened
from ..messages import CommandError
from .blocks import read_block
from .cells import CellError, check_length, is_number, split_cells, to_numbers
from .settings import objections_in

_MAX_DEPTH = 4  # (batch, heads, tokens, dim)

DIRECT_NAME, PROJECTED_NAME = "[qkv]", "(?:x|w_?[qkv])"

_CALL = r"\b(?:(?:np|numpy|jnp|torch)\.)?(?:array|tensor)\("
_KEYWORD = r"\b(?:dtype|device|requires_grad|grad_fn) ?= ?[^\s,()\[\]]+"
_MAY_HOLD_MARK = re.compile(r"[\[\]():=]")
_BLANK = re.compile(r"[\s,;]*(?:```\w*[\s,;]*)?")
_WORD = re.compile(r"[^\s,;\[\]]+")
_SHEET_ERROR = r"#(?:DIV/0!|N/A|VALUE!|REF!|NUM!|NULL!|NAME\?)"  # a lost number, not a comment
_LINE = re.compile(rf"((?:[^\r\n#]+|{_SHEET_ERROR})*+)[^\r\n]*(?:\r\n?|\n|\Z)")
_STATED_DIM = re.compile(r"(?i)\b(?:d_?k|head_?(?:dim|size)) *[=:] *([0-9]{1,9})\b")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", '"': " "}


class Label(NamedTuple):
    line: int
    names: list[str]  # several for `Q = K = V =`


class Row(NamedTuple):
    line: int
    cells: list[str]
    numbers: list[float]
    depth: int  # of the brackets around it
    broken: bool  # it holds semicolons or line breaks that could be meant to end rows


class RowReader:
    """Iterates over labels and rows. Between two of them, the caller says what comes next.

    Runs of plain rows of the expected width are first offered to `take_block`, as one matrix and
    as text. If it declines, they come one by one, so that an error can name its line.
    """

    def __init__(
        self,
        text: str,
        is_input: bool = True,
        name: str = DIRECT_NAME,
        take_block: Callable[[np.ndarray, str], bool] | None = None,
    ) -> None:
        label = rf"\b(?:{name}\s*=\s*){{0,3}}{name}\s*[:=]"
        # Patterns that plain rows never need are left for `re` to compile on first use.
        self._mark = (
            rf"(?i)(?P<open>\[)|(?P<close>\])|(?P<label>{label})|(?P<call>{_CALL})|(?P<end>\))"
            rf"|(?P<keyword>{_KEYWORD})"
        )
        self._starts_data = rf"(?i)[\s,;]*(?:{label}|{_CALL}|\[\s*(?:[-+.0-9\[]|nan|$))"
        self._lone_label = re.compile(rf"(?i)[\s,;]*({name})[\s,;]*")
        self._take_block = take_block
        self.subject = "the row"  # how errors name the next row
        self.width: int | None = None  # its expected length, which settles what commas mean
        self.title: tuple[int, str] | None = None  # the last line skipped as a title
        self.stated_dim: tuple[int, int] | None = None  # a title's line, and its `d_k =`
        self.line = 0  # the last one with anything on it
        self.shape: tuple[int, ...] = ()  # of the last outermost brackets, less the last axis
        self._text = text
        self._is_input = is_input  # an answer may hold NaN, and say how it was made
        self._calls = 0
        self._opened: list[int] = []  # the line of each open bracket...
        self._children: list[int] = []  # ...and how many lists it holds so far
        self._lengths: dict[int, int] = {}  # lists held by each closed bracket, by depth
        self._cells: list[str] = []
        self._numbers: list[float] = []
        self._broken = False

    def __iter__(self) -> Iterator[Label | Row]:
        started = False
        for number, line in self._lines():
            for spelling, plain in _SPELLINGS.items():
                line = line.replace(spelling, plain)
            if _BLANK.fullmatch(line):
                continue
            self.line = number
            if lone := self._lone_label.fullmatch(line):
                line = lone[1] + ":"
            if not started and self._is_title(line):
                self._refuse_settings(line)
                if stated := _STATED_DIM.search(line):
                    self.stated_dim = number, int(stated[1])
                self.title = number, shortened(line.strip(), 100)
                continue
            started = True
            try:
                yield from self._read_line(line)
            except CellError as error:
                self._refuse_settings(line)
                raise self.error(f"{self.subject} {error}") from None
        self._check_closed()

    def error(self, message: str, line: int | None = None) -> CommandError:
        return CommandError(f"line {line or self.line}: {message}")

    def _refuse_settings(self, line: str) -> None:
        for message in objections_in(line) if self._is_input else ():
            raise self.error(message)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines less their comments, and less the blocks that were taken."""
        number = position = tried_until = 0
        while position < len(self._text):
            is_due = position >= tried_until and self.line and not self._opened
            if self._take_block and is_due and self.width:
                block = read_block(self._text, position, self.width)
                tried_until = block.end
                if block.numbers is not None and self._take_block(block.numbers, block.text):
                    position = block.end
                    number = self.line = number + block.lines
                    continue
            match = _LINE.match(self._text, position)
            assert match is not None
            number, position = number + 1, match.end()
            yield number, match[1]

    def _is_title(self, line: str) -> bool:
        only_numbers = all(is_number(word[0]) for word in _WORD.finditer(line))
        return not only_numbers and not re.match(self._starts_data, line)

    def _read_line(self, line: str) -> Iterator[Label | Row]:
        done = 0
        for mark in re.finditer(self._mark, line) if _MAY_HOLD_MARK.search(line) else ():
            kind = mark.lastgroup
            if kind in ("end", "keyword") and not self._calls:
                continue  # it stays in the text, to be refused as a word
            yield from self._read_numbers(line[done : mark.start()])
            done = mark.end()
            if kind == "open":
                self._open()
            elif kind == "close":
                yield from self._close()
            elif kind == "label":
                self._check_closed()
                names = re.findall(r"\w+", mark[0].replace("_", ""))
                yield Label(self.line, [name.capitalize() for name in names])
            elif kind != "keyword":
                self._calls += 1 if kind == "call" else -1
        yield from self._read_numbers(line[done:])

    def _read_numbers(self, text: str) -> Iterator[Row]:
        cells = split_cells(text, self.width, bool(self._opened))
        if not cells:
            return
        numbers = to_numbers(cells, finite=self._is_input)
        is_mixed = 0 < text.strip(" \t,;").count(";") < len(cells) - 1
        if not self._opened:
            yield Row(self.line, cells, numbers, 0, is_mixed)
        elif is_mixed and len(self._opened) > 1:
            raise CellError("mixes ';' with other separators; expected brackets around each row")
        elif self._children[-1]:
            raise CellError(f"has {quoted(cells[0])} between rows; expected '[' or ']'")
        else:
            self._broken |= ";" in text or bool(self._cells)
            self._cells += cells
            self._numbers += numbers
            check_length(self._cells)

    def _open(self) -> None:
        if self._cells:
            raise CellError("has a '[' among its numbers; expected a ']' before it")
        if len(self._opened) == _MAX_DEPTH:
            raise CellError(f"is nested too deeply; expected at most {_MAX_DEPTH} brackets")
        self._opened.append(self.line)
        self._children.append(0)

    def _close(self) -> Iterator[Row]:
        depth = len(self._opened)
        if not depth:
            raise self.error(f"a ']' before {self.subject} closes nothing; expected a '[' first")
        line, children = self._opened.pop(), self._children.pop()
        if not children and not self._cells:
            raise CellError("is empty; expected numbers between '[' and ']'")
        if (expected := self._lengths.setdefault(depth, children)) != children:
            raise self.error(
                f"the brackets that end here hold {counted(children, 'list')}; "
                f"expected {expected:,} like those before them ({self.subject} is next)"
            )
        if self._cells:
            yield Row(line, self._cells, self._numbers, depth, self._broken)
            self._cells, self._numbers, self._broken = [], [], False
        if self._children:
            self._children[-1] += 1
        else:
            self.shape = tuple(self._lengths[level] for level in range(1, len(self._lengths)))
            self._lengths = {}

    def _check_closed(self) -> None:
        if self._opened:
            raise self.error(
                f"a '[' is still open at {self.subject}; expected its ']'", self._opened[-1]
            )
