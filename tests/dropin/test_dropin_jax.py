"""`compat.dot_product_attention` and `compat.flax_attention` against JAX's and Flax's own."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import has, needs

from causal_attention.compat import dot_product_attention, flax_attention

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RANDOM.standard_normal(shape), jnp.float32)


Q, K, V, BIAS = normal(2, 7, 4, 8), normal(2, 9, 2, 8), normal(2, 9, 2, 8), normal(1, 4, 7, 9)
MASK = (normal(2, 1, 7, 9) > 0).at[:, :, 3].set(False)  # one query sees nothing
LENGTHS = {"query_seq_lengths": jnp.array([7, 4]), "key_value_seq_lengths": jnp.array([0, 5])}
# Older references lack `return_residual`, and ignore a window that comes alone.
NEW_REFERENCE = needs("jax", "0.10")


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float32(x), np.float32(y), tolerance, tolerance, False)


def with_gradients(function, *inputs):
    def both(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(jax.tree.map(lambda x: jnp.cos(x.clip(-9, 9)), out))

    return jax.jit(both)(*inputs)


def test_the_signature_is_jaxs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs or (ours[:-1] == theirs and ours[-1][0] == "return_residual")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.7, "implementation": "xla"},
        {"mask": MASK},
        pytest.param({"local_window_size": 2}, marks=NEW_REFERENCE),
        {"local_window_size": (1, 3), "is_causal": True},
        pytest.param({"local_window_size": (2, -1)}, marks=NEW_REFERENCE),
        LENGTHS,
        {**LENGTHS, "mask": MASK, "local_window_size": (3, 1)},
        pytest.param(
            {**LENGTHS, "mask": MASK, "local_window_size": (3, 1), "return_residual": True},
            marks=NEW_REFERENCE,
        ),
    ],
    ids=lambda options: " ".join(options),
)
def test_matches_jax(options):
    assert_close(
        *(
            with_gradients(lambda *x, f=f: f(*x, **options), Q, K, V, BIAS)
            for f in (dot_product_attention, jax.nn.dot_product_attention)
        )
    )


def test_no_batch_half_types_and_traced_numbers():
    residual = {"return_residual": True} if has("jax", "0.10") else {}
    for function in (
        lambda f: f(*(np.asarray(x[0]) for x in (Q, K, V)), BIAS[0], **residual),
        lambda f: jax.jit(lambda s, n, w: f(Q, K, V, scale=s, local_window_size=w, **n))(
            0.3, LENGTHS, (2, 1)
        ),
    ):
        assert_close(function(dot_product_attention), function(jax.nn.dot_product_attention))
    half = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    expected = jax.nn.dot_product_attention(*half, mask=MASK)
    assert_close(dot_product_attention(*half, mask=MASK), expected, 2e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": BIAS}, "expected booleans"),
        ({"query_seq_lengths": jnp.array([1])}, "query_seq_lengths is"),
        ({"implementation": "fast"}, "implementation is 'fast'"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size is"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(Q, K, V, **options)


@pytest.mark.parametrize(("rate", "broadcast"), [(0.0, True), (0.6, True), (0.3, False)])
def test_linen_gives_the_same_results_weights_and_dropout(rate, broadcast):
    x = normal(2, 3, 6, 16)
    mask = linen.make_attention_mask(*[jnp.arange(6) < jnp.array([[6], [4], [5]])] * 2)[None]

    def run(function):
        layer = linen.MultiHeadDotProductAttention(
            2, dropout_rate=rate, broadcast_dropout=broadcast, attention_fn=function
        )
        parameters = layer.init(jax.random.key(0), x, deterministic=True)
        options = {"deterministic": False, "sow_weights": True, "mutable": "intermediates"}
        options |= {"mask": mask, "rngs": {"dropout": jax.random.key(1)}}
        return with_gradients(lambda *given: layer.apply(*given, **options), parameters, x)

    assert_close(run(flax_attention), run(linen.dot_product_attention))


@needs("flax", "0.12")
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_nnx_with_shared_heads_and_decoding(rate):
    x = normal(2, 4, 16)

    def run(function):
        layer = nnx.MultiHeadAttention(
            4, 16, num_kv_heads=2, dropout_rate=rate, attention_fn=function, rngs=nnx.Rngs(0)
        )
        whole = layer(x, decode=False, is_causal=True, deterministic=False)
        layer.init_cache(x.shape)
        return whole, [layer(x[:, i : i + 1], decode=True, deterministic=True) for i in range(2)]

    assert_close(run(flax_attention), run(nnx.dot_product_attention))


@needs("flax", "0.12")
def test_nnx_is_sown_the_weights():
    def run(function):
        layer = nnx.MultiHeadAttention(2, 8, attention_fn=function, rngs=nnx.Rngs(0))
        capturing = nnx.capture(layer, nnx.Intermediate)
        return jax.tree.leaves(capturing(Q[:, :, 0], decode=False, sow_weights=True))

    found = run(flax_attention)
    assert len(found) == 2
    assert_close(found, run(nnx.dot_product_attention))


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_dropout_beside_a_huge_bias_on_a_whole_row(huge):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.4}
    inputs = Q[:, :, :2], K, V, BIAS[:, :2].at[:, :, 2].set(huge)
    assert_close(
        *(
            with_gradients(lambda *x, f=f: f(*x, **options), *inputs)
            for f in (flax_attention, linen.dot_product_attention)
        )
    )


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (dot_product_attention, {}),
        (flax_attention, {"dropout_rng": jax.random.key(0), "dropout_rate": 0.4}),
    ],
)
def test_a_hidden_nan_reaches_no_result_or_gradient(function, options):
    def call(q, x):
        return function(q, x, x, mask=(jnp.arange(9) < 5)[None, None, None], **options)

    assert_close(*(with_gradients(call, Q[:, :, :2], K.at[:, 5:].set(x)) for x in (jnp.nan, 1)))


def test_a_custom_einsum_is_refused():
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        flax_attention(Q, K, V, qk_attn_weights_einsum=jnp.einsum)


def test_pytorch_is_not_needed():
    code = """if True:
        import sys
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
        import numpy as np
        from causal_attention import compat
        x = np.ones((1, 3, 2, 4), np.float32)
        assert compat.dot_product_attention(x, x, x).sum() == compat.flax_attention(x, x, x).sum()
        compat.activate
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: activate needs PyTorch" in done.stderr


@pytest.mark.parametrize("window", [(2, 2**31 - 1), (2**31 - 1, -1)])
def test_a_traced_window_does_not_wrap(window):
    call = jax.jit(lambda sides: dot_product_attention(Q, K, V, local_window_size=sides))
    assert_close(call(window), call(tuple(min(x, 99) for x in window)))


def test_flax_dropout_averages_many_half_values_without_overflow():
    q, v = jnp.zeros((1, 1, 1, 2), jnp.float16), jnp.full((1, 600, 1, 2), 200, jnp.float16)
    options = {"mask": jnp.zeros((1, 600)), "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    ours, theirs = (
        jax.jit(lambda f=f: f(q, v, v, **options))()
        for f in (flax_attention, linen.dot_product_attention)
    )
    assert_close(ours, theirs, 2e-3)
