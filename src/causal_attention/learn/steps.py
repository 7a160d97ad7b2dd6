"""The four steps as tables of text, which each format then lays out in its own way."""

import math
from typing import NamedTuple

import numpy as np

from .exercise import Exercise
from .labels import Labels
from .words import compact

MAX_SHOWN = 10  # rows or columns: the classic exercise appears whole
_GAP = "..."


class Cell(NamedTuple):
    text: str
    is_hidden: bool = False
    weight: float = 0.0  # for formats that can shade it


class Table(NamedTuple):
    heading: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]


class Step(NamedTuple):
    heading: str
    rows: list[int]  # those that are shown
    values: np.ndarray  # (shown rows, all columns)
    row_labels: list[str] | None
    column_labels: list[str] | None = None
    hidden: np.ndarray | None = None
    hidden_text: str | None = None  # stands in for the number in a hidden cell
    is_weights: bool = False

    def table(self, decimals: int, most_columns: int = MAX_SHOWN) -> Table:
        columns = _with_gap(_shown(self.values.shape[1], most_columns))
        rows = [
            (_label(self.row_labels, row), [self._cell(row, at, decimals) for at in columns])
            for row in _with_gap(self.rows)
        ]
        return Table(self.heading, [_label(self.column_labels, at) for at in columns], rows)

    def _cell(self, row: int | None, column: int | None, decimals: int) -> Cell:
        if row is None or column is None:
            return Cell(_GAP)
        place = self.rows.index(row), column
        value = float(self.values[place])
        text = f"{value:z.{decimals}{'f' if abs(value) < 1e12 else 'e'}}"
        is_hidden = self.hidden is not None and bool(self.hidden[place])
        if is_hidden and self.hidden_text:
            text = self.hidden_text
        return Cell(text, is_hidden, value if self.is_weights else 0.0)


def four_steps(exercise: Exercise, labels: Labels | None) -> list[Step]:
    """Of one head. Only the rows shown are computed, so memory stays linear."""
    rows = _shown(exercise.queries, MAX_SHOWN)
    steps, hidden = exercise.steps(rows), ~exercise.visible(rows)
    queries, keys = labels or (None, None)
    dim, mask_value = exercise.q.shape[-1], compact(exercise.mask_value)
    is_default = exercise.scale == 1 / math.sqrt(dim)
    scaling = f"/ sqrt({dim})" if is_default else f"* {compact(exercise.scale)}"
    hides = "every later key"
    if exercise.window is not None:
        hides += f" and those outside the window of {exercise.window}"
    scores, masked, weights, output = (
        f"1. Scaled scores: Q K^T {scaling}, how well each key matches the query",
        f"2. Masked scores: {mask_value} hides {hides}",
        "3. Weights: the softmax of each row, which sums to 1",
        "4. Output: the weights times V, an average of its rows",
    )
    return [
        Step(scores, rows, steps.scores, queries, keys),
        Step(masked, rows, steps.masked, queries, keys, hidden, mask_value),
        Step(weights, rows, steps.weights, queries, keys, hidden, is_weights=True),
        Step(output, rows, steps.output, queries),
    ]


def projections(exercise: Exercise, labels: Labels | None) -> list[Step]:
    """Q, K and V themselves, for a reader who gave X and has not seen them yet."""
    rows = _shown(exercise.keys, MAX_SHOWN)
    return [
        Step(heading, rows, matrix[rows], labels.keys if labels else None)
        for heading, matrix in (
            ("Queries: Q = X Wq, what each token looks for", exercise.q),
            ("Keys: K = X Wk, what each token offers", exercise.k),
            ("Values: V = X Wv, what each token passes on", exercise.v),
        )
    ]


def _label(words: list[str] | None, index: int | None) -> str:
    if index is None:
        return _GAP
    return words[index] if words else str(index + 1)


def _shown(count: int, most: int) -> list[int]:
    """All the indices, or the first and last few."""
    if count <= most:
        return list(range(count))
    each = max((most - 1) // 2, 1)
    return [*range(each), *range(count - each, count)]


def _with_gap(shown: list[int]) -> list[int | None]:
    """None marks where indices were left out."""
    if shown[-1] == len(shown) - 1:
        return list(shown)
    half = len(shown) // 2
    return [*shown[:half], None, *shown[half:]]
