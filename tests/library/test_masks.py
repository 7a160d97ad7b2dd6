import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_reference, random_inputs, seeds

from causal_attention import Mask, attention, bidirectional, causal
from causal_attention._backends.reference import attention_steps
from causal_attention._masks import dense_in_graph, lower


def sees(b, i, j, queries, keys, options):
    """The design's words for one pair, with no arrays and nothing shared with the product."""

    def for_row(name, default, rank):
        value = options.get(name, default)
        return value[b] if np.ndim(value) > rank else value

    p = i + for_row("offset", keys - queries, 0)
    valid, documents = list(for_row("valid", [True] * keys, 1)), for_row("documents", None, 1)
    if not valid[j]:
        return False
    if documents is not None and len(set(documents[j : max(p + 1, 0)])) != 1:
        return False
    own = [x for x in range(j + 1) if documents is None or len(set(documents[x : j + 1])) == 1]
    first = next(x for x in own if valid[x])
    if j - first < for_row("prefix", 0, 0):
        return True
    is_kept = j - first < options.get("keep_first", 0)
    if j > p or (j <= p - options.get("window", np.inf) and not is_kept):
        return False
    chunk = options.get("chunk")
    return chunk is None or (j - first) // chunk == (p - first) // chunk


@st.composite
def patterns(draw, most):
    queries, keys = draw(st.integers(0, most)), draw(st.integers(0, most))
    rng = np.random.default_rng(draw(seeds))
    size = st.integers(1, most + 2)

    def per_row(numbers):
        return st.one_of(numbers, st.lists(numbers, min_size=2, max_size=2))

    def per_key(make):
        return st.sampled_from([(keys,), (2, keys)]).map(make)

    optional = {"window": size, "valid": per_key(lambda shape: rng.random(shape) < 0.7)}
    if draw(st.booleans()):
        optional |= {"keep_first": size, "prefix": per_row(st.integers(0, most + 2))}
        optional["offset"] = per_row(st.integers(-most, most))
    else:
        optional["documents"] = per_key(lambda shape: (rng.random(shape) < 0.2).cumsum(-1) % 2)
        optional[draw(st.sampled_from(["chunk", "keep_first"]))] = size
        optional["offset"] = per_row(st.integers(-most, keys - queries))
    return queries, keys, draw(st.fixed_dictionaries({}, optional=optional))


def by_predicate(queries, keys, options):
    pairs = [sees(*pair, queries, keys, options) for pair in np.ndindex(2, queries, keys)]
    return np.array(pairs, bool).reshape(2, queries, keys)


@settings(max_examples=600)
@given(patterns(9))
def test_every_combination_follows_its_definition(pattern):
    queries, keys, options = pattern
    dense = causal(**options).to_dense(queries, keys)
    assert dense.dtype == bool
    np.testing.assert_array_equal(
        np.broadcast_to(dense, (2, queries, keys)), by_predicate(*pattern)
    )


@settings(max_examples=200)
@given(patterns(9))
def test_the_graph_for_onnx_follows_the_same_definition(pattern):
    torch = pytest.importorskip("torch")
    queries, keys, options = pattern
    if keys:
        q, k = torch.empty(2, 1, queries, 1), torch.empty(2, 1, keys, 1)
        visible = dense_in_graph(causal(**options), q, k)[0][:, 0].expand(2, queries, keys)
        np.testing.assert_array_equal(visible, by_predicate(*pattern))


@pytest.mark.parametrize(
    "options",
    [{"window": 6, "keep_first": 4}, {"chunk": 7}, {"prefix": 5}, {"prefix": 9, "window": 3}],
    ids=str,
)
def test_a_padded_row_or_packed_document_gives_what_it_gives_alone(options):
    q, k, v = random_inputs(0, 400, 400, dtype=float)
    key = np.arange(400)
    layouts = [({"valid": key >= 130}, [slice(130, 400)])]
    if "prefix" not in options:
        packed = {"documents": key >= 150, "valid": key % 150 >= 8 * (key < 300)}
        layouts.append((packed, [slice(8, 150), slice(158, 400)]))
    for layout, spans in layouts:
        out = attention(q, k, v, mask=causal(**options, **layout))
        for span in spans:
            alone = attention(*(x[:, :, span] for x in (q, k, v)), mask=causal(**options))
            np.testing.assert_allclose(out[:, :, span], alone, atol=1e-12)


