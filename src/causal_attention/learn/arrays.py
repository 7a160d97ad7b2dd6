"""Matrices as learners have them: lists, or arrays of any framework."""

from typing import Any

import numpy as np


def as_float64(value: Any) -> np.ndarray:
    """Raises ValueError or TypeError for what is not an even block of real numbers."""
    array = np.asarray(_unwrapped(value))
    if array.dtype.kind not in "fiu":
        raise TypeError(f"it holds {'text' if array.dtype.kind in 'US' else array.dtype}")
    return array.astype(np.float64)


def _unwrapped(value: Any) -> Any:
    """`tolist` serves every device and type, and tensors that need a gradient."""
    if isinstance(value, list | tuple):
        return [_unwrapped(item) for item in value]
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "fiu"
    return value.tolist() if hasattr(value, "tolist") and not is_plain else value
