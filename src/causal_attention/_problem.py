"""Every shape, type and range check on a call, once, for all frameworks and back ends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ._arrays import FLOAT_BITS, Array, check_finite, check_integer, framework_name, type_name
from ._bounds import Bounds
from ._mask import PLAIN_CAUSAL, Mask

MAX_DIM = 1024
MAX_WEIGHTS = 2**28  # elements of the dense result of `weights`: 1 GiB of float32


class Storage(NamedTuple):
    """Where keys lie in a cache, when key j is not simply row j of K and V.

    Masks, ALiBi and the order of summation all go by j, so eviction and paging change no bit.
    """

    keys: int  # how many the mask speaks of
    kept: int = 0  # keys below this lie in their own row...
    dropped: int = 0  # ...and later ones this many rows earlier. The mask must hide the dropped.
    # int64 (sequences, pages each). K and V are then (pages, KV heads, page size, dim).
    pages: Any = None
    # int64 (sequences + 1,). q is then (1, heads, all queries, dim), sequence after sequence.
    query_starts: Any = None


class Problem(NamedTuple):
    """The checked options of one call. Arrays belong to q's framework."""

    mask: Mask
    scale: float
    softcap: float = 0.0  # 0 is off
    alibi: Array = None  # (batch or 1, heads)
    sinks: Array = None  # (heads,)
    bias: Array = None  # 4-D; axes of length 1 broadcast
    dropout: float = 0.0
    seed: Any = None  # below 2**64, or an array of the framework's that holds it
    weights_only: bool = False  # V is the identity, and is passed with width 0
    storage: Storage | None = None

    def bounds(self, q: Array, k: Array) -> Bounds:
        keys = k.shape[2] if self.storage is None else self.storage.keys
        return self.mask._lower(q.shape[2], keys)

    def out_shape(self, q: Array, k: Array, v: Array) -> tuple[int, ...]:
        return (*q.shape[:3], k.shape[2] if self.weights_only else v.shape[3])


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


def with_four_axes(array: Array) -> Array:
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def check_options(
    q: Array,
    keys: int,
    convert: Callable[[Any, str, Array], Array],
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
) -> Problem:
    """`q` has four axes. `convert(value, name, q)` makes a floating array of q's kind."""
    batch, heads, queries, dim = q.shape
    if mask is None:
        mask = PLAIN_CAUSAL
    elif isinstance(mask, Mask):
        mask._check_fit(batch, queries, keys)
    else:
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a Mask from causal() or "
            "Mask.from_bounds(). Pass a dense mask as bias, with -inf where a key is hidden"
        )
    scale = 1 / math.sqrt(dim) if scale is None else check_finite(scale, "scale")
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
    dropout = check_finite(dropout, "dropout")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; expected at least 0 and below 1")
    if seed is not None and framework_name(seed) != "jax":
        seed = check_integer(seed, "seed", 0)
        if seed >= 2**64:
            raise ValueError(f"seed is {seed}; expected an integer below 2**64")
    return Problem(mask, scale, softcap or 0.0, alibi, sinks, bias, dropout, seed)


def check_weights_size(q: Array, keys: int) -> None:
    shape = (*q.shape[:3], keys)
    if shape[0] * shape[1] * shape[2] * keys > MAX_WEIGHTS:
        raise ValueError(
            f"weights of q and k would have shape {shape}; expected at most {MAX_WEIGHTS:,} "
            "elements. Ask for fewer heads or queries at a time"
        )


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
