"""An answer's numbers, and how closely they can be expected to match."""

from typing import NamedTuple

import numpy as np

_FLOAT64_NOISE = 1e-13  # how far two sound programs may differ, relative to a row's largest number
_EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_MOST_ROUNDED_DECIMALS = 10
ALL_DECIMALS = 17


class Answer(NamedTuple):
    numbers: np.ndarray  # (rows, columns)
    decimals: int  # the most in any cell
    digits: int  # the most significant digits in any cell
    epsilon: float = 0.0  # of the type that it was stored in; 0 if it was printed

    @classmethod
    def stored(cls, array: np.ndarray, width: int) -> "Answer":
        """An array is as precise as its type, unless it was rounded before it was saved."""
        is_vector = array.ndim < 2 and array.size % width == 0
        rows = array.reshape(-1, width if is_vector else (1, *array.shape)[-1])
        numbers = rows.astype(np.float64)
        with np.errstate(all="ignore"):
            decimals = next(
                (
                    count
                    for count in range(_MOST_ROUNDED_DECIMALS + 1)
                    if np.array_equal(numbers.round(count).astype(rows.dtype), rows, equal_nan=True)
                ),
                ALL_DECIMALS,
            )
        return cls(numbers, decimals, ALL_DECIMALS, _EPSILONS.get(rows.dtype.name, 2.0**-52))

    def cell_decimals(self) -> np.ndarray:
        """The decimals to which each cell is held.

        Cells are judged together, because prints drop trailing zeros: the `0.5` beside a `0.3302`
        means 0.5000. A print keeps either so many decimals (`%f`) or so many digits (`%g`), and
        a cell is held to the looser of the two.
        """
        with np.errstate(all="ignore"):
            magnitude = np.floor(np.log10(np.abs(self.numbers)))
        by_digits = np.where(np.isfinite(magnitude), self.digits - 1 - magnitude, np.inf)
        return np.asarray(np.minimum(self.decimals, by_digits))

    def differences(
        self, rows: np.ndarray, noise: np.ndarray | float = 0.0, places: float = 0.5
    ) -> np.ndarray:
        """The cells that are off by more than `places` units of their last digit, plus noise."""
        error = np.abs(self.numbers - rows)
        rounding = places * 10.0 ** -self.cell_decimals()
        rounding += (_FLOAT64_NOISE + self.epsilon) * largest_in_row(rows)
        is_close = np.isfinite(error) & (error <= rounding + noise)
        return np.asarray(~is_close & (np.isfinite(self.numbers) | np.isfinite(rows)))


def largest_in_row(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(rows).max(axis=-1, keepdims=True, where=np.isfinite(rows), initial=0))
