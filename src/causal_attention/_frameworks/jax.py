"""JAX arrays: the CPU kernel as a callback that works in XLA's own buffers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.buffer_callback import buffer_callback

from .. import _cpu
from .._arrays import FLOAT_BITS, Array, holds_integers, type_name
from .._bounds import SIZES, Pattern
from .._mask import build_mask
from .._problem import Problem
from .._threads import get_num_threads
from . import numpy

xp = jnp


class _Static(NamedTuple):
    """The part of a `Problem` that is fixed when tracing."""

    sizes: tuple[int, ...]
    scale: float
    softcap: float
    dropout: float
    weights_only: bool


class _Constants(NamedTuple):
    """The arrays of a `Problem` that take no gradient."""

    alibi: Array
    bias: Array
    seed: Array  # 32-bit words, low first
    mask_arrays: tuple[Array, ...]


def convert(value: Any, name: str, like: Any = None) -> Array:
    if not isinstance(value, jax.Array):
        return jnp.asarray(numpy.convert(value, name))
    if holds_integers(value):
        return value.astype(float)  # float64 only where JAX has it enabled
    if type_name(value) not in FLOAT_BITS:
        raise numpy.wrong_type(name, type_name(value))
    return value


def inputs(q: Array, k: Any, v: Any) -> tuple[Array, Array, Array]:
    return convert(q, "q"), convert(k, "k"), convert(v, "v")


def cast(array: Array, name: str) -> Array:
    return array.astype(name)


def attend(q: Array, k: Array, v: Array, problem: Problem, want_lse: bool) -> tuple[Array, Array]:
    pattern = problem.mask._pattern
    if not problem.mask._is_traced():
        problem.bounds(q, k)  # raises here, not as an XLA error from inside the callback
    static = _Static(
        pattern[:SIZES], problem.scale, problem.softcap, problem.dropout, problem.weights_only
    )
    seed = _seed_words(problem.seed) if problem.dropout else None
    constants = _Constants(problem.alibi, problem.bias, seed, pattern[SIZES:])
    return _compiled(static, q, k, v, problem.sinks, constants)  # type: ignore[no-any-return]


def _seed_words(seed: Any) -> Array:
    if seed is None:
        raise ValueError("seed is None; dropout on JAX arrays expects an integer or a PRNG key")
    if not isinstance(seed, jax.Array):
        return np.array([seed % 2**32, seed >> 32], np.uint32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,):
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape or not holds_integers(seed):
        raise TypeError(f"seed is {seed.dtype}{list(seed.shape)}; expected an integer or a key")
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return jnp.stack([seed, high]).astype(jnp.uint32)


def _call_on_host(work: Callable[..., None], results: Any, static: _Static, *operands: Any) -> Any:
    """Runs `work(results, problem, q, k, v, *rest)` on NumPy views of XLA's buffers."""
    if jax.default_backend() != "cpu":
        raise ValueError(f"JAX runs on {jax.default_backend()}; expected the CPU for JAX arrays")

    def callback(_: Any, *buffers: Any) -> None:
        outputs, q, k, v, sinks, constants, *rest = jax.tree.map(np.asarray, buffers)
        alibi, bias, words, mask_arrays = constants
        seed = None if words is None else int(words[0]) + (int(words[1]) << 32)
        mask = build_mask(Pattern(*static.sizes, *mask_arrays))
        problem = Problem(
            mask, static.scale, static.softcap, alibi, sinks, bias,
            static.dropout, seed, static.weights_only,
        )  # fmt: skip
        work(outputs, problem, q, k, v, *rest)

    return buffer_callback(callback, results, vmap_method="sequential")(*operands)


def _sum_type(q: Array) -> Any:
    return jnp.promote_types(q.dtype, jnp.float32)


def _forward(static: _Static, q: Array, k: Array, v: Array, *options: Any) -> Any:
    def work(outputs: Any, problem: Problem, *arrays: np.ndarray) -> None:
        out, lse, stats = outputs
        _cpu.forward(arrays[0], arrays[1], arrays[2], problem, out, lse, stats, get_num_threads())

    rows = q.shape[:3]
    results = (
        jax.ShapeDtypeStruct((*rows, k.shape[2] if static.weights_only else v.shape[3]), q.dtype),
        jax.ShapeDtypeStruct(rows, _sum_type(q)),
        jax.ShapeDtypeStruct((*rows, 2), _sum_type(q)),
    )
    return _call_on_host(work, results, static, q, k, v, *options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    static: _Static, q: Array, k: Array, v: Array, sinks: Array, constants: _Constants
) -> Any:
    return _forward(static, q, k, v, sinks, constants)[:2]


def _attend_and_save(static: _Static, *primals: Any) -> Any:
    constants = primals[-1]
    for name, primal in (("bias", constants.bias), ("alibi", constants.alibi)):
        if primal is not None and primal.perturbed:
            raise ValueError(f"{name} needs a gradient, which it cannot take; use stop_gradient")
    operands = custom_vjp_primal_tree_values(primals)
    out, lse, stats = _forward(static, *operands)
    return (out, lse), (operands, (out, stats))


def _backward(static: _Static, residuals: Any, incoming: Any) -> Any:
    def work(gradients: Any, problem: Problem, *arrays: Any) -> None:
        q, k, v, saved, incoming = arrays
        _cpu.backward(q, k, v, problem, saved, incoming, gradients, get_num_threads())

    operands, saved = residuals
    q, k, v, sinks, _ = operands
    incoming = tuple(
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in incoming
    )
    results = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct(k.shape, _sum_type(q)),
        jax.ShapeDtypeStruct(v.shape, _sum_type(q)),
        None if sinks is None else jax.ShapeDtypeStruct(q.shape[:3], _sum_type(q)),
    )
    grad_q, grad_k, grad_v, shares = _call_on_host(
        work, results, static, *operands, saved, incoming
    )
    grad_sinks = None if sinks is None else shares.sum((0, 2)).astype(sinks.dtype)
    return grad_q, grad_k.astype(k.dtype), grad_v.astype(v.dtype), grad_sinks, None


_attend.defvjp(_attend_and_save, _backward, symbolic_zeros=True)

# Without this, every eager call would compile its own callback.
_compiled = jax.jit(_attend, static_argnums=0)
