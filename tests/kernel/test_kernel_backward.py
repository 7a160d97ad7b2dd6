import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EDGES,
    assert_as_accurate,
    assert_same_bits,
    examples,
    kernel_gradients,
    narrow_products,
    random_bounds,
    random_inputs,
    seeds,
    types,
)

from causal_attention import bidirectional, causal
from causal_attention._backends.reference import attention_steps, dropout_survivors


def textbook_gradients(q, k, v, grad_out, grad_lse, gain, dtype, softcap, **options):
    def rounded(x):
        return x.astype(dtype).astype(np.result_type(dtype, np.float32))

    steps = attention_steps(q, k, v, dtype=dtype, softcap=softcap, **options)
    q, k, v, grad_out, gain = map(rounded, (q, k, v, grad_out, gain))
    grad_weights = rounded(grad_out @ v.swapaxes(-1, -2) * gain)
    delta = (grad_weights * steps.weights).sum(-1, keepdims=True) - grad_lse[..., None]
    grad_scores = rounded(steps.weights * (grad_weights - delta))
    if softcap:
        grad_scores = rounded(grad_scores * (1 - (steps.scores / softcap) ** 2))
    grad_scores = rounded(grad_scores * q.shape[-1] ** -0.5)
    grad_k, grad_v = (
        grad_scores.swapaxes(-1, -2) @ q,
        rounded(steps.weights * gain).swapaxes(-1, -2) @ grad_out,
    )
    return rounded(grad_scores @ k), *(rounded(x.sum(1, keepdims=True)) for x in (grad_k, grad_v))


@settings(max_examples=examples(120))
@given(seeds, st.sampled_from(EDGES[:15]), st.sampled_from(EDGES[:18]),
       st.sampled_from([(3, 5), (16, 16), (64, 80)]), st.sampled_from([1, 3]), types,
       st.sampled_from([None, 2.0]), st.sampled_from([0.0, 0.25]), st.integers(1, 3))  # fmt: skip
def test_gradients_match_the_textbook(
    seed, queries, keys, dims, group, dtype, softcap, dropout, threads
):
    q, k, v = random_inputs(seed, queries, keys, *dims, batch=2, group=group, dtype=dtype)
    mask, visible = random_bounds(seed, 2, queries, keys)
    rng = np.random.default_rng(seed + 1)
    grad_out = rng.standard_normal((*q.shape[:3], dims[1])).astype(dtype)
    grad_lse = rng.standard_normal(q.shape[:3]).astype(np.result_type(dtype, np.float32))
    positions = np.arange(keys - queries, keys)
    gain = dropout_survivors(dropout, seed, 2, group, positions, keys) / (1 - dropout)

    options = {"mask": mask, "softcap": softcap, "dropout": dropout, "seed": seed}
    ours = kernel_gradients(q, k, v, grad_out, grad_lse, threads, **options)
    exact, textbook = (
        textbook_gradients(q, k, v, grad_out, grad_lse, gain, t, softcap, visible=visible)
        for t in (np.float64, dtype)
    )
    for triple in zip(ours, exact, textbook, strict=True):
        assert_as_accurate(*triple, dtype, factor=3)


def scaled_channel(index, factor):
    def change(arrays):
        arrays[index][..., 3] *= factor

    return change


def large_v_meets_no_gradient(arrays):
    arrays[2][..., 3] *= 300
    arrays[3][..., 3] = 0


def fix_scores(arrays, keys, score):
    q, k = arrays[:2]
    q[..., 0], k[..., 0], k[:, :, keys] = 4, 0, 0
    k[:, :, keys, 0] = score * q.shape[3] ** 0.5 / 4


def a_sink_has_a_small_value(arrays):
    fix_scores(arrays, 0, 12)
    arrays[2] += arrays[2][:, :, 1:2].copy()
    arrays[2][:, :, 0] *= 0.01


def large_values_have_no_weight(arrays):
    fix_scores(arrays, slice(20), -20)
    arrays[2][:, :, :20] *= 3000
    arrays[3] /= 8  # or the textbook overflows in float16