def test_kept_keys_among_documents_need_no_tiles():
    tokens, documents = 2**16, np.arange(2**16) // 5000
    for mask in (
        causal(window=512, keep_first=4) & causal(documents=documents),
        causal(window=512, keep_first=4) & causal(window=300, keep_first=9),
        causal(window=512, keep_first=4, documents=documents),
    ):
        assert lower(mask, tokens, tokens).tiles is None


@settings(max_examples=150)
@given(patterns(200))
def test_the_kernel_sees_what_to_dense_shows(pattern):
    queries, keys, options = pattern
    q, k, v = random_inputs(0, queries, keys, batch=2, group=2)
    mask = causal(**options)
    result = attention(q, k, v, mask=mask, return_lse=True)
    assert_matches_reference(result, q, k, v, visible=mask.to_dense(queries, keys)[:, None])


def test_from_bounds_gives_full_attention_and_expiring_keys():
    assert Mask.from_bounds(0, 3).to_dense(2, 3).tolist() == [[[True] * 3] * 2]
    mask = Mask.from_bounds([0, 0, 1], [3, 3, 3], expiry=[9, 0, 1])
    assert mask.to_dense(3, 3).astype(int).tolist() == [[[1, 0, 1], [1, 0, 0], [0, 0, 0]]]


def test_a_mask_is_unaffected_by_its_arrays_and_its_earlier_uses():
    valid = np.array([True, False, True])
    mask = causal(valid=valid)
    valid[:] = True
    mask.to_dense(3, 3)[:] = True
    assert mask.to_dense(1, 3).tolist() == [[[True, False, True]]]
    with pytest.raises(AttributeError):
        mask.window = 2


def test_a_mask_can_be_copied_and_sent_to_a_worker():
    mask = causal(window=2, documents=[2**40, 2**41, 2**41])
    for clone in (copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert clone.to_dense(3, 3).astype(int).tolist() == [[[1, 0, 0], [0, 1, 0], [0, 1, 1]]]


def test_repr_names_what_was_given():
    assert repr(causal()) == "causal()"
    assert repr(causal(window=4, offset=[0, 1])) == "causal(window=4, offset=[0, 1])"
    mask = causal(documents=[5, 5, 7], valid=[[0, 1, 1]])
    assert repr(mask) == "causal(documents=<3, 2 runs>, valid=<1 x 3, 1 padded>)"
    assert repr(Mask.from_bounds(0, np.arange(99))) == "Mask.from_bounds(start=0, stop=<99, 0..98>)"


def test_a_million_tokens_in_a_window_take_linear_memory():
    tokens = 10**6
    zeros, v = np.zeros((tokens, 1), np.float32), np.arange(tokens, dtype=np.float32)[:, None]
    tracemalloc.start()
    out = attention(zeros, zeros, v, mask=causal(window=2, prefix=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out[-1, 0] == pytest.approx((2 * tokens - 3) / 3)
    assert peak < 100 * tokens


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: causal(window=0), ValueError, "window is 0; expected at least 1"),
        (lambda: causal(window=2.5), TypeError, "window is 2.5"),
        (lambda: causal(window=True), TypeError, "window is True"),
        (lambda: causal(chunk=-1), ValueError, "chunk is -1"),
        (lambda: causal(keep_first=-1), ValueError, "keep_first is -1"),
        (lambda: causal(prefix=[1, -2]), ValueError, "prefix holds -2"),
        (lambda: causal(offset=0.5), TypeError, "offset holds float64"),
        (lambda: causal(offset=2**70), ValueError, "offset"),
        (lambda: causal(offset=[[1]]), ValueError, r"offset has shape \(1, 1\)"),
        (lambda: causal(offset=[0, 0, 0]), ValueError, "offset has 3 batch rows; expected q's 2"),
        (lambda: causal(documents=[0, 1]), ValueError, "documents has length 2; expected 4"),
        (lambda: causal(documents=[[0], [0, 1]]), ValueError, "documents has rows of different"),
        (lambda: causal(documents=[0] * 4, offset=1), ValueError, "offset puts a query"),
        (lambda: causal(valid=[0.0] * 4), TypeError, "valid holds float64"),
        (lambda: causal(valid=[3, 4, 1, 1]), ValueError, "valid holds integers other"),
        (lambda: causal(valid=[[True]] * 2, offset=[0] * 3), ValueError, "valid has 2 batch rows"),
        (lambda: causal(prefix=1, documents=[0] * 4), ValueError, "prefix with documents"),
        (lambda: causal(prefix=1, chunk=2), ValueError, "prefix with chunk"),
        (lambda: causal(keep_first=1, chunk=2), ValueError, "keep_first with chunk"),
        (lambda: Mask.from_bounds(-1, 2), ValueError, "start holds -1"),
        (lambda: Mask.from_bounds(0, [1, 2, 3, 5]), ValueError, "stop reaches 5"),
        (lambda: Mask.from_bounds(0, [1, 2]), ValueError, "stop has length 2; expected 4"),
        (lambda: Mask.from_bounds(0, None), TypeError, "stop is None"),
        (lambda: Mask.from_bounds(0, 4, [1, -1, 1, 1]), ValueError, "expiry holds -1"),
        (lambda: Mask.from_bounds(0, 4, [1.5] * 4), TypeError, "expiry holds float64"),
        (lambda: Mask.from_bounds(0, 4, [1]), ValueError, "expiry has length 1"),
        (lambda: np.ones((4, 4), bool), TypeError, "mask is a ndarray.*bias"),
        (lambda: lambda b, h, i, j: i >= j, TypeError, "mask is a function.*Mask.from_function"),
        (lambda: causal, TypeError, r"Call it: mask=causal\(\)"),
    ],
)
def test_a_bad_mask_is_refused_by_name(build, error, words):
    with pytest.raises(error, match=words):
        attention(*random_inputs(0, 4, 4, batch=2), mask=build())


