"""JAX's checking modes find nothing to report in a call on finite input."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from causal_attention import Mask, attention, causal, merge, weights
from causal_attention.compat import dot_product_attention, flax_attention

X = jnp.asarray(np.random.default_rng(0).standard_normal((2, 4, 4, 8)), jnp.float32)
HALF, BIAS, SLOPES = X.astype(jnp.bfloat16), X[..., :4], X[0, 0, :, 0]
VISIBLE = (X[:, :1, :, :4] > 0).at[:, :, 1].set(False)  # one query sees nothing
VALID, LENGTHS, KEY = jnp.arange(4) > 0, jnp.array([0, 3]), jax.random.key(0)


def merged(x):
    masks = causal(window=2), causal(offset=-2, prefix=1)
    return merge([attention(x, x, x, mask=mask, return_lse=True) for mask in masks])[0]


CALLS = {
    "padding": lambda x: attention(x, x, x, mask=causal(valid=VALID) & Mask.from_dense(VISIBLE)),
    "options": lambda x: attention(
        x, x, x, softcap=3, alibi=[1, 2, 3, 4], sinks=SLOPES, bias=BIAS, dropout=0.1, seed=KEY
    ),
    "weights": lambda x: weights(*[x.reshape(8, 4, 8)] * 2, mask=causal(offset=-1)),
    "merge": merged,
    "jax.nn": lambda x: dot_product_attention(
        x, x, x, BIAS, VISIBLE, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
    ),
    "residual": lambda x: dot_product_attention(
        x, x, x, local_window_size=(2, -1), return_residual=True
    )[0],
    "flax": lambda x: flax_attention(x, x, x, BIAS, VISIBLE),
    "dropout": lambda x: flax_attention(
        x, x, x, BIAS, VISIBLE, dropout_rng=KEY, dropout_rate=0.3, is_causal=True
    ),
}


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """The check for leaks collects all garbage, hundreds of times. Older objects hold no tracer."""
    gc.freeze()
    yield
    gc.unfreeze()


def pulled(function, x):
    out, pull = jax.vjp(function, x)
    return pull(out)[0]


@contextlib.contextmanager
def every_check(transfers="disallow"):
    with (
        jax.debug_infs(True),
        jax.debug_nans(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard(transfers),
        jax.checking_leaks(),
        jax.enable_checks(True),
    ):
        yield


def assert_finite(found):
    assert np.isfinite(np.float32(found)).all()


@pytest.mark.parametrize("call", CALLS)
def test_a_call_and_its_gradient_pass_every_check(call):
    with every_check():
        found = CALLS[call](HALF), pulled(jax.jit(CALLS[call]), HALF)
    for x in found:
        assert_finite(x)


def test_forward_mode_passes_every_check():
    with every_check():
        found = jax.jvp(CALLS["options"], (HALF,), (HALF,))[1]
    assert_finite(found)


@pytest.mark.parametrize("without_jit", [False, True])
def test_a_gradient_step_by_step_passes_every_check(without_jit):
    # JAX's own rules for `where` and `mean` move constants from the host.
    with every_check(transfers="allow"), jax.disable_jit(without_jit):
        found = pulled(CALLS["jax.nn"], HALF)
    assert_finite(found)


@pytest.mark.parametrize("function", [attention, dot_product_attention, flax_attention])
def test_an_infinite_result_is_still_reported(function):
    v = X.at[0, 0, 0, 0].set(jnp.inf)
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        function(X, X, v)


def test_a_leak_is_still_reported():
    leaked = []
    with every_check(), pytest.raises(Exception, match="Leaked trace"):
        jax.jit(lambda x: leaked.append(attention(x, x, x)))(X)
