"""Every shape, type and range check on a call, once, for all frameworks and back ends."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import (
    FLOAT_BITS,
    Array,
    check_finite,
    check_integer,
    framework_name,
    holds_integers,
    is_operand,
    type_name,
    with_four_axes,
)
from .._call import MAX_DIM, Options
from .._masks import PLAIN_CAUSAL, Mask, check_fit

MAX_WEIGHTS = 2**28  # elements of the dense result of `weights`: 1 GiB of float32


def check_arrays(q: Array, k: Array, v: Array) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = len(q_shape)
    if not 2 <= rank <= 4:
        raise ValueError(
            f"q has shape {tuple(q_shape)}; expected (tokens, dim), (heads, tokens, dim) "
            "or (batch, heads, tokens, dim)"
        )
    disagreement = _disagreement(q_shape, k_shape, v_shape)
    if disagreement:
        raise ValueError(
            f"{disagreement}: q is {tuple(q_shape)}, k is {tuple(k_shape)}"
            + ("" if v is k else f", v is {tuple(v_shape)}")
        )
    if k.dtype != q.dtype or v.dtype != q.dtype:
        check_no_wider(type_name(k), "k", q)
        check_no_wider(type_name(v), "v", q)


def check_no_wider(found: str, name: str, q: Array) -> None:
    q_type = type_name(q)
    if found != q_type and FLOAT_BITS[found] >= FLOAT_BITS[q_type]:
        raise TypeError(f"{name} is {found}; expected q's type, {q_type}, or a narrower one")


def _disagreement(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str:
    rank = len(q)
    if len(k) != rank or len(v) != rank:
        return f"{'k' if len(k) != rank else 'v'} must have q's {rank} axes"
    if k[-1] != q[-1]:
        return f"k has dim {k[-1]}; expected q's dim, {q[-1]}"
    if not 1 <= q[-1] <= MAX_DIM:
        return f"q and k have dim {q[-1]}; expected 1 to {MAX_DIM}"
    if not 1 <= v[-1] <= MAX_DIM:
        return f"v has dim {v[-1]}; expected 1 to {MAX_DIM}"
    if v[-2] != k[-2]:
        return f"k has {k[-2]} keys but v has {v[-2]} values; expected one value per key"
    if rank >= 3:
        if v[-3] != k[-3]:
            return f"v has {v[-3]} heads; expected k's {k[-3]}"
        if k[-3] == 0:
            return "k has 0 KV heads; expected at least 1"
        if q[-3] % k[-3]:
            return f"q has {q[-3]} heads; expected a multiple of k's {k[-3]} KV heads"
    if rank == 4 and (k[0] != q[0] or v[0] != q[0]):
        return f"k and v must have q's batch size, {q[0]}"
    return ""


def check_options(
    options: Options, sizes: tuple[int, ...], convert: Callable[[Any, str, Array], Array], q: Array
) -> Options:
    """`sizes` is (batch, heads, queries, keys, dim). `convert` makes a floating array like `q`."""
    batch, heads, queries, keys, dim = sizes
    mask, scale, softcap, alibi, sinks, bias, dropout, seed = options
    if mask is None:
        mask = PLAIN_CAUSAL
    elif isinstance(mask, Mask):
        check_fit(mask, batch, queries, keys)
    else:
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a Mask from causal(), bidirectional() or "
            "Mask.from_bounds(). Pass a dense mask as bias, with -inf where a key is hidden"
        )
    if scale is not None:
        scale = _check_scale(scale)
    elif type(dim) is int:  # a traced dim may be another when the graph runs
        scale = 1 / math.sqrt(dim)
    if softcap is not None:
        softcap = check_finite(softcap, "softcap")
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number or None")
    if alibi is not None:
        alibi = _check_alibi(convert(alibi, "alibi", q), batch, heads)
    if sinks is not None:
        sinks = _check_sinks(convert(sinks, "sinks", q), heads)
    if bias is not None:
        bias = _check_bias(convert(bias, "bias", q), (batch, heads, queries, keys))
    if type(dropout) is not float or dropout:
        dropout = check_finite(dropout, "dropout")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; expected at least 0 and below 1")
    if seed is not None:
        seed = _check_seed(seed)
    return Options(mask, scale, softcap or 0.0, alibi, sinks, bias, dropout, seed)


def check_weights_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_WEIGHTS:
        raise ValueError(
            f"weights of q and k would have shape {shape}; expected at most {MAX_WEIGHTS:,} "
            "elements. Ask for fewer heads or queries at a time"
        )


def _check_scale(scale: Any) -> Any:
    if is_operand(scale) and not scale.ndim and not getattr(scale, "requires_grad", False):
        return scale
    return check_finite(scale, "scale")


def _check_seed(seed: Any) -> Any:
    if framework_name(seed) == "jax" or (
        is_operand(seed) and not seed.ndim and holds_integers(seed)
    ):
        return seed
    seed = check_integer(seed, "seed", 0)
    if seed >= 2**64:
        raise ValueError(f"seed is {seed}; expected an integer below 2**64")
    return seed


def _check_alibi(alibi: Array, batch: int, heads: int) -> Array:
    rows = alibi.shape[0] if alibi.ndim == 2 else 1
    slopes = alibi.shape[-1] if alibi.ndim else 1
    if alibi.ndim > 2 or slopes != heads or (rows != 1 and rows != batch):
        raise ValueError(
            f"alibi has shape {tuple(alibi.shape)}; expected a slope per query head: "
            f"({heads},) or ({batch}, {heads})"
        )
    return alibi.reshape(rows, heads)


def _check_sinks(sinks: Array, heads: int) -> Array:
    if sinks.ndim > 1 or (sinks.shape[0] if sinks.ndim else 1) != heads:
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; expected a logit per query head: ({heads},)"
        )
    return sinks.reshape(heads)


def _check_bias(bias: Array, target: tuple[int, ...]) -> Array:
    if bias.ndim > 4 or any(
        length != 1 and length != target[axis - bias.ndim] for axis, length in enumerate(bias.shape)
    ):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; expected one that broadcasts to "
            f"(batch, heads, queries, keys) = {target}"
        )
    return with_four_axes(bias)
