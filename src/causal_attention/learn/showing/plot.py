"""The weights as a heat map per head. This module needs matplotlib."""

import math
import warnings
from typing import BinaryIO

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..exercise import LEAK, Exercise, head_name
from ..labels import Labels

_MAX_NUMBERED = 12  # cells on a side that still have room for their numbers
_MAX_NUMBERED_MAPS = 16
_MAX_TICKS = 32
_INCHES_PER_CELL = 0.5
_INCHES_PER_LETTER = 0.08
_GRID_INCHES = 20  # the most that the maps of a grid take up, side by side
_HIDDEN_FACE, _HIDDEN_LINES = "#d9d9d9", "#b3b3b3"

# Tokens are plain text, whatever they look like and whatever the user's matplotlibrc says.
_STYLE = [
    "default",
    {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": "0"},
]


def save_plot(
    file: BinaryIO, kind: str, exercise: Exercise, labels: Labels | None, subtitle: str
) -> bool:
    """Writes "png", "svg" or "pdf", and returns whether every letter of the labels will show."""
    undated = {"CreationDate" if kind == "pdf" else "Date": None}
    with (
        matplotlib.style.context(_STYLE),  # type: ignore[arg-type]
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        figure = draw(exercise, labels, subtitle)
        figure.savefig(file, format=kind, bbox_inches="tight", metadata=undated)
    return kind == "svg" or not any("Glyph" in str(warning.message) for warning in caught)


def draw(exercise: Exercise, labels: Labels | None, subtitle: str = "") -> Figure:
    columns = math.ceil(math.sqrt(exercise.heads)) if exercise.heads > 3 else exercise.heads
    rows = math.ceil(exercise.heads / columns)
    cells = max(exercise.queries, exercise.keys)
    is_small = cells <= _MAX_NUMBERED
    is_numbered = is_small and exercise.heads <= _MAX_NUMBERED_MAPS
    side = min(max(cells * _INCHES_PER_CELL, 3), 6, _GRID_INCHES / columns)
    longest_label = max(map(len, labels.keys)) if labels else 0
    panel = side + 0.5 + longest_label * _INCHES_PER_LETTER
    size = (columns * panel + 1.3, rows * panel + 0.9)
    figure = Figure(figsize=size, dpi=150 if exercise.heads == 1 else 100, layout="compressed")
    # Long rows spread their weight thinly, and a linear scale would show them as blank.
    norm = Normalize(0, 1) if is_small else PowerNorm(0.4, 0, 1)
    square_cells = is_small or exercise.queries == exercise.keys

    hidden = ~exercise.visible()
    for place, index in enumerate(np.ndindex(exercise.q.shape[:-2])):
        axes = figure.add_subplot(rows, columns, place + 1)
        weights = exercise.head(index).steps().weights.astype(np.float32)
        # A hidden key that got weight all the same is a leak, and has to show.
        shown = np.ma.masked_array(weights, hidden & (weights <= LEAK))
        image = axes.imshow(
            shown, cmap="YlGnBu", norm=norm, aspect="equal" if square_cells else "auto"
        )
        axes.patch.set(facecolor=_HIDDEN_FACE, edgecolor=_HIDDEN_LINES, hatch="//")
        axes.spines[:].set_visible(False)  # a frame would cover the first key, often the heaviest
        if is_numbered:
            _write_numbers(axes, shown)
        if exercise.heads > 1:
            axes.set_title(head_name(index), fontsize="medium")
        most_ticks = min(_MAX_TICKS, int(side * 6))
        _mark_tokens(axes.xaxis, exercise.keys, labels and labels.keys, most_ticks)
        _mark_tokens(axes.yaxis, exercise.queries, labels and labels.queries, most_ticks)
        if labels and (not is_numbered or longest_label > 5):
            axes.tick_params(axis="x", labelrotation=90)
        if place + columns >= exercise.heads:
            axes.set_xlabel("key")
        if place % columns == 0:
            axes.set_ylabel("query")

    ticks = None if is_small else [0, 0.01, 0.05, 0.1, 0.25, 0.5, 1]
    figure.colorbar(image, ax=figure.axes, label="weight", ticks=ticks, aspect=20 * rows)
    swatch = Patch(facecolor=_HIDDEN_FACE, edgecolor=_HIDDEN_LINES, hatch="//", label="hidden")
    figure.legend(handles=[swatch], loc="outside lower right", frameon=False)
    figure.suptitle("Attention weights" + (subtitle and f" of {subtitle}"))
    return figure


def _write_numbers(axes: Axes, weights: np.ma.MaskedArray) -> None:
    for (row, column), weight in np.ma.ndenumerate(weights):
        colour = "white" if weight > 0.55 else "black"
        axes.text(column, row, f"{weight:.2f}", ha="center", va="center", color=colour, size=9)


def _mark_tokens(axis: Axis, count: int, words: list[str] | None, most: int) -> None:
    """Tokens are counted from 1, as in every message."""
    if words:
        marked = list(range(0, count, math.ceil(count / most)))
    elif count <= _MAX_NUMBERED:
        marked = list(range(count))
    else:
        rounds = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(1, count)
        marked = [0, *(int(token) - 1 for token in rounds if 1 < token <= count)]
    axis.set_ticks(marked, [words[index] if words else str(index + 1) for index in marked])
