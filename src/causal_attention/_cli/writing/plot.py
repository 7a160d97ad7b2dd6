"""`--plot`: its limits and its file."""

import importlib.util

from ...learn.exercise import Exercise
from ...learn.labels import Labels
from ..limits import MAX_PLOT_MAPS, MAX_PLOT_TOKENS, MAX_PLOT_WEIGHTS
from ..messages import CommandError, report
from ..paths import suffix
from .files import replacing


def check_plottable(exercise: Exercise) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib, the plot extra: pip install matplotlib")
    for count, unit, limit in (
        (max(exercise.queries, exercise.keys), "tokens", MAX_PLOT_TOKENS),
        (exercise.heads, "heads", MAX_PLOT_MAPS),
        (exercise.heads * exercise.queries * exercise.keys, "weights", MAX_PLOT_WEIGHTS),
    ):
        if count > limit:
            raise CommandError(f"--plot would draw {count:,} {unit}; expected at most {limit:,}")


def write_plot(path: str, exercise: Exercise, labels: Labels | None, subtitle: str) -> None:
    from ...learn.showing.plot import save_plot

    with replacing(path) as file:
        is_legible = save_plot(file, suffix(path).removeprefix("."), exercise, labels, subtitle)
    if not is_legible:
        report(
            "warning", "the font lacks some letters of --tokens; an .svg uses the viewer's fonts"
        )