def offset_keys_and_uneven_rows(arrays):
    arrays[1] += 5
    arrays[3] *= np.geomspace(1e-3, 10, 300)[::-1, None]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        *(scaled_channel(*x) for x in [(0, 1), (0, 10), (1, 10), (2, 100), (3, 100)]),
        large_v_meets_no_gradient,
        a_sink_has_a_small_value,
        large_values_have_no_weight,
        offset_keys_and_uneven_rows,
    ],
)
def test_16_bit_gradients_keep_the_rule_on_any_threads(change, dtype):
    arrays = random_inputs(0, 300, 420, 40, 64, group=2)
    arrays.append(random_inputs(1, 300, 1, 64, group=2)[0])
    change(arrays)
    arrays, zeros = [x.astype(dtype) for x in arrays], np.zeros((1, 2, 300), np.float32)
    with narrow_products():
        ours, again = (kernel_gradients(*arrays, threads=n) for n in (1, 3))
    wide = kernel_gradients(*arrays, precision="highest")
    exact, textbook = (
        textbook_gradients(*arrays, zeros, np.ones(1), t, None) for t in (np.float64, dtype)
    )
    for found, same, other, *references in zip(ours, again, wide, exact, textbook, strict=True):
        assert_as_accurate(found, *references, dtype, factor=3)
        assert_same_bits(found, same)
        assert (found != other).any()


@pytest.mark.parametrize("spoilt", range(3))
def test_a_later_nan_changes_no_bit_of_a_16_bit_gradient(spoilt):
    arrays = random_inputs(0, 400, 400, 32, dtype=np.float16)
    grad_out = arrays[0][:, :, ::-1].copy()
    with narrow_products():
        clean = kernel_gradients(*arrays, grad_out)[0]
        arrays[spoilt][:, :, 300] = np.nan
        assert_same_bits(kernel_gradients(*arrays, grad_out)[0][:, :, :300], clean[:, :, :300])


@pytest.mark.parametrize("padding", [np.s_[:70], np.s_[100:], np.s_[3::7]])
def test_padding_that_holds_nan_gets_zero_gradient_and_spoils_no_other(padding):
    q, k, v = random_inputs(0, 150, 150, 16, group=2)
    valid = np.ones(150, bool)
    valid[padding] = False
    grad_out = np.where(valid[:, None], q, np.float32(0))
    clean = kernel_gradients(q, k, v, grad_out, mask=causal(valid=valid))
    for x in (q, k, v):
        x[:, :, padding] = np.nan
    poisoned = kernel_gradients(q, k, v, grad_out, mask=causal(valid=valid))
    for ours, expected in zip(poisoned, clean, strict=True):
        assert_same_bits(ours, expected)
        assert not ours[:, :, padding].any()


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_empty_sequences_have_zero_gradients(queries, keys):
    q, k, v = random_inputs(0, queries, keys, batch=2, heads=2)
    assert not any(gradient.any() for gradient in kernel_gradients(q, k, v, q))


@pytest.mark.parametrize(
    "shape", [(2, 6, 70, 150), (1, 6, 70, 150), (2, 1, 70, 150), (6, 1, 150), (70, 1)]
)
def test_the_gradient_of_a_bias_is_summed_alike_on_any_threads(shape):
    q, k, v = random_inputs(0, 70, 150, batch=2, heads=2, group=3)
    bias = np.random.default_rng(1).standard_normal(shape).astype(np.float32)
    weights = attention_steps(q, k, v, bias=bias).weights
    shares = weights * (q @ v.repeat(3, 1).swapaxes(-1, -2))
    exact = shares - weights * shares.sum(-1, keepdims=True)
    first, *others = (
        kernel_gradients(q, k, v, q, threads=n, learns_bias=True, bias=bias)[3] for n in (1, 2, 5)
    )
    axes = tuple(axis for axis, length in enumerate(first.shape) if length == 1)
    np.testing.assert_allclose(first, exact.sum(axes, keepdims=True), atol=2e-5)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (1, 1, 1, 1), (2, 1, 512, 1), (1, 4, 1, 512)])
def test_a_broadcast_bias_gets_every_share_of_its_gradient(shape):
    q, k, v = random_inputs(0, 512, 512, 32, batch=2, heads=4)
    options = {"mask": bidirectional(), "bias": np.ones(shape, np.float32), "learns_bias": True}
    ones = np.ones(q.shape[:3], np.float32)
    found = [kernel_gradients(q, k, v, 0 * q, ones, n, **options)[3] for n in (1, 2, 5)]
    np.testing.assert_allclose(found[0].sum(3), ones.size / np.prod(shape[:3]), rtol=1e-5)
    assert_same_bits(found[1], found[0])
    assert_same_bits(found[2], found[0])
