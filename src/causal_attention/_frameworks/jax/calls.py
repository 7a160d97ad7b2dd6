"""The CPU kernel as foreign functions of JAX arrays, and a plan as their operands."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import _masks
from ..._arrays import Array, check_finite, holds_integers, is_traced
from ..._backends import cpu
from ..._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Gradients, Options, Plan, Source
from ..._threads import get_num_threads
from ..by_blocks import find_terms
from .ffi import Arrays, on_host
from .sharding import varying_alike

# Numbers cross as bytes: as operands, since each new constant would compile a program of its own,
# and whole, since JAX would cut them to 32 bits.
_NUMBERS = np.dtype([(x, "f8") for x in NUMBER_OPTIONS] + [(x, "i8") for x in _masks.SIZES])


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    arrays: dict[str, Array]  # the options', and the mask's traced ones and bytes
    integers: dict[str, Array]  # the mask's others, as int64 with a last axis of 8 bytes
    numbers: Array
    seed: Array  # 32-bit words, low first


def flatten(plan: Plan, q: Array, source: Source) -> Operands:
    options = plan.options
    named = options._asdict() | _masks.to_operands(options.mask, _join)
    arrays = {name: named[name] for name in ARRAY_OPTIONS}
    integers, has_values = {}, True
    for name in _masks.ARRAYS:
        if is_traced(named[name]):
            arrays[name], has_values = named[name], False
        elif getattr(named[name], "dtype", None) in (np.uint8, np.bool_):
            arrays[name] = named[name]
        elif named[name] is not None:
            integers[name] = np.array(named[name], np.int64, order="C")[..., None].view(np.uint8)
    if has_values:
        plan.bounds()  # raises here, not as an XLA error from inside the call
    if is_traced(options.scale):
        arrays["scale"], named["scale"] = options.scale, 0
    numbers = np.array([tuple(named[name] for name in _NUMBERS.names or ())], _NUMBERS)
    seed = _seed_words(options.seed) if options.dropout else None
    return Operands(q, source.k, source.v, arrays, integers, numbers.view(np.uint8), seed)


def _join(pieces: list[Any], in_bytes: bool) -> Array:
    def flat(x: Any) -> Array:
        if in_bytes:
            return x.ravel().astype(np.uint8)
        if not is_traced(x):
            return np.array(x, np.int64).ravel().view(np.int32)
        high = x >> 32 if x.dtype.itemsize == 8 else -(x < 0).astype(np.int32)
        return jnp.stack([x.astype(np.int32), high.astype(np.int32)], -1).ravel()

    if any(map(is_traced, pieces)):
        return jnp.concatenate(list(map(flat, pieces)))
    return np.concatenate(list(map(flat, pieces))).view(np.uint8 if in_bytes else np.int64)


def by_name(operands: Operands) -> Arrays:
    q, k, v, arrays, integers, numbers, seed = operands
    as_bytes = {f"{name} as bytes": x for name, x in integers.items()}
    return {"q": q, "k": k, "v": v, "numbers": numbers, "seed": seed, **arrays, **as_bytes}


def _unflatten(given: Arrays, weights_only: bool, fields: list[str]) -> tuple[Plan, Array, Source]:
    if tuple(fields) != _NUMBERS.names:
        raise ValueError("this program is from another release of causal-attention; export it anew")
    named: dict[str, Any] = dict.fromkeys((*_masks.ARRAYS, *ARRAY_OPTIONS))
    named.update(zip(fields, given["numbers"].view(_NUMBERS).item(), strict=True))
    for name, x in given.items():
        plain = name.removesuffix(" as bytes")
        named[plain] = x if plain == name else x.view(np.int64)[..., 0]
    named["scale"] = check_finite(named["scale"], "scale")
    words = given.get("seed")
    named["seed"] = None if words is None else int(words[0]) + (int(words[1]) << 32)
    named["mask"] = _masks.from_operands(named)
    options = Options(*(named[name] for name in Options._fields))
    q, k, v = (given[name] for name in "qkv")
    return Plan(options, q.shape[2], k.shape[2], 4, weights_only), q, Source(k, v)


@on_host
def forward(results: Arrays, given: Arrays, **constants: Any) -> None:
    cpu.forward(*_unflatten(given, **constants), tuple(results.values()), get_num_threads())


@on_host
def backward(results: Arrays, given: Arrays, **constants: Any) -> None:
    saved, incoming = (given["out"], given["stats"]), (given["grad_out"], given["grad_lse"])
    call = _unflatten(given, **constants)
    cpu.backward(*call, saved, incoming, Gradients(**results), get_num_threads())


@on_host
def terms(results: Arrays, given: Arrays, **constants: Any) -> None:
    plan, _, _ = _unflatten(given, **constants)
    (batch, heads, count, _), first = results["visible"].shape, int(given["first"])
    rows = slice(first, min(first + count, plan.queries))
    found = find_terms(plan, batch, heads, rows, "distance" in results)
    for name, result in results.items():
        result.fill(0)  # the last block may run past the queries
        if (value := getattr(found, name)) is not None:
            (result[:, :, : rows.stop - first] if result.ndim else result)[...] = value


def _seed_words(seed: Any) -> Array:
    if not isinstance(seed, jax.Array):
        return np.array([seed % 2**32, seed >> 32], np.uint32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,):
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape or not holds_integers(seed):
        raise TypeError(f"seed is {seed.dtype}{list(seed.shape)}; expected an integer or a key")
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(jnp.uint32)


def _call(work: Any, weights_only: bool, results: Arrays, operands: Operands, **more: Any) -> Any:
    given = by_name(operands) | varying_alike(more, like=operands)
    found = work(results, given, weights_only=weights_only, fields=_NUMBERS.names)
    return varying_alike(found, like=operands)


def sum_type(q: Array) -> Any:
    return np.dtype(np.float64 if q.dtype == np.float64 else np.float32)


def _sums(shape: tuple[int, ...], q: Array) -> Any:
    return jax.ShapeDtypeStruct(shape, sum_type(q))


def run_forward(weights_only: bool, operands: Operands) -> Any:
    q, rows = operands.q, operands.q.shape[:3]
    width = operands.k.shape[2] if weights_only else operands.v.shape[3]
    out = jax.ShapeDtypeStruct((*rows, width), q.dtype)
    results = {"out": out, "lse": _sums(rows, q), "stats": _sums((*rows, 2), q)}
    found = _call(forward, weights_only, results, operands)
    return tuple(found[name] for name in results)


def run_backward(
    weights_only: bool, operands: Operands, saved: Any, incoming: Any, learns_bias: bool
) -> Arrays:
    """The gradients by name, each like its operand."""
    q, k, v, arrays, *_ = operands
    results = Gradients(
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        _sums(k.shape, q),
        _sums(v.shape, q),
        None if arrays["sinks"] is None else _sums(q.shape[1:2], q),
        _sums(arrays["bias"].shape, q) if learns_bias else None,
    )
    more = dict(zip(("out", "stats", "grad_out", "grad_lse"), (*saved, *incoming), strict=True))
    found = _call(backward, weights_only, results._asdict(), operands, **more)
    return {name: x.astype(by_name(operands)[name].dtype) for name, x in found.items()}


def run_terms(operands: Operands, first: Array, rows: int) -> Arrays:
    """The `Terms` of so many queries from the `first` on, by name."""
    q, k, v, arrays, *_ = operands
    pairs = (*q.shape[:2], rows, k.shape[2])
    results = {
        "visible": jax.ShapeDtypeStruct(pairs, bool),
        "scale": _sums((), q),
        "softcap": _sums((), q),
        "distance": None if arrays["alibi"] is None else _sums((pairs[0], 1, *pairs[2:]), q),
        "gain": None if operands.seed is None else _sums(pairs, q),
    }
    q, k, v = (x[..., :0] for x in (q, k, v))  # only their lengths matter
    operands = operands._replace(q=q, k=k, v=v, arrays=arrays | dict.fromkeys(ARRAY_OPTIONS))
    return _call(terms, False, results, jax.lax.stop_gradient(operands), first=first)  # type: ignore[no-any-return]
