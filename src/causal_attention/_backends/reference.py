"""Attention as the textbook writes it: dense, step by step, in float64.

Tests compare the kernels with this, and `--explain` prints its steps.
"""

from typing import Any, NamedTuple

import numpy as np


class Steps(NamedTuple):
    scores: np.ndarray  # (..., queries, keys), scaled
    masked: np.ndarray
    weights: np.ndarray
    output: np.ndarray  # (..., queries, value dim)
    lse: np.ndarray  # (..., queries)


def attention_steps(
    q: Any,
    k: Any,
    v: Any,
    *,
    visible: Any = None,
    mask_value: float = -np.inf,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    sinks: Any = None,
    dtype: Any = np.float64,
) -> Steps:
    """`visible` and `bias` broadcast to the scores; the default mask is causal.

    Another `dtype` rounds every step to that type, which is the yardstick for accuracy.
    """

    def rounded(array: Any) -> np.ndarray:
        return np.asarray(array).astype(dtype).astype(np.result_type(dtype, np.float32))

    q, k, v = rounded(q), rounded(k), rounded(v)
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    if visible is None:
        visible = np.tri(queries, keys, keys - queries, dtype=bool)
    if scale is None:
        scale = q.shape[-1] ** -0.5

    # 1. How well each key matches each query.
    scores = rounded(rounded(q @ k.swapaxes(-1, -2)) * scale)
    if softcap is not None:
        scores = rounded(softcap * np.tanh(scores / softcap))
    if bias is not None:
        scores = rounded(scores + bias)

    # 2. Hide the future.
    masked = rounded(np.where(visible, scores, mask_value))

    # 3. Softmax by row. A sink is one more logit in the denominator.
    sink = rounded(-np.inf if sinks is None else np.reshape(sinks, (-1, 1, 1)[-q.ndim :]))
    row_max = np.maximum(masked.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    sees_nothing = row_max == -np.inf
    shift = np.where(sees_nothing, 0, row_max)
    powers = np.exp(masked - shift)
    row_sum = np.where(sees_nothing, 1, powers.sum(axis=-1, keepdims=True) + np.exp(sink - shift))
    weights = rounded(powers / row_sum)

    # 4. Average the values.
    output = rounded(weights @ v)
    return Steps(scores, masked, weights, output, (row_max + np.log(row_sum))[..., 0])


def alibi_bias(slopes: Any, positions: Any, keys: int) -> np.ndarray:
    """(batch or 1, heads, queries, keys) from (..., heads) slopes and (..., queries) positions."""
    distance = np.abs(np.atleast_2d(positions)[:, None, :, None] - np.arange(keys))
    return np.asarray(-np.atleast_2d(slopes).astype(np.float64)[..., None, None] * distance)


def dropout_survivors(
    dropout: float, seed: int, batch: int, heads: int, positions: Any, keys: int
) -> np.ndarray:
    """Booleans (batch, heads, queries, keys): the weights that every back end keeps.

    Each draw is a hash of (seed, batch row, head, position, key) in wrapping 32-bit arithmetic,
    so it does not depend on tiles or threads.
    """
    words = np.array([seed % 2**32, seed >> 32], np.uint32)
    draws = dropout_draws(words, batch, heads, np.atleast_2d(positions), keys, np)
    return np.asarray(draws >= dropout_threshold(dropout))


def dropout_threshold(dropout: float) -> int:
    return int(dropout * 2**24)


def dropout_draws(seed: Any, batch: int, heads: int, positions: Any, keys: int, xp: Any) -> Any:
    """Those draws, of 24 bits each, from the seed's low and high word. `xp` may be JAX's."""
    golden, second = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B)

    def mix(x: Any, salt: Any = 0) -> Any:
        x = (x ^ (x >> 16)) * 0x21F0AAAD
        x = ((x ^ (x >> 15)) + salt) * 0x735A2D97
        return x ^ (x >> 15)

    low, high = seed.reshape(2, 1, 1, 1, 1)
    counters = (
        xp.arange(batch)[:, None, None, None],
        xp.arange(heads)[None, :, None, None],
        positions[:, None, :, None],
    )
    stream, salt = mix(low ^ golden, high), mix(high ^ second, low)
    for counter in counters:
        stream, salt = (mix(word + counter.astype(np.uint32)) for word in (stream, salt))
    return mix(stream + xp.arange(keys, dtype=np.uint32)[None, None, None] * golden, salt) >> 8
