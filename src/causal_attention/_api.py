"""`attention`, `weights` and `merge`."""

from collections.abc import Iterable
from typing import Any

from ._arrays import FLOAT_BITS, Array, is_operand, type_name
from ._masks import Mask
from ._plan import (
    Options,
    Source,
    framework_of,
    make_plan,
    own_steps,
    read_inputs,
    run,
    run_plain,
    run_weights,
)

_MOST_SHARE_ERROR = 2.0**-8  # two equal parts reach it at a float32 lse of 65,536


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array = None,
    sinks: Array = None,
    bias: Array = None,
    dropout: float = 0.0,
    seed: Any = None,
    precision: str | None = None,
    return_lse: bool = False,
) -> Any:
    """Exact attention, causal unless `mask` says otherwise, in memory linear in the tokens.

    Args:
        q: (queries, dim), (heads, queries, dim) or (batch, heads, queries, dim), from NumPy,
            PyTorch or JAX. The result is of the same kind and type.
        k: (..., keys, dim). With fewer heads than q, consecutive query heads share one.
        v: (..., keys, value dim).
        mask: from `causal`, `bidirectional` or a `Mask.from_` method. By default it is causal, and
            the last query stands on the last key.
        scale: multiplies `q . k`; `1 / sqrt(dim)` by default.
        softcap: bounds each score s to `softcap * tanh(s / softcap)`.
        alibi: (heads,) or (batch, heads) slopes; a score loses slope times distance.
        sinks: (heads,) logits that join the softmax denominator and carry no value.
        bias: added to the scores; broadcasts to (batch, heads, queries, keys). -inf hides a key.
        dropout: the share of weights to drop, reproducibly from the integer `seed`.
        precision: one of the names of `set_precision`. None is that setting.
        return_lse: also return the natural log of each softmax denominator, (..., queries).

    Returns:
        out (..., queries, value dim), or (out, lse). A query that sees no key gets 0 and -inf.
    """
    if (
        softcap is alibi is sinks is bias is seed is precision is None
        and dropout == 0.0
        and not return_lse
    ):
        return run_plain(q, k, v, mask, scale)
    q, k, v = read_inputs(q, k, v)
    plan = make_plan(
        q, k, v, Options(mask, scale, softcap, alibi, sinks, bias, dropout, seed, precision)
    )
    return run(plan, q, Source(k, v), return_lse)


def weights(
    q: Array,
    k: Array,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array = None,
    sinks: Array = None,
    bias: Array = None,
) -> Array:
    """The softmax weights (..., queries, keys) that `attention` gives to the values.

    The arguments are those of `attention`. Results past 2**28 elements are refused.
    """
    q, k, _ = read_inputs(q, k, k)
    return run_weights(make_plan(q, k, k, Options(mask, scale, softcap, alibi, sinks, bias)), q, k)


def merge(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Combines (out, lse) pairs over disjoint keys into the pair for all those keys.

    Sinks belong in one part only. The sum is taken in lse's type, float32 or wider. A row
    whose lse is too large to weigh the parts by, as when a bias of -1e9 covers all its keys, is
    refused. Under a tracer or on a GPU, where values are not read, it is NaN.
    """
    pairs = _check_parts(parts)
    with own_steps(pairs[0][0]):
        return _merged(pairs)


def _merged(pairs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    framework = framework_of(pairs[0][0], pairs[0][1], None)
    xp, cast = framework.xp, framework.cast
    widest = max(FLOAT_BITS[type_name(array)] for pair in pairs for array in pair)
    wide = "float64" if widest == 64 else "float32"
    outs = xp.stack([cast(out, wide) for out, _ in pairs])
    lses = xp.stack([cast(lse, wide) for _, lse in pairs])

    # Selecting before each step, not after, keeps NaN out of the gradients of empty rows, and of
    # padding that the loss ignores.
    is_empty, is_spoilt = lses == -xp.inf, ~(lses < xp.inf)
    spoilt, lses = xp.where(is_spoilt, lses, 0).sum(0), xp.where(is_spoilt, 0, lses)
    all_empty = is_empty.all(0)
    shift = xp.where(all_empty, 0, xp.amax(lses, 0))
    shares = xp.exp(lses - shift[None])
    total = xp.where(all_empty, 1, shares.sum(0))
    outs = xp.where(is_empty[..., None], 0, outs)
    is_finite = xp.isfinite(outs)
    weighed = xp.where(is_finite, outs, 0) * (shares / total[None])[..., None]
    out = xp.where(is_finite, weighed, outs).sum(0) + 0 * spoilt[..., None]
    lse = xp.where(all_empty, -xp.inf, shift + xp.log(total)) + spoilt

    # The rounding of lse, times the share of the parts other than the largest.
    unit = 2.0**-52 if all(type_name(x) == "float64" for _, x in pairs) else 2.0**-23
    is_lost = abs(shift) * unit * (1 - 1 / total) > _MOST_SHARE_ERROR
    if is_operand(is_lost) or getattr(is_lost, "is_cuda", False):
        out = xp.where(is_lost[..., None], xp.nan, out)
    elif is_lost.any():
        raise ValueError(
            "parts has an lse so large that rounding has lost how many keys each part holds; "
            "expected keys to be hidden by mask= or a bias of -inf, not by one such as -1e9"
        )
    return cast(out, type_name(pairs[0][0])), lse


def _check_parts(parts: Iterable[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
    if not isinstance(parts, Iterable):
        raise TypeError(f"parts is a {type(parts).__name__}; expected (out, lse) pairs")
    pairs: list[tuple[Array, Array]] = []
    for index, part in enumerate(parts):
        name = f"parts[{index}]"
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise TypeError(
                f"{name} is a {type(part).__name__}; expected an (out, lse) pair, "
                "as attention gives with return_lse=True"
            )
        first = pairs[0][0] if pairs else part[0]
        framework = framework_of(first, *part, names=("parts[0]", name, f"{name}'s lse"))
        out, lse = (framework.convert(array, name, first) for array in part)
        shape = tuple(pairs[0][0].shape if pairs else out.shape)
        if not shape or tuple(out.shape) != shape or tuple(lse.shape) != shape[:-1]:
            raise ValueError(
                f"{name} has shapes {tuple(out.shape)} and {tuple(lse.shape)}; "
                f"expected out {shape} and lse {shape[:-1]}, with their axes in one order"
            )
        pairs.append((out, lse))
    if not pairs:
        raise ValueError("parts is empty; expected at least one (out, lse) pair")
    return pairs
