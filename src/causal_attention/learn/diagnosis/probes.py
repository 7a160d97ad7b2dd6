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
from .recipe import Array, softmax

Run = Callable[[Exercise], Array | None]  # None if the solution gave no matrix of the right shape

_GAIN = 1000  # V is the identity times this, so that 4 printed decimals show 7 of a weight
_NO_WEIGHT = 1e-6
_NO_FACTOR = 1e-3
_HUGE = 4000  # exp overflows on such scores even if the scale is somewhat too small

# Small scores, none of them 0 and with no symmetry, so that no weight vanishes at a wrong scale.
_A = np.array([[5, -2, 3, 1], [-3, 6, 1, 4], [8, -5, 2, -1], [-4, 7, -3, 5]]) / 10
_B = np.array([[7, -4, 1, -3], [-5, 3, -2, 6], [2, 8, -7, 1], [-1, 2, 9, 4]]) / 10


class Finding(NamedTuple):
    step: str | None  # the one that it points to, if any
    seen: str


class Probes:
    """Four tokens, with rows of `dim` numbers."""

    def __init__(self, run: Run, dim: int, value_dim: int) -> None:
        def widened(matrix: Array) -> Array:
            return np.asarray(matrix[:, np.arange(dim) % 4] * min(4 / dim, 1) ** 0.25)

        self._run, self._dim, self._value_dim = run, dim, value_dim
        self._pairs = [(widened(q), widened(k)) for q, k in ((_A, _B), (_B[::-1], _A[:, ::-1]))]
        self._right = [q @ k.T / math.sqrt(dim) for q, k in self._pairs]

    def observe(self) -> list[Finding]:
        with np.errstate(all="ignore"):
            return list(self._findings())

    def overflow(self) -> Finding | None:
        """Adding one number to all of a row's scores changes no weight."""

        def survives(shifts: list[int]) -> bool:
            q, k = (x.copy() for x in self._pairs[0])
            q[:, -1], k[:, -1] = np.array(shifts) * math.sqrt(self._dim) / 100, 100
            found = self._weights(q, k)
            return found is not None and bool(np.isfinite(found[1:-1]).all() and found[2].any())

        if survives([0] * 4):
            for shifts, scores in (
                ([_HUGE] * 4, f"near {_HUGE}"),
                ([_HUGE, _HUGE, -_HUGE, _HUGE], f"near {-_HUGE} in one row"),
            ):
                if not survives(shifts):
                    seen = f"Small scores give numbers, but scores {scores} do not."
                    return Finding(SOFTMAX, seen)
        return None

    def _weights(self, q: Array, k: Array) -> Array | None:
        """With V as the identity, the output is the weights. A narrow V takes several runs."""
        parts = []
        for first in range(0, len(q), self._value_dim):
            v = _GAIN * np.eye(len(q), self._value_dim, -first)
            if (output := self._run(Exercise.classic(q, k, v))) is None:
                return None
            parts.append(output)
        return np.asarray(np.concatenate(parts, axis=1)[:, : len(q)] / _GAIN)

    def _findings(self) -> Iterator[Finding]:
        q, k = self._pairs[0]
        v = (_A + _B)[:, np.arange(self._value_dim) % 4]
        first, second = (self._weights(*pair) for pair in self._pairs)
        even = self._weights(0 * q, k)
        output, other = (self._run(Exercise.classic(q, k, x)) for x in (v, 1 - v))
        if first is None or second is None or output is None or other is None:
            return
        if plain := _plain_fault(first, v, output, other):
            yield plain
            return

        factor = self._score_factor([first, second], transposed=False)
        swapped = None if factor else self._score_factor([first, second], transposed=True)
        if swapped and np.allclose(first.sum(axis=0), 1, atol=1e-3) and first[-1, 0] < _NO_WEIGHT:
            seen = "The weights are transposed: token 1 sees token 4 as token 4 should see token 1."
            yield Finding(OUTPUT, seen)
            yield from _scale(swapped, self._dim)
            yield from _visibility(first.T if even is None else even.T, MASK)
            return

        # Weights that do not follow their own scores may as well lie in the wrong rows or columns.
        is_in_place = abs(factor or swapped or 0) > _NO_FACTOR or _follows(first, self._right[0])
        scores = list(self._scores(first, factor, swapped))
        level = even if even is not None and np.isfinite(even).any() else first
        pattern = list(_visibility(level, MASK if is_in_place else None))
        sums = list(_sums(first))
        yield from scores + pattern + sums
        if factor is not None and not sums:
            yield from self._hidden_score([first, second], factor)
        if not pattern:
            yield from self._leak(first, MASK if is_in_place and not sums else None)
        right = Exercise.classic(q, k, k).steps().weights
        if not (scores or pattern or sums) and not np.allclose(first, right, atol=1e-4):
            row = int(np.abs(first - right).max(axis=1).argmax())
            found, expected = (" ".join(f"{x:z.4f}" for x in w[row]) for w in (first, right))
            seen = f"row {row + 1} has weights {found}; expected {expected}"
            yield Finding(None, f"With V as the identity, {seen}.")

    def _score_factor(self, weights: list[Array], transposed: bool) -> float | None:
        """The scores in use over the right ones, if both inputs agree on that."""
        one, other = (
            _factor(w, s.T if transposed else s) for w, s in zip(weights, self._right, strict=True)
        )
        agree = math.isfinite(one) and math.isclose(one, other, rel_tol=0.02, abs_tol=_NO_FACTOR)
        return one if agree else None

    def _scores(
        self, first: Array, factor: float | None, swapped: float | None
    ) -> Iterator[Finding]:
        if swapped:
            yield Finding(SCORES, "Query i scores key j as query j should score key i.")
            yield from _scale(swapped, self._dim)
        elif factor is not None:
            yield from _scale(factor, self._dim)
        elif not math.isfinite(_factor(first, self._right[0])):
            return  # the mask leaves too few to tell
        elif np.allclose(first, first.round(3), rtol=0, atol=_NO_WEIGHT):
            yield Finding(SOFTMAX, "The weights are rounded: round only the output.")
        else:
            # Weights that depend on Q K^T alone may be the work of either step 1 or step 3.
            q, k = self._pairs[0]
            mix = np.tri(self._dim) / 4 + np.eye(self._dim)
            same = self._weights(q @ mix, k @ np.linalg.inv(mix).T)
            is_sure = same is not None and not np.allclose(same, first, atol=1e-4)
            seen = "The logs of the weights do not follow Q K^T at any scale."
            yield Finding(SCORES if is_sure else None, seen)

    def _hidden_score(self, weights: list[Array], factor: float) -> Iterator[Finding]:
        """Token 2's weight for token 4, beside that for token 1, gives away the mask value."""
        one, other = (
            float(np.log(w[1, 3] / w[1, 0]) + factor * scores[1, 0])
            for w, scores in zip(weights, self._right, strict=True)
        )
        if weights[0][1, 3] > _NO_WEIGHT and abs(one - other) < 0.05 and abs(factor) > _NO_FACTOR:
            value = compact(round(one, 1) + 0.0)
            yield Finding(MASK, f"Hidden keys score about {value}, which is too high to hide them.")

    def _leak(self, before: Array, step: str | None) -> Iterator[Finding]:
        q, k = (x.copy() for x in self._pairs[0])
        q[-1], k[-1] = q[-1] + 1, k[-1] + 1
        if (after := self._weights(q, k)) is not None:
            changed = np.flatnonzero(np.abs(after - before)[:-1].max(axis=1) > 1e-4)
            if changed.size:
                seen = f"Changing token 4 changes the output of token {changed[0] + 1}, before it."
                yield Finding(step, seen)


