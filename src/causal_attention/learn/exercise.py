"""One attention problem, as a checked value."""

import math
import sys
from typing import NamedTuple

import numpy as np

from .._backends.reference import Steps, attention_steps
from .words import compact

Shape = tuple[int, ...]

CLASSIC_MASK_VALUE = -1e9
CLASSIC_DECIMALS = 4
TOLERANCE = 1.5e-4  # the classic decimals, give or take the last
LEAK = sys.float_info.epsilon  # hidden keys with less weight than this are lost in rounding
_NO_WEIGHT_BELOW = 750  # exp(-750) is 0 in float64
_MAX_SCORE = sys.float_info.max / 4  # leaves room to subtract two scores


class Exercise(NamedTuple):
    """q, k and v are finite float64 arrays, none empty, in one of the library's shapes."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    scale: float
    mask_value: float = CLASSIC_MASK_VALUE
    window: int | None = None

    @classmethod
    def classic(cls, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> "Exercise":
        return cls(q, k, v, 1 / math.sqrt(q.shape[-1]))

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

    def check_scores_fit(self) -> None:
        """Bounds the scores beforehand: a sum that overflows to -inf would pass for weight 0."""
        leading = tuple(range(self.q.ndim - 1))
        q, k = (np.maximum(x.max(leading), -x.min(leading)) for x in (self.q, self.k))
        with np.errstate(all="ignore"):
            bound = (q * k).sum() * max(abs(self.scale), 1)
        if not bound <= _MAX_SCORE:
            raise ValueError(
                f"Q reaches {q.max():.3g} and K {k.max():.3g}, so at a scale of {self.scale:.3g} "
                f"the scores can overflow float64; expected scores within {_MAX_SCORE:.0e}"
            )

    def visible_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Query i sees the keys from start[i] up to, but not including, stop[i]."""
        stop = np.maximum(np.arange(self.keys - self.queries, self.keys) + 1, 0)
        return np.maximum(stop - min(self.window or self.keys, self.keys), 0), stop

    def visible(self, rows: slice | list[int] = slice(None)) -> np.ndarray:
        """Booleans (rows, keys)."""
        start, stop = self.visible_range()
        key = np.arange(self.keys)
        return np.asarray((start[rows, None] <= key) & (key < stop[rows, None]))

    def find_head(self, chosen: Shape) -> Shape:
        """The full index of (), (head,) or (batch, head): what is left out counts as 0."""
        axes = self.q.shape[:-2]
        index, counts = (0, 0, *chosen)[-2:], (1, 1, *axes)[-2:]
        if len(chosen) > 2:
            raise ValueError(f"head is {chosen}; expected a head, or a batch row and a head")
        for axis, at, count in zip(("batch row", "head"), index, counts, strict=True):
            if not 0 <= at < count:
                expected = f"0 to {count - 1}" if count > 1 else "0, the only one"
                raise ValueError(f"there is no {axis} {at}; expected {expected}")
        return index[2 - len(axes) :]

    def head(self, index: Shape) -> "Exercise":
        """One query head with its KV head. `index` runs over the leading axes of q."""
        if not index:
            return self
        shared = (*index[:-1], index[-1] // (self.q.shape[-3] // self.k.shape[-3]))
        return self._replace(q=self.q[index], k=self.k[shared], v=self.v[shared])

    def sealed(self) -> tuple["Exercise", str]:
        """The exercise masked exactly if its mask value lets a key through, and a note on that."""
        for index in np.ndindex(self.q.shape[:-2]):
            if (row := self.head(index)._first_leak()) is not None:
                return self._replace(mask_value=-math.inf), (
                    f"{compact(self.mask_value)} would not have hidden {self.hidden_keys()} from "
                    f"{row_name(index, row)}, where no visible score is far above it; -inf is used"
                )
        return self, ""

    def _first_leak(self) -> int | None:
        """A row that scores its own key well above the mask value is safe, and most do."""
        start, stop = self.visible_range()
        own = (self.q * self.k[stop - 1]).sum(axis=-1) * self.scale
        is_safe = (stop > 0) & (own > self.mask_value + _NO_WEIGHT_BELOW)
        for row in np.flatnonzero(~is_safe & (stop - start < self.keys)).tolist():
            if self.steps([row]).weights[~self.visible([row])].any():
                return int(row)
        return None

    def hidden_keys(self) -> str:
        return "the future" if self.window is None else "the future or keys outside the window"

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


def row_name(head: Shape, row: int) -> str:
    return f"row {row + 1}" + (f" of {head_name(head)}" if head else "")


def head_name(index: Shape) -> str:
    """Such as `head 2` or `batch 0, head 2`; nothing for a plain matrix."""
    axes = ("batch", "head")[2 - len(index) :]
    return ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
