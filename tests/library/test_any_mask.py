"""`Mask.from_dense`, `Mask.from_function` and `&`."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs, random_inputs
from torch.nn.attention.flex_attention import and_masks, create_mask

from causal_attention import Mask, attention, bidirectional, causal
from causal_attention._arrays import framework_name
from causal_attention._masks import fingerprint, lower, part_of

QUERIES, KEYS = 140, 270
PLACES = torch.stack([torch.arange(KEYS) // 16, torch.arange(KEYS) % 16], 1)
RANDOM = np.random.default_rng(0).random((2, 3, QUERIES, KEYS)) < 0.7
MASKS = [
    causal(),
    causal(window=30, keep_first=4),
    causal(window=50, keep_first=9, offset=100),
    causal(prefix=[3, 200], window=20, valid=np.arange(KEYS) >= 7),
    bidirectional(window=(90, 5)),
    bidirectional(documents=np.arange(KEYS) // 70, valid=RANDOM[:, 0, 0]),
    Mask.from_bounds(np.arange(QUERIES)[::-1], KEYS, expiry=np.arange(KEYS)),
    Mask.from_dense(RANDOM),
    Mask.from_dense(RANDOM[0, 1]),
    Mask.from_dense(RANDOM[:, :, :1]),
    Mask.from_dense(RANDOM[0, 0, :, :1]),
]


def by_head(mask, queries=QUERIES, keys=KEYS):
    visible = mask.to_dense(queries, keys)
    return np.broadcast_to(
        visible if visible.ndim == 4 else visible[:, None], (2, 3, queries, keys)
    )


@pytest.mark.parametrize(
    "shape",
    [(), (KEYS,), (QUERIES, 1), (QUERIES, KEYS), (3, 1, KEYS), (2, 1, QUERIES, KEYS), RANDOM.shape],
)
def test_a_dense_mask_broadcasts_and_is_copied(shape):
    visible = np.array(np.random.default_rng(1).random(shape) < 0.7)
    mask, expected = Mask.from_dense(visible), np.broadcast_to(visible.copy(), RANDOM.shape)
    visible[...] = False
    np.testing.assert_array_equal(by_head(mask), expected)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.lists(st.sampled_from(MASKS), min_size=2, max_size=3))
def test_and_shows_what_all_show(masks):
    joined = masks[0] & (masks[1] & masks[-1])
    expected = np.logical_and.reduce([by_head(mask) for mask in masks])
    np.testing.assert_array_equal(by_head(pickle.loads(pickle.dumps(joined))), expected)


def test_a_part_for_the_ring_counts_from_its_own_corner():
    part = part_of(lower(MASKS[7], QUERIES, KEYS), slice(5, 139), slice(100, 260))
    q, k, v = random_inputs(0, 134, 160, batch=2, heads=3)
    expected = attention(q, k, v, mask=Mask.from_dense(RANDOM[..., 5:139, 100:260]))
    np.testing.assert_array_equal(attention(q, k, v, mask=part), expected)
    assert fingerprint(causal() & MASKS[7]) != fingerprint(causal() & Mask.from_dense(~RANDOM))


def test_what_bounds_can_say_needs_no_tiles_and_equal_tiles_are_stored_once():
    band = Mask.from_function(lambda b, h, i, j: abs(i - j) < 99, 3000, 2500)
    assert lower(band, 3000, 2500).tiles is None
    dilated = Mask.from_function(lambda b, h, i, j: (i - j) % 4 == 0, 2560, 2560)
    assert len(lower(dilated, 2560, 2560).bits) == 3
    np.testing.assert_array_equal(dilated.to_dense(2560, 2560)[0, -1], np.arange(2560) % 4 == 3)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_a_rule_gets_the_arrays_of_like(framework):
    table = pytest.importorskip(framework).asarray(RANDOM)

    def rule(b, h, i, j):
        assert framework_name(i) == framework_name(j) == framework_name(table)
        return table[b, h, i, j]

    mask = Mask.from_function(rule, QUERIES, KEYS, batch=2, heads=3, like=table)
    np.testing.assert_array_equal(by_head(mask), RANDOM)


TABLE, DOCUMENTS = torch.tensor(RANDOM), torch.arange(KEYS) // 60


@pytest.mark.parametrize("like", [None, TABLE], ids=["no like", "like"])
@pytest.mark.parametrize(
    "rule",
    [
        lambda b, h, i, j: (i >= j) & (DOCUMENTS[i] == DOCUMENTS[j]),
        lambda b, h, i, j: torch.abs(i - j) % (h + 2) == 0,
        lambda b, h, i, j: TABLE[b][h][i][j],
        lambda b, h, i, j: torch.stack([i > j, j == 200]).any(),
        and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: TABLE[b, h, i, j]),
        lambda b, h, i, j: (PLACES[i] - PLACES[j]).abs().max() <= 1,
        lambda b, h, i, j: ((PLACES[i] - PLACES[j]).abs().sum() <= 1) & (i >= j),
        lambda b, h, i, j: (i == j) | (torch.tensor([2]) == j).any(),
    ],
    ids=["captured", "torch function", "chained", "reduced", "and_masks", "max", "sum", "any"],
)
def test_a_flex_attention_rule_works_unchanged(rule, like):
    mask = Mask.from_function(rule, QUERIES, KEYS, batch=2, heads=3, like=like)
    np.testing.assert_array_equal(by_head(mask), create_mask(rule, 2, 3, QUERIES, KEYS, "cpu"))


@pytest.mark.parametrize("like", [None, TABLE, jnp.zeros(1)], ids=["numpy", "torch", "jax"])
def test_a_rule_that_reads_b_or_h_needs_their_number(like):
    ids = np.array([[0, 0, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1]])
    ids = ids if like is None else torch.tensor(ids) if like is TABLE else jnp.asarray(ids)
    with pytest.raises(ValueError, match="rule reads b, but batch is not given"):
        Mask.from_function(lambda b, h, i, j: ids[b, i] == ids[b, j], 4, 4, heads=2, like=like)
    for rule in (lambda b, h, i, j: i - j < 2 + h // 8, lambda b, h, i, j: (h == 9) | (i >= j)):
        with pytest.raises(ValueError, match="rule reads h, but heads is not given"):
            Mask.from_function(rule, 4, 4, like=like)


@pytest.mark.parametrize("like", [None, TABLE], ids=["numpy", "torch"])
def test_a_rule_may_change_its_indices(like):
    def rule(b, h, i, j):
        i += 2
        return j <= i if i.min() > 0 else j < 0  # which cannot be mapped

    found = Mask.from_function(rule, 4, 6, like=like).to_dense(4, 6)
    np.testing.assert_array_equal(found.squeeze(), np.tri(4, 6, 2))


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="documents is a masked array"):
        causal(documents=np.ma.masked_equal([0, 0, 1], 1))


def test_a_table_of_one_row_and_joined_flex_rules_need_no_batch():
    ids = DOCUMENTS[None]
    expected = causal(documents=DOCUMENTS).to_dense(KEYS, KEYS)
    for rule in (
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i >= j),
        and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j]),
    ):
        found = Mask.from_function(rule, KEYS, KEYS).to_dense(KEYS, KEYS)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("tokens", [8, KEYS])
def test_a_rule_that_reduces_is_right_or_refused(tokens):
    table, places = np.ones((tokens, 3), int), np.arange(2 * tokens).reshape(-1, 2)
    table[5] = 0
    expected = np.tri(tokens, dtype=bool) & (np.arange(tokens) != 5)[:, None]
    for rule in (
        lambda b, h, i, j: (j <= i) & (table[i].max() > 0),
        lambda b, h, i, j: (j <= i) & table[j].any(),
        lambda b, h, i, j: (i - j == 2) & (table[i].max() > 0),  # one wrong pair
        lambda b, h, i, j: (i - j == 2) & table[j].any(),
        lambda b, h, i, j: (j == 0) | (i == table[j].sum()),
        lambda b, h, i, j: abs(places[i] - places[j]).max() < 2,
    ):
        with pytest.raises(ValueError, match="Give a reduction its axis"):
            Mask.from_function(rule, tokens, tokens)
    on_jax = jnp.asarray(table)
    for rule, like in (
        (lambda b, h, i, j: (j <= i) & (table[i].max(axis=-1) > 0), None),
        (lambda b, h, i, j: (j <= i) & (on_jax[i].max() > 0), None),
        (lambda b, h, i, j: (j <= i) & (on_jax[i].max() > 0), on_jax),
    ):
        found = Mask.from_function(rule, tokens, tokens, like=like).to_dense(tokens, tokens)
        np.testing.assert_array_equal(found[0], expected)


@pytest.mark.parametrize("queries", [1, 8])
def test_three_axes_are_refused_where_they_could_be_the_batch(queries):
    mask = causal(valid=np.arange(8) >= [[0], [3]])
    visible, (q, k, v) = mask.to_dense(queries, 8), random_inputs(0, queries, 8, batch=2, heads=2)
    for made in (Mask.from_dense(visible), causal() & Mask.from_dense(torch.tensor(visible))):
        with pytest.raises(ValueError, match=r"ambiguous for a batch of 2.*visible\[:, None\]"):
            attention(q, k, v, mask=made)
    found = attention(q, k, v, mask=Mask.from_dense(visible[:, None]))
    np.testing.assert_array_equal(found, attention(q, k, v, mask=mask))
    by_heads = attention(q[0], k[0], v[0], mask=Mask.from_dense(visible))
    np.testing.assert_array_equal(
        by_heads, attention(q, k, v, mask=Mask.from_dense(visible[None]))[0]
    )


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (1, 1)])
def test_the_smallest_sizes(queries, keys):
    mask = causal() & Mask.from_function(lambda b, h, i, j: True, queries, keys)
    q, k, v = random_inputs(0, queries, keys)
    np.testing.assert_array_equal(attention(q, k, v, mask=mask), attention(q, k, v))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Mask.from_function(lambda b, h, i, j: i - j, 4, 6), TypeError, "int64.*booleans"),
        (lambda: Mask.from_function(lambda *_: None, 4, 6), TypeError, "NoneType"),
        (
            lambda: Mask.from_function(lambda *_: RANDOM[0, 0, 0], 4, 6),
            ValueError,
            r"270.*\(4, 6\)",
        ),
        (lambda: Mask.from_function(RANDOM, 4, 6), TypeError, "expected a function"),
        (lambda: Mask.from_dense(np.ones((4, 6))), TypeError, "float64; expected booleans"),
        (lambda: Mask.from_dense(RANDOM[None]), ValueError, r"\(1, 2, 3, 140, 270\)"),
        (lambda: causal() & RANDOM, TypeError, "ndarray; expected a Mask"),
        (lambda: MASKS[7] & causal(valid=[True] * 5), ValueError, "270 keys; expected 5"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("visible", [RANDOM, np.ones_like(RANDOM)], ids=["tiles", "bounds"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": 9}, "140 queries; expected q's 9"),
        ({"keys": 271}, "270 keys; expected k's 271"),
        ({"heads": 6}, "3 heads; expected q's 6"),
        ({"batch": 1}, "2 batch rows; expected q's 1"),
    ],
)
def test_a_mask_that_does_not_fit_names_both_sizes(visible, change, message):
    sizes = {"queries": QUERIES, "keys": KEYS, "batch": 2, "heads": 3} | change
    with pytest.raises(ValueError, match=message):
        attention(*random_inputs(0, **sizes), mask=causal() & Mask.from_dense(visible))


def test_it_is_spelled_and_drawn():
    mask = MASKS[7] & causal(window=9)
    sizes = "2 batch rows, 3 heads, 140 queries, 270 keys"
    assert repr(mask) == f"causal(window=9) & Mask.from_dense(<{sizes}>)"
    assert "batch row 1, head 2" in mask._repr_html_()


@pytest.mark.parametrize(
    "tracer", ["compile", pytest.param("export", marks=needs("torch", "2.13"))]
)
def test_a_rule_that_reduces_is_mapped_under_a_tracer(tracer):
    class Layer(torch.nn.Module):
        def forward(self, q, chosen):
            def rule(b, h, i, j):
                return (i == j) | (chosen == j).any()

            return attention(q, q, q, mask=Mask.from_function(rule, 8, 8, like=q))

    q, chosen = torch.randn(1, 1, 8, 4), torch.tensor([2])
    if tracer == "compile":
        traced = torch.compile(Layer(), backend="eager")
    else:
        traced = torch.export.export(Layer(), (q, chosen)).module()
    torch.testing.assert_close(traced(q, chosen + 1), Layer()(q, chosen + 1))
