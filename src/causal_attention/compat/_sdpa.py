"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import check_finite
from .._masks import EVERY_KEY, PLAIN_CAUSAL, TOP_LEFT_CAUSAL, Mask
from .._masks.tensors import check_dense, split_dense
from .._plan import Options, Plan, Source, make_plan, read_inputs, run, run_plain
from .._torch_internals import is_watched
from . import _jagged as jagged
from ._arguments import check_floats


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with PyTorch's arguments. It is not causal unless asked.

    Args:
        query: (..., heads, queries, dim). The leading axes of the three tensors broadcast.
        key: (..., heads, keys, dim).
        value: (..., heads, keys, value dim).
        attn_mask: broadcasts to (..., heads, queries, keys). Booleans keep True; floats are added
            to the scores and may need a gradient. A `CausalBias` is understood too.
        dropout_p: the share of weights to drop, drawn from PyTorch's generator.
        is_causal: query i sees keys 0 to i. With `attn_mask`, both apply.
        scale: `1 / sqrt(dim)` by default.
        enable_gqa: lets key and value have fewer heads than query.

    The three tensors may instead be jagged nested tensors, (batch, heads, tokens*, dim).

    Those run as packed sequences, and take `is_causal` but no `attn_mask`. The older strided nested
    layout is refused. The result may have other strides than PyTorch's. The backward pass needs it
    and the three tensors unchanged, on any number of axes.

    A mask of booleans, or of floats that are all 0 or `-inf`, is read once, and the tiles that it
    hides are skipped. `causal_upper_left` and `causal_lower_right` build no mask. Other floats, and
    all floats under a tracer, are added to every score. Their gradient is fused on the CPU. On a
    GPU its backward pass holds a few (batch, heads, queries, keys) tensors.
    """
    if dropout_p == 0.0 and _need_no_reshaping(query, key, value, enable_gqa):
        mask = TOP_LEFT_CAUSAL if is_causal else EVERY_KEY
        if attn_mask is None:
            return run_plain(query, key, value, mask, scale)  # type: ignore[no-any-return]
        if (bias := _small_bias(attn_mask, query, key)) is not None:
            q, k, v = read_inputs(query, key, value)
            return run(make_plan(q, k, v, Options(mask, scale, bias=bias)), q, Source(k, v))  # type: ignore[no-any-return]
    if not any(isinstance(x, Tensor) and x.is_nested for x in (query, key, value)):
        return attend(run, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is not None:
        raise ValueError("attn_mask is given with nested tensors; expected None, as in PyTorch")
    q, k, v, mask = jagged.unpack(query, key, value, is_causal)
    out = attend(run, q, k, v, None, dropout_p, False, scale, enable_gqa, mask)
    return jagged.nested_like(query, out)


def _need_no_reshaping(q: Any, k: Any, v: Any, enable_gqa: bool) -> bool:
    if not (type(q) is type(k) is type(v) is Tensor) or q.is_nested or k.is_nested or v.is_nested:
        return False
    if not (
        q.dtype is k.dtype is v.dtype
        and q.dtype.is_floating_point
        and q.ndim == k.ndim == v.ndim == 4
    ):
        return False
    (batch, heads, _, dim), (k_batch, k_heads, _, _), (v_batch, v_heads, _, width) = (
        q.shape,
        k.shape,
        v.shape,
    )
    if not (batch == k_batch == v_batch and heads >= k_heads == v_heads > 0):
        return False
    return bool((heads == k_heads or (enable_gqa and not heads % k_heads)) and dim > 0 < width)


def _small_bias(dense: Any, q: Tensor, k: Tensor) -> Tensor | None:
    """The kernel finds what a bias hides. On a small mask, that is quicker than making a `Mask`."""
    if type(dense) is not Tensor or is_watched() or not dense.is_cpu or dense.numel() > 2**16:
        return None
    check_dense(dense, "attn_mask", (*q.shape[:3], k.shape[2]), q)
    # A copy either way, since the caller may write to its mask before the backward pass.
    return torch.where(dense, 0.0, -math.inf) if dense.dtype is torch.bool else dense.clone()


def attend(
    runner: Callable[[Plan, Tensor, Source], Tensor], query: Tensor, key: Tensor, value: Tensor,
    attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False, mask: Mask = EVERY_KEY,
) -> Tensor:  # fmt: skip
    """For dense tensors. `runner` stands for `run`, and `mask` serves where no other is asked."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_floats(tensor, name, query)
        if tensor.ndim < 2 + enable_gqa:
            expected = "(..., heads, tokens, dim)" if enable_gqa else "(..., tokens, dim)"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")
    q, k, v = read_inputs(query, key, value)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"key is {k.dtype} and value is {v.dtype}; expected query's {q.dtype}")
    dropout = check_finite(dropout_p, "dropout_p")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p is {dropout}; expected a number from 0 to 1")

    q, k, v = _broadcast(q, k, v, enable_gqa)
    width = v.shape[-1]
    if not (q.shape[-1] or k.shape[-1]) or not width:
        # A column of zeros changes no score, and the kernel needs one.
        q, k, v = (x if x.shape[-1] else torch.nn.functional.pad(x, (0, 1)) for x in (q, k, v))
        return attend(runner, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, mask)[
            ..., :width
        ]
    leading, queries, keys = q.shape[:-2], q.shape[-2], k.shape[-2]
    # Three axes are a batch of single heads, unless heads are shared: bounds go by batch row.
    has_heads = q.ndim > 3 or (q.ndim == 3 and k.shape[0] != q.shape[0])
    mask, bias = TOP_LEFT_CAUSAL if is_causal else mask, None
    if attn_mask is not None and (named := _causal_bias(attn_mask, is_causal, queries, keys)):
        mask = named
    elif attn_mask is not None:
        check_dense(attn_mask, "attn_mask", (*leading, queries, keys), q)
        dense = _fold_mask(attn_mask, leading, has_heads)
        mask, bias = split_dense(dense, queries, keys)
        if is_causal:
            mask = TOP_LEFT_CAUSAL if mask is EVERY_KEY else TOP_LEFT_CAUSAL & mask

    q, k, v = (_fold(x, has_heads) for x in (q, k, v))
    if not q.shape[1] and not k.shape[1]:  # no heads are as good as no batch
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
        mask, bias = EVERY_KEY, None
    drops_all = dropout == 1
    options = Options(mask, scale, bias=bias, dropout=0.0 if drops_all else dropout)
    out = runner(make_plan(q, k, v, options), q, Source(k, v))
    if len(leading) != 2 or not leading[1]:
        out = out.reshape(*leading, queries, v.shape[3])
    return out * 0 if drops_all else out


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with equal leading axes, apart from the heads that K and V may share."""
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    shapes = f"query is {tuple(q.shape)}, key is {tuple(k.shape)}, value is {tuple(v.shape)}"
    q, k, v = (x if x.ndim > 2 else x[None] for x in (q, k, v))
    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if enable_gqa:
        if not k_heads or not v_heads or heads % k_heads or heads % v_heads:
            raise ValueError(f"{shapes}; expected key's and value's heads to divide query's")
    elif len({heads, k_heads, v_heads} - {1}) > 1:
        raise ValueError(f"{shapes}; expected equal numbers of heads, or enable_gqa=True")
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        raise ValueError(f"{shapes}; expected leading axes that broadcast") from None

    def spread(x: Tensor, wanted: int) -> Tensor:
        if x.shape[-3] not in (1, wanted):
            x = x.repeat_interleave(wanted // x.shape[-3], dim=-3)
        return x.expand(*batch, wanted, -1, -1)

    kv_heads = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)
    return spread(q, kv_heads if heads == 1 else heads), spread(k, kv_heads), spread(v, kv_heads)


def _fold(x: Tensor, has_heads: bool) -> Tensor:
    """(batch, heads, rows, columns)."""
    if not has_heads:
        x = x.unsqueeze(-3)
    return x[None] if x.ndim == 3 else x.flatten(0, -4)


def _fold_mask(dense: Tensor, leading: tuple[int, ...], has_heads: bool) -> Tensor:
    dense = dense[(None,) * (len(leading) + 2 - dense.ndim)]
    if dense.ndim > 4 and any(length != 1 for length in dense.shape[:-3]):
        dense = dense.expand(*leading[:-1], -1, -1, -1)
    return _fold(dense, has_heads)


def _causal_bias(attn_mask: Tensor, is_causal: bool, queries: int, keys: int) -> Mask | None:
    """PyTorch's `CausalBias` is a tensor in name only: its elements are not the mask."""
    module = None if type(attn_mask) is Tensor else sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(attn_mask, module.CausalBias):
        return None
    if is_causal:
        raise ValueError("is_causal is True; expected False when attn_mask is a CausalBias")
    lengths = (attn_mask.seq_len_q, attn_mask.seq_len_kv)
    if lengths != (queries, keys):
        raise ValueError(f"attn_mask is a CausalBias for {lengths}; expected {(queries, keys)}")
    return TOP_LEFT_CAUSAL if attn_mask.variant == module.CausalVariant.UPPER_LEFT else PLAIN_CAUSAL
