"""The inputs on which solutions are tested: always the same, and the smallest first."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..exercise import Exercise

LARGE, TIES = "large scores", "tied scores"

_SIZES = [(1, 1), (1, 3), (2, 1), (2, 2), (2, 3), (3, 2), (3, 3), (4, 4), (5, 3), (4, 7)]
_SIZES += [(1, 10), (10, 1), (8, 5), (10, 10)]


class Case(NamedTuple):
    exercise: Exercise
    theme: str = ""


def as_input(exercise: Exercise) -> str:
    """The exercise's text: `n d`, then the rows of Q, K and V."""
    rows = np.concatenate(exercise[:3]).tolist()
    lines = [" ".join(f"{number:z.12g}" for number in row) for row in [exercise.q.shape, *rows]]
    return "\n".join(lines) + "\n"


def draw(generator: random.Random, values: Sequence[float], *shape: int) -> np.ndarray:
    """`random()` is the one method whose stream Python promises never to change."""
    picks = [values[int(generator.random() * len(values))] for _ in range(np.prod(shape))]
    return np.array(picks, np.float64).reshape(shape)


def all_cases() -> list[Case]:
    generator = random.Random(0)
    halves = [-1, -0.5, 0.5, 1, 1.5]
    hundredths = [count / 100 for count in range(-200, 201)]

    def matrices(n: int, d: int) -> np.ndarray:
        """Small cases get numbers that can be worked by hand, and no row twice."""
        while True:
            drawn = draw(generator, halves if n * d < 10 else hundredths, 3, n, d)
            if all(len(set(map(tuple, matrix))) == n for matrix in drawn):
                return drawn

    def shifted(*shifts: int) -> Case:
        """Each row's scores lie around its shift. All are exact in float32, as sqrt(4) is."""
        q, k, v = draw(generator, [-1, -0.5, 0.5, 1], 3, len(shifts), 4)
        q[:, 0], k[:, 0] = np.array(shifts) / 20, 40
        return Case(Exercise.classic(q, k, v), LARGE)

    cases = [Case(Exercise.classic(*matrices(n, d))) for n, d in _SIZES]
    cases += [shifted(800, 800), shifted(-800, -800, -800), shifted(0, 800, -800, 100, -100)]
    q, k, v = matrices(3, 2)
    cases.append(Case(Exercise.classic(0 * q, k, v), TIES))
    q, k, v = matrices(6, 3)
    cases.append(Case(Exercise.classic(q, k[[0, 1, 0, 1, 1, 0]], v), TIES))
    # A later key that dwarfs the rest shows a weak mask, or a maximum taken before the mask.
    q, k, v = draw(generator, [0.5, 1], 3, 4, 4)
    cases.append(Case(Exercise.classic(40 * q, k * [[1], [1], [1], [40]], v - q), LARGE))
    return sorted(cases, key=lambda case: case.exercise.q.size)
