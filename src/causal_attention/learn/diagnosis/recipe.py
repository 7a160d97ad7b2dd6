"""Attention with every step replaceable, so that mistakes in different steps can be combined."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..exercise import Exercise

Array = np.ndarray


def flipped(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def row_max(matrix: Array) -> Array:
    return np.asarray(matrix.max(axis=-1, keepdims=True))


def row_sum(matrix: Array) -> Array:
    return np.asarray(matrix.sum(axis=-1, keepdims=True))


def softmax(
    scores: Array,
    shift: Callable[[Array], Array | float] = row_max,
    total: Callable[[Array], Array | float] = row_sum,
) -> Array:
    powers = np.exp(scores - shift(scores))
    return np.asarray(powers / total(powers))


class Recipe(NamedTuple):
    """The defaults are right. `x` is the exercise, with a KV head for each query head."""

    product: Callable[[Exercise], Array] = lambda x: x.q @ flipped(x.k)
    scale: Callable[[Exercise], float] = lambda x: x.scale
    visible: Callable[[Exercise], Array] = Exercise.visible
    hide: Callable[[Exercise, Array, Array], Array] = lambda x, scores, visible: np.where(
        visible, scores, x.mask_value
    )
    normalise: Callable[[Array], Array] = softmax
    hide_late: Callable[[Array, Array], Array] = lambda weights, visible: weights
    average: Callable[[Exercise, Array], Array] = lambda x, weights: weights @ x.v
    scale_late: Callable[[Exercise], float] = lambda x: 1.0

    def output(self, x: Exercise) -> Array | None:
        """None where the shapes do not allow this recipe."""
        if x.q.shape[:-2] != x.k.shape[:-2]:
            k, v = (np.repeat(y, x.q.shape[-3] // y.shape[-3], axis=-3) for y in (x.k, x.v))
            x = x._replace(k=k, v=v)
        try:
            with np.errstate(all="ignore"):  # mistakes may well overflow or give NaN
                visible = self.visible(x)
                masked = self.hide(x, self.product(x) * self.scale(x), visible)
                weights = self.hide_late(self.normalise(masked), visible)
                return np.asarray(self.average(x, weights) * self.scale_late(x))
        except (ValueError, ArithmeticError):
            return None
