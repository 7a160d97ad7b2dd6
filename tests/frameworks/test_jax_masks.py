"""A mask with traced arrays is lowered in the graph, and means what it means in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, jax_x64, random_inputs

from causal_attention import Mask, attention, bidirectional, causal

QUERIES, KEYS = 140, 150
RANDOM = np.random.default_rng(0)
ARRAYS = random_inputs(0, QUERIES, KEYS, 4, batch=2, heads=2)
VALID = (RANDOM.random((2, KEYS)) < 0.8) & (np.arange(KEYS) >= [[0], [9]])
DOCUMENTS = (RANDOM.random((2, KEYS)) < 0.05).cumsum(1) % 2
VISIBLE = RANDOM.random((2, 2, 1, QUERIES, KEYS)) < 0.7
STARTS, MOST = RANDOM.integers(0, 100, (2, QUERIES)), 2**31 - 1

# Each takes the function that its arrays pass through.
MASKS = {
    "first keys": lambda x: causal(valid=x(VALID), window=7, keep_first=3, offset=x([-4, 12])),
    "documents": lambda x: causal(documents=x(DOCUMENTS), valid=VALID, window=5, keep_first=2),
    "chunks": lambda x: causal(documents=DOCUMENTS[0], valid=x(np.int8(VALID)), chunk=6),
    "prefix": lambda x: causal(prefix=x(np.uint8([0, 20])), window=4, offset=-3),
    "encoder": lambda x: bidirectional(window=(None, 2), documents=x(DOCUMENTS == 1)),
    "bounds": lambda x: Mask.from_bounds(x(STARTS), x(KEYS), x(np.arange(KEYS) * 3)),
    "huge": lambda x: (
        causal(prefix=x(np.uint32([2**32 - 1, 0])), window=2**40, offset=x([-(2**28), 2**28]))
        & causal(chunk=2**40, valid=x(VALID))
        & Mask.from_bounds(0, KEYS, x(np.full(KEYS, MOST)))
    ),
    "two windows": lambda x: (
        causal(window=9, keep_first=2, offset=x(10)) & causal(window=5, keep_first=30)
    ),
    "dense": lambda x: (
        causal(window=50, keep_first=3)
        & Mask.from_dense(x(VISIBLE[0]))
        & Mask.from_dense(x(VISIBLE[1, :1, :, :1]))
    ),
    "tiles": lambda x: (
        causal(valid=x(VALID)) & Mask.from_dense(VISIBLE[0]) & Mask.from_dense(VISIBLE[1])
    ),
}
OPTIONS = {"alibi": [0.01, 0.02], "dropout": 0.2, "seed": 3}


def traced(value):
    return jax.lax.optimization_barrier(jnp.asarray(value))


def on_jax(make, **options):
    return jax.jit(lambda *x: attention(*x, mask=make(traced), **options))(*ARRAYS)


@pytest.mark.parametrize("name", MASKS)
def test_the_bits_are_numpys(name):
    expected = attention(*ARRAYS, mask=MASKS[name](np.asarray), **OPTIONS)
    assert_same_bits(on_jax(MASKS[name], **OPTIONS), expected)


@pytest.mark.parametrize(
    "make",
    [MASKS["dense"], MASKS["tiles"], lambda x: causal(offset=2**32 + 2**31, window=2**33)],
    ids=["dense", "tiles", "far"],
)
def test_forward_mode_sees_the_same_keys_distances_and_dropout(make):
    # The output is linear in v, so it is its own tangent along v.
    def call(v):
        q, k = map(jnp.asarray, ARRAYS[:2])
        return attention(q, k, v, mask=make(traced), **OPTIONS | {"alibi": [1e-9, 0]}, sinks=[0, 0])

    out, tangent = jax.jit(lambda v: jax.jvp(call, (v,), (v,)))(ARRAYS[2])
    np.testing.assert_allclose(tangent, out, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: causal(valid=x(np.arange(KEYS))), "valid holds integers other than 0 and 1"),
        (lambda x: causal(prefix=x([1, -2])), "prefix holds -2; expected at least 0"),
        (lambda x: causal() & Mask.from_bounds(x(0), x(151)), "stop reaches 151; expected at most"),
        (lambda x: causal(documents=DOCUMENTS, offset=x(11)), "puts a query at position 150"),
        (lambda x: causal(offset=x(MOST)), "offset is too large.*Enable 64-bit"),
        (lambda x: causal(offset=2**32, valid=x(VALID)), "offset is too large.*Enable 64-bit"),
    ],
)
def test_a_bad_value_is_an_error(make, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        on_jax(make).block_until_ready()


def test_64_bit_mode_takes_a_far_offset():
    def make(x):
        return causal(offset=x([2**40, 3]), window=2**40 - 50, valid=VALID)

    with jax_x64():
        found = on_jax(make, **OPTIONS)
    assert_same_bits(found, attention(*ARRAYS, mask=make(np.asarray), **OPTIONS))


def test_more_keys_than_32_bits_can_place_are_refused():
    q, k = (jax.ShapeDtypeStruct((tokens, 1), np.float32) for tokens in (1, 2**28 + 1))
    with pytest.raises(ValueError, match="268,435,457 keys; expected at most"):
        jax.eval_shape(attention, q, k, k)


def test_a_dense_masks_table_is_stacked_but_never_cut_or_joined():
    masks = [causal() & Mask.from_dense(x) for x in VISIBLE]
    with pytest.raises(ValueError, match="rows share a table"):
        jax.tree.map(lambda *x: np.concatenate(x), *masks)
    with pytest.raises(ValueError, match="rows share a table"):
        jax.tree.map(lambda x: x[1:], masks[0])
    stacked = jax.tree.map(lambda *x: np.stack(x), *masks)
    axes = jax.tree.map(lambda _: 0, masks[0])
    found = jax.vmap(lambda m: attention(*map(jnp.asarray, ARRAYS), mask=m), (axes,))(stacked)
    assert_same_bits(found, [attention(*ARRAYS, mask=mask) for mask in masks])


def test_reordering_a_dense_masks_batch_rows_leaves_their_table_alone():
    visible = np.stack([np.tri(QUERIES, KEYS, x, dtype=bool) for x in (3, 40)])[:, None]
    turned = jax.tree.map(lambda x: x[::-1], Mask.from_dense(visible))
    assert np.array_equal(turned.to_dense(QUERIES, KEYS).squeeze(), visible[::-1, 0])
    plainer = Mask.from_dense(visible[:1].repeat(2, 0))  # has fewer kinds of tile
    assert jax.tree.structure(plainer) == jax.tree.structure(turned)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_rule_under_jit_may_capture_a_jax_array(is_traced):
    known = jnp.asarray(DOCUMENTS[0])

    def call(given, *arrays):
        ids = given if is_traced else known
        mask = Mask.from_function(lambda b, h, i, j: ids[i] == ids[j], QUERIES, KEYS)
        return attention(*arrays, mask=mask)

    visible = DOCUMENTS[0, :QUERIES, None] == DOCUMENTS[0]
    expected = attention(*ARRAYS, mask=Mask.from_dense(visible))
    np.testing.assert_allclose(jax.jit(call)(known, *ARRAYS), expected, atol=1e-6)