def _plain_fault(weights: Array, v: Array, output: Array, other: Array) -> Finding | None:
    """One that leaves no weights to read. `output` is for `v`, and `other` for another V."""
    if not np.isfinite(weights).any():
        return Finding(None, "Every number is NaN or infinite, even with small scores.")
    if np.allclose(output, other, atol=1e-3, equal_nan=True):
        return Finding(
            OUTPUT if output.any() else None, "The output stays the same when V changes."
        )
    if np.allclose(weights, weights[0, 0], rtol=1e-4) and abs(weights[0].sum() - 1) > 1e-3:
        seen = f"Every weight is {weights[0, 0]:.2g}: does the softmax run along the keys' axis?"
        return Finding(SOFTMAX, seen)
    if np.allclose(output, output[0], rtol=0, atol=1e-6):
        return Finding(None, "Every row of the output is the same.")
    if np.nanmax(np.abs(weights @ v - output) / (1 + np.abs(weights).sum()), initial=0) > 1e-3:
        return Finding(OUTPUT, "The output's rows are not weighted sums of the rows of V.")
    if (weights < -_NO_WEIGHT).any():
        seen = f"With V as the identity, a weight is {np.nanmin(weights):.2g}; none may be below 0."
        return Finding(SOFTMAX, seen)
    return None


