"""`precision="high"`: its error bound, and all that it must leave as it was."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy._core._multiarray_umath import __cpu_features__
from support import (
    TYPES,
    assert_same_bits,
    examples,
    random_bounds,
    random_inputs,
    seeds,
    shared_files,
)

import causal_attention as ca
from causal_attention import KVCache, PagedKVCache, attention, causal, set_num_threads
from causal_attention._backends.reference import attention_steps
from causal_attention._library import kernel

QUERIES = 200  # enough rows for the 16-bit products


def high(*arrays, **options):
    return attention(*arrays, precision="high", **options)


def error_of(found, exact):
    found, exact = found.astype(float), exact.astype(float)
    return np.linalg.norm(found - exact) / max(np.linalg.norm(exact), 1e-300)


def test_it_takes_another_path_only_where_that_gains(build):
    def differs(*arrays):
        return (high(*arrays) != attention(*arrays)).any()

    gains = __cpu_features__["AVX512VNNI"] if build == "avx512" else build != "neon"
    assert differs(*random_inputs(0, QUERIES, QUERIES, 64)) == gains
    assert not differs(*random_inputs(0, 8, QUERIES, 64))
    assert not differs(*random_inputs(0, QUERIES, QUERIES, 64, dtype=np.float64))


@settings(max_examples=examples(50))
@given(seeds, st.sampled_from([1, 129, 255, 800]),
       st.sampled_from([(64, 64), (1, 80), (72, 7), (300, 33)]),
       st.sampled_from([{}, {"softcap": 2.0, "sinks": [0.5]}, {"alibi": [0.1]},
                        {"dropout": 0.3, "seed": 1}]), st.booleans())  # fmt: skip
def test_every_mask_option_and_size_keeps_the_bound_and_threads_change_no_bit(
    seed, keys, dims, options, strided
):
    q, k, v = random_inputs(seed, QUERIES + 1, keys, *dims, batch=2)
    if strided:
        k, v = (np.repeat(x, 2, -1)[..., ::2] for x in (k, v))
    options = options | {"mask": random_bounds(seed, 1, QUERIES + 1, keys)[0]}
    set_num_threads(1)
    found = high(q, k, v, **options)
    assert error_of(found, attention(q, k, v, **options)) < 4e-4
    set_num_threads(5)
    assert_same_bits(high(q[:1], k[:1], v[:1], **options), found[:1])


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
def test_awkward_rows_keep_the_bound(change, scale):
    inputs = random_inputs(0, QUERIES, QUERIES, 64)
    change(*inputs)
    assert error_of(high(*inputs, scale=scale), attention_steps(*inputs, scale=scale).output) < 1e-3


@pytest.mark.parametrize("path", shared_files("real"))
def test_real_activations_err_less_than_in_float16(path):
    with np.load(path) as file:
        inputs, scale = [file[name] for name in "qkv"], float(file["scale"])
    exact = attention_steps(*inputs, scale=scale).output
    halves = attention_steps(*(x.astype(np.float16) for x in inputs), scale=scale).output
    assert error_of(high(*inputs, scale=scale), exact) < error_of(halves.astype(np.float16), exact)


@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 3e4])
@pytest.mark.parametrize("spoilt", [0, 1, 2])
def test_special_values_show_as_on_the_exact_path_and_only_where_seen(dtype, poison, spoilt):
    inputs = random_inputs(0, QUERIES, QUERIES, 64, dtype=dtype)
    clean = high(*inputs, mask=causal(window=20))
    inputs[spoilt][:, :, [0, 131], 5] = poison
    found, exact = (f(*inputs, mask=causal(window=20)) for f in (high, attention))
    unseen = np.r_[20:131, 151:QUERIES]
    assert_same_bits(found[:, :, unseen], clean[:, :, unseen])
    special = ~np.isfinite(exact.astype(float))
    np.testing.assert_array_equal(found.astype(float)[special], exact.astype(float)[special])
    assert error_of(found[~special], exact[~special]) < 5e-3


@pytest.mark.parametrize("dtype", [None, "int8", "int4"])
def test_the_caches_follow_the_setting(dtype):
    q, k, v = random_inputs(0, QUERIES, QUERIES, 64)
    k[:, :, -1] = v[:, :, -1] = np.nan
    exact = KVCache(dtype=dtype).attend(q, k, v)[:, :, :-1]
    ca.set_precision("high")
    pool = PagedKVCache(256, dtype=dtype)
    found = KVCache(dtype=dtype).attend(q, k, v)[:, :, :-1]
    has_rounded = kernel.products_run() == ["int16"]
    assert_same_bits(pool.attend(q, k, v, [pool.add()])[:, :, :-1], found)
    assert error_of(found, exact) < 4e-4
    assert (error_of(found, exact) > 0) == has_rounded
    assert_same_bits(KVCache(dtype=dtype).attend(q, k, v, precision="highest")[:, :, :-1], exact)


def test_a_mask_of_tiles():
    q, k, v = random_inputs(0, 300, 400, 64, group=2)
    visible = np.random.default_rng(0).random((2, 300, 400)) < 0.3
    visible[..., 128:259] = False
    mask = ca.Mask.from_dense(visible)
    found = high(q, k, v, mask=mask)
    assert error_of(found, attention_steps(q, k, v, visible=visible).output) < 4e-4
    k[:, :, 128:259] = v[:, :, 128:259] = np.nan
    assert_same_bits(high(q, k, v, mask=mask), found)
