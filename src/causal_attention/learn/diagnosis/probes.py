"""Runs a solution on inputs that show one step at a time, and says what they show.

Nothing here knows a mistake by name, so it works for any mistake and for several at once.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..exercise import Exercise
from ..words import compact
from .mistakes import MASK, OUTPUT, SCORES, SOFTMAX
from .recipe import Array

Run = Callable[[Exercise], Array | None]  # None if the solution gave no matrix of the right shape

_GAIN = 1000  # V is the identity times this, so that 4 printed decimals show 7 of a weight
_NO_WEIGHT = 1e-6
_HUGE = 4000  # exp overflows on such scores even if the scale is somewhat too small

# Small scores, none of them 0 and with no symmetry, so that no weight vanishes at a wrong scale.
_A = np.array([[5, -2, 3, 1], [-3, 6, 1, 4], [8, -5, 2, -1], [-4, 7, -3, 5]]) / 10
_B = np.array([[7, -4, 1, -3], [-5, 3, -2, 6], [2, 8, -7, 1], [-1, 2, 9, 4]]) / 10
_PAIRS = (_A, _B), (_B[::-1], _A[:, ::-1])


class Finding(NamedTuple):
    step: str | None  # the one that it points to, if any
    seen: str


def observe(run: Run) -> list[Finding]:
    with np.errstate(all="ignore"):
        return list(_findings(run))


def observe_overflow(run: Run) -> Finding | None:
    """Adding one number to all of a row's scores changes no weight."""

    def survives(shifts: list[int]) -> bool:
        q, k = _A.copy(), _B.copy()
        q[:, -1], k[:, -1] = np.array(shifts) / 50, 100
        weights = _weights(run, q, k)
        return weights is not None and bool(np.isfinite(weights[1:-1]).all() and weights[2].any())

    if survives([0] * 4):
        for shifts, scores in (
            ([_HUGE] * 4, f"near {_HUGE}"),
            ([_HUGE, _HUGE, -_HUGE, _HUGE], f"near {-_HUGE} in one row"),
        ):
            if not survives(shifts):
                return Finding(SOFTMAX, f"Small scores give numbers, but scores {scores} do not.")
    return None


def _weights(run: Run, q: Array, k: Array) -> Array | None:
    """With V as the identity, the output is the weights."""
    output = run(Exercise.classic(q, k, _GAIN * np.eye(*q.shape)))
    return None if output is None else output[:, : len(q)] / _GAIN


def _findings(run: Run) -> Iterator[Finding]:
    first, second = (_weights(run, q, k) for q, k in _PAIRS)
    even = _weights(run, 0 * _A, _B)
    output = run(Exercise.classic(_A, _B, _A + _B))
    if first is None or second is None or output is None:
        return
    if not np.isfinite(first).any():
        yield Finding(None, "Every number is NaN or infinite, even with small scores.")
        return
    if np.allclose(first * _GAIN, output, atol=1e-3, equal_nan=True):
        yield Finding(OUTPUT, "The output stays the same when V changes.")
        return
    if np.nanmax(np.abs(first @ (_A + _B) - output) / (1 + np.abs(first).sum()), initial=0) > 1e-3:
        yield Finding(OUTPUT, "The output's rows are not weighted sums of the rows of V.")
        return
    if (first < -_NO_WEIGHT).any():
        seen = f"With V as the identity, a weight is {np.nanmin(first):.2g}; none may be below 0."
        yield Finding(SOFTMAX, seen)
        return

    factor = _score_factor([first, second], transposed=False)
    swapped = None if factor else _score_factor([first, second], transposed=True)
    if swapped and np.allclose(first.sum(axis=0), 1, atol=1e-3) and first[-1, 0] < _NO_WEIGHT:
        seen = "The weights are transposed: token 1 sees token 4 as token 4 should see token 1."
        yield Finding(OUTPUT, seen)
        first, second, even = first.T, second.T, None if even is None else even.T
        yield from _scale(swapped, 4)
        yield from _visibility(first if even is None else even)
        return

    scores = list(_scores(run, first, factor, swapped))
    pattern = list(_visibility(even if even is not None and np.isfinite(even).any() else first))
    sums = list(_sums(first))
    yield from scores + pattern + sums
    if factor is not None and not sums:
        yield from _hidden_score([first, second], factor)
    if not pattern:
        yield from _leak(run, first, MASK if not sums else None)
    right = Exercise.classic(_A, _B, _B).steps().weights
    if not (scores or pattern or sums) and not np.allclose(first, right, atol=1e-4):
        row = int(np.abs(first - right).max(axis=1).argmax())
        found, expected = (" ".join(f"{x:z.4f}" for x in w[row]) for w in (first, right))
        seen = f"With V as the identity, row {row + 1} has weights {found}; expected {expected}."
        yield Finding(SOFTMAX, seen)


def _cross_ratio(logs: Array, below: bool) -> float:
    """The log of two weights' ratio in one row, less that in another.

    Whatever the rows and columns were divided by cancels, so a faulty softmax does not disturb it.
    """
    block = logs[-2:, :2] if below else logs[:2, -2:]
    return float(block[0, 0] - block[0, 1] - block[1, 0] + block[1, 1])


