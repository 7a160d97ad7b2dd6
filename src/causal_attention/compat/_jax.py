"""`jax.nn.dot_product_attention` and Flax's `attention_fn`. Both put tokens before heads.

JAX is imported by the first call, so that PyTorch's users do not wait for it.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array, check_integer, holds_integers, is_traced, with_four_axes
from .._masks import EVERY_KEY, TOP_LEFT_CAUSAL, Mask, bidirectional, with_padding
from .._plan import Options, Source, make_plan, own_steps, read_inputs, run, run_weights

_MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)  # jax.nn's, which shows in a residual
_FAR = 2**30  # past every key, yet a position may be added within 32 bits


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array = None,
    key_value_seq_lengths: Array = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Attention with `jax.nn`'s arguments. As there, a query that sees no key averages all values.

    Args:
        query: (batch, queries, heads, dim), or without the batch.
        key, value: (batch, keys, KV heads, dim).
        bias, mask: broadcast to (batch, heads, queries, keys). The mask keeps True.
        is_causal: query i sees keys 0 to i.
        query_seq_lengths, key_value_seq_lengths: (batch,). Queries past their length get zeros.
        local_window_size: how many keys (before, after) its own a query sees, or one for both.
        implementation: None, "xla" or "cudnn", which all run our kernel.
        return_residual: also return the log of each softmax denominator, (batch, queries, heads).

    `is_causal`, `local_window_size` and `key_value_seq_lengths` build no mask. They skip the tiles
    that they hide, and so do `mask` and a `bias` of only 0 and `-inf`, traced or not. `scale` may
    be traced, but takes no gradient.
    """
    import jax
    import jax.numpy as jnp

    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; expected None, 'xla' or 'cudnn'")
    query, key, value = map(jnp.asarray, (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"key is {key.dtype} and value is {value.dtype}; expected {query.dtype}")
    if mask is not None and jnp.asarray(mask).dtype != bool:
        raise ValueError("mask holds numbers; expected booleans. Pass an additive mask as bias")
    if max(query.ndim, key.ndim, value.ndim) > 4:
        raise ValueError(f"query has shape {query.shape}; expected (batch, tokens, heads, dim)")
    q, k, v = read_inputs(*(x[(None,) * (4 - x.ndim)].swapaxes(1, 2) for x in (query, key, value)))
    with own_steps(q):
        valid = _within(key_value_seq_lengths, "key_value_seq_lengths", k)
        is_query = _within(query_seq_lengths, "query_seq_lengths", q)
        band = with_padding(_band(local_window_size, is_causal, q.shape[2], k.shape[2]), valid)
        out, lse = _attend(q, k, v, Options(_narrowed(band, mask), scale, bias=_as_bias(bias)))

        sees_nothing = jnp.isneginf(lse)
        if mask is not None or valid is not None or local_window_size is not None:
            out = jnp.where(sees_nothing[..., None], _for_each_head(_mean(v), q), out)
        if is_query is not None:
            out = jnp.where(is_query[:, None, :, None], out, 0)
            sees_nothing |= ~is_query[:, None]
        if return_residual:
            lse = jnp.where(sees_nothing, _MASKED_SCORE, jax.lax.stop_gradient(lse))
    out = out.swapaxes(1, 2).reshape(*query.shape[:-1], v.shape[3])
    if not return_residual:
        return out
    return out, lse.astype(q.dtype).swapaxes(1, 2).reshape(query.shape[:-1])


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Array:
    """An `attention_fn` for `flax.linen` and `flax.nnx`. It drops the very weights that Flax would.

    Args:
        query, key, value: (..., tokens, heads, dim).
        bias, mask: broadcast to (..., heads, queries, keys). The mask keeps what is not 0.
        precision, force_fp32_for_softmax: have no effect, as sums are always float32 or wider.
        module: is sown the weights.
        einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum: are refused.

    Dropout takes Flax's own (queries, keys) pattern, one for each head if `broadcast_dropout` is
    off, and twice the kernel's work. `sow_weights` works up to 2^28 weights a layer.
    """
    import jax
    import jax.numpy as jnp

    if einsum_dot_general or qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError(
            "einsum_dot_general, qk_attn_weights_einsum or attn_weights_value_einsum is given; "
            "expected None, as the kernel makes its own products"
        )
    arrays = tuple(map(jnp.asarray, (query, key, value)))
    if promote_dtype is not None:
        arrays = promote_dtype(arrays, dtype=dtype)
    dtype = jnp.result_type(*arrays, float) if dtype is None or promote_dtype else dtype
    leading = arrays[0].shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != leading for x in arrays):
        raise ValueError(
            f"query, key and value have shapes {[x.shape for x in arrays]}; "
            "expected (..., tokens, heads, dim) with the same leading axes"
        )
    q, k, v = (_fold(x.astype(dtype), leading).swapaxes(1, 2) for x in arrays)
    with own_steps(q):
        queries, keys = q.shape[2], k.shape[2]
        bias = _fold(_as_bias(bias), leading)
        visible = None if mask is None else _fold(jnp.asarray(mask).astype(bool), leading)
        band = TOP_LEFT_CAUSAL if is_causal else EVERY_KEY
        options = Options(_narrowed(band, visible), bias=bias)
        kept: Array = None
        if deterministic or not dropout_rate > 0:
            out, lse = _attend(q, k, v, options)
        elif dropout_rng is None:
            raise ValueError("dropout_rng is None; expected a PRNG key, as dropout_rate is above 0")
        else:
            drawn = (1, 1) if broadcast_dropout else q.shape[:2]
            kept = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, (*drawn, queries, keys))
            out, lse = _attend_dropping(q, k, v, bias, visible, is_causal, kept)

        sees_nothing = jnp.isneginf(lse)[..., None]
        if mask is not None and kept is None:
            out = jnp.where(sees_nothing, _for_each_head(_mean(v), q), out)
        elif mask is not None:
            shares = kept.astype(lse.dtype) / keys
            average = shares @ _for_each_head(v, q).astype(shares.dtype)
            out = jnp.where(sees_nothing, average.astype(dtype), out)
        if kept is not None:
            out = (out / (1 - dropout_rate)).astype(dtype)
        if module is not None:
            weights = run_weights(make_plan(q, k, k, options), q, k)
            weights = jnp.where(sees_nothing, 1 / keys, weights)
            nnx = sys.modules.get("flax.nnx")
            kind = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
            module.sow(kind, "attention_weights", weights.reshape(*leading, *weights.shape[1:]))
    return out.swapaxes(1, 2).reshape(*leading, queries, q.shape[1], v.shape[3])


