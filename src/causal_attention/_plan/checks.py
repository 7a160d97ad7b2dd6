"""Every shape, type and range check on a call, once, for all frameworks and back ends."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import (
    Array,
    check_finite,
    check_integer,
    framework_name,
    holds_integers,
    is_operand,
    own_copy,
    torch_is_watched,
    with_four_axes,
)
from .._call import Options
from .._masks import (
    PLAIN_CAUSAL,
    Mask,
    check_fit,
    check_is_mask,
    from_blocks,
    is_block_mask,
    read_block_mask,
)
from .._precision import check_precision

MAX_WEIGHTS = 2**28  # elements of the dense result of `weights`: 1 GiB of float32


def check_options(
    options: Options, sizes: tuple[int, ...], convert: Callable[[Any, str, Array], Array], q: Array
) -> Options:
    """`sizes` is (batch, heads, queries, keys, dim). `convert` makes a floating array like `q`."""
    batch, heads, queries, keys, dim = sizes
    mask, scale, softcap, alibi, sinks, bias, dropout, seed, precision = options
    if mask is None:
        mask = PLAIN_CAUSAL
    elif type(mask) is not Mask and is_block_mask(mask) and not torch_is_watched():
        mask = from_blocks(read_block_mask(mask, queries, keys), (batch, heads, queries, keys))
    else:
        check_is_mask(mask)
        check_fit(mask, batch, queries, keys, heads)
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
    level = check_precision(precision)
    return Options(mask, scale, softcap or 0.0, alibi, sinks, bias, dropout, seed, level)


def check_weights_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_WEIGHTS:
        raise ValueError(
            f"weights of q and k would have shape {shape}; expected at most {MAX_WEIGHTS:,} "
            "elements. Ask for fewer heads or queries at a time"
        )


def _check_scale(scale: Any) -> Any:
    if is_operand(scale) and not scale.ndim and not getattr(scale, "requires_grad", False):
        return own_copy(scale)
    return check_finite(scale, "scale")


def _check_seed(seed: Any) -> Any:
    if framework_name(seed) == "jax" or (
        is_operand(seed) and not seed.ndim and holds_integers(seed)
    ):
        return own_copy(seed)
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
