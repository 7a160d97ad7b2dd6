import mmap

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EDGES,
    TYPES,
    assert_as_accurate,
    assert_matches_reference,
    assert_same_bits,
    examples,
    random_bounds,
    random_inputs,
    seeds,
    types,
)

from causal_attention import Mask, attention, causal, weights
from causal_attention._backends.reference import alibi_bias, attention_steps, dropout_survivors

query_counts = st.sampled_from(EDGES[:15])
key_counts = st.sampled_from(EDGES)
dims = st.sampled_from([1, 3, 7, 8, 16, 33, 64, 80])
groups = st.sampled_from([1, 2, 3, 7])


@settings(max_examples=examples(150))
@given(seeds, query_counts, key_counts, dims, dims, groups, types)
def test_causal_attention_matches_the_reference(seed, queries, keys, dim, value_dim, group, dtype):
    q, k, v = random_inputs(seed, queries, keys, dim, value_dim, heads=2, group=group, dtype=dtype)
    assert_matches_reference(attention(q, k, v, return_lse=True), q, k, v)


@settings(max_examples=examples(150))
@given(seeds, query_counts, key_counts, dims, groups, types)
def test_random_bounds_and_expiry(seed, queries, keys, dim, group, dtype):
    q, k, v = random_inputs(seed, queries, keys, dim, batch=2, group=group, dtype=dtype)
    mask, visible = random_bounds(seed, 2, queries, keys)
    result = attention(q, k, v, mask=mask, return_lse=True)
    assert_matches_reference(result, q, k, v, visible=visible)


@settings(max_examples=examples(100))
@given(seeds, query_counts, key_counts, types, st.sets(st.sampled_from("scab-")))
def test_score_options_in_any_combination(seed, queries, keys, dtype, chosen):
    q, k, v = random_inputs(seed, queries, keys, 16, batch=2, group=3, dtype=dtype)
    rng = np.random.default_rng(seed)
    shape = [length if rng.random() < 0.7 else 1 for length in (2, 3, queries, keys)]
    bias = np.where(rng.random(shape) < 0.2, -np.inf, rng.standard_normal(shape)).astype(dtype)
    options = {
        "sinks": rng.standard_normal(3).astype(dtype) if "s" in chosen else None,
        "softcap": float(rng.choice([0.5, 50])) if "c" in chosen else None,
        "scale": -0.3 if "-" in chosen else None,
    }
    ours = {"bias": bias if "b" in chosen else None, "alibi": None}
    dense = bias.astype(float) if "b" in chosen else 0
    if "a" in chosen:
        ours["alibi"] = rng.random((2, 3), np.float32)
        dense = dense + alibi_bias(ours["alibi"], np.arange(keys - queries, keys), keys)

    result = attention(q, k, v, return_lse=True, **options, **ours)
    assert_matches_reference(result, q, k, v, bias=dense, **options)
    exact, textbook = (
        attention_steps(q, k, v, bias=dense, dtype=t, **options).weights for t in (float, dtype)
    )
    assert_as_accurate(weights(q, k, **options, **ours), exact, textbook, dtype)


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("queries", [1, 40])
def test_dropout_keeps_the_reference_survivors(dtype, queries):
    q, k, v = random_inputs(0, queries, 150, batch=2, heads=2, group=2, dtype=dtype)
    seed = 2**63 + 12345
    kept = dropout_survivors(0.3, seed, 2, 4, np.arange(150 - queries, 150), 150)
    exact, textbook = (
        (attention_steps(q, k, v, dtype=t).weights * kept / 0.7) @ v.repeat(2, axis=1)
        for t in (float, dtype)
    )
    assert_as_accurate(attention(q, k, v, dropout=0.3, seed=seed), exact, textbook, dtype)


def unaligned(array):
    """Neither the start nor any stride is a multiple of the element's size."""
    records = np.zeros(array.shape[:-1], [("pad", "u1"), ("row", array.dtype, array.shape[-1:])])
    records["row"] = array
    return records["row"]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = [
    np.asfortranarray,
    lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    lambda x: x.repeat(2, axis=2)[:, :, ::2],
    lambda x: x.repeat(2, axis=3)[..., ::2],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.broadcast_to(x[:1, :1], x.shape),
    lambda x: np.broadcast_to(x[..., :1], x.shape),
    unaligned,
    read_only,
]


@settings(max_examples=examples(100))
@given(seeds, query_counts, dims, types, st.tuples(*[st.sampled_from(LAYOUTS)] * 3))
def test_strides_change_no_bit(seed, queries, dim, dtype, layouts):
    inputs = random_inputs(seed, queries, 70, dim, batch=2, heads=2, dtype=dtype)
    views = [layout(array) for layout, array in zip(layouts, inputs, strict=True)]
    assert_same_bits(attention(*views), attention(*map(np.ascontiguousarray, views)))


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("q_type", TYPES[:2])
@pytest.mark.parametrize("kv_type", TYPES[1:])
def test_narrow_keys_and_values_are_widened_exactly(queries, q_type, kv_type):
    q, k, v = random_inputs(1, queries, 100, 32, group=3, dtype=kv_type)
    q = q.astype(q_type)
    assert_same_bits(attention(q, k, v), attention(q, k.astype(q_type), v.astype(q_type)))


