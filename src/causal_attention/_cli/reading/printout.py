"""Finds a program's result among its prompts and its lines for debugging.

The choice goes by the text's form alone, never by which numbers are right.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
_WRAPPING = r"\b(?:np\.)?(?:array|tensor|float\d\d)\(|, *(?:dtype|grad_fn|device)=[^\s,)]+"
_TOKEN = re.compile(rf"(?i)(?P<number>(?<![\w.]){_NUMBER}(?![\w.]))|[\[\](),;\s]|(?P<text>\w+|.)")
_RESULT = re.compile(r"(?i)\b(?:out(?:put)?|result|answer|final|context)\b")
_ASIDE = re.compile(
    r"(?i)debug|score|weight(?!ed)|prob|softmax|mask|shape|time|\bq ?[@*.]? ?k|^\W*[qkv]\W*$"
)
_SHAPE = r"torch\.Size\(\[[\d, ]*\]\)|(?<=[Ss]hape)[^\d\n(]{0,40}\([\d, ]*\)"


class _Item(NamedTuple):
    """A line, with those that its brackets run on into."""

    label: str
    rows: list[list[float]]


def find_result(text: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """The last rows of that shape, unless others are labelled as the output."""
    items = list(_items(re.sub(f"{_WRAPPING}|{_SHAPE}", "", text)))
    found = [
        ((bool(_RESULT.search(label)) - bool(_ASIDE.search(label)), end), rows)
        for end, label, rows in [*_series(items, shape[0]), *_runs(items, shape[0])]
        if rows
    ]
    fitting = [x for x in found if (len(x[1]), *set(map(len, x[1]))) == shape]
    if not fitting:
        return None
    rank, rows = max(fitting, key=lambda x: x[0])
    # Rows that a likelier matrix follows are no result, though that one has the wrong shape.
    is_outdone = any(other[0] >= rank[0] and other[1] > rank[1] and x[1:] for other, x in found)
    return None if is_outdone else np.array(rows)


def _items(text: str) -> Iterator[_Item]:
    label, body, depth = "", "", 0
    for line in text.splitlines():
        words = [token.end() for token in _TOKEN.finditer(line) if token["text"]]
        if words and depth:
            yield _Item(label, _rows(body))
        if words or not depth:
            start = max(words, default=0)
            label, line, body, depth = line[:start].strip(), line[start:], "", 0
        body += " " + line
        depth = max(depth + line.count("[") - line.count("]"), 0)
        if not depth and (label or body.strip()):
            yield _Item(label, _rows(body))


def _rows(body: str) -> list[list[float]]:
    parts = re.findall(r"\[([^\[\]]*)\]", body) or [body]
    rows = [[float(x) for x in re.findall(_NUMBER, part, re.IGNORECASE)] for part in parts]
    return [row for row in rows if row]


def _runs(items: list[_Item], count: int) -> Iterator[tuple[int, str, list[list[float]]]]:
    """A labelled line or a heading, with the bare lines that follow it."""
    starts = [index for index, item in enumerate(items) if item.label or not index]
    for start, stop in zip(starts, [*starts[1:], len(items)], strict=False):
        label = _last_prompt(items[start].label)
        rows = [row for item in items[start:stop] for row in item.rows]
        yield stop - 1, label, rows
        if len(rows) > count and not _RESULT.search(label):  # bare prints came first
            yield stop - 1, "", rows[-count:]


def _series(items: list[_Item], count: int) -> Iterator[tuple[int, str, list[list[float]]]]:
    """Lines with one label, or with none, wherever they stand: a loop prints its rows so."""
    series: dict[str, list[int]] = {}
    for index, item in enumerate(items):
        if item.rows:
            series.setdefault(re.sub(r"\d+", "", _last_prompt(item.label)), []).append(index)
    for label, indices in series.items():
        # A prompt ends no line, so the first row may stand behind the last prompt.
        before = [index for index in range(indices[0]) if items[index].rows]
        if len(indices) == count - 1 and before and not label:
            indices = [before[-1], *indices]
        if len(indices) == count:
            yield indices[-1], label, [row for index in indices for row in items[index].rows]


def _last_prompt(label: str) -> str:
    return re.split(r"[:?>] *(?=\S)", label)[-1]
