"""Masks that lower to tiles of bits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_reference, assert_same_bits, kernel_gradients, random_inputs

from causal_attention import KVCache, Mask, attention, causal, weights
from causal_attention._library import kernel
from causal_attention._plan import Options, Source, make_plan


def patchwork(seed, *shape):
    """Empty, full and ragged patches, whose edges need not be those of tiles."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([7, 50, 128]))
    share = rng.choice(
        [0, 0, 0.1, 0.9, 1], (*shape[:2], shape[2] // size + 1, shape[3] // size + 1)
    )
    return rng.random(shape) < share.repeat(size, 2).repeat(size, 3)[..., : shape[2], : shape[3]]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 2, 30, 129, 270]),
    st.sampled_from([1, 40, 128, 300, 900]),
    st.sampled_from([(1, 1), (2, 1), (1, 6), (2, 6)]),
    st.sampled_from([np.float32, np.float64]),
    st.booleans(),
)
def test_both_passes_give_the_bits_of_a_bias_that_hides(seed, queries, keys, lead, dtype, joined):
    q, k, v = random_inputs(seed, queries, keys, batch=2, heads=2, group=3, dtype=dtype)
    visible = patchwork(seed, *lead, queries, keys)
    mask = Mask.from_dense(visible)
    if joined:
        other, band = patchwork(seed + 1, 1, 1, queries, keys), causal(window=200, keep_first=3)
        mask = mask & band & Mask.from_dense(other)
        visible = visible & other & band.to_dense(queries, keys)
    # With zeros it would be lowered like a mask. The kernel reads a subnormal as zero.
    as_bias = {"mask": Mask.from_bounds(0, keys), "bias": np.where(visible, 1e-320, -np.inf)}
    result = attention(q, k, v, mask=mask, return_lse=True)
    assert_matches_reference(result, q, k, v, visible=visible)
    assert_same_bits(result[0], attention(q, k, v, **as_bias))
    assert_same_bits(weights(q, k, mask=mask), weights(q, k, **as_bias))
    expected = kernel_gradients(q, k, v, q, **as_bias)
    for found, wanted in zip(kernel_gradients(q, k, v, q, mask=mask), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 if dtype == np.float32 else 1e-12)


def test_a_hidden_nan_changes_no_bit():
    q, k, v = random_inputs(0, 200, 300, heads=2)
    visible = np.random.default_rng(0).random((200, 300)) < 0.5
    visible[:150, 130] = False
    mask = Mask.from_dense(visible)
    clean = attention(q, k, v, mask=mask), kernel_gradients(q, k, v, q, mask=mask)[0]
    k[:, :, 130] = v[:, :, 130] = np.nan
    spoilt = attention(q, k, v, mask=mask), kernel_gradients(q, k, v, q, mask=mask)[0]
    for found, expected in zip(spoilt, clean, strict=True):
        assert_same_bits(found[:, :, ~visible[:, 130]], expected[:, :, ~visible[:, 130]])
        assert np.isnan(found[:, :, visible[:, 130]]).all()


@pytest.mark.parametrize("window", [None, 150])
def test_decode_gives_the_bits_of_prefill_where_heads_differ(window):
    q, k, v = random_inputs(1, 400, 400, heads=4)
    visible = patchwork(3, 1, 4, 400, 400)
    whole = attention(q, k, v, mask=causal(window=window) & Mask.from_dense(visible))
    cache = KVCache(window=window)
    for first, end in ((0, 396), (396, 399), (399, 400)):
        mask = Mask.from_dense(visible[:, :, first:end, :end]) & causal()
        step = cache.attend(*(x[:, :, first:end] for x in (q, k, v)), mask=mask)
        assert_same_bits(step, whole[:, :, first:end])
    token_major = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v))
    last = attention(q[:, :, -1:], *token_major, mask=mask & causal(window=window))
    assert_same_bits(last, whole[:, :, -1:])


@pytest.mark.parametrize(
    "change",
    [
        lambda tiles, bits: (tiles + len(bits), bits),
        lambda tiles, bits: (-1 - tiles, bits),
        lambda tiles, bits: (tiles[..., :1].copy(), bits),
        lambda tiles, bits: (tiles.astype(np.uint8), bits),
        lambda tiles, bits: (tiles, bits[:, :5]),
        lambda tiles, bits: (tiles, None),
    ],
)
def test_the_library_checks_the_table(change):
    q, k, v = random_inputs(0, 200, 200)
    plan = make_plan(q, k, v, Options(Mask.from_dense(patchwork(0, 1, 1, 200, 200))))
    tiles, bits = change(*plan.bounds()[5:])
    bounds = plan.bounds()._replace(tiles=tiles, bits=bits)
    with pytest.raises(ValueError, match=r"^(tiles|bits) "):
        kernel.forward(plan, bounds, q, Source(k, v), (q.copy(), None, None), 1, None, None, 0)
