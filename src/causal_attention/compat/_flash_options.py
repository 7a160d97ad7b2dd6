"""The options that flash-attn's functions share, as ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import check_finite, check_integer, holds_integers, is_integer, is_operand
from .._masks import Mask, bidirectional
from .._plan import Options, framework_of

Locate = Callable[[], tuple[Tensor, int]]  # each query's position, and the number of keys


def read_options(
    q: Tensor,
    sequences: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    locate: Locate | None = None,
) -> Options:
    """`q` is in flash-attn's layout. With `locate`, the window may be traced."""
    mask = _read_window(window_size, causal, locate)
    if softmax_scale is not None:
        softmax_scale = check_finite(softmax_scale, "softmax_scale")
    softcap = check_finite(softcap, "softcap")
    dropout = check_finite(dropout_p, "dropout_p")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_p is {dropout}; expected at least 0 and below 1")
    if alibi_slopes is not None:
        alibi_slopes = framework_of(q, q, q).convert(alibi_slopes, "alibi_slopes", q).detach()
        heads = q.shape[-2]
        if alibi_slopes.shape not in ((heads,), (sequences, heads)):
            raise ValueError(
                f"alibi_slopes has shape {tuple(alibi_slopes.shape)}; "
                f"expected ({heads},) or ({sequences}, {heads})"
            )
    return Options(
        mask, softmax_scale, softcap if softcap > 0 else None, alibi_slopes, dropout=dropout
    )


def sides_of(window_size: Any) -> tuple[Any, Any]:
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair and getattr(window_size, "shape", None) != (2,):
        raise TypeError(f"window_size is {window_size!r}; expected a pair (left, right)")
    return window_size[0], window_size[1]


def window_as_tensor(window_size: Any) -> Tensor:
    sides = [as_operand(side, "a side of window_size").cpu() for side in sides_of(window_size)]
    return torch.stack(sides)


def as_operand(value: Any, name: str) -> Tensor:
    """Integers as an int64 tensor, without reading them."""
    if is_integer(value):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(value)
    if not holds_integers(tensor):
        raise TypeError(f"{name} holds {tensor.dtype}; expected integers")
    return tensor.long()


def _read_window(window_size: Any, causal: bool, locate: Locate | None) -> Mask:
    sides = sides_of(window_size)
    if locate is None or not (is_operand(sides[0]) or is_operand(sides[1])):
        numbers = [check_integer(side, "a side of window_size", -1) for side in sides]
        before, after = (None if side < 0 else side for side in numbers)
        return bidirectional(window=(before, 0 if causal else after))
    positions, keys = locate()
    left, right = window_as_tensor(sides).to(positions.device).unbind()
    start = torch.where(left < 0, 0, positions - left)
    stop = positions + 1 if causal else torch.where(right < 0, keys, positions + right + 1)
    return Mask.from_bounds(start.clamp(0, keys), stop.clamp(0, keys))
