"""The usual mistakes in causal attention, each with the output that it would give."""

import math
from collections.abc import Iterator

import numpy as np

from .._backends.reference import attention_steps
from .exercise import CLASSIC_MASK_VALUE, Exercise


def mistaken_outputs(exercise: Exercise) -> Iterator[tuple[str, np.ndarray]]:
    """(description, output) pairs. A mistake that can be coded in several ways comes as often."""
    q, k, v, scale = exercise.q, exercise.k, exercise.v, exercise.scale
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    right, visible = exercise.steps(), exercise.visible()

    def masked_by(shown: np.ndarray, value: float = exercise.mask_value) -> np.ndarray:
        return attention_steps(q, k, v, visible=shown, mask_value=value, scale=scale).output

    def hiding_whole_rows(shown: np.ndarray) -> Iterator[np.ndarray]:
        """A row with no visible key comes out as the mean of V, as 0 or as NaN."""
        exact = masked_by(shown, -math.inf)
        yield masked_by(shown, CLASSIC_MASK_VALUE)
        yield exact
        yield np.where(shown.any(axis=-1, keepdims=True), exact, math.nan)

    for description, wrong_scale in (
        ("The scale is missing: the scores were not divided by sqrt(d).", 1.0),
        ("The scale was applied twice, as when dividing by d, not sqrt(d).", scale * scale),
        ("The scale uses n instead of d: the scores were divided by sqrt(n).", k.shape[-2] ** -0.5),
    ):
        yield description, exercise._replace(scale=wrong_scale).steps().output

    everything = np.ones_like(visible)
    yield "The mask is missing: every query sees every key.", masked_by(everything)
    if exercise.window is not None:
        output = exercise._replace(window=None).steps().output
        yield "The window is missing: every query sees all earlier keys.", output
    if exercise.queries == exercise.keys:
        yield "The mask is transposed: it hides the past, not the future.", masked_by(visible.T)
    else:
        output = masked_by(np.tri(*visible.shape, dtype=bool))
        yield "The mask puts the first query on the first key, not the last on the last.", output
    for output in hiding_whole_rows(~visible):
        yield "The mask is inverted: it hides exactly the keys that it should keep.", output
    diagonal = np.eye(exercise.queries, exercise.keys, exercise.keys - exercise.queries, dtype=bool)
    for output in hiding_whole_rows(visible & ~diagonal):
        yield "The mask hides the diagonal: hide j > i, not j >= i.", output
    output = masked_by(visible, 0)
    yield "The mask was multiplied in: a score of 0 still gets weight, as exp(0) is 1.", output
    unmasked = attention_steps(q, k, v, visible=everything, scale=scale).weights
    for filler in (0, CLASSIC_MASK_VALUE):
        output = np.where(visible, unmasked, filler) @ v
        yield "The mask was applied after the softmax: it belongs before.", output

    powers = np.exp(right.masked - right.masked.max(axis=-2, keepdims=True))
    output = powers / powers.sum(axis=-2, keepdims=True) @ v
    yield "The softmax runs down each column: it should run along each row.", output
    for scores in (right.masked, right.scores * visible):
        yield "The softmax is missing: V was multiplied by the scores themselves.", scores @ v

    if q.shape == k.shape:
        output = exercise._replace(q=k, k=q, v=v).steps().output
        yield "Q and K are swapped: the scores are K Q^T, not Q K^T.", output
    yield "These are the weights: they still have to be multiplied by V.", right.weights
