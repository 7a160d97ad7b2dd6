"""Caches of integers, on every build of the kernel."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, examples, random_inputs, seeds, types

from causal_attention import KVCache, PagedKVCache, attention, causal, set_num_threads

INTEGERS = ["int8", "int4", ("int8", "int4"), ("int4", None), (None, "int8")]
OPTIONS = [{}, {"softcap": 2.0, "sinks": 0.5}, {"alibi": 0.1, "dropout": 0.2, "seed": 1}]


def stored(dtype, k, v):
    cache = KVCache(dtype=dtype)
    cache.append(k, v)
    return cache.read()


@settings(max_examples=examples(60))
@given(seeds, st.sampled_from(INTEGERS), types, st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 12]),
       st.sampled_from([(1, 7), (32, 64), (80, 48), (272, 33)]), st.sampled_from([None, 3, 40]),
       st.sampled_from(OPTIONS), st.integers(1, 3))  # fmt: skip
def test_any_chunks_give_the_bits_of_the_whole_prompt(
    seed, dtype, given, group, dims, window, options, threads
):
    q, k, v = random_inputs(seed, 170, 170, *dims, group=group, dtype=given)
    options = {n: np.full(group, x) if n in ("sinks", "alibi") else x for n, x in options.items()}
    options |= {"mask": causal(window=window, keep_first=3), "precision": "highest"}
    k += 5
    whole = KVCache(dtype=dtype).attend(q, k, v, **options)

    set_num_threads(threads)
    cache, pool = KVCache(window=window, keep_first=3, dtype=dtype), PagedKVCache(256, dtype=dtype)
    pool.add()
    for begin, end in zip(
        cuts := [0, 1, 30, 31, 32, 33, 127, 128, 167, 169], [*cuts[1:], 170], strict=True
    ):
        new = np.s_[:, :, begin:end]
        for held in (cache, pool):  # a rejected draft leaves nothing behind
            ids = () if held is cache else ([0],)
            held.attend(*(np.full_like(x[:, :, :2], np.nan) for x in (q, k, v)), *ids, **options)
            held.truncate(*(x[0] for x in ids), begin)
            assert_same_bits(held.attend(q[new], k[new], v[new], *ids, **options), whole[new])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("dims", [(1, 7), (64, 64), (80, 96), (272, 33)])
@pytest.mark.parametrize("queries", [1, 9, 40])
def test_attend_is_attention_on_what_read_returns(dtype, dims, queries):
    q, k, v = random_inputs(0, queries, 200, *dims, batch=2, group=2)
    options = {"mask": causal(valid=np.arange(200) % 7 != 0), "bias": np.linspace(0, 1, 200)}
    k[..., 0] += 3
    found = KVCache(dtype=dtype).attend(q, k, v, return_lse=True, precision="highest", **options)
    expected = attention(q, *stored(dtype, k, v), return_lse=True, **options)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-6)


@pytest.mark.parametrize(("dtype", "error"), [("int8", 0.007), ("int4", 0.105)])
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_rows_of_any_size_and_with_large_channels_keep_their_accuracy(dtype, error, dim):
    _, k, v = random_inputs(0, 0, 60, dim)
    k[..., 5] *= 100
    v *= np.geomspace(1e-30, 1e30, 60, dtype=np.float32)[:, None]
    for found, exact in zip(stored(dtype, k, v), (k.astype(float), v.astype(float)), strict=True):
        relative = np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
        assert relative.mean() < error
    assert not np.any(stored(dtype, 0 * k, 0 * v))


@pytest.mark.parametrize("dtype", INTEGERS[:3])
@pytest.mark.parametrize("queries", [1, 9, 40])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_hidden_nan_never_leaks_and_a_visible_one_shows(dtype, queries, poison):
    q, k, v = random_inputs(0, queries, 200, 32)
    valid = ~np.isin(np.arange(200), [0, 130, 131])
    clean = KVCache(dtype=dtype).attend(q, k, v, mask=causal(valid=valid))
    for spoilt in (k, v):
        before, spoilt[:, :, ~valid, 3] = spoilt[:, :, ~valid, 3], poison
        found = KVCache(dtype=dtype).attend(q, k, v, mask=causal(valid=valid))
        if spoilt is v:
            assert_same_bits(found, clean)
        else:  # such keys are left out of the centres, so later ones are rounded otherwise
            exact = attention(q, k, v, mask=causal(valid=valid))
            assert np.linalg.norm(found - exact) < 1.5 * np.linalg.norm(clean - exact)
        assert np.isnan(KVCache(dtype=dtype).attend(q, k, v)).all()
        spoilt[:, :, ~valid, 3] = before


def with_offset(k, size):
    return k + size * np.random.default_rng(1).standard_normal(k.shape[-1], np.float32)


@pytest.mark.parametrize("queries", [1, 400])
@pytest.mark.parametrize("precision", ["auto", "highest", "high"])
def test_an_offset_that_all_keys_share_costs_little(queries, precision):
    q, k, v = random_inputs(0, queries, 400, 64, heads=2)
    k, pool = with_offset(k, 30), PagedKVCache(512, dtype="int8")
    out, lse = KVCache(dtype="int8").attend(q, k, v, return_lse=True, precision=precision)
    exact, exact_lse = attention(q, k, v, return_lse=True)
    assert np.linalg.norm(out - exact) < 0.015 * np.linalg.norm(exact)
    np.testing.assert_allclose(lse, exact_lse, atol=0.05)
    if queries == 400:
        assert_same_bits(pool.attend(q, k, v, [pool.add()], precision=precision), out)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("earlier", [0, 1e3, -1e36, np.nan])
def test_no_earlier_key_makes_a_key_worse_than_with_no_centre(dtype, earlier):
    _, k, _ = random_inputs(0, 0, 96, 32)
    k = with_offset(k, 1)
    k[:, :, :40] = earlier
    as_keys, as_values = stored(dtype, k, k)  # V has no centres
    errors = [np.linalg.norm((x - k)[:, :, 40:], axis=-1) for x in (as_keys, as_values)]
    assert np.all(errors[0] <= errors[1] * 1.001)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(("window", "kept"), [(None, 0), (2, 0), (5, 3), (50, 40)])
def test_a_copy_goes_on_as_the_cache_would(dtype, window, kept, tmp_path):
    q, k, v = random_inputs(0, 500, 500, 9)
    k, options = with_offset(k, 10), {"window": window, "keep_first": kept}
    whole = KVCache(dtype=dtype).attend(q, k, v, mask=causal(**options), precision="highest")
    cache = KVCache(dtype=dtype, **options)
    for begin, end in [(0, 200), (200, 352), (352, 353), (288, 417), (384, 500)]:
        cache.save(tmp_path / "cache")
        cache = pickle.loads(pickle.dumps(KVCache.load(tmp_path / "cache")))
        cache.truncate(begin)
        new = np.s_[:, :, begin:end]
        assert_same_bits(cache.attend(q[new], k[new], v[new], precision="highest"), whole[new])


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("int4", 4)])
def test_scales_and_centres_take_at_most_six_tenths_of_a_bit(dtype, bits):
    _, k, v = random_inputs(0, 0, 4096, 64)
    cache = KVCache(dtype=dtype)
    cache.append(k, v)
    assert 0.5 < 8 * cache.nbytes / (k.size + v.size) - bits <= 0.6


@pytest.mark.parametrize("dtype", ["int8", "int4", "float16"])
def test_threads_that_split_a_long_cache_change_no_bit(dtype):
    inputs = random_inputs(0, 1, 5000, 32, group=4)
    results = []
    for threads in (1, 3):
        set_num_threads(threads)
        results.append(KVCache(dtype=dtype).attend(*inputs))
    assert_same_bits(*results)
