"""The inputs on which solutions are tested: always the same, and the smallest first."""

import functools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..exercise import Exercise

LARGE, TIES = "large scores", "tied scores"

_MOST_TOKENS = 10
_HUNDREDTHS = [count / 100 for count in range(-200, 201)]
_SIZES = [(1, 1), (1, 3), (2, 1), (2, 2), (2, 3), (3, 2), (3, 3), (4, 4), (5, 3), (4, 7)]
_SIZES += [(1, 10), (10, 1), (8, 5), (10, 10)]


class Case(NamedTuple):
    exercise: Exercise
    theme: str = ""


class Sizes(NamedTuple):
    """What a solution is built for. A module has one `dim`, and a mask for so many tokens."""

    dim: int | None = None
    value_dim: int | None = None
    tokens: int = _MOST_TOKENS

    @classmethod
    def of(cls, dim: int | None, value_dim: int | None, tokens: int | None) -> "Sizes":
        return cls(dim, value_dim, min(tokens or _MOST_TOKENS, _MOST_TOKENS))


ANY_SIZE = Sizes()


def as_input(exercise: Exercise) -> str:
    """The exercise's text: `n d`, then the rows of Q, K and V."""
    rows = [row for matrix in exercise[:3] for row in matrix.tolist()]
    lines = [" ".join(f"{number:z.12g}" for number in row) for row in [exercise.q.shape, *rows]]
    return "\n".join(lines) + "\n"


def draw(generator: random.Random, values: Sequence[float], *shape: int) -> np.ndarray:
    """`random()` is the one method whose stream Python promises never to change."""
    picks = [values[int(generator.random() * len(values))] for _ in range(np.prod(shape))]
    return np.array(picks, np.float64).reshape(shape)


@functools.lru_cache
def sample(sizes: Sizes, is_square: bool) -> Exercise:
    """An input on which to try how a solution is called. Unless square, no two axes are alike."""
    d = sizes.dim or (4 if is_square else 7)
    n = 4 if is_square else min(6 if 5 in (d, sizes.value_dim) else 5, sizes.tokens)
    generator = random.Random(1)
    q, k, v = (draw(generator, _HUNDREDTHS, n, x) for x in (d, d, sizes.value_dim or d))
    return Exercise.classic(q / 2, k, v)


def all_cases(sizes: Sizes = ANY_SIZE) -> list[Case]:
    generator = random.Random(0)
    halves = [-1, -0.5, 0.5, 1, 1.5]

    def three(values: Sequence[float], n: int, d: int) -> list[np.ndarray]:
        n, d = min(n, sizes.tokens), sizes.dim or d
        return [draw(generator, values, n, width) for width in (d, d, sizes.value_dim or d)]

    def matrices(n: int, d: int) -> list[np.ndarray]:
        """Small cases get numbers that can be worked by hand, and no row twice."""
        is_small = n * d < 10 and n <= len(halves)
        while True:
            drawn = three(halves if is_small else _HUNDREDTHS, n, d)
            if all(len(set(map(tuple, matrix))) == len(matrix) for matrix in drawn):
                return drawn

    def shifted(*shifts: int) -> Case:
        """Each row's scores lie around its shift. Q K^T is exact in float32."""
        q, k, v = three([-1, -0.5, 0.5, 1], len(shifts), 4)
        q[:, 0], k[:, 0] = np.round(np.array(shifts[: len(q)]) * math.sqrt(q.shape[1]) / 40), 40
        return Case(Exercise.classic(q, k, v), LARGE)

    cases = [Case(Exercise.classic(*matrices(n, d))) for n, d in _SIZES]
    cases += [shifted(800, 800), shifted(-800, -800, -800), shifted(0, 800, -800, 100, -100)]
    q, k, v = matrices(3, 2)
    cases.append(Case(Exercise.classic(0 * q, k, v), TIES))
    q, k, v = matrices(6, 3)
    cases.append(Case(Exercise.classic(q, k[[0, 1, 0, 1, 1, 0][: len(k)]], v), TIES))
    # A later key that dwarfs the rest shows a weak mask, or a maximum taken before the mask.
    q, k, v = three([0.5, 1], 4, 4)
    k[-1] *= 40
    cases.append(
        Case(Exercise.classic(40 * q, k, v - q[:, np.arange(v.shape[1]) % q.shape[1]]), LARGE)
    )
    return sorted(cases, key=lambda case: case.exercise.q.size)
