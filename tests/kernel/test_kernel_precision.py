"""`precision="high"` and `"medium"`: their errors, and all that they must leave as it was."""

import platform
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy._core._multiarray_umath import __cpu_features__
from support import (
    TYPES,
    assert_same_bits,
    examples,
    narrow_products,
    random_bounds,
    random_inputs,
    seeds,
    shared_files,
)

import causal_attention as ca
from causal_attention import KVCache, PagedKVCache, attention, bidirectional, causal
from causal_attention._backends.reference import attention_steps
from causal_attention._library import kernel

QUERIES = 200  # enough rows for the narrow products
ERRORS = {"high": 4e-4, "medium": 2e-2}
each_precision = pytest.mark.parametrize("precision", ERRORS)


def narrow(*arrays, precision="high", **options):
    with narrow_products():
        return attention(*arrays, precision=precision, **options)


def error_of(found, exact):
    found, exact = found.astype(float), exact.astype(float)
    return np.linalg.norm(found - exact) / max(np.linalg.norm(exact), 1e-300)


def described_cpu():
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else platform.processor()


def is_amd_before_zen_3():
    text = described_cpu()
    return "AuthenticAMD" in text and int(re.search(r"(?i)family\W+(\d+)", text)[1]) < 25


def test_a_narrow_product_runs_only_where_it_gains(build):
    def product(precision, queries=QUERIES, dtype=np.float32):
        attention(*random_inputs(0, queries, QUERIES, 64, dtype=dtype), precision=precision)
        return kernel.products_run()[0]

    has_vnni = build == "avx512" and __cpu_features__["AVX512VNNI"]
    gains = has_vnni or build == "baseline" or (build == "avx2" and not is_amd_before_zen_3())
    high = "int16" if gains else "float32"
    assert product("high") == product("auto", dtype=np.float16) == high
    assert (
        product("auto") == product("highest", dtype=np.float16) == product("high", 8) == "float32"
    )
    assert product("medium", dtype=np.float64) == "float64"
    if build != "avx2":  # NumPy does not know of AVX-VNNI
        has_bytes = has_vnni or (build == "neon" and __cpu_features__["ASIMDDP"])
        assert product("medium") == ("int8" if has_bytes else high)
    if build == "avx512" and "avx512_bf16" in described_cpu():
        expected = "bfloat16" if "AuthenticAMD" in described_cpu() else high
        assert product("auto", dtype=ml_dtypes.bfloat16) == expected


@pytest.mark.parametrize(
    ("precision", "dtype", "error"),
    [
        ("high", np.float32, 5e-6),
        ("high", ml_dtypes.bfloat16, 1e-4),
        ("medium", np.float32, 2.1e-3),
    ],
)
def test_each_weight_is_as_exact_as_its_rounding_needs(precision, dtype, error):
    """Every key but the first has one score, so lse shows the error of one exponential."""
    q, k, v = random_inputs(0, QUERIES, 129, 64, dtype=dtype)
    scores = np.linspace(-4, 0, QUERIES, dtype=np.float32)
    bias = scores[:, None] * (np.arange(129) > 0)
    options = {"mask": bidirectional(), "bias": bias, "return_lse": True}
    _, lse = narrow(np.zeros_like(q), k, v, precision=precision, **options)
    assert np.abs(lse - np.log1p(128 * np.exp(scores.astype(float)))).max() < error


@settings(max_examples=examples(40))
@given(seeds, st.sampled_from([129, 255, 800]),
       st.sampled_from([(64, 64), (1, 80), (72, 7), (300, 33)]),
       st.sampled_from([{}, {"softcap": 2.0, "sinks": [0.5]}, {"alibi": [0.1]},
                        {"dropout": 0.3, "seed": 1}]),
       st.booleans(), st.sampled_from(list(ERRORS)))  # fmt: skip
def test_every_mask_option_and_size_keeps_the_bound_and_threads_change_no_bit(
    seed, keys, dims, options, strided, precision
):
    q, k, v = random_inputs(seed, QUERIES + 1, keys, *dims, batch=2)
    if strided:
        k, v = (np.repeat(x, 2, -1)[..., ::2] for x in (k, v))
    options = options | {"mask": random_bounds(seed, 1, QUERIES + 1, keys)[0] if seed % 2 else None}
    ca.set_num_threads(1)
    found = narrow(q, k, v, precision=precision, **options)
    assert error_of(found, attention(q, k, v, **options)) < ERRORS[precision]
    ca.set_num_threads(5)
    assert_same_bits(narrow(q[:1], k[:1], v[:1], precision=precision, **options), found[:1])


