"""The one grammar for text, which turns it into labels and rows of numbers.

    text    = title lines, then labels and rows
    label   = Q, K or V, followed by ":" or "=" or alone on its line
    row     = numbers up to the end of the line or, within brackets, up to the "]"
    ignored = "#" comments, Markdown fences, and "array(" or "tensor(" with its keywords and ")"

Each character is looked at a fixed number of times, and only one row is held at once.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .cells import CellError, check_length, is_number, split_cells, to_numbers
from .messages import CommandError, counted, quoted, shortened

_MAX_DEPTH = 4  # (batch, heads, tokens, dim)

_LABEL = r"\b(?:[qkv]\s*=\s*){0,2}[qkv]\s*[:=]"
_CALL = r"\b(?:(?:np|numpy|jnp|torch)\.)?(?:array|tensor)\("
_KEYWORD = r"\b(?:dtype|device|requires_grad|grad_fn) ?= ?[^\s,()\[\]]+"
_MARK = re.compile(
    rf"(?P<open>\[)|(?P<close>\])|(?P<label>{_LABEL})|(?P<call>{_CALL})|(?P<end>\))"
    rf"|(?P<keyword>{_KEYWORD})",
    re.IGNORECASE,
)
_MAY_HOLD_MARK = re.compile(r"[\[\]():=]")
_LONE_LABEL = re.compile(r"[\s,;]*([qkv])[\s,;]*", re.IGNORECASE)
_STARTS_DATA = re.compile(rf"[\s,;]*(?:{_LABEL}|{_CALL}|\[\s*(?:[-+.0-9\[]|nan|$))", re.IGNORECASE)
_BLANK = re.compile(r"[\s,;]*(?:```\w*[\s,;]*)?")
_WORD = re.compile(r"[^\s,;\[\]]+")
_LINE = re.compile(r"([^\r\n#]*)[^\r\n]*(?:\r\n?|\n|\Z)")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", '"': " "}


class Label(NamedTuple):
    line: int
    names: str  # "Q", or "QKV" for `Q = K = V =`


class Row(NamedTuple):
    line: int
    cells: list[str]
    numbers: list[float]
    depth: int  # of the brackets around it
    broken: bool  # it holds semicolons or line breaks that could be meant to end rows


class RowReader:
    """Iterates over labels and rows. Between two of them, the caller says what comes next."""

    def __init__(self, text: str, finite: bool = True) -> None:
        self.subject = "the row"  # how errors name the next row
        self.width: int | None = None  # its expected length, which settles what commas mean
        self.title: tuple[int, str] | None = None  # the last line skipped as a title
        self.line = 0  # the last one with anything on it
        self.shape: tuple[int, ...] = ()  # of the last outermost brackets, less the last axis
        self._text = text
        self._finite = finite
        self._calls = 0
        self._opened: list[int] = []  # the line of each open bracket...
        self._children: list[int] = []  # ...and how many lists it holds so far
        self._lengths: dict[int, int] = {}  # lists held by each closed bracket, by depth
        self._cells: list[str] = []
        self._numbers: list[float] = []
        self._broken = False

    def __iter__(self) -> Iterator[Label | Row]:
        started = False
        for number, match in enumerate(_LINE.finditer(self._text), 1):
            line = match[1]
            for spelling, plain in _SPELLINGS.items():
                line = line.replace(spelling, plain)
            if _BLANK.fullmatch(line):
                continue
            self.line = number
            if lone := _LONE_LABEL.fullmatch(line):
                line = lone[1] + ":"
            if not started and _is_title(line):
                self.title = number, shortened(line.strip(), 100)
                continue
            started = True
            try:
                yield from self._read_line(line)
            except CellError as error:
                raise self.error(f"{self.subject} {error}") from None
        self._check_closed()

    def error(self, message: str, line: int | None = None) -> CommandError:
        return CommandError(f"line {line or self.line}: {message}")

    def _read_line(self, line: str) -> Iterator[Label | Row]:
        done = 0
        for mark in _MARK.finditer(line) if _MAY_HOLD_MARK.search(line) else ():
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
                yield Label(self.line, "".join(filter(str.isalpha, mark[0])).upper())
            elif kind != "keyword":
                self._calls += 1 if kind == "call" else -1
        yield from self._read_numbers(line[done:])

    def _read_numbers(self, text: str) -> Iterator[Row]:
        cells = split_cells(text, self.width, bool(self._opened))
        if not cells:
            return
        numbers = to_numbers(cells, self._finite)
        if not self._opened:
            semicolons = text.strip(" \t,;").count(";")
            yield Row(self.line, cells, numbers, 0, 0 < semicolons < len(cells) - 1)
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


def _is_title(line: str) -> bool:
    if _STARTS_DATA.match(line):
        return False
    return not all(is_number(word[0]) for word in _WORD.finditer(line))
