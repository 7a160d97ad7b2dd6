"""Checks on the tensors of drop-in calls, with errors in the caller's own argument names."""

from typing import Any

import numpy as np
from torch import Tensor

from .._arrays import holds_integers, to_numpy, type_name
from .._plan import Placement, framework_of


def check_floats(tensor: Any, name: str, like: Tensor, axes: tuple[str, ...] = ()) -> None:
    """`axes`, where given, names each axis that the tensor must have."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a PyTorch tensor")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}; expected a floating-point tensor")
    framework_of(like, like, like).convert(tensor, name, like)
    if axes and tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected ({', '.join(axes)})")


def read_integers(value: Any, name: str) -> np.ndarray:
    """An int64 copy on the host."""
    array = to_numpy(value, name)
    if not holds_integers(array):
        raise TypeError(f"{name} holds {type_name(array)}; expected integers")
    return array.astype(np.int64)


def read_per_row(value: Any, name: str, batch: int, most: int) -> np.ndarray:
    """(batch,) integers from 0 to `most`. A single integer stands for every row."""
    array = read_integers(value, name)
    if not array.ndim:
        array = np.full(batch, array)
    if array.shape != (batch,):
        raise ValueError(f"{name} has shape {array.shape}; expected ({batch},)")
    outside = array[(array < 0) | (array > most)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}; expected 0 to {most}")
    return array


def read_block_table(value: Any, lengths: np.ndarray, pool: Tensor) -> np.ndarray:
    """The kernel trusts every entry that holds a key. The others may be anything, and become 0."""
    table = read_integers(value, "block_table")
    pages, page_size = pool.shape[:2]
    if table.ndim != 2 or len(table) != len(lengths):
        raise ValueError(
            f"block_table has shape {table.shape}; expected ({len(lengths)}, pages each)"
        )
    if lengths.max(initial=0) > table.shape[1] * page_size:
        raise ValueError(
            f"block_table has room for {table.shape[1] * page_size} keys a row; "
            f"expected room for {lengths.max()}"
        )
    is_used = np.arange(table.shape[1]) * page_size < lengths[:, None]
    outside = table[is_used & ((table < 0) | (table >= pages))]
    if outside.size:
        raise ValueError(f"block_table holds {outside[0]}; expected pages 0 to {pages - 1}")
    return np.where(is_used, table, 0)


def in_pages(
    table: np.ndarray, lengths: np.ndarray, pool: Tensor, query_starts: Any = None
) -> Placement:
    is_used = np.arange(table.shape[1]) * pool.shape[1] < lengths[:, None]
    page_starts = np.concatenate([[0], is_used.sum(1).cumsum(dtype=np.int64)])
    return Placement(int(lengths.max(initial=0)), 0, 0, table[is_used], page_starts, query_starts)
