"""The result: the kernel's exact attention, plus whatever a finite mask value lets through."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from .._api import attention
from .._masks import causal
from ..learn.exercise import LEAK, Exercise, row_name
from ..learn.words import compact
from .messages import CommandError, report

_LONG_RUN = 10**10  # multiply-adds: about where a person starts to wait
_PROGRESS_STEPS = 100
_LEAST_CHUNK = 256  # queries; fewer would leave threads idle


def solve(exercise: Exercise, warn: bool = True) -> np.ndarray:
    with np.errstate(all="ignore"):
        output, lse = _attend(exercise)
        leaks = _add_hidden_keys(exercise, output, lse)
    if not np.isfinite(output).all():
        raise CommandError("the numbers overflow float64 on the way to the output; scale them down")
    if warn and leaks.any():
        report("warning", _describe_leaks(exercise, leaks))
    return output


def _attend(exercise: Exercise) -> tuple[np.ndarray, np.ndarray]:
    def attend_rows(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        mask = causal(offset=exercise.keys - exercise.queries + rows.start, window=exercise.window)
        out, lse = attention(q[..., rows, :], k, v, mask=mask, scale=scale, return_lse=True)
        return out, lse

    q, k, v, scale = exercise.q, exercise.k, exercise.v, exercise.scale
    start, stop = exercise.visible_range()
    pairs = stop - start
    work = exercise.heads * int(pairs.sum()) * (q.shape[-1] + v.shape[-1])
    if work < _LONG_RUN or sys.stderr is None or not sys.stderr.isatty():
        return attend_rows(slice(0, exercise.queries))
    output, lse = np.empty((*q.shape[:-1], v.shape[-1])), np.empty(q.shape[:-1])
    for rows in _chunks_with_progress(pairs):
        output[..., rows, :], lse[..., rows] = attend_rows(rows)
    return output, lse


def _chunks_with_progress(pairs: np.ndarray) -> Iterable[slice]:
    """Slices of the queries. The bar counts visible pairs, since later queries see more."""
    from rich.console import Console
    from rich.progress import Progress

    size = max(_LEAST_CHUNK, len(pairs) // _PROGRESS_STEPS)
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Attending", total=int(pairs.sum()))
        for first in range(0, len(pairs), size):
            rows = slice(first, first + size)
            yield rows
            progress.advance(task, int(pairs[rows].sum()))


def _add_hidden_keys(exercise: Exercise, output: np.ndarray, lse: np.ndarray) -> np.ndarray:
    """Changes `output` to what the literal mask value gives, and returns the rows that leak.

    A row's hidden keys all score the same, so together they act as one key that holds the mean
    of their values and has the score `mask_value + log(count)`.
    """
    leaks = np.zeros(lse.shape, bool)
    if exercise.mask_value == -math.inf:
        return leaks
    start, stop = exercise.visible_range()
    count = exercise.keys - (stop - start)
    lead = (lse - exercise.mask_value) - np.log(count)  # of the visible keys over the hidden
    hidden_share = np.where(count > 0, 1 / (1 + np.exp(lead)), 0)
    for head in map(tuple, np.argwhere(hidden_share.any(axis=-1))):
        rows = np.flatnonzero(hidden_share[head])
        share, exact = hidden_share[head][rows, None], output[head][rows]
        mean = _mean_outside(exercise.head(head).v, start[rows], stop[rows])
        literal = exact / (1 + np.exp(-lead[head][rows, None])) + share * mean
        output[head][rows] = literal
        leaks[head][rows] = (share * np.maximum(np.abs(mean), 1) > LEAK).any(axis=-1)
    return leaks


def _mean_outside(v: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """For each range, the mean of the values before `start` and from `stop` on."""
    # Sums from both ends, as a difference of sums would let large visible values drown the rest.
    zero = np.zeros_like(v[:1])
    before = np.concatenate([zero, v.cumsum(axis=0)])
    after = np.concatenate([v[::-1].cumsum(axis=0)[::-1], zero])
    return np.asarray((before[start] + after[stop]) / (len(v) - (stop - start))[:, None])


def _describe_leaks(exercise: Exercise, leaks: np.ndarray) -> str:
    *head, row = map(int, np.unravel_index(leaks.argmax(), leaks.shape))
    where = row_name(tuple(head), row)
    if others := int(leaks.sum()) - 1:
        where += f" and {others:,} more"
    return (
        f"{exercise.hidden_keys()} leaked into {where}, where no visible score is far above the "
        f"mask value, {compact(exercise.mask_value)}; without --mask-value the mask is exact"
    )