def _follows(weights: Array, scores: Array) -> bool:
    """Whether the weights are right but for which keys they leave out."""
    sees = weights > _NO_WEIGHT
    right = softmax(np.where(sees, scores, -np.inf))
    return bool(sees.sum(axis=1).max() > 1) and np.allclose(weights, right, atol=1e-4)


def _cross_ratio(block: Array) -> float:
    """The log of two weights' ratio in one row, less that in another.

    Whatever the rows and columns were divided by cancels, so a faulty softmax does not disturb it.
    """
    return float(block[0, 0] - block[0, 1] - block[1, 0] + block[1, 1])


def _factor(weights: Array, scores: Array) -> float:
    """A faulty mask may leave only the top right, or hide single keys of the bottom left."""
    for rows in ([2, 3], [1, 3], [1, 2]):
        block = np.ix_(rows, [0, 1])
        if (weights[block] > _NO_WEIGHT).all():
            return float(
                np.divide(_cross_ratio(np.log(weights[block])), _cross_ratio(scores[block]))
            )
    return float(np.divide(_cross_ratio(np.log(weights[:2, 2:])), _cross_ratio(scores[:2, 2:])))


def _scale(factor: float, dim: int) -> Iterator[Finding]:
    if not abs(factor - 1) > 0.01:
        return
    if abs(factor) < _NO_FACTOR:
        yield Finding(None, f"The weights do not depend on the scores at d = {dim}.")
        return
    if factor < 0:
        seen = f"The scores are {factor:.3g} times the right ones"
    else:
        size = f"{factor:.3g}x too large" if factor > 1 else f"{1 / factor:.3g}x too small"
        seen = f"The scores are {size}"
    yield Finding(SCORES, f"{seen} at d = {dim}.")


def _visibility(weights: Array, step: str | None) -> Iterator[Finding]:
    """With equal scores, the weights show the mask. Tokens 2 and 3 are named where they can be."""
    sees, past = weights > _NO_WEIGHT, np.tri(len(weights), dtype=bool)
    for wrong, verb in ((sees & ~past, "sees"), (~sees & past, "does not see")):
        if pairs := sorted(
            np.argwhere(wrong).tolist(), key=lambda p: (p[0] != 1, abs(p[0] - p[1]))
        ):
            query, key = pairs[0]
            other = "itself" if key == query else f"token {key + 1}"
            order = ", which comes later" if key > query else ""
            yield Finding(step, f"With Q all zeros, token {query + 1} {verb} {other}{order}.")


def _sums(weights: Array) -> Iterator[Finding]:
    sums = weights.sum(axis=1)
    if (np.abs(sums[sums != 0] - 1) > 1e-3).any():  # an empty or NaN row is the mask's doing
        shown = [f"{total:.{2 if np.nanmax(np.abs(sums - 1)) > 0.01 else 4}f}" for total in sums]
        seen = f"The weights' rows sum to {', '.join(shown if len(set(shown)) > 1 else shown[:1])}"
        by_column = np.allclose(weights.sum(axis=0), 1, atol=1e-3)
        # Weight is lost only from rows that have hidden keys if those were removed too late.
        step = MASK if abs(sums[-1] - 1) < 1e-3 and (sums[:-1] < 1).all() else SOFTMAX
        yield Finding(step, f"{seen}, not to 1{'; their columns do' * by_column}.")
