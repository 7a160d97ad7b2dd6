"""`--check`: is an answer right at its own precision and, if not, what would explain it?"""

import numpy as np

from ..._api import attention
from ..._masks import causal
from ..diagnosis.recipe import Recipe
from ..diagnosis.search import describe, find_causes, hints
from ..exercise import CLASSIC_DECIMALS, TOLERANCE, Exercise, head_name
from ..limits import MAX_DIAGNOSED_WEIGHTS, MAX_PAIRED_PRODUCTS
from ..words import counted, size
from .precision import ALL_DECIMALS, Answer, largest_in_row

_FLOAT32_EPSILON = 2.0**-23
_MISTAKE_NOISE = 2e-6  # float32's, relative to the largest number in a row of a mistaken output
_TELLING_DECIMALS = 2  # with fewer, most mistakes round to the right answer
_TELLING_WEIGHTS = 2**18  # with more, and telling decimals, a mistake shows in some number
_MOST_LOOKALIKES = 3  # an answer with no decimals fits nearly every mistake


def judge_answer(answer: Answer, exercise: Exercise, output: np.ndarray) -> tuple[bool, list[str]]:
    """Whether the answer is right, and the lines that say so."""
    with np.errstate(all="ignore"):
        right = _as_rows(output)
        if right.shape != answer.numbers.shape:
            found, expected = size(*answer.numbers.shape), size(*right.shape)
            verdict = f"Wrong: the answer has {found}; expected {expected}."
            return False, [verdict, *_diagnosis(answer, exercise, right)]
        is_exact = not answer.differences(right).any()
        differs = answer.differences(right, 0 if is_exact else _float32_noise(exercise, output))
        if differs.any():
            verdict = _first_difference(answer, output, differs)
            return False, [verdict, *_diagnosis(answer, exercise, right)]
        if doubts := _doubts(answer, exercise, right):
            return False, doubts
        return True, _approval(answer, is_exact)


def _float32_noise(exercise: Exercise, output: np.ndarray) -> np.ndarray:
    """How far a sound float32 program may stray.

    Sums round in proportion to the values averaged. Scores round in proportion to their terms, and
    that moves an average in proportion to the spread of its values.
    """
    q, k, v = exercise[:3]
    mask = causal(window=exercise.window and min(exercise.window, exercise.keys))
    squares = attention(q, k, v * v, mask=mask, scale=exercise.scale)
    spread = np.sqrt(np.maximum(squares - output**2, 0))
    terms = np.abs(q) @ np.abs(_as_rows(k)).max(axis=0) * abs(exercise.scale)
    score_error = np.minimum(2 * _FLOAT32_EPSILON * terms, 1e-3)  # past this, float32 is wrong
    magnitude = np.maximum(np.sqrt(squares), np.abs(output))
    noise = 8 * _FLOAT32_EPSILON * magnitude + score_error[..., None] * spread
    return _as_rows(np.where(np.isfinite(noise), noise, 0))


def _approval(answer: Answer, is_exact: bool) -> list[str]:
    if not is_exact:
        return ["Right: every number matches, to the rounding error of float32."]
    if answer.epsilon:
        return ["Right: every number matches, to the precision at which it was stored."]
    decimals = counted(max(answer.decimals, 0), "decimal")
    lines = [f"Right: every number matches, printed with up to {decimals}."]
    if answer.decimals < _TELLING_DECIMALS:
        lines.append("So few decimals can hide a mistake: print more to be sure.")
    return lines


def _doubts(answer: Answer, exercise: Exercise, right: np.ndarray) -> list[str]:
    """Mistakes that the answer fits too, though more decimals would have ruled them out."""
    tolerance = TOLERANCE + 2 * _MISTAKE_NOISE * largest_in_row(right)
    is_fine = (np.abs(answer.numbers - right) <= tolerance / 3).all()
    most = MAX_DIAGNOSED_WEIGHTS if answer.decimals < _TELLING_DECIMALS else _TELLING_WEIGHTS
    if is_fine or _weights(exercise) > most:
        return []

    def fits(recipe: Recipe) -> bool:
        rows = _fitting_rows(answer, recipe.output(exercise))
        return rows is not None and bool((np.abs(rows - right) > tolerance).any())

    if not (causes := find_causes(fits, most=1)):
        return []
    return [
        f"Too coarse to judge: with {counted(max(answer.decimals, 0), 'decimal')}, the answer "
        f"fits a mistake as well as the formula. Give at least {CLASSIC_DECIMALS}.",
        "It cannot be told from:",
        *(f"- {hint}" for (hint,) in hints(causes[:_MOST_LOOKALIKES])),
        *([f"- And {more} more."] if (more := len(causes) - _MOST_LOOKALIKES) > 0 else []),
    ]


def _first_difference(answer: Answer, output: np.ndarray, differs: np.ndarray) -> str:
    cell = int(differs.argmax())
    *head, row, column = map(int, np.unravel_index(cell, output.shape))
    where = f"row {row + 1}, column {column + 1}"
    if head:
        where += f" of {head_name(tuple(head))}"
    decimals = answer.cell_decimals().flat[cell]
    form = f"z.{int(max(decimals, 0))}f" if decimals <= ALL_DECIMALS else "z"
    count = int(differs.sum())
    return (
        f"Wrong: {where} is {answer.numbers.flat[cell]:{form}}; "
        f"expected {output.flat[cell]:{form}} "
        f"({count:,} of {counted(differs.size, 'number')} {'differs' if count == 1 else 'differ'})."
    )


def _diagnosis(answer: Answer, exercise: Exercise, right: np.ndarray) -> list[str]:
    def fits(recipe: Recipe) -> bool:
        return _fitting_rows(answer, recipe.output(exercise)) is not None

    is_near = _fitting_rows(answer, right, places=1) is not None
    is_small = _weights(exercise) <= MAX_DIAGNOSED_WEIGHTS
    found = []
    if is_small:
        products = _weights(exercise) * max(exercise.q.shape[-1], exercise.v.shape[-1])
        most = 2 if products <= MAX_PAIRED_PRODUCTS and not is_near else 1
        truth = Answer(right, ALL_DECIMALS, ALL_DECIMALS)

        def matters(recipe: Recipe) -> bool:
            """A mistake that changes nothing on this input explains nothing."""
            return _fitting_rows(truth, recipe.output(exercise)) is None

        found = hints(find_causes(lambda recipe: fits(recipe) and matters(recipe), most))
    if is_near:
        found.append(
            ("Only the last digit is off: it was cut, or the input or a step was rounded.",)
        )
    if found:
        return describe(found)
    if not is_small:
        return [f"Mistakes are looked for in inputs of up to {MAX_DIAGNOSED_WEIGHTS:,} weights."]
    return [
        "None of the usual mistakes gives this answer. --explain shows every step.",
        "If a program gave it, --test can find the faulty step.",
    ]


def _fitting_rows(
    answer: Answer, output: np.ndarray | None, places: float = 0.5
) -> np.ndarray | None:
    """`output` as rows, if the answer could be a print of it."""
    if output is None or (rows := _as_rows(output)).shape != answer.numbers.shape:
        return None
    noise = _MISTAKE_NOISE * largest_in_row(rows)
    return None if answer.differences(rows, noise, places).any() else rows


def _weights(exercise: Exercise) -> int:
    return exercise.heads * exercise.queries * exercise.keys


def _as_rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1])