def as_in_pytorchs_float16(q, k, v, bias):
    """It rounds the inputs, the weights before their division, and the result."""
    q, k, v = (x.astype(np.float16).astype(float) for x in (q, k, v))
    scores = q @ k.T / np.sqrt(q.shape[1]) + bias
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights.astype(np.float16) @ v / weights.sum(1, keepdims=True)).astype(np.float16)


factors = st.sampled_from([0, 1e-3, 0.03, 10, 100, 1000])
parts = st.sampled_from(
    [np.s_[:, 3], np.s_[:, :20], np.s_[5], np.s_[::2], np.s_[9, 3], np.s_[::2, 3], np.s_[7, :30]]
)
changes = st.tuples(st.integers(0, 2), parts, st.sampled_from([np.multiply, np.add]), factors)


@settings(max_examples=examples(100))
@given(seeds, st.sampled_from([0, 0.3, 1, 3]), st.lists(changes, max_size=3),
       st.floats(-16, 0), st.booleans())  # fmt: skip
@example(0, 1, [(2, np.s_[:, 3], np.multiply, 100)], 0, False)
@example(0, 1, [(2, np.s_[:, 3], np.multiply, 1000)], 0, True)
@example(0, 0, [(2, np.s_[:], np.multiply, 0), (2, np.s_[:], np.add, 1)], -11.2, False)
def test_each_channel_errs_at_most_twice_as_much_as_in_float16(seed, size, changes, drop, is_exact):
    arrays = [x[0, 0] for x in random_inputs(seed, 192, 256, 64)]
    arrays[0] *= size
    for index, part, operation, factor in changes:
        arrays[index][part] = operation(arrays[index][part], factor).clip(-6e4, 6e4)
    q, k, v = (x.astype(np.float16).astype(np.float32) if is_exact else x for x in arrays)
    bias = np.where(np.arange(256) % 128, drop, 0).astype(np.float32)
    steps = attention_steps(*(x[None, None] for x in (q, k, v)), visible=True, bias=bias)
    exact, weights = steps.output[0, 0], steps.weights[0, 0]

    def errors(found):
        return np.linalg.norm(found - exact, axis=0)

    options = {"mask": bidirectional(), "bias": bias}
    # Float16 may be exact by chance, as on a constant. So may float32 not be, on huge scores.
    one_rounding = 2.0**-11 * np.linalg.norm(weights) * np.sqrt((v.astype(float) ** 2).mean(0))
    floor = one_rounding + errors(attention(q, k, v, **options))
    allowed = 2 * errors(as_in_pytorchs_float16(q, k, v, bias)) + floor
    assert (errors(narrow(q, k, v, **options)) <= allowed).all()


@pytest.mark.parametrize("factor", [1, 1e-3, 100, 1000])
def test_a_channel_of_another_size_costs_no_channel_anything(factor):
    q, k, v = (x[0, 0] for x in random_inputs(0, 192, 512, 64))
    v[:, 3] *= factor
    exact = attention_steps(q, k, v, visible=True).output
    ours, theirs = narrow(q, k, v, mask=bidirectional()), as_in_pytorchs_float16(q, k, v, 0)
    assert (np.linalg.norm(ours - exact, axis=0) < np.linalg.norm(theirs - exact, axis=0)).all()


def test_medium_is_not_spoilt_by_an_offset_or_a_large_channel():
    q, k, v = random_inputs(0, 300, 300, 64)
    k += 30 * k[:, :, :1]
    q[..., 5] *= 8
    v[..., 3] *= 1000
    found, exact = narrow(q, k, v, precision="medium"), attention(q, k, v)
    assert 1e-3 < max(error_of(found[..., i], exact[..., i]) for i in range(64)) < 2e-2


def with_large_channel(q, k, v):
    k[..., 3] += 300
    q[..., 3] /= 100


def with_rows_of_every_size(q, k, v):
    sizes = np.random.default_rng(0).permutation(np.geomspace(1e-30, 1e30, QUERIES))[:, None]
    v *= sizes.astype(np.float32)
    k[:, :, ::3] *= 1e-20
    k[:, :, 7::50] *= 30


