"""The C library, called as a C program would call it."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from c_library import (
    ALL,
    INVALID,
    OK,
    Array,
    Gradients,
    Threads,
    backward,
    call_for,
    describe,
    forward,
    library,
    message,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_matches_reference,
    assert_same_bits,
    examples,
    kernel_gradients,
    random_inputs,
)

import causal_attention as ca
from causal_attention import Mask, attention, bidirectional, causal

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]


def integers(*values):
    return np.array(values, np.int32)


def hiding(visible, dtype=np.float32):
    return np.where(visible, 0, -np.inf).astype(dtype)


def test_the_version_is_the_packages():
    assert library.ca_version().decode() == ca.__version__


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_ask_for_plain_causal_attention(dtype):
    q, k, v = random_inputs(0, 50, 70, heads=2, group=3, dtype=dtype)
    assert_same_bits(forward(q, k, v, precision=1), attention(q, k, v, precision="highest"))


@pytest.mark.parametrize(
    ("fields", "sees"),
    [
        ({"ahead": ALL}, lambda i, j: j >= 0 * i),
        ({"shift": -60}, lambda i, j: j <= i),
        ({"window": 7}, lambda i, j: (i + 53 < j) & (j <= i + 60)),
        ({"window": ALL, "keep_first": ALL}, lambda i, j: j <= i + 60),
        ({"window": 7, "ahead": 2}, lambda i, j: (i + 53 < j) & (j <= i + 62)),
        ({"window": 7, "keep_first": 3}, lambda i, j: ((i + 53 < j) | (j < 3)) & (j <= i + 60)),
        ({"start": np.arange(140)[None] // 2}, lambda i, j: (i // 2 <= j) & (j <= i + 60)),
        ({"stop": np.arange(140, dtype=np.int32)[None] * 3 - 9}, lambda i, j: j < 3 * i - 9),
    ],
)
def test_each_field_of_the_mask_means_what_the_header_says(fields, sees):
    q, k, v = random_inputs(0, 140, 200, batch=2)
    visible, lse = sees(*np.ogrid[:140, :200]), np.empty(q.shape[:3], np.float32)
    assert_matches_reference((forward(q, k, v, lse=lse, **fields), lse), q, k, v, visible=visible)


def test_the_score_options_and_their_gradients():
    q, k, v = random_inputs(0, 150, 150, batch=2, heads=2, group=2, dtype=np.float64)
    rng = np.random.default_rng(0)
    options = {"softcap": 3.0, "alibi": rng.random((1, 4)), "bias": rng.random((1, 4, 150, 150))}
    options["sinks"] = rng.random(4)
    fields = {"scale": ctypes.pointer(ctypes.c_double(0.5)), **options}
    assert_same_bits(forward(q, k, v, **fields), attention(q, k, v, scale=0.5, **options))
    *found, grad_sinks = backward(q, k, v, q, learns=("bias", "sinks"), **fields)
    expected = kernel_gradients(q, k, v, q, learns_bias=True, scale=0.5, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours, theirs)
    moved = [forward(q, k, v, **fields | {"sinks": options["sinks"] + x}) for x in (1e-5, -1e-5)]
    slopes = ((moved[0] - moved[1]) * q).sum((0, 2, 3)) / 2e-5
    np.testing.assert_allclose(grad_sinks, slopes, rtol=1e-6)


def test_gradients_may_be_token_major():
    q, k, v = random_inputs(0, 150, 150, heads=3)
    call = call_for(q, k, v, stats=np.empty((1, 3, 150, 2), np.float32))
    found = {x: np.full((1, 150, 3, 8), np.nan, np.float32).swapaxes(1, 2) for x in "qkv"}
    assert library.ca_forward(call, None) == OK
    assert library.ca_backward(call, Gradients(out=q, **found), None) == OK
    for ours, theirs in zip(found.values(), kernel_gradients(q, k, v, q), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_paged", [False, True])
def test_sequences_of_unequal_length_are_as_if_alone(is_packed, is_paged):
    keys, queries = [200, 3, 37], [30, 0, 5] if is_packed else [3, 3, 3]
    q, k, v = random_inputs(0, 30, 208, batch=3, heads=2, group=2)
    slopes = np.float32([[0.1, 0.2, 0.3, 0.4]])
    alone = [
        attention(q[[s], :, :n], k[[s], :, :m], v[[s], :, :m], mask=causal(window=50), alibi=slopes)
        for s, (n, m) in enumerate(zip(queries, keys, strict=True))
    ]
    own = [q[[s], :, :n] for s, n in enumerate(queries)]
    fields = {"key_counts": integers(*keys), "window": 50, "alibi": slopes}
    for s, count in enumerate(keys):
        k[s, :, count:] = v[s, :, count:] = np.nan
    if is_packed:
        fields["query_starts"] = integers(0, *np.cumsum(queries))
    if is_paged:  # in reverse order
        k, v = (
            x.reshape(3, 2, 13, 16, 8).swapaxes(1, 2).reshape(39, 2, 16, 8)[::-1] for x in (k, v)
        )
        fields |= {"pages": np.arange(39)[::-1], "page_starts": integers(0, 13, 26, 39)}
    axis = 2 if is_packed else 0
    assert_same_bits(
        forward(np.concatenate(own, axis), k, v, **fields), np.concatenate(alone, axis)
    )


@settings(derandomize=True, deadline=None, max_examples=examples(60))
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 5, 129, 260]),
    st.sampled_from([1, 100, 128, 1100]),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from([bool, *FLOATS]),
    st.sampled_from(["mask", "lowered", "bias", "both"]),
    st.sampled_from([0, 3]),
)
def test_a_dense_mask_in_any_form(seed, queries, keys, has_axes, dtype, form, kept):
    q, k, v = random_inputs(seed, queries, keys, batch=2, heads=1, group=2)
    rng, whole = np.random.default_rng(seed), (2, 2, queries, keys)
    shape = np.where(has_axes, whole, 1)
    start, stop = np.sort(rng.integers(0, shape[3] + 1, (2, *shape[:3], 1)), axis=0)
    visible = (start <= np.arange(shape[3])) & (np.arange(shape[3]) < stop)
    visible &= rng.random(shape) < rng.choice([0.5, 1])
    dense = visible if dtype is bool else hiding(visible, dtype)
    fields, lowered = {"mask": dense}, Array()
    if form == "lowered":
        spread = np.broadcast_to(dense, (*shape[:3], keys))
        assert library.ca_lower_mask(describe(spread), lowered, None) == OK
        fields = {"mask": lowered}
    elif form == "bias":
        fields = {"bias": hiding(visible, np.float16 if dtype is bool else dtype)}
    elif form == "both":
        other = rng.random((queries, keys)) < 0.9
        fields["bias"], visible = hiding(other)[None, None], visible & other
    lse = np.empty(q.shape[:3], np.float32)
    found = forward(q, k, v, lse=lse, window=90, keep_first=kept, **fields)
    library.ca_free_mask(lowered)
    visible = visible & causal(window=90, keep_first=kept).to_dense(queries, keys)
    assert_matches_reference((found, lse), q, k, v, visible=visible)
    assert_same_bits(
        found, attention(q, k, v, mask=Mask.from_dense(np.broadcast_to(visible, whole)))
    )


@pytest.mark.parametrize("where", [(0, 0), (299, 299), (140, 7)])
@pytest.mark.parametrize("value", [-1e30, 1e-3, np.inf, np.nan])
def test_one_number_makes_a_bias_more_than_a_mask(where, value):
    q, k, v = random_inputs(0, 300, 300)
    bias = hiding(np.tri(300))
    bias[where] = value
    found = attention(q, k, v, mask=bidirectional(), bias=bias)
    bias[bias == 0] = 1e-45  # a subnormal, which the kernel reads as zero, but the lowering not
    np.testing.assert_array_equal(found, attention(q, k, v, mask=bidirectional(), bias=bias))
    assert library.ca_forward(call_for(q, k, v, mask=bias[None, None]), None) == INVALID
    assert "given as the bias" in message()


def test_a_bias_of_zeros_gets_its_gradient():
    q, k, v = random_inputs(0, 20, 20)
    found = backward(q, k, v, q, learns=["bias"], bias=np.zeros((1, 1, 20, 20), np.float32))[3]
    assert np.count_nonzero(found[0, 0, 1:]) == 20 * 21 // 2 - 1


Q, K, V = random_inputs(0, 4, 6, group=2)


def changed(array, **fields):
    described = describe(array)
    for name, value in fields.items():
        setattr(described, name, value)
    return described


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"size": 0}, "the call has a wrong size field"),
        ({"out": Array()}, "out is missing"),
        ({"out": Q}, "out lies on q, k or v"),
        ({"out": Q.astype(np.float16)}, "out has type float16; expected float32"),
        ({"out": Q[:, :, :3].copy()}, "out has shape (1, 2, 3, 8); expected (1, 2, 4, 8)"),
        ({"out": changed(Q.copy(), strides=(0, 0, 32, 4))}, "out has a stride of 0"),
        ({"sinks": changed(Q, type=0)}, "sinks has no type"),
        ({"sinks": changed(Q, type=99)}, "sinks has an unknown type"),
        ({"bias": changed(Q, data=None)}, "bias has NULL for its data"),
        ({"bias": changed(Q, shape=(1, 1, -4, 6))}, "bias has a negative length"),
        ({"bias": changed(Q, shape=(2**62,) * 4)}, "bias is larger than any memory"),
        ({"bias": Q}, "bias has shape (1, 2, 4, 8); expected (1, 2 or 1, 4 or 1, 6 or 1)"),
        ({"mask": integers(1)}, "mask has type int32; expected bool or a floating type"),
        ({"window": -1}, "window is -1; expected 0 to"),
        ({"shift": -(2**63)}, "shift is"),
        ({"window": 2, "start": integers(0, 0, 0, 0)[None]}, "window and start are both given"),
        ({"softcap": np.nan}, "softcap is negative or not finite"),
        ({"scale": ctypes.pointer(ctypes.c_double(np.inf))}, "scale is not finite"),
        ({"precision": 9}, "precision is 9"),
        ({"key_counts": integers(7)}, "key_counts holds 7; expected 0 to 6"),
        ({"query_starts": integers(0, 3)}, "query_starts does not rise from 0 to 4"),
        ({"pages": integers(1)}, "pages holds 1; expected 0 to 0"),
        ({"pages": integers(0), "page_starts": integers(0, 1)}, "key_counts is missing"),
        (
            {"pages": integers(0), "page_starts": integers(0, 1), "key_counts": integers(7)},
            "sequence 0 has 1 pages; expected enough for its 7 keys",
        ),
    ],
)
def test_a_bad_call_is_refused_in_usable_words(fields, expected):
    assert library.ca_forward(call_for(Q, K, V, **fields), None) == INVALID
    assert message().startswith(expected)


def test_values_of_no_width_take_no_gradient():
    with pytest.raises(AssertionError, match="v has dim 0; ca_backward expects"):
        backward(Q, K, V[..., :0], Q[..., :0])


def test_null_pointers_and_bad_threads_are_refused():
    call = call_for(Q, K, V)
    assert library.ca_forward(None, None) == INVALID
    assert library.ca_backward(call, None, None) == INVALID
    assert library.ca_lower_mask(None, Array(), None) == INVALID
    assert library.ca_lower_mask(describe(Q > 0), None, None) == INVALID
    library.ca_free_mask(None)
    for threads in (Threads(count=-1), Threads(count=1025), Threads(size=8)):
        assert library.ca_forward(call, threads) == INVALID
    assert np.isnan(call.given["out"]).all()


def test_a_struct_of_a_later_release_is_taken_while_its_new_fields_are_zero():
    call = call_for(Q, K, V)
    ctypes.resize(call, ctypes.sizeof(call) + 8)
    ctypes.memset(ctypes.addressof(call) + call.size, 0, 8)
    call.size += 8
    assert library.ca_forward(call, None) == OK
    ctypes.memset(ctypes.addressof(call) + call.size - 1, 1, 1)
    assert library.ca_forward(call, None) == INVALID
    assert "later release" in message()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from casting what was drawn
@settings(derandomize=True, deadline=None, max_examples=examples(300))
@given(st.data())
def test_no_lengths_types_or_numbers_crash_it(data):
    """Every array lies within its memory. All else is drawn to be nearly right."""
    extremes = st.sampled_from([0, 0, 0, 1, 2, 5, -1, 2**31, 2**61, ALL, -ALL - 1])

    def array(shape, dtype, values=(0, 1)):
        shape = [data.draw(st.sampled_from([n] * 40 + [0, 1, n + 1])) for n in shape]
        dtype = data.draw(st.sampled_from([dtype] * 40 + [np.float16, np.int32, bool]))
        return np.resize(np.array(values).astype(dtype), shape)

    def counts(shape):
        return array(shape, np.int64, data.draw(st.lists(extremes, min_size=1, max_size=4)))

    makers = {
        **dict.fromkeys(("shift", "ahead", "window", "keep_first"), lambda: data.draw(extremes)),
        **dict.fromkeys(("start", "stop"), lambda: counts((1, 2))),
        **dict.fromkeys(("key_counts", "pages"), lambda: counts((1,))),
        "query_starts": lambda: array((2,), np.int32, (0, 2)),
        "page_starts": lambda: array((2,), np.int32),
        "mask": lambda: array((1, 2, 2, 5), bool),
        "bias": lambda: array((1, 1, 2, 5), np.float32, (0, -1)),
        "alibi": lambda: array((1, 2), np.float32),
    }
    chosen = data.draw(st.lists(st.sampled_from(list(makers)), max_size=4, unique=True))
    inputs = (array((1, *shape), np.float32) for shape in ((2, 2, 3), (1, 5, 3), (1, 5, 3)))
    call = call_for(*inputs, **{name: makers[name]() for name in chosen})
    status = library.ca_forward(call, None)
    assert status in (OK, INVALID)
    assert status == INVALID or not np.isnan(call.given["out"]).any()
