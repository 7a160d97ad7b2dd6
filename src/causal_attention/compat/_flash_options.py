"""The options that flash-attn's functions share, as ours."""

from typing import Any

from torch import Tensor

from .._arrays import check_finite, check_integer
from .._masks import bidirectional
from .._plan import Options, framework_of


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
    left, right = (None if side < 0 else side for side in sides)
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
    mask = bidirectional(window=(left, 0 if causal else right))
    return Options(
        mask, softmax_scale, softcap if softcap > 0 else None, alibi_slopes, dropout=dropout
    )
