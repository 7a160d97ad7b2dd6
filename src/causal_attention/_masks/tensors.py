"""Makes a `Mask` of PyTorch's dense masks, so that the kernel can skip tiles."""

import torch
from torch import Tensor

from .._arrays import is_operand, to_numpy
from .._torch_internals import in_forward_mode
from .mask import EVERY_KEY, Mask
from .tiles import from_visible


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
    """A 4-D mask as (mask, None) if it only shows and hides, or else as (every key, bias)."""
    visible = dense if dense.dtype == torch.bool else _only_hiding(dense)
    if visible is None:
        return EVERY_KEY, dense
    if is_operand(visible) or not visible.numel() * queries * keys:
        return Mask.from_dense(visible), None
    return Mask(from_visible(to_numpy(without_repeats(visible), "the mask"), queries, keys)), None


def _only_hiding(bias: Tensor) -> Tensor | None:
    """Where it is 0, if it is known to be -inf everywhere else and takes no derivative."""
    if is_operand(bias) or (bias.requires_grad and torch.is_grad_enabled()) or in_forward_mode():
        return None
    bias = without_repeats(bias)
    for part in (bias[:1, :1, :1], bias):  # the first row gives most other biases away
        visible = part == 0
        if visible.count_nonzero() + part.isneginf().count_nonzero() != part.numel():
            return None
    return visible


def without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