@pytest.mark.parametrize("dtype", TYPES[2:])
def test_half_precision_results_round_to_nearest_even(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    neighbours = np.stack([values, np.roll(values, 1)]).reshape(2, 64, 1024).swapaxes(0, 1)
    zeros = np.zeros((64, 2, 1), dtype)
    in_float32 = attention(zeros.astype(np.float32), zeros, neighbours)
    result = attention(zeros, zeros, neighbours)
    np.testing.assert_array_equal(result.astype(float), in_float32.astype(dtype).astype(float))
    # A single key's value comes back as it is, unless it is subnormal in float32.
    with np.errstate(invalid="ignore"):
        expected = neighbours[:, 0].astype(float)
    expected[np.abs(expected) < np.finfo(np.float32).tiny] = 0
    np.testing.assert_array_equal(result[:, 0].astype(float), expected)


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_exp_and_tanh_are_accurate_over_their_whole_range(dtype, build):
    eps = np.finfo(dtype).eps
    x = -np.geomspace(1e-6, 80, 3000).astype(dtype).reshape(-1, 1)
    full = {"mask": Mask.from_bounds(0, 2), "scale": 1.0}
    pair = weights(x, np.array([[0], [1]], dtype), **full).astype(float)
    error = np.abs(pair[:, 1:] / pair[:, :1] / np.exp(x.astype(float)) - 1)
    # log2(e) is rounded, and so is x * log2(e) in a build that cannot fuse the next addition.
    assert (
        error <= eps * (4 - x / 4 - (0 if build in ("avx2", "avx512", "neon") else x / 2))
    ).all()

    x, one = np.concatenate([x, -x]), np.ones((1, 1), dtype)
    _, capped = attention(
        x, one, one, mask=Mask.from_bounds(0, 1), scale=1.0, softcap=2.0, return_lse=True
    )
    np.testing.assert_allclose(capped, 2 * np.tanh(x[:, 0].astype(float) / 2), rtol=4 * eps)


@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (1024, 1024), (1024, 1)])
@pytest.mark.parametrize("queries", [1, 70])
def test_the_widest_heads(dim, value_dim, queries):
    q, k, v = random_inputs(2, queries, 70, dim, value_dim)
    assert_matches_reference(attention(q, k, v, return_lse=True), q, k, v)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (1, 0, 0)])
def test_empty_batches_and_sequences(batch, queries, keys):
    q, k, v = random_inputs(0, queries, keys, batch=batch, group=2)
    for mask in (None, causal(valid=np.ones(keys, bool), documents=np.zeros(keys, int), chunk=2)):
        out, lse = attention(q, k, v, mask=mask, return_lse=True)
        assert_same_bits(out, np.zeros(q.shape, np.float32))
        assert_same_bits(lse, np.full(q.shape[:3], -np.inf, np.float32))
        assert weights(q, k, mask=mask).shape == (batch, 2, queries, keys)


def test_offsets_past_32_bits():
    stride = 2**30 * 4
    memory = mmap.mmap(-1, 2 * stride + 4096, access=mmap.ACCESS_COPY)
    v = np.ndarray((3, 8), np.float32, memory, strides=(stride, 4))
    zeros = np.ndarray((3, 8), np.float32, memory, offset=64, strides=(stride, 4))
    v[:] = [[1], [2], [3]]
    assert attention(zeros, zeros, v)[:, 0].tolist() == [1, 1.5, 2]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_lowest_finite_bias_hides_nothing(dtype):
    q, k, v = random_inputs(0, 4, 4, dtype=dtype)
    bias = np.full((4, 4), ml_dtypes.finfo(dtype).min, dtype)
    assert_same_bits(attention(q, k, v, bias=bias), attention(0 * q, k, v))


@pytest.mark.parametrize("offset", [-(2**60), 2**60])
@pytest.mark.parametrize("valid", [None, [True] * 5])
def test_far_offsets_stay_inside_the_arrays(offset, valid):
    q, k, v = random_inputs(0, 5, 5)
    result = attention(q, k, v, mask=causal(offset=offset, valid=valid), return_lse=True)
    assert_matches_reference(result, q, k, v, visible=offset > 0)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("extreme", [np.finfo(np.float64).min, np.finfo(np.float64).max])
def test_a_finite_float64_bias_stays_finite_beside_float32(queries, extreme):
    q, k, v = random_inputs(0, queries, 40)
    bias = np.where(np.arange(40) == 3, -np.inf, extreme)
    expected = attention_steps(q, k, v, bias=bias).output
    np.testing.assert_allclose(attention(q, k, v, bias=bias), expected, atol=1e-6)


def test_the_accuracy_rule_catches_a_kernel_that_spoils_only_long_rows():
    q, k, v = random_inputs(0, 600, 600, dtype=TYPES[-1])
    out, lse = attention(q, k, v, return_lse=True)
    assert_matches_reference((out, lse), q, k, v)
    out[:, :, 500:] *= 1.125
    with pytest.raises(AssertionError):
        assert_matches_reference((out, lse), q, k, v)