def with_zeros(q, k, v):
    q[:, :, ::4] = k[:, :, ::3] = v[:, :, ::5] = 0


def with_equal_extremes(q, k, v):
    """Every product and weight is as large as it can be."""
    q[...], k[...], v[...] = 1, 1, -3


def with_tiny_values(q, k, v):
    v *= 1e-28


@pytest.mark.parametrize(
    "change",
    [
        with_large_channel,
        with_rows_of_every_size,
        with_zeros,
        with_equal_extremes,
        with_tiny_values,
    ],
)
@pytest.mark.parametrize("scale", [None, 0.6, 5.0])
@each_precision
def test_awkward_rows_keep_the_bound(change, scale, precision):
    inputs = random_inputs(0, QUERIES, QUERIES, 64)
    change(*inputs)
    found = narrow(*inputs, scale=scale, precision=precision)
    assert error_of(found, attention_steps(*inputs, scale=scale).output) < 2.5 * ERRORS[precision]


@pytest.mark.parametrize("path", shared_files("real"))
def test_real_activations_err_less_than_in_float16(path):
    with np.load(path) as file:
        inputs, scale = [file[name] for name in "qkv"], float(file["scale"])
    exact = attention_steps(*inputs, scale=scale).output
    halves = attention_steps(*(x.astype(np.float16) for x in inputs), scale=scale).output
    assert error_of(narrow(*inputs, scale=scale), exact) < error_of(
        halves.astype(np.float16), exact
    )


@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 3e4])
@pytest.mark.parametrize("spoilt", [0, 1, 2])
@each_precision
def test_special_values_show_as_on_the_exact_path_and_only_where_seen(
    dtype, poison, spoilt, precision
):
    inputs, mask = random_inputs(0, 420, 420, 32, dtype=dtype), causal(window=200)
    clean = narrow(*inputs, mask=mask, precision=precision)
    inputs[spoilt][:, :, 170, 5] = poison
    found = narrow(*inputs, mask=mask, precision=precision)
    exact = attention(*inputs, mask=mask, precision="highest")
    unseen = np.r_[:170, 370:420]
    assert_same_bits(found[:, :, unseen], clean[:, :, unseen])
    special = ~np.isfinite(exact.astype(float))
    np.testing.assert_array_equal(found.astype(float)[special], exact.astype(float)[special])
    assert error_of(found[~special], exact[~special]) < max(5e-3, ERRORS[precision])


@pytest.mark.parametrize("dtype", [None, "int8", "int4"])
@each_precision
def test_the_caches_follow_the_setting(dtype, precision):
    q, k, v = random_inputs(0, QUERIES, QUERIES, 64)
    k += 3
    k[:, :, -1] = v[:, :, -1] = np.nan
    exact = KVCache(dtype=dtype).attend(q, k, v, precision="highest")[:, :, :-1]
    ca.set_precision(precision)
    pool = PagedKVCache(256, dtype=dtype)
    with narrow_products():
        found = KVCache(dtype=dtype).attend(q, k, v)[:, :, :-1]
        assert_same_bits(pool.attend(q, k, v, [pool.add()])[:, :, :-1], found)
    assert ERRORS[precision] / 100 < error_of(found, exact) < ERRORS[precision]


@pytest.mark.parametrize("as_bias", [False, True])
@each_precision
def test_keys_that_tiles_or_a_bias_hide_change_no_bit(precision, as_bias):
    q, k, v = random_inputs(0, 300, 400, 64, group=2)
    visible = np.ones((2, 300, 400), bool)
    visible[1, ::3, 140] = visible[..., 256:390] = False
    bias = np.where(visible, np.arange(400) / 400, -np.inf) if as_bias else None
    options = {"mask": bidirectional() if as_bias else ca.Mask.from_dense(visible), "bias": bias}
    found = narrow(q, k, v, precision=precision, **options)
    assert 0 < error_of(found, attention(q, k, v, **options)) < ERRORS[precision]
    k[:, :, 256:390] = v[:, :, 256:390] = np.nan
    k[:, :, 140] = v[:, :, 140] = 9
    assert_same_bits(narrow(q, k, v, precision=precision, **options)[:, 1, ::3], found[:, 1, ::3])
