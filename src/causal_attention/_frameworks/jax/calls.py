"""The CPU kernel as a foreign function of JAX arrays, and a plan as its operands."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import Array, holds_integers, is_traced
from ..._backends.reference import dropout_threshold
from ..._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Gradients, Plan, Source
from . import masks
from .ffi import Arrays, on_host
from .sharding import varying_alike


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    arrays: Arrays  # the options' and the mask's, by the host's names
    numbers: Array  # the bytes of a `_record`


@functools.cache
def _record(sums: np.dtype) -> np.dtype:
    """Numbers cross as one operand, since each new constant would compile a program of its own.

    They begin with the host's `Numbers`. The rest are for the graph, which may lack float64.
    """
    fields = [(x, "f8") for x in NUMBER_OPTIONS] + [(x, "i4") for x in masks.BAND]
    return np.dtype([*fields, ("factors", sums, 3), ("threshold", "u4")])


def flatten(plan: Plan, q: Array, source: Source) -> Operands:
    options, (band, arrays) = plan.options, masks.lower(plan)
    arrays |= {name: getattr(options, name) for name in ARRAY_OPTIONS}
    if is_traced(options.scale):
        arrays["scale"], options = options.scale.astype(float), options._replace(scale=0)
    if options.dropout:
        arrays["seed"] = _seed_words(options.seed)
    factors = options.scale, options.softcap, 1 / (1 - options.dropout)
    row = *(getattr(options, x) for x in NUMBER_OPTIONS), *band, factors
    with np.errstate(over="ignore"):
        numbers = np.array([(*row, dropout_threshold(options.dropout))], _record(sum_type(q)))
    return Operands(q, source.k, source.v, arrays, numbers.view(np.uint8))


def number(operands: Operands, name: str) -> Array:
    """A field of the `_record`, in the graph."""
    record = _record(sum_type(operands.q))
    field, first = record[name], record.fields[name][1]  # type: ignore[index]
    found = jnp.asarray(operands.numbers)[first : first + field.itemsize]
    return found.view(field.base).reshape(field.shape)


def by_name(operands: Operands) -> Arrays:
    q, k, v, arrays, numbers = operands
    return {"q": q, "k": k, "v": v, "numbers": numbers, **arrays}


def _seed_words(seed: Any) -> Array:
    """The low and the high one."""
    if not isinstance(seed, jax.Array):
        return np.array([seed], np.uint64).view(np.int32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,):
        return jax.random.bits(seed, (2,), jnp.uint32).view(np.int32)
    if seed.shape or not holds_integers(seed):
        raise TypeError(f"seed is {seed.dtype}{list(seed.shape)}; expected an integer or a key")
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(np.int32)


def _call(weights_only: bool, results: Arrays, operands: Operands, **more: Any) -> Any:
    given = by_name(operands) | varying_alike(more, like=operands)
    return varying_alike(on_host(results, given, weights_only), like=operands)


def sum_type(q: Array) -> Any:
    return np.dtype(np.float64 if q.dtype == np.float64 else np.float32)


def _sums(shape: tuple[int, ...], q: Array) -> Any:
    return jax.ShapeDtypeStruct(shape, sum_type(q))


def run_forward(weights_only: bool, want_stats: bool, operands: Operands) -> Any:
    q, rows = operands.q, operands.q.shape[:3]
    width = operands.k.shape[2] if weights_only else operands.v.shape[3]
    out = jax.ShapeDtypeStruct((*rows, width), q.dtype)
    results = {"out": out, "lse": _sums(rows, q)}
    if want_stats:
        results["stats"] = _sums((*rows, 2), q)
    found = _call(weights_only, results, operands)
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
    found = _call(weights_only, results._asdict(), operands, **more)
    return {name: x.astype(by_name(operands)[name].dtype) for name, x in found.items()}
