"""The arrays that a mask is lowered in: NumPy's, or those of a graph that is being traced."""

from typing import Any

import numpy as np

from .._arrays import Array

FAR = 2**60  # beyond any index, yet a few of them add up within 64 bits


class Namespace:
    """`xp`, and the steps that differ between frameworks. This one is NumPy's."""

    xp: Any = np
    integer: Any = np.int64
    far = FAR  # for that type
    has_values = True  # without them, the lowering takes no short cut that depends on one

    def require(self, holds: Any, message: str, value: Any = None) -> None:
        """A graph raises when it runs. `value` takes the place of "{}" in the message."""
        if not holds:
            raise ValueError(message.format(value))

    def asarray(self, array: Array) -> Array:
        return array

    def running_max(self, rows: Array) -> Array:
        return np.maximum.accumulate(rows, axis=1)

    def counts(self, rows: Array, length: int) -> Array:
        """How often each integer below `length` occurs in each row."""
        found = [np.bincount(row, minlength=length) for row in rows]
        return np.array(found, np.int64).reshape(len(rows), length)


NUMPY = Namespace()
