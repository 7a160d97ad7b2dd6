"""JAX arrays: the CPU kernel as a foreign function that works in XLA's own buffers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ... import _masks
from ..._arrays import FLOAT_BITS, Array, check_finite, holds_integers, is_traced, type_name
from ..._backends import cpu
from ..._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Gradients, Options, Plan, Source
from ..._threads import get_num_threads
from .. import numpy
from .ffi import Arrays, on_host

xp = jnp

# Numbers cross as bytes: as operands, since each new constant would compile a program of its own,
# and whole, since JAX would cut them to 32 bits.
_NUMBERS = np.dtype([(x, "f8") for x in NUMBER_OPTIONS] + [(x, "i8") for x in _masks.SIZES])


class _Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    arrays: dict[str, Array]  # the options', and the mask's traced ones and bytes
    integers: dict[str, Array]  # the mask's others, as int64 with a last axis of 8 bytes
    numbers: Array
    seed: Array  # 32-bit words, low first


def convert(value: Any, name: str, like: Any = None) -> Array:
    if not isinstance(value, jax.Array):
        array = numpy.convert(value, name)
        if array.dtype == np.float64:  # JAX may narrow it, and a finite bias must stay finite
            largest = jnp.finfo(jax.dtypes.canonicalize_dtype(np.float64)).max
            array = np.where(np.isinf(array), array, array.clip(-largest, largest))
        return jnp.asarray(array)
    if holds_integers(value):
        return value.astype(float)  # float64 only where JAX has it enabled
    if type_name(value) not in FLOAT_BITS:
        raise numpy.wrong_type(name, type_name(value))
    return value


def inputs(q: Array, k: Any, v: Any) -> tuple[Array, Array, Array]:
    return convert(q, "q"), convert(k, "k"), convert(v, "v")


def cast(array: Array, name: str) -> Array:
    return array.astype(name)


def plain_form(q: Array, k: Array, v: Array) -> None:
    return None


def draw_seed() -> None:
    raise ValueError("seed is None; dropout on JAX arrays expects an integer or a PRNG key")


def attend(plan: Plan, q: Array, source: Source, want_lse: bool) -> Any:
    operands = _flatten(plan, q, source)
    call = functools.partial(_compiled, plan.weights_only)
    sharding = jax.typeof(q).sharding
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(operands)):
        # The kernel takes whole arrays. XLA gathers them, and the result is shared out as q is.
        rows = jax.P(*sharding.spec[:3])
        call = jax.sharding.auto_axes(call, out_sharding=(sharding.update(spec=rows),) * 2)
    try:
        return call(_varying_alike(operands))
    except jax.errors.JaxRuntimeError as error:
        if "KeyboardInterrupt" in str(
            error
        ):  # XLA keeps only the text of a foreign function's error
            raise KeyboardInterrupt from None
        raise


def _flatten(plan: Plan, q: Array, source: Source) -> _Operands:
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
    return _Operands(q, source.k, source.v, arrays, integers, numbers.view(np.uint8), seed)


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


def _by_name(operands: _Operands) -> Arrays:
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
    if "bias" in results:
        results["bias"].fill(0)
    saved, incoming = (given["out"], given["stats"]), (given["grad_out"], given["grad_lse"])
    call = _unflatten(given, **constants)
    cpu.backward(*call, saved, incoming, Gradients(**results), get_num_threads())


def _varying_alike(tree: Any, like: Any = None) -> Any:
    """Under `shard_map`, each array says over which axes it varies, and all here must agree."""
    axes = frozenset().union(*(_varies_over(x) for x in jax.tree.leaves(like or tree)))

    def widened(x: Array) -> Array:
        return jax.lax.pcast(x, tuple(axes - _varies_over(x)), to="varying")

    return jax.tree.map(widened, tree) if axes else tree


def _varies_over(x: Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _seed_words(seed: Any) -> Array:
    if not isinstance(seed, jax.Array):
        return np.array([seed % 2**32, seed >> 32], np.uint32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,):
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape or not holds_integers(seed):
        raise TypeError(f"seed is {seed.dtype}{list(seed.shape)}; expected an integer or a key")
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(jnp.uint32)


def _call(work: Any, weights_only: bool, results: Arrays, operands: _Operands, **more: Any) -> Any:
    given = _by_name(operands) | _varying_alike(more, like=operands)
    found = work(results, given, weights_only=weights_only, fields=_NUMBERS.names)
    return _varying_alike(found, like=operands)


def _sums(shape: tuple[int, ...], q: Array) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.promote_types(q.dtype, jnp.float32))


def _forward(weights_only: bool, operands: _Operands) -> Any:
    q, rows = operands.q, operands.q.shape[:3]
    width = operands.k.shape[2] if weights_only else operands.v.shape[3]
    out = jax.ShapeDtypeStruct((*rows, width), q.dtype)
    results = {"out": out, "lse": _sums(rows, q), "stats": _sums((*rows, 2), q)}
    found = _call(forward, weights_only, results, operands)
    return tuple(found[name] for name in results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(weights_only: bool, operands: _Operands) -> Any:
    return _forward(weights_only, operands)[:2]


def _attend_and_save(weights_only: bool, primals: _Operands) -> Any:
    learned = {name: () for name, x in primals.arrays.items() if x is not None and x.perturbed}
    for name in ("alibi", "scale"):
        if name in learned:
            raise ValueError(f"{name} needs a gradient, which it cannot take; use stop_gradient")
    operands = custom_vjp_primal_tree_values(primals)
    out, lse, stats = _forward(weights_only, operands)
    return (out, lse), (operands, (out, stats), learned)


def _backward(weights_only: bool, residuals: Any, incoming: Any) -> Any:
    operands, saved, learned = residuals
    q, k, v, arrays, *_ = operands
    sinks, bias = arrays["sinks"], arrays["bias"]
    incoming = tuple(
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in incoming
    )
    results = Gradients(
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        _sums(k.shape, q),
        _sums(v.shape, q),
        None if sinks is None else _sums(q.shape[:3], q),
        _sums(bias.shape, q) if "bias" in learned else None,
    )
    more = dict(zip(("out", "stats", "grad_out", "grad_lse"), (*saved, *incoming), strict=True))
    found = Gradients(**_call(backward, weights_only, results._asdict(), operands, **more))
    for_arrays = dict.fromkeys(arrays)
    if sinks is not None:
        for_arrays["sinks"] = found.sinks.sum((0, 2)).astype(sinks.dtype)
    if found.bias is not None:
        for_arrays["bias"] = found.bias.astype(bias.dtype)
    grad_k, grad_v = found.k.astype(k.dtype), found.v.astype(v.dtype)
    return (
        _Operands(
            found.q, grad_k, grad_v, for_arrays, dict.fromkeys(operands.integers), None, None
        ),
    )


_attend.defvjp(_attend_and_save, _backward, symbolic_zeros=True)

# Without this, every eager call would compile its own program.
_compiled = jax.jit(_attend, static_argnums=0)
