"""What must change no bit: threads, batch, chunking, and anything that is hidden."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EDGES,
    assert_same_bits,
    examples,
    kernel_gradients,
    random_bounds,
    random_inputs,
    seeds,
    types,
)

from causal_attention import KVCache, PagedKVCache, attention, causal, set_num_threads, weights

score_options = st.fixed_dictionaries(
    {}, optional={"softcap": st.just(3.0), "alibi": st.just(0.01), "sinks": st.just(0.5)}
)
windows = st.one_of(
    st.just({}),
    st.fixed_dictionaries(
        {"window": st.sampled_from([1, 5, 64, 100, 800]), "keep_first": st.sampled_from([0, 4, 70])}
    ),
)


def per_head(options, heads):
    return {name: x if name == "softcap" else np.full(heads, x) for name, x in options.items()}


def chunks(seed, tokens):
    """Mostly a few tokens at a time, with the odd long stretch."""
    rng, begin = np.random.default_rng(seed), 0
    while begin < tokens:
        end = min(tokens, begin + int(rng.choice([1, 1, 1, 2, 3, 7, 20, 64, 300])))
        yield np.s_[..., begin:end, :], end
        begin = end


@settings(max_examples=examples(40))
@given(seeds, st.sampled_from(EDGES[8:]), st.sampled_from([5, 16]), st.sampled_from([1, 3]), types,
       windows, score_options, st.integers(1, 4))  # fmt: skip
def test_chunks_and_caches_give_the_bits_of_the_whole_prompt(
    seed, tokens, dim, group, dtype, window, options, threads
):
    q, k, v = random_inputs(seed, tokens, tokens, dim, batch=2, group=group, dtype=dtype)
    options, mask = per_head(options, group) | {"return_lse": True}, causal(**window)
    set_num_threads(1)
    whole, whole_lse = attention(q, k, v, mask=mask, **options)

    set_num_threads(threads)
    cache, paged = KVCache(**window), PagedKVCache(2 * tokens + 64)
    sequences = [paged.add(), paged.add()]
    for new, end in chunks(seed, tokens):
        for out, lse in (
            attention(q[new], k[:, :, :end], v[:, :, :end], mask=mask, **options),
            cache.attend(q[new], k[new], v[new], **options),
            paged.attend(q[new], k[new], v[new], sequences, mask=mask, **options),
        ):
            assert_same_bits(out, whole[new])
            assert_same_bits(lse, whole_lse[..., new[1]])
    assert_same_bits(attention(q[1], k[1], v[1], mask=mask, **options)[0], whole[1])


@pytest.mark.parametrize("queries", [1, 5, 60])
@pytest.mark.parametrize("window", [{}, {"window": 2000, "keep_first": 3}, {"offset": -100}])
def test_threads_that_split_the_keys_change_no_bit(queries, window):
    q, k, v = random_inputs(0, queries, 5000, 64, group=2)
    results = []
    for threads in (1, 2, 5):
        set_num_threads(threads)
        results.append(attention(q, k, v, mask=causal(**window), sinks=[0.0, 1.0]))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("window", [None, 70])
def test_gradients_have_the_same_bits_on_every_run_and_thread_count(heads, window):
    q, k, v = random_inputs(0, 500, 500, 16, heads=heads, group=2)
    first, *others = (
        kernel_gradients(q, k, v, q, threads=n, mask=causal(window=window)) for n in (1, 2, 5, 5)
    )
    for other in others:
        for ours, expected in zip(other, first, strict=True):
            assert_same_bits(ours, expected)


@settings(max_examples=examples(80))
@given(seeds, st.sampled_from(EDGES[:12]), st.sampled_from(EDGES), types,
       st.sampled_from([np.nan, np.inf, -np.inf]), st.booleans())  # fmt: skip
def test_what_a_query_cannot_see_changes_no_bit(seed, queries, keys, dtype, poison, as_bias):
    q, k, v = random_inputs(seed, queries, keys, 16, group=2, dtype=dtype)
    mask, visible = random_bounds(seed, 1, queries, keys)
    options = {"mask": mask}
    if as_bias:
        options = {"mask": causal(offset=keys), "bias": np.where(visible, 0, -np.inf)}
    row = seed % queries
    hidden = ~visible[:, :, row, :, None]
    bad_k, bad_v = (np.where(hidden, dtype(poison), x) for x in (k, v))

    def results(k, v):
        grad_q = kernel_gradients(q, k, v, q, **options)[0]
        return *attention(q, k, v, return_lse=True, **options), weights(q, k, **options), grad_q

    for poisoned in (results(bad_k, bad_v), results(k, bad_v)):
        for ours, clean in zip(poisoned, results(k, v), strict=True):
            assert_same_bits(ours[:, :, row], clean[:, :, row])


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("spoiled", [1, 2])
def test_a_visible_nan_shows_even_under_a_vanishing_weight(queries, spoiled):
    inputs = random_inputs(0, queries, 100)
    inputs[spoiled][:, :, 0] = np.nan
    bias = np.r_[-1e4, np.zeros(99)]
    assert np.isnan(attention(*inputs, bias=bias)).all()
