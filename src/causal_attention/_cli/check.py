"""`--check`: is an answer right at its printed precision and, if not, what would explain it?"""

import numpy as np

from .answer import Answer
from .exercise import Exercise, head_name
from .limits import MAX_DECIMALS, MAX_DIAGNOSED_WEIGHTS
from .messages import counted
from .mistakes import mistaken_outputs

# How far two sound programs may differ, relative to the largest number in play.
_FLOAT64_NOISE = 1e-13
_FLOAT32_NOISE = 2e-6
_TELLING_DECIMALS = 2  # with fewer, most mistakes round to the right answer


def judge(answer: Answer, exercise: Exercise, output: np.ndarray) -> tuple[bool, list[str]]:
    """Whether the answer is right, and the lines that say so."""
    with np.errstate(all="ignore"):  # mistakes may well overflow or give NaN
        right = _as_rows(output)
        if right.shape != answer.numbers.shape:
            verdict = f"Wrong: the answer has {_size(answer.numbers)}; expected {_size(right)}."
        elif (differs := _differences(answer, right)).any():
            verdict = _first_difference(answer, output, differs)
        else:
            return True, _approval(answer)
        return False, [verdict, *_diagnosis(answer, exercise, right)]


def _differences(
    answer: Answer, expected: np.ndarray, places: float = 0.5, noise: float = _FLOAT64_NOISE
) -> np.ndarray:
    """The cells that are off by more than `places` units of their last digit, plus noise."""
    largest = np.abs(expected).max(axis=-1, keepdims=True, where=np.isfinite(expected), initial=0)
    error = np.abs(answer.numbers - expected)
    tolerance = places * 10.0 ** -answer.cell_decimals() + noise * largest
    is_close = np.isfinite(error) & (error <= tolerance)
    return np.asarray(~is_close & (np.isfinite(answer.numbers) | np.isfinite(expected)))


def _approval(answer: Answer) -> list[str]:
    decimals = counted(max(answer.decimals, 0), "decimal")
    lines = [f"Right: every number matches, printed with up to {decimals}."]
    if answer.decimals < _TELLING_DECIMALS:
        lines.append("So few decimals can hide a mistake: print more to be sure.")
    return lines


def _first_difference(answer: Answer, output: np.ndarray, differs: np.ndarray) -> str:
    cell = int(differs.argmax())
    *head, row, column = map(int, np.unravel_index(cell, output.shape))
    where = f"row {row + 1}, column {column + 1}"
    if head:
        where += f" of {head_name(tuple(head))}"
    decimals = answer.cell_decimals().flat[cell]
    form = f"z.{int(max(decimals, 0))}f" if decimals <= MAX_DECIMALS else "z"
    count = int(differs.sum())
    return (
        f"Wrong: {where} is {answer.numbers.flat[cell]:{form}}; "
        f"expected {output.flat[cell]:{form}} "
        f"({count:,} of {counted(differs.size, 'number')} {'differs' if count == 1 else 'differ'})."
    )


def _diagnosis(answer: Answer, exercise: Exercise, right: np.ndarray) -> list[str]:
    def fits(output: np.ndarray, places: float = 0.5) -> bool:
        rows = _as_rows(output)
        same_shape = rows.shape == answer.numbers.shape
        return same_shape and not _differences(answer, rows, places, _FLOAT32_NOISE).any()

    if fits(right):
        return ["The formula is right, and the difference is about the rounding error of float32."]
    found = []
    is_small = exercise.heads * exercise.queries * exercise.keys <= MAX_DIAGNOSED_WEIGHTS
    if is_small:
        found = [description for description, output in mistaken_outputs(exercise) if fits(output)]
    if fits(right, places=1):
        found.append("Only the last digit is off: it was cut, or the input or a step was rounded.")
    if not found and not is_small:
        return [f"Mistakes are looked for in inputs of up to {MAX_DIAGNOSED_WEIGHTS:,} weights."]
    if not found:
        return ["None of the usual mistakes gives this answer. --explain shows every step."]
    found = list(dict.fromkeys(found))
    heading = "Likely mistake:" if len(found) == 1 else "Each of these mistakes gives this answer:"
    return [heading, *(f"- {description}" for description in found)]


def _as_rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1])


def _size(matrix: np.ndarray) -> str:
    return f"{counted(len(matrix), 'row')} of {counted(matrix.shape[1], 'number')}"
