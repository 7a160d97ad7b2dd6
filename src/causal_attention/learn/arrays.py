"""Matrices as learners have them: lists, or arrays of any framework."""

import math
from typing import Any

import numpy as np


def as_float64(value: Any, most: float = math.inf) -> np.ndarray:
    """Raises ValueError or TypeError for what is not an even block of `most` real numbers."""
    left = most

    def unwrapped(value: Any) -> Any:
        """`tolist` serves every device and type, and tensors that need a gradient."""
        nonlocal left
        left -= math.prod(value.shape) if hasattr(value, "shape") else 1
        if left < 0:
            raise ValueError("it holds too many numbers")
        if isinstance(value, list | tuple | range):
            return [unwrapped(item) for item in value]
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "fiu"
        return value.tolist() if hasattr(value, "tolist") and not is_plain else value

    array = np.asarray(unwrapped(value))
    if array.dtype.kind not in "fiu":
        raise TypeError(f"it holds {'text' if array.dtype.kind in 'US' else array.dtype}")
    return array.astype(np.float64)