sides = st.none() | st.integers(0, 5)


@given(st.integers(0, 9), st.integers(1, 9), st.none() | st.integers(-9, 9),
       st.none() | st.integers(1, 5) | st.tuples(sides, sides),
       st.booleans(), st.booleans())  # fmt: skip
def test_bidirectional_masks(queries, keys, offset, window, packed, padded):
    position = np.arange(queries)[:, None] + (keys - queries if offset is None else offset)
    key = np.arange(keys)
    documents = key // 3 % 2 if packed and position.max(initial=0) < keys else None
    valid = key % 4 != 1 if padded else None
    left, right = window if isinstance(window, tuple) else (window and window - 1,) * 2
    visible = np.ones((queries, keys), bool) & (True if valid is None else valid)
    visible &= (left is None or position - left <= key) & (right is None or key <= position + right)
    visible &= documents is None or position // 3 == key // 3
    mask = bidirectional(offset=offset, window=window, documents=documents, valid=valid)
    np.testing.assert_array_equal(mask.to_dense(queries, keys)[0], visible)

    q, k, v = (x[0] for x in random_inputs(0, queries, keys, dtype=float))
    expected = attention_steps(q, k, v, visible=visible, bias=-0.5 * abs(position - key)).output
    np.testing.assert_allclose(attention(q, k, v, mask=mask, alibi=[0.5]), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("window", "error"),
    [(0, ValueError), ((1, -1), ValueError), ((1, 2, 3), ValueError), (1.5, TypeError)],
)
def test_a_bad_two_sided_window_is_refused_by_name(window, error):
    with pytest.raises(error, match="window is"):
        bidirectional(window=window)


def test_a_bidirectional_mask_prints_as_its_call():
    for text in ("bidirectional()", "bidirectional(window=(None, 2), offset=1)"):
        assert repr(eval(text)) == text


def test_a_mask_shows_itself_in_a_notebook():
    assert "causal(window=3)" in causal(window=3)._repr_html_()
    assert causal(valid=[0, 1, 1])._repr_html_().count("<tr") < causal()._repr_html_().count("<tr")