def _attend_dropping(
    q: Array, k: Array, v: Array, bias: Array, visible: Array, is_causal: bool, kept: Array
) -> Any:
    """Each key comes twice: with its value where it is kept, and with zeros where it is dropped.

    One softmax then covers both. The share of the kept keys cannot come from two values of lse,
    since beside a huge bias those lose the number of keys.
    """
    import jax.numpy as jnp

    if is_causal:
        past = jnp.tri(q.shape[2], k.shape[2], dtype=bool)[None, None]
        visible = past if visible is None else visible & past
    halves = [x if visible is None else x & visible for x in (kept, ~kept)]
    if bias is not None and bias.shape[3] != 1:
        bias = jnp.concatenate([bias, bias], 3)
    k, v = jnp.concatenate([k, k], 2), jnp.concatenate([v, jnp.zeros_like(v)], 2)
    return _attend(q, k, v, Options(Mask.from_dense(jnp.concatenate(halves, 3)), bias=bias))


def _attend(q: Array, k: Array, v: Array, options: Options) -> Any:
    return run(make_plan(q, k, v, options), q, Source(k, v), True)


def _band(window: Any, is_causal: bool, queries: int, keys: int) -> Mask:
    import jax.numpy as jnp

    if window is None:
        return TOP_LEFT_CAUSAL if is_causal else EVERY_KEY
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {window!r}; expected an integer or a pair")
    left, right = (
        x if is_traced(x) else check_integer(x, "local_window_size", -_FAR) for x in sides
    )
    if not (is_traced(left) or is_traced(right)) and min(left, right) >= 0:
        return bidirectional(offset=0, window=(left, 0 if is_causal else right))
    query = jnp.arange(queries)
    left, right = (
        jnp.clip(x, -_FAR, _FAR) if is_traced(x) else min(x, _FAR) for x in (left, right)
    )
    stop = query + (jnp.minimum(right, 0) if is_causal else right) + 1
    return Mask.from_bounds((query - left).clip(0, keys), stop.clip(0, keys))


def _within(lengths: Array, name: str, x: Array) -> Array:
    """(batch, tokens) booleans, or None."""
    import jax.numpy as jnp

    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if lengths.shape != x.shape[:1] or not holds_integers(lengths):
        raise ValueError(
            f"{name} is {lengths.dtype}{list(lengths.shape)}; expected {x.shape[0]} integers"
        )
    return jnp.arange(x.shape[2], dtype=np.int32)[None] < lengths.astype(np.int32)[:, None]


def _narrowed(band: Mask, visible: Array) -> Mask:
    import jax.numpy as jnp

    if visible is None:
        return band
    dense = Mask.from_dense(with_four_axes(jnp.asarray(visible)))
    return dense if band is EVERY_KEY else band & dense


def _as_bias(bias: Array) -> Array:
    import jax.numpy as jnp

    if bias is None:
        return None
    bias = jnp.asarray(bias)
    return bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(float)


def _fold(x: Array, leading: tuple[int, ...]) -> Array:
    """With one batch axis for all of `leading`, which stays 1 if x is the same throughout."""
    import jax.numpy as jnp

    if x is None:
        return None
    last = (1, 1, 1, *x.shape)[-3:]
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *last)
    return jnp.broadcast_to(x, (*leading, *last)).reshape(math.prod(leading), *last)


def _mean(v: Array) -> Array:
    return v.mean(2, keepdims=True)


def _for_each_head(x: Array, q: Array) -> Array:
    """`repeat` would refuse heads that are sharded."""
    import jax.numpy as jnp

    batch, heads, *rest = x.shape
    groups = jnp.broadcast_to(x[:, :, None], (batch, heads, q.shape[1] // heads, *rest))
    return groups.reshape(batch, q.shape[1], *rest)
