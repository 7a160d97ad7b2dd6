"""`learn.explain`: the steps of one input, ready to be shown anywhere."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._backends.reference import Steps
from .._shapes import check_arrays
from .arrays import as_float64
from .exercise import CLASSIC_DECIMALS, Exercise, Shape, head_name
from .labels import Labels, token_labels
from .showing.documents import as_html, as_html_fragment, as_latex, as_markdown
from .steps import four_steps, projections
from .words import counted

_DOCUMENTS = {
    "markdown": as_markdown,
    "latex": as_latex,
    "html": as_html,
    "notebook": as_html_fragment,
}


class Explanation:
    """The steps of one head. It prints as text, and shows itself as tables in a notebook."""

    def __init__(
        self,
        exercise: Exercise,
        labels: Labels | None,
        head: Shape,
        decimals: int = CLASSIC_DECIMALS,
        is_projected: bool = False,
        note: str = "",
    ) -> None:
        self._exercise, self._decimals = exercise.head(head), decimals
        self._shown = projections(self._exercise, labels) if is_projected else []
        self._shown += four_steps(self._exercise, labels)
        q, k, v = (" x ".join(map(str, x.shape)) for x in (exercise.q, exercise.k, exercise.v))
        row = "token" if is_projected else "query"
        self._summary = [f"Q is {q}, K is {k} and V is {v}. Each row below is one {row}."]
        if exercise.heads > 1:
            heads = counted(exercise.heads, "head")
            self._summary.append(f"Of the {heads}, this is {head_name(head)}.")
        if note:
            self._summary.append(f"Note: {note}.")

    @functools.cached_property
    def steps(self) -> Steps:
        """The whole float64 arrays: `scores`, `masked`, `weights` and `output`."""
        return self._exercise.steps()

    def render(self, form: str = "text") -> str:
        """As "text", "terminal" (with colour), "markdown", "latex", "html" or "notebook"."""
        if form in _DOCUMENTS:
            tables = [step.table(self._decimals) for step in self._shown]
            return _DOCUMENTS[form](self._summary, tables)
        if form not in ("text", "terminal"):
            raise ValueError(f"form is {form!r}; expected text, terminal, {', '.join(_DOCUMENTS)}")
        from .showing.terminal import as_text

        return as_text(self._summary, self._shown, self._decimals, form == "terminal")

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_html_(self) -> str:
        return self.render("notebook")


def explain(
    q: Any,
    k: Any,
    v: Any,
    *,
    tokens: str | Iterable[object] | None = None,
    head: int | tuple[int, int] = 0,
) -> Explanation:
    """The four steps of causal attention, with this input's numbers.

    q, k and v are lists or arrays of any framework: (tokens, dim), with heads and a batch in front
    if need be. `tokens` labels the keys: a list, or words separated by spaces. `head` chooses
    among several heads, as `head` or `(batch row, head)`.
    """
    matrices = _matrix(q, "q"), _matrix(k, "k"), _matrix(v, "v")
    check_arrays(*matrices)
    exercise = Exercise.classic(*matrices)
    exercise.check_scores_fit()
    chosen = tuple(map(operator.index, head if isinstance(head, tuple) else (head,)))
    index = exercise.find_head(chosen)
    shown, note = exercise.head(index).sealed()
    exercise = exercise._replace(mask_value=shown.mask_value)
    return Explanation(exercise, token_labels(exercise, tokens), index, note=note)


def _matrix(value: Any, name: str) -> np.ndarray:
    try:
        matrix = as_float64(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not rows of numbers, all of one length: {error}") from None
    if not matrix.size or not np.isfinite(matrix).all():
        found = "NaN or infinity" if matrix.size else "no numbers"
        raise ValueError(f"{name} holds {found}; expected finite numbers")
    return matrix
