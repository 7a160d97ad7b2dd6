"""Makes a `Mask` of PyTorch's dense masks, so that the kernel can skip tiles."""

import torch
from torch import Tensor

from .._arrays import is_operand, share_tensor
from .._threads import chosen_or
from .._torch_internals import in_forward_mode
from .mask import EVERY_KEY, Mask
from .tiles import from_bands, lower_band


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
    is_unread = is_operand(dense) or not dense.numel() * queries * keys
    if dense.dtype == torch.bool:
        if is_unread:
            return Mask.from_dense(dense), None
    elif is_unread or (dense.requires_grad and torch.is_grad_enabled()) or in_forward_mode():
        return EVERY_KEY, dense
    # The first row gives most biases away, before a GPU has to send the rest.
    for part in (dense,) if dense.is_cpu else (dense[:1, :1, :1], dense):
        here = without_repeats(part.detach()).cpu().expand(-1, -1, queries, keys)
        band = lower_band(here, chosen_or(torch.get_num_threads()), share_tensor)
        if band is None:
            return EVERY_KEY, dense
    return Mask(from_bands([band])), None


def without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
