"""Rotary position embeddings, as flash-attn's cache call applies them."""

import numpy as np
import torch
from torch import Tensor

from ._arguments import check_floats


def check_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        missing = "rotary_cos" if cos is None else "rotary_sin"
        raise ValueError(f"{missing} is None; expected rotary_cos and rotary_sin together")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_floats(table, name, q, ("positions", "rotary dim / 2"))
    if sin.shape != cos.shape:
        raise ValueError(
            f"rotary_sin has shape {tuple(sin.shape)}; expected rotary_cos's {tuple(cos.shape)}"
        )
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos has {cos.shape[1]} columns; expected at most half of dim {q.shape[-1]}"
        )
    return cos, sin


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: np.ndarray, interleaved: bool) -> Tensor:
    """A copy of x (batch, tokens, heads, dim), turned by `positions` (batch, tokens or 1)."""
    if positions.max(initial=-1) >= len(cos):
        raise ValueError(
            f"rotary_cos has {len(cos)} rows; expected one for position {positions.max()}"
        )
    rows = torch.from_numpy(positions)
    cos, sin = (
        table[rows][:, :, None].to(torch.promote_types(x.dtype, torch.float32))
        for table in (cos, sin)
    )
    half = cos.shape[-1]
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        real, imaginary = slice(0, half), slice(half, 2 * half)
    turned = x.clone()
    turned[..., real] = x[..., real] * cos - x[..., imaginary] * sin
    turned[..., imaginary] = x[..., real] * sin + x[..., imaginary] * cos
    return turned
