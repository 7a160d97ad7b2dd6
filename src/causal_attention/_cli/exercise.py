"""What the command was asked to compute, as one checked value."""

import math
import sys
from typing import NamedTuple

import numpy as np

from .._backends.reference import Steps, attention_steps
from .._plan import check_arrays
from .limits import MAX_NUMBERS
from .messages import CommandError

Shape = tuple[int, ...]
Matrices = tuple[np.ndarray, np.ndarray, np.ndarray]

CLASSIC_MASK_VALUE = -1e9
LEAK = sys.float_info.epsilon  # hidden keys with less weight than this are lost in rounding


class Exercise(NamedTuple):
    """q, k and v are finite float64 arrays, none empty, in one of the library's shapes."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    scale: float
    mask_value: float = CLASSIC_MASK_VALUE
    window: int | None = None

    @property
    def queries(self) -> int:
        return int(self.q.shape[-2])

    @property
    def keys(self) -> int:
        return int(self.k.shape[-2])

    @property
    def heads(self) -> int:
        """Query heads, over the whole batch."""
        return math.prod(self.q.shape[:-2])

    def visible_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Query i sees the keys from start[i] up to, but not including, stop[i]."""
        stop = np.maximum(np.arange(self.keys - self.queries, self.keys) + 1, 0)
        return np.maximum(stop - min(self.window or self.keys, self.keys), 0), stop

    def visible(self, rows: slice | list[int] = slice(None)) -> np.ndarray:
        """Booleans (rows, keys)."""
        start, stop = self.visible_range()
        key = np.arange(self.keys)
        return np.asarray((start[rows, None] <= key) & (key < stop[rows, None]))

    def head(self, index: Shape) -> "Exercise":
        """One query head with its KV head. `index` runs over the leading axes of q."""
        if not index:
            return self
        shared = (*index[:-1], index[-1] // (self.q.shape[-3] // self.k.shape[-3]))
        return self._replace(q=self.q[index], k=self.k[shared], v=self.v[shared])

    def steps(self, rows: slice | list[int] = slice(None)) -> Steps:
        """The textbook steps for some queries, in memory of rows x keys."""
        with np.errstate(all="ignore"):  # a mask value near -1e308 may overflow, to weight 0
            return attention_steps(
                self.q[..., rows, :],
                self.k,
                self.v,
                visible=self.visible(rows),
                mask_value=self.mask_value,
                scale=self.scale,
            )


def head_name(index: Shape) -> str:
    """Such as `head 2` or `batch 0, head 2`; nothing for a plain matrix."""
    axes = ("batch", "head")[2 - len(index) :]
    return ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))


def check_shapes(q: Shape, k: Shape, v: Shape) -> None:
    """Needs no data, so that a file can be refused for what it declares."""
    for name, shape in zip("qkv", (q, k, v), strict=True):
        if min(shape, default=1) < 1:
            raise CommandError(f"{name} has shape {shape}; expected at least one number")
    _check_count("q, k and v hold", sum(map(math.prod, (q, k, v))))
    try:
        check_arrays(*(np.broadcast_to(0.0, shape) for shape in (q, k, v)))
    except ValueError as error:
        raise CommandError(str(error)) from None
    _check_count("the output would hold", math.prod(q[:-1]) * v[-1])


def _check_count(subject: str, count: int) -> None:
    if count > MAX_NUMBERS:
        raise CommandError(f"{subject} {count:,} numbers; expected at most {MAX_NUMBERS:,}")
