import numpy as np
import pytest
from support import TYPES, assert_matches_reference, assert_same_bits, random_inputs

from causal_attention import Mask, attention, merge, weights
from causal_attention._backends.reference import attention_steps, dropout_survivors

EYE = [[1, 0], [0, 1]]


def test_the_worked_example_from_nested_lists():
    share = 1 / (1 + np.exp(2**-0.5))
    for out in (attention(EYE, EYE, EYE), weights(EYE, EYE), attention_steps(EYE, EYE, EYE).output):
        assert out.dtype == np.float64
        np.testing.assert_allclose(out, [[1, 0], [share, 1 - share]], rtol=1e-15)
    assert attention(EYE, EYE, EYE, scale=1)[1].round(4).tolist() == [0.2689, 0.7311]


def test_leading_axes_are_optional():
    q, k, v = random_inputs(0, 5, 7, 4, 3, group=2)
    out, lse = attention(q, k, v, return_lse=True)
    for index in (0, (0, 0)):
        lower_out, lower_lse = attention(q[index], k[index], v[index], return_lse=True)
        assert_same_bits(lower_out, out[index])
        assert_same_bits(lower_lse, lse[index])


def test_integers_of_any_size_and_the_other_byte_order_are_read():
    expected = attention(EYE, EYE, EYE)
    for dtype in ("i1", "u8", "q", ">f8", ">i4"):
        eye = np.eye(2, dtype=dtype)
        assert_same_bits(attention(eye, eye, eye), expected)


@pytest.mark.parametrize("scale", [0, -2, np.float32(0.5), np.array(0.25), np.int64(1)])
def test_any_finite_scale(scale):
    q, k, v = random_inputs(0, 9, 9)
    result = attention(q, k, v, scale=scale, return_lse=True)
    assert_matches_reference(result, q, k, v, scale=float(scale))


def test_dropout_is_fresh_without_a_seed_and_fair_with_one():
    q, k, v = random_inputs(0, 30, 30)
    assert (attention(q, k, v, dropout=0.5) != attention(q, k, v, dropout=0.5)).any()
    kept = np.stack([dropout_survivors(0.3, seed, 2, 2, np.arange(256), 256) for seed in (0, 1)])
    assert kept.mean() == pytest.approx(0.7, abs=0.003)
    for axis in range(5):
        both = kept & np.roll(kept, 1, axis)
        assert both.mean() == pytest.approx(0.49, abs=0.004)


@pytest.mark.parametrize("dtype", TYPES)
def test_merged_parts_equal_the_whole(dtype):
    q, k, v = random_inputs(0, 20, 20, group=2, dtype=dtype)
    stop = np.arange(1, 21)
    parts = (
        attention(q, k, v, mask=Mask.from_bounds(begin, np.minimum(stop, end)), return_lse=True)
        for begin, end in ((0, 0), (0, 7), (7, 8), (8, 20))
    )
    assert_matches_reference(merge(parts), q, k, v)


def test_merging_only_empty_parts_gives_an_empty_part():
    empty = (np.zeros((2, 3)), np.full(2, -np.inf))
    out, lse = merge([empty, empty])
    assert_same_bits(out, empty[0])
    assert_same_bits(lse, empty[1])


def zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": zeros(8)}, ValueError, r"q has shape \(8,\)"),
        ({"k": zeros(4, 8)}, ValueError, "k must have q's 4 axes"),
        ({"k": zeros(1, 2, 4, 7)}, ValueError, "k has dim 7; expected q's dim, 8"),
        ({"v": zeros(1, 2, 3, 8)}, ValueError, "4 keys but v has 3 values"),
        ({"v": zeros(1, 1, 4, 8)}, ValueError, "v has 1 heads"),
        ({"v": zeros(1, 2, 4, 1025)}, ValueError, "v has dim 1025; expected 1 to 1024"),
        ({"q": zeros(1, 3, 4, 8)}, ValueError, "3 heads; expected a multiple of k's 2"),
        ({"q": zeros(2, 2, 4, 8)}, ValueError, "q's batch size, 2"),
        ({"k": zeros(1, 0, 4, 8), "v": zeros(1, 0, 4, 8)}, ValueError, "0 KV heads"),
        ({"k": zeros(1, 2, 4, 8, dtype=float)}, TypeError, "k is float64; expected q's type"),
        ({"v": zeros(1, 2, 4, 8, dtype=complex)}, TypeError, "v holds complex128"),
        ({"q": "text"}, TypeError, "q holds str"),
        ({"k": None}, TypeError, "k holds object"),
        ({"q": [[1, 2], [3]]}, ValueError, "q has rows of different lengths"),
        ({"v": np.ma.zeros((1, 2, 4, 8))}, TypeError, "v is a masked array"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"alibi": [1, 2, 3]}, ValueError, r"alibi has shape \(3,\)"),
        ({"sinks": [[1, 2]]}, ValueError, r"sinks has shape \(1, 2\)"),
        ({"bias": zeros(3, 4)}, ValueError, r"bias has shape \(3, 4\)"),
        ({"bias": zeros(4, 4, dtype=bool)}, TypeError, "bias holds bool"),
        ({"dropout": 1}, ValueError, "dropout is 1"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"seed": 2**64}, ValueError, "seed is"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, error, words):
    with pytest.raises(error, match=words):
        attention(**dict.fromkeys("qkv", zeros(1, 2, 4, 8)) | change)


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        ([], ValueError, "parts is empty"),
        (3, TypeError, "parts is a int"),
        ([zeros(2, 3)], TypeError, r"parts\[0\] is a ndarray"),
        ([(zeros(2, 3), zeros(3))], ValueError, r"parts\[0\] has shapes"),
        ([(zeros(2, 3), zeros(2)), (zeros(2, 4), zeros(2))], ValueError, r"parts\[1\] has shapes"),
    ],
)
def test_bad_parts_are_refused_by_name(parts, error, words):
    with pytest.raises(error, match=words):
        merge(parts)


def test_weights_past_the_limit_are_refused_before_allocating():
    with pytest.raises(ValueError, match="at most 268,435,456 elements"):
        weights(zeros(10**6, 1), zeros(10**6, 1))


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_merge_refuses_an_lse_that_has_lost_the_number_of_keys(huge):
    q, k, v = random_inputs(0, 4, 8)
    bias, every = np.zeros((4, 8), np.float32), Mask.from_bounds(0, 8)

    def parts():
        spans = Mask.from_bounds(0, 1), Mask.from_bounds(1, 8)
        return [attention(q, k, v, mask=x, bias=bias, return_lse=True) for x in spans]

    bias[2, 1:] = huge  # one part outweighs the other, whatever their sizes
    np.testing.assert_allclose(merge(parts())[0], attention(q, k, v, mask=every, bias=bias), 1e-4)
    bias[2] = huge
    with pytest.raises(ValueError, match=r"lost how many keys.*-inf"):
        merge(parts())
    jax = pytest.importorskip("jax")
    is_nan = np.isnan(jax.jit(merge)(parts())[0]).all(-1)
    assert is_nan.ravel().tolist() == [False, False, True, False]
