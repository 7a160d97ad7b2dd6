"""The options that flash-attn's three functions share, as a `Mask` and a `Problem`."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._arrays import check_finite, check_integer
from .._bounds import Pattern
from .._frameworks import torch as framework
from .._frameworks import torch_backend
from .._mask import Mask, build_mask
from .._problem import Problem, check_options

UNBOUNDED = 2**40  # beyond any sequence


class Options(NamedTuple):
    left: int  # how many keys before its own a query sees
    right: int
    scale: float | None
    softcap: float | None
    slopes: Tensor | None
    dropout: float

    def mask_for_equal_rows(self, queries: int, keys: int) -> Mask:
        if self.slopes is not None and self.right:
            return self.mask_at(np.arange(keys - queries, keys)[None], 0, keys)
        # A window that looks ahead is a causal one from further on, and so needs no arrays.
        window = 0 if self.left == UNBOUNDED else self.left + self.right + 1
        return Mask(Pattern(window=window, offset=keys - queries + self.right))

    def mask_at(self, positions: np.ndarray, first_key: Any, end_key: Any) -> Mask:
        """For queries at `positions` (batch or 1, queries), each kept to its own range of keys."""
        start = np.minimum(np.maximum(positions - self.left, first_key), end_key)
        stop = np.minimum(np.maximum(positions + self.right + 1, start), end_key)
        return build_mask(Pattern(start=start, stop=stop, positions=positions))

    def problem(self, q: Tensor, keys: int, mask: Mask) -> Problem:
        return check_options(
            q, keys, framework.convert, mask, self.scale, self.softcap, self.slopes,
            dropout=self.dropout,
        )  # fmt: skip


def read_options(
    q: Tensor,
    sequences: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
) -> Options:
    """`q` is in flash-attn's layout, with heads next to last."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a pair (left, right)")
    sides = [check_integer(side, "a side of window_size", -1) for side in window_size]
    left, right = (UNBOUNDED if side < 0 else min(side, UNBOUNDED) for side in sides)
    if softmax_scale is not None:
        softmax_scale = check_finite(softmax_scale, "softmax_scale")
    softcap = check_finite(softcap, "softcap")
    dropout = check_finite(dropout_p, "dropout_p")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_p is {dropout}; expected at least 0 and below 1")
    if alibi_slopes is not None:
        alibi_slopes = framework.convert(alibi_slopes, "alibi_slopes", q).detach()
        heads = q.shape[-2]
        if alibi_slopes.shape not in ((heads,), (sequences, heads)):
            raise ValueError(
                f"alibi_slopes has shape {tuple(alibi_slopes.shape)}; "
                f"expected ({heads},) or ({sequences}, {heads})"
            )
    cap = softcap if softcap > 0 else None
    return Options(left, 0 if causal else right, softmax_scale, cap, alibi_slopes, dropout)


def reads_pages(q: Tensor) -> bool:
    """Whether q's back end follows a page table. For the others, pages are gathered first."""
    return not torch_backend._uses_triton(q)
