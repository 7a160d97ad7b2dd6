"""`--explain`: the four steps of the reference, as tables of this input's numbers."""

import math
import os
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .exercise import Exercise, head_name
from .labels import Labels
from .messages import compact, counted

_MAX_SHOWN = 10  # rows or columns: the classic exercise appears whole
_UNBOUNDED_WIDTH = 10_000  # rich would otherwise cut digits off to make a table fit
_GAP = "..."


class _Step(NamedTuple):
    heading: str
    values: np.ndarray  # (shown rows, all columns)
    column_labels: list[str] | None
    hidden: np.ndarray | None = None
    hidden_text: str | None = None  # stands in for the number in a hidden cell


def explanation(exercise: Exercise, labels: Labels | None, decimals: int) -> str:
    """Of the first head. Only the rows shown are computed, so memory stays linear."""
    first_head = (0,) * (exercise.q.ndim - 2)
    rows = _shown(exercise.queries, _MAX_SHOWN)
    steps = _steps(exercise.head(first_head), rows, labels)

    terminal = Console()
    room = terminal.width if terminal.is_terminal else _UNBOUNDED_WIDTH
    console = Console(
        width=_UNBOUNDED_WIDTH,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )
    with console.capture() as capture:
        console.print(Text(_summary(exercise, head_name(first_head))))
        for step in steps:
            for columns in range(_MAX_SHOWN, 1, -1):
                table = _table(step, rows, columns, labels, decimals)
                if console.measure(table).maximum <= room:
                    break
            console.print()
            console.print(Text(step.heading, style="bold"))
            console.print(table)
    return capture.get()


def _summary(exercise: Exercise, head: str) -> str:
    q, k, v = (" x ".join(map(str, x.shape)) for x in (exercise.q, exercise.k, exercise.v))
    summary = f"Q is {q}, K is {k} and V is {v}. Each row below is one query."
    if exercise.heads > 1:
        summary += f"\nOf the {counted(exercise.heads, 'head')}, this is {head}."
    return summary


def _steps(exercise: Exercise, rows: list[int], labels: Labels | None) -> list[_Step]:
    steps, hidden = exercise.steps(rows), ~exercise.visible(rows)
    keys = labels.keys if labels else None
    dim, mask_value = exercise.q.shape[-1], compact(exercise.mask_value)
    is_default = exercise.scale == 1 / math.sqrt(dim)
    scaling = f"/ sqrt({dim})" if is_default else f"* {compact(exercise.scale)}"
    hides = "every later key"
    if exercise.window is not None:
        hides += f" and those outside the window of {exercise.window}"
    return [
        _Step(
            f"1. Scaled scores: Q K^T {scaling}, how well each key matches the query",
            steps.scores,
            keys,
        ),
        _Step(
            f"2. Masked scores: {mask_value} hides {hides}", steps.masked, keys, hidden, mask_value
        ),
        _Step("3. Weights: the softmax of each row, which sums to 1", steps.weights, keys, hidden),
        _Step("4. Output: the weights times V, an average of its rows", steps.output, None),
    ]


def _table(
    step: _Step, rows: list[int], most_columns: int, labels: Labels | None, decimals: int
) -> Table:
    columns = _with_gap(_shown(step.values.shape[1], most_columns))
    table = Table(box=None, header_style="cyan", padding=(0, 0, 0, 2))
    table.add_column(style="cyan", justify="right")
    for column in columns:
        table.add_column(_label(step.column_labels, column), justify="right")
    for row in _with_gap(rows):
        cells = [
            Text(_GAP)
            if row is None or column is None
            else _cell(step, rows.index(row), column, decimals)
            for column in columns
        ]
        table.add_row(_label(labels.queries if labels else None, row), *cells)
    return table


def _cell(step: _Step, row: int, column: int, decimals: int) -> Text:
    value = step.values[row, column]
    text = f"{value:z.{decimals}{'f' if abs(value) < 1e12 else 'e'}}"
    if step.hidden is not None and step.hidden[row, column]:
        return Text(step.hidden_text or text, style="dim")
    return Text(text)


def _label(words: list[str] | None, index: int | None) -> Text:
    if index is None:
        return Text(_GAP)
    return Text(words[index] if words else str(index + 1))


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
