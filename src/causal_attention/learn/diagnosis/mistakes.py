"""The usual mistakes, each as a change to the right recipe. `--check` and `--test` share them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..exercise import CLASSIC_MASK_VALUE, Exercise
from .recipe import Array, flipped, row_max, row_sum, softmax

SCORES, MASK, SOFTMAX, OUTPUT = (
    "1 (the scores)",
    "2 (the mask)",
    "3 (the softmax)",
    "4 (the output)",
)
_MOST_BROADCAST = 2**16


class Mistake(NamedTuple):
    """One that can be coded in several ways comes as often, the plainest first."""

    step: str
    hint: str
    changes: dict[str, Any]  # to the fields of `Recipe`


def _mistake(step: str, hint: str, **changes: Callable[..., Any]) -> Mistake:
    return Mistake(step, hint, changes)


def _filling(value: float) -> Callable[[Exercise, Array, Array], Array]:
    return lambda x, scores, visible: np.where(visible, scores, value)


def _adding(value: float) -> Callable[[Exercise, Array, Array], Array]:
    return lambda x, scores, visible: scores + ~visible * value


def _modest(matrix: Array) -> Array:
    """Mixing up rows and columns can broadcast a long, thin matrix to a vast square."""
    short, long = sorted(matrix.shape[-2:])
    if short != long and matrix.size // short * long > _MOST_BROADCAST:
        raise ValueError("such code would have crashed")
    return matrix


def _diagonal(x: Exercise, shift: int = 0) -> Array:
    return np.eye(x.queries, x.keys, x.keys - x.queries + shift, dtype=bool)


def _score_mistakes() -> Iterator[Mistake]:
    wrong = partial(_mistake, SCORES)
    yield wrong("The scale is missing: the scores were not divided by sqrt(d).", scale=lambda x: 1)
    yield wrong(
        "The scale was applied twice, as when dividing by d, not sqrt(d).",
        scale=lambda x: x.scale * x.scale,
    )
    yield wrong(
        "The scale uses n instead of d: the scores were divided by sqrt(n).",
        scale=lambda x: x.keys**-0.5,
    )
    yield wrong(
        "The scale was multiplied in: divide the scores by sqrt(d), do not multiply.",
        scale=lambda x: 1 / x.scale,
    )
    yield wrong(
        "The scale was applied late: divide by sqrt(d) before the softmax, not after.",
        scale=lambda x: 1,
        scale_late=lambda x: x.scale,
    )
    yield wrong(
        "Q and K are swapped: the scores are K Q^T, not Q K^T.",
        product=lambda x: _modest(x.k @ flipped(x.q)),
    )
    hint = "K is not transposed: each score is a row of Q times a row of K, as in Q K^T."
    yield wrong(hint, product=lambda x: x.q @ x.k)
    hint = "Q is transposed instead of K: the scores are Q K^T, not Q^T K."
    yield wrong(hint, product=lambda x: flipped(_modest(x.q)) @ x.k)
    hint = "Q and K are multiplied cell by cell: the scores need a matrix product."
    yield wrong(hint, product=lambda x: _modest(x.q) * _modest(x.k))
    yield wrong(hint, product=lambda x: _modest(x.q) * flipped(_modest(x.k)))


def _pattern_mistakes() -> Iterator[Mistake]:
    wrong = partial(_mistake, MASK)
    yield wrong(
        "The mask is missing: every query sees every key. Adding -1e-9 for -1e9 does that too.",
        visible=lambda x: np.ones((x.queries, x.keys), bool),
    )
    yield wrong(
        "The window is missing: every query sees all earlier keys.",
        visible=lambda x: x._replace(window=None).visible(),
    )
    yield wrong(
        "The mask is transposed: it hides the past, not the future.",
        visible=lambda x: _modest(x.visible()).T,
    )
    yield wrong(
        "The mask puts the first query on the first key, not the last on the last.",
        visible=lambda x: (
            np.tri(x.queries, x.keys, dtype=bool) if x.queries != x.keys else x.visible()
        ),
    )
    yield wrong(
        "The mask is off by one and shows the next token: hide j > i, not j > i + 1.",
        visible=lambda x: x.visible() | _diagonal(x, 1),
    )
    for hint, visible in (
        (
            "The mask is inverted: it hides exactly the keys that it should keep.",
            lambda x: ~x.visible(),
        ),
        (
            "The mask hides the diagonal: hide j > i, not j >= i. It is off by one.",
            lambda x: x.visible() & ~_diagonal(x),
        ),
    ):
        # A row with no visible key comes out as a mean of V, as if unmasked, as NaN or as 0.
        yield wrong(hint, visible=visible, hide=_filling(CLASSIC_MASK_VALUE))
        yield wrong(hint, visible=visible, hide=_adding(CLASSIC_MASK_VALUE))
        yield wrong(hint, visible=visible, hide=_filling(-math.inf))
        yield wrong(hint, visible=visible, hide=_filling(-math.inf), hide_late=_zeroed)


def _zeroed(weights: Array, visible: Array) -> Array:
    return np.where(visible, weights, 0)


def _hiding_mistakes() -> Iterator[Mistake]:
    wrong = partial(_mistake, MASK)
    yield wrong(
        "The mask was multiplied in: a score of 0 still gets weight, as exp(0) is 1. "
        "A mask value of -1e-9 for -1e9 does that too.",
        hide=_filling(0),
    )
    yield wrong(
        "The mask was multiplied by -inf, and 0 * -inf is NaN: set the hidden scores instead.",
        hide=_adding(-math.inf),
    )
    hint = "The mask value has the wrong sign: hidden scores must be -1e9, not 1e9."
    yield wrong(hint, hide=_filling(-CLASSIC_MASK_VALUE))
    yield wrong(hint, hide=_adding(-CLASSIC_MASK_VALUE))
    yield wrong(
        "A mask of ones and zeros was added to the scores: hidden scores must become -1e9.",
        hide=lambda x, scores, visible: scores + visible,
    )
    for value in (CLASSIC_MASK_VALUE, -math.inf):
        yield wrong(
            "Every score of 0 is hidden: hide by position, since a visible score can be 0 too.",
            hide=lambda x, scores, visible, v=value: np.where(visible & (scores != 0), scores, v),
        )
    for value in (0, CLASSIC_MASK_VALUE):
        yield wrong(
            "The mask was applied after the softmax: it belongs before.",
            hide=lambda x, scores, visible: scores,
            hide_late=lambda weights, visible, v=value: np.where(visible, weights, v),
        )


def _softmax_mistakes() -> Iterator[Mistake]:
    def wrong(hint: str, **parts: Any) -> Mistake:
        return _mistake(SOFTMAX, hint, normalise=partial(softmax, **parts))

    hint = "The softmax runs down each column: it should run along each row."
    yield _mistake(SOFTMAX, hint, normalise=lambda scores: flipped(softmax(flipped(scores))))
    yield wrong(hint, total=lambda powers: powers.sum(axis=-2, keepdims=True))

    def max_across(scores: Array) -> Array:
        return flipped(row_max(_modest(scores)))

    def sum_across(powers: Array) -> Array:
        return flipped(row_sum(_modest(powers)))

    for shift in (row_max, lambda scores: 0, np.max):
        hint = "The row sums lack keepdims=True, so column j is divided by the sum of row j."
        yield wrong(hint, shift=shift, total=sum_across)
    hint = "The row maxima and the row sums lack keepdims=True, so they apply to columns."
    yield wrong(hint, shift=max_across, total=sum_across)
    hint = "The row maxima lack keepdims=True, so column j loses the maximum of row j."
    yield wrong(hint, shift=max_across)
    for shift in (row_max, np.max):
        hint = "The softmax sums the whole matrix: each row needs its own sum."
        yield wrong(hint, shift=shift, total=np.sum)
    for shift in (row_max, lambda scores: 0):
        hint = "The softmax lacks its division: divide each exp by the sum of its row."
        yield wrong(hint, shift=shift, total=lambda powers: 1)

    hint = "The softmax is missing: V was multiplied by the scores themselves."
    yield _mistake(SOFTMAX, hint, normalise=lambda scores: scores)
    yield _mistake(SOFTMAX, hint, normalise=lambda scores: scores, hide_late=_zeroed)
    hint = "The softmax lacks exp: the scores themselves were divided by their sum."
    yield _mistake(SOFTMAX, hint, normalise=lambda scores: scores / row_sum(scores))


def _output_mistakes() -> Iterator[Mistake]:
    for hint, average in (
        (
            "The weights are transposed: output i needs row i of the weights, not column i.",
            lambda x, weights: flipped(weights) @ x.v,
        ),
        (
            "These are the weights: they still have to be multiplied by V.",
            lambda x, weights: weights,
        ),
        (
            "The weights and V are multiplied cell by cell: the output needs a matrix product.",
            lambda x, weights: _modest(weights) * x.v,
        ),
        ("The product is reversed: it is weights V, not V weights.", lambda x, w: x.v @ _modest(w)),
        ("The weights were multiplied by K, not by V.", lambda x, weights: weights @ x.k),
    ):
        yield _mistake(OUTPUT, hint, average=average)
    hint = "The output's rows are all one list, as in [[0.0] * d] * n: make a new list for each."
    for row in (lambda rows: rows[..., -1:, :], lambda rows: rows.sum(axis=-2, keepdims=True)):
        yield _mistake(
            OUTPUT, hint, average=lambda x, w, row=row: row(w @ x.v).repeat(x.queries, axis=-2)
        )


OVERFLOW = _mistake(
    SOFTMAX,
    "The softmax overflows or underflows: subtract each row's largest visible score before exp.",
    normalise=partial(softmax, shift=lambda scores: 0),
)
_OVERFLOW_IN_FLOAT32 = OVERFLOW._replace(
    changes={"normalise": lambda s: softmax(s.astype(np.float32), shift=lambda scores: 0)}
)

MISTAKES = [
    *_score_mistakes(),
    *_pattern_mistakes(),
    *_hiding_mistakes(),
    *_softmax_mistakes(),
    OVERFLOW,
    _OVERFLOW_IN_FLOAT32,
    *_output_mistakes(),
]
