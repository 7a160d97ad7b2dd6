"""Each product's own tile. A new product needs a row here."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from c_library import INVALID, call_for, forward, grouped, library
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, examples, narrow_products, random_inputs, seeds

from causal_attention import KVCache, attention, bidirectional, causal
from causal_attention._backends.reference import attention_steps
from causal_attention._library import kernel


class Case(NamedTuple):
    dtype: type
    precision: str
    queries: tuple[int, ...]  # that it serves
    error: float
    cache: str | None = None


CASES = {
    "float64": Case(np.float64, "highest", (1, 7, 50), 2e-15),
    "float32": Case(np.float32, "highest", (1, 7, 50), 1e-6),
    "int16": Case(np.float32, "high", (192, 203), 4e-4),
    "int8": Case(np.float32, "medium", (192, 203), 2e-2),
    "bfloat16": Case(ml_dtypes.bfloat16, "auto", (192, 203), 3e-3),
    "integers": Case(np.float32, "auto", (1, 2, 5, 7, 10), 1e-4, "int8"),
}
TAKE_WHOLE_TILES = ("int16", "int8", "bfloat16")
MAY_LACK_ON_ARM = ("bfloat16", "integers")


@pytest.mark.parametrize("keys", [1, 77, 128])
@pytest.mark.parametrize("dim", [33, 64])
@pytest.mark.parametrize("name", kernel.products())
def test_one_tile(name, keys, dim, build):
    dtype, precision, counts, allowed, stored = CASES[name]
    for queries in counts:
        q, k, v = random_inputs(0, queries, keys, dim, 64, dtype=dtype)
        cache = KVCache(dtype=stored)
        attend = cache.attend if stored else attention
        with narrow_products():
            found = attend(q, k, v, mask=bidirectional(), precision=precision).astype(float)
        if keys == 128 or name not in TAKE_WHOLE_TILES:
            may_lack = MAY_LACK_ON_ARM if build == "neon" else ["bfloat16"]
            if name in may_lack and kernel.products_run() != [name]:
                pytest.skip("this CPU lacks the instruction")
            assert kernel.products_run() == [name]
        k, v = cache.read() if stored else (k, v)
        exact = attention_steps(q, k, v, visible=np.ones((queries, keys), bool)).output
        assert np.linalg.norm(found - exact) <= allowed * np.linalg.norm(exact)


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_values_whose_sum_would_overflow_give_their_mean(queries, precision):
    q, k, v = random_inputs(0, queries, 2000, 32, heads=2)
    small = np.abs(v) + 1
    huge = small * np.float32([1, 2**125])[:, None, None]
    found, expected = (attention(q / 100, k, x, precision=precision) for x in (huge, small))
    assert_same_bits(found[:, 0], expected[:, 0])
    np.testing.assert_allclose(
        found[:, 1] / 2.0**125, expected[:, 1], rtol=1e-3 if precision == "high" else 1e-5
    )


def error_of(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@settings(max_examples=examples(60))
@given(seeds, st.sampled_from(["int8", "int4", ("int8", "int4"), ("int4", "int8")]),
       st.integers(1, 20), st.sampled_from([40, 129, 900]), st.sampled_from([(7, 32), (128, 96)]),
       st.sampled_from([0.3, 1, 10]))  # fmt: skip
def test_integer_products_add_under_a_tenth_of_the_caches_error(
    seed, dtype, rows, keys, dims, size
):
    q, k, v = random_inputs(seed, 1, keys, *dims, heads=2, group=rows)
    v *= np.exp(np.random.default_rng(seed).normal(size=(keys, 1))).astype(np.float32)
    options = {"mask": causal(window=keys - 5, valid=np.arange(keys) % 11 != 3), "scale": size / 8}
    found, rounded = (
        KVCache(dtype=dtype).attend(q, k, v, precision=x, **options) for x in ("auto", "highest")
    )
    assert error_of(found, rounded) < error_of(rounded, attention(q, k, v, **options)) / 10


@settings(max_examples=examples(60))
@given(seeds, *[st.sampled_from(["q8_0", "q8_0", "q4_0", "q4_0", None])] * 2,
       st.sampled_from([1, 2, 7, 70]), st.sampled_from([1, 3]), st.sampled_from([75, 128, 900]),
       st.sampled_from([(32, 64), (96, 32)]))  # fmt: skip
def test_ggmls_types_are_read_in_place(seed, key_type, value_type, queries, group, keys, dims):
    q, k, v = random_inputs(seed, queries, keys, *dims, heads=3, group=group)
    visible = np.arange(keys) % 13 != 5
    k[:, :, ~visible] = v[:, :, ~visible] = np.nan
    (_k, stored_k, k), (_v, stored_v, v) = (
        grouped(x, name) if name else (x, x, x) for x, name in ((k, key_type), (v, value_type))
    )
    fields = {"window": keys - 3, "mask": visible[None, None, None]}
    exact = forward(q, k, v, **fields)
    assert_same_bits(forward(q, stored_k, stored_v, precision=1, **fields), exact)
    for precision in (0, 2):
        assert error_of(forward(q, stored_k, stored_v, precision=precision, **fields), exact) < 4e-4


def test_a_group_must_be_whole():
    q, k, _ = random_inputs(0, 1, 4, 64)
    _rows, stored, _ = grouped(k, "q8_0")
    stored.shape[3] = 48
    assert library.ca_forward(call_for(q[..., :48], stored, stored), None) == INVALID