def _factor(weights: Array, scores: Array) -> float:
    below = bool((weights[-2:, :2] > _NO_WEIGHT).all())  # a faulty mask may leave only the top
    return _cross_ratio(np.log(weights), below) / _cross_ratio(scores, below)


def _score_factor(weights: list[Array], transposed: bool) -> float | None:
    """The scores in use over the right ones, if both inputs agree on that."""
    right = [q @ k.T / 2 for q, k in _PAIRS]
    one, other = (_factor(w, s.T if transposed else s) for w, s in zip(weights, right, strict=True))
    return (
        one if math.isfinite(one) and math.isclose(one, other, rel_tol=0.02, abs_tol=1e-3) else None
    )


def _scores(
    run: Run, first: Array, factor: float | None, swapped: float | None
) -> Iterator[Finding]:
    if swapped:
        yield Finding(SCORES, "Query i scores key j as query j should score key i.")
        yield from _scale(swapped, 4)
    elif factor is None:
        if math.isfinite(_factor(first, _A @ _B.T)):  # or else the mask leaves too few to tell
            is_rounded = np.allclose(first, first.round(3), rtol=0, atol=_NO_WEIGHT)
            seen = "The logs of the weights do not follow Q K^T at any scale."
            rounded = "The weights are rounded: round only the output."
            yield Finding(SOFTMAX, rounded) if is_rounded else Finding(SCORES, seen)
    elif found := list(_scale(factor, 4)):
        yield from found
    else:
        # At n = d = 4, sqrt(n), d / 2 and 2 all pass for sqrt(d).
        q, k = (np.pad(x, ((0, 0), (0, 5))) for x in (_A, _B))
        if (weights := _weights(run, q, k)) is not None:
            yield from _scale(_factor(weights, q @ k.T / 3), 9)


def _scale(factor: float, dim: int) -> Iterator[Finding]:
    if not abs(factor - 1) > 0.01:
        return
    if abs(factor) < 1e-3:
        yield Finding(None, f"The weights do not depend on the scores at d = {dim}.")
        return
    if factor < 0:
        seen = f"The scores are {factor:.3g} times the right ones"
    else:
        size = f"{factor:.3g}x too large" if factor > 1 else f"{1 / factor:.3g}x too small"
        seen = f"The scores are {size}"
    yield Finding(SCORES, f"{seen} at d = {dim}.")


def _visibility(weights: Array) -> Iterator[Finding]:
    """With equal scores, the weights show the mask. Tokens 2 and 3 are named where they can be."""
    sees, past = weights > _NO_WEIGHT, np.tri(len(weights), dtype=bool)
    for wrong, verb in ((sees & ~past, "sees"), (~sees & past, "does not see")):
        if pairs := sorted(
            np.argwhere(wrong).tolist(), key=lambda p: (p[0] != 1, abs(p[0] - p[1]))
        ):
            query, key = pairs[0]
            other = "itself" if key == query else f"token {key + 1}"
            order = ", which comes later" if key > query else ""
            yield Finding(MASK, f"With Q all zeros, token {query + 1} {verb} {other}{order}.")


def _sums(weights: Array) -> Iterator[Finding]:
    sums = weights.sum(axis=1)
    if (np.abs(sums[sums != 0] - 1) > 1e-3).any():  # an empty or NaN row is the mask's doing
        shown = [f"{total:.{2 if np.nanmax(np.abs(sums - 1)) > 0.01 else 4}f}" for total in sums]
        seen = f"The weights' rows sum to {', '.join(shown if len(set(shown)) > 1 else shown[:1])}"
        by_column = np.allclose(weights.sum(axis=0), 1, atol=1e-3)
        # Weight is lost only from rows that have hidden keys if those were removed too late.
        step = MASK if abs(sums[-1] - 1) < 1e-3 and (sums[:-1] < 1).all() else SOFTMAX
        yield Finding(step, f"{seen}, not to 1{'; their columns do' * by_column}.")


def _hidden_score(weights: list[Array], factor: float) -> Iterator[Finding]:
    """Token 2's weight for token 4, beside that for token 1, gives away the mask value."""
    one, other = (
        float(np.log(w[1, 3] / w[1, 0]) + factor * q[1] @ k[0] / 2)
        for w, (q, k) in zip(weights, _PAIRS, strict=True)
    )
    if weights[0][1, 3] > _NO_WEIGHT and abs(one - other) < 0.05:
        value = compact(round(one, 1) + 0.0)
        yield Finding(MASK, f"Hidden keys score about {value}, which is too high to hide them.")


def _leak(run: Run, before: Array, step: str | None) -> Iterator[Finding]:
    q, k = _A.copy(), _B.copy()
    q[-1], k[-1] = q[-1] + 1, k[-1] + 1
    if (after := _weights(run, q, k)) is not None:
        changed = np.flatnonzero(np.abs(after - before)[:-1].max(axis=1) > 1e-4)
        if changed.size:
            seen = f"Changing token 4 changes the output of token {changed[0] + 1}, before it."
            yield Finding(step, seen)
