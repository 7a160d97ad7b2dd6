"""Finds the bounds hidden in a dense mask, so that the kernel can skip tiles."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import is_operand, to_numpy
from .mask import EVERY_KEY, Mask
from .pattern import Pattern


def check_dense(dense: Tensor, name: str, target: tuple[int, ...], q: Tensor) -> None:
    if not isinstance(dense, Tensor):
        raise TypeError(f"{name} is a {type(dense).__name__}; expected a tensor")
    if dense.dtype != torch.bool and not dense.is_floating_point():
        raise TypeError(f"{name} is {dense.dtype}; expected booleans or floats")
    if dense.device != q.device:
        raise ValueError(f"{name} is on {dense.device}; expected the query's device, {q.device}")
    if dense.ndim > len(target) or any(
        length != 1 and length != target[axis - dense.ndim]
        for axis, length in enumerate(dense.shape)
    ):
        raise ValueError(
            f"{name} has shape {tuple(dense.shape)}; expected one that broadcasts to {target}"
        )


def split_dense(dense: Tensor, queries: int, keys: int) -> tuple[Mask, Tensor | None]:
    """A 4-D mask, additive or boolean, as bounds and as the bias for what bounds cannot say."""
    if dense.dtype != torch.bool:
        return EVERY_KEY, dense
    if is_operand(dense) or not dense.numel() * keys:
        return EVERY_KEY, as_bias(dense)
    dense = without_repeats(dense)
    visible = to_numpy(dense, "the mask")
    # Eight keys to a byte make every later pass eight times shorter.
    by_head = np.packbits(np.broadcast_to(visible, (*visible.shape[:3], keys)), axis=-1)
    rows = np.bitwise_or.reduce(by_head, axis=1)
    valid = np.unpackbits(np.bitwise_or.reduce(rows, axis=1), axis=-1, count=keys).astype(bool)
    start, stop = _first_and_past_last(rows)

    # The bounds enclose each row, so they equal it when they hold no more keys than it does.
    valid_before = np.zeros((len(valid), keys + 1), np.int64)
    np.cumsum(valid, axis=1, out=valid_before[:, 1:])
    batch = np.arange(len(valid))[:, None]
    enclosed = (valid_before[batch, stop] - valid_before[batch, start]).sum()
    is_exact = enclosed * by_head.shape[1] == np.bitwise_count(by_head).sum(dtype=np.int64)

    start, stop = (np.broadcast_to(bound, (len(valid), queries)) for bound in (start, stop))
    mask = Mask(Pattern(start=start, stop=stop, valid=None if valid.all() else valid))
    return mask, None if is_exact else as_bias(dense)


def as_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


def without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _first_and_past_last(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the set bits of each packed row begin and end; (0, 0) where there are none."""
    is_set = rows != 0
    first = is_set.argmax(axis=-1, keepdims=True)
    last = rows.shape[-1] - 1 - is_set[..., ::-1].argmax(axis=-1, keepdims=True)
    first_bits, last_bits = (
        np.unpackbits(np.take_along_axis(rows, byte, axis=-1), axis=-1) for byte in (first, last)
    )
    start = 8 * first[..., 0] + first_bits.argmax(axis=-1)
    stop = 8 * last[..., 0] + 8 - last_bits[..., ::-1].argmax(axis=-1)
    return start, np.where(last_bits.any(axis=-1), stop, 0)
