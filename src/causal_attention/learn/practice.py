"""Seeded problems whose numbers can be worked by hand."""

import math
import random

import numpy as np

from .checking.cases import draw
from .diagnosis.search import recipes
from .exercise import TOLERANCE, Exercise

_TOKENS, _DIM = 3, 4  # sqrt(4) is whole, and n differs from d
_DECIMALS = 2


def practice_problem(seed: int) -> Exercise:
    """Every score is a whole number from 0 to 3, since Q is even and K is 0 or 1."""
    generator = random.Random(seed)
    while True:
        q, k, v = (draw(generator, x, _TOKENS, _DIM) for x in ([0, 2], [0, 1], [0, 1, 2, 3]))
        if _is_instructive(exercise := Exercise.classic(q, k, v)):
            return exercise


def practice_text(seed: int) -> str:
    """Valid input for the command, with the task in its comments."""
    powers = ", ".join(f"exp({score}) = {math.exp(score):.4f}" for score in range(4))
    lines = [
        f"# Practice problem {seed}. Work out causal attention to {_DECIMALS} decimals.",
        f"# {powers}",
        f"# To check your rows:  causal-attention --practice {seed} --check answer.txt",
        f"# To see the steps:    causal-attention --practice {seed} --explain",
        f"{_TOKENS} {_DIM}",
    ]
    for name, matrix in zip("QKV", practice_problem(seed)[:3], strict=True):
        lines += [f"# {name}", *(" ".join(f"{x:.0f}" for x in row) for row in matrix)]
    return "\n".join(lines) + "\n"


def _is_instructive(exercise: Exercise) -> bool:
    scores, _, _, output, _ = exercise.steps()
    is_varied = scores[1, 0] != scores[1, 1] and len(set(scores[2])) > 1
    is_lopsided = scores[1, 0] != scores[0, 1]  # so that swapping Q and K shows
    # Far from a rounding boundary, a hand that carries four decimals gets the last digit right.
    is_safe = np.abs(output - output.round(_DECIMALS)).max() < 0.4 / 10**_DECIMALS
    if not (is_varied and is_lopsided and is_safe and scores.max() <= 3):
        return False
    # No mistake may hide in the rounding, or a right answer would be too coarse to judge.
    outputs = (recipe.output(exercise) for _, recipe in recipes(1))
    alike = (x for x in outputs if x is not None and x.shape == output.shape)
    errors = (np.abs(x - output).max() for x in alike)
    return not any(TOLERANCE < error <= 1 / 10**_DECIMALS for error in errors)
