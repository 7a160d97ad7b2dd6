"""Forward mode and higher derivatives, against finite differences of the kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads
from support import jax_x64, random_inputs
from torch.autograd import gradcheck, gradgradcheck

from causal_attention import Mask, attention, causal, weights
from causal_attention._frameworks import by_blocks

QUERIES, KEYS = 7, 9
RANDOM = np.random.default_rng(0)
VISIBLE = RANDOM.random((2, 4, QUERIES, KEYS)) < 0.7
VISIBLE[..., 0] = True
ARRAYS = [
    *random_inputs(0, QUERIES, KEYS, 3, 2, batch=2, heads=2, group=2, dtype=np.float64),
    RANDOM.standard_normal(4),
    RANDOM.standard_normal((4, QUERIES, KEYS)),
]
MASK = causal(window=5, keep_first=1) & Mask.from_dense(VISIBLE)
OPTIONS = {"mask": MASK, "softcap": 2.0, "alibi": [0.1, 0.2, 0.3, 0.4]}
CALLS = {
    "plain": lambda q, k, v, sinks, bias: attention(q, k, v),
    "empty rows": lambda q, k, v, sinks, bias: attention(
        q, k, v, mask=causal(offset=-2), bias=bias[:, :1]
    ),
    "everything": lambda q, k, v, sinks, bias: attention(
        q, k, v, sinks=sinks, bias=bias, dropout=0.3, seed=2**63 + 5, return_lse=True, **OPTIONS
    ),
    "weights": lambda q, k, v, sinks, bias: weights(q, k, sinks=sinks, **OPTIONS),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _several_blocks_in_float64(monkeypatch):
    monkeypatch.setattr(by_blocks, "_BLOCK_PAIRS", 1)
    monkeypatch.setattr(by_blocks, "_LEAST_ROWS", 3)
    with jax_x64():
        yield


@every_call
def test_torch_in_every_order_of_modes(call):
    tensors = [torch.tensor(x, requires_grad=True) for x in ARRAYS]
    assert gradcheck(call, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["empty rows", "everything"])
def test_jax_in_every_order_of_modes(name):
    call = jax.jit(CALLS[name])
    check_grads(lambda *x: call(*map(jnp.asarray, x)), ARRAYS, order=2)


def test_hessians_agree_however_they_are_taken():
    def ours(x, xp):
        return xp.sin(attention(x, 2 * x, x * x)).sum()

    def textbook(x):
        return torch.sin(
            (2 * x @ x.T / 2**0.5 + torch.full((4, 4), -1e9).triu(1)).softmax(-1) @ (x * x)
        ).sum()

    x, func = torch.tensor(ARRAYS[2][0, 0, :4]), torch.func
    expected = func.hessian(textbook)(x)
    for outer, inner in (
        (func.jacfwd, func.jacrev),
        (func.jacrev, func.jacrev),
        (func.jacrev, func.jacfwd),
        (func.jacfwd, func.jacfwd),
    ):
        torch.testing.assert_close(outer(inner(ours))(x, torch), expected)
    np.testing.assert_allclose(jax.hessian(ours)(jnp.asarray(x), jnp), expected, atol=1e-12)
    batched = torch.autograd.functional.hessian(lambda x: ours(x, torch), x, vectorize=True)
    torch.testing.assert_close(batched, expected)
    product = torch.autograd.functional.hvp(lambda x: ours(x, torch), x, x)[1]
    torch.testing.assert_close(product, torch.tensordot(expected, x))


def test_nan_in_padding_reaches_no_derivative():
    def derivatives(poison):
        x = torch.tensor(ARRAYS[1])
        x[:, :, -2:] = poison
        mask = causal(valid=np.arange(KEYS) < KEYS - 2)

        def real_rows(x):
            return attention(x, x, x, mask=mask)[:, :, :-2]

        gradient = torch.func.grad(lambda x: real_rows(x).square().sum())
        penalty = torch.func.grad(lambda x: gradient(x).square().sum())
        return torch.func.jvp(real_rows, (x,), (x,))[1], penalty(x)

    torch.testing.assert_close(derivatives(torch.nan), derivatives(0))


def test_a_compiled_tangent_is_not_zero():
    q, k, v = (torch.tensor(x) for x in ARRAYS[:3])

    def tangent(q):
        return torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))[1]

    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(q), tangent(q))


def test_a_first_gradient_in_jax_is_still_the_kernels_alone():
    def loss(q):
        return jax.vmap(lambda x: attention(x, x, x))(q).sum()

    assert "dot_general" not in jax.jit(jax.grad(loss)).lower(ARRAYS[0]).as_text()


def test_a_joined_mask_crosses_jit_as_an_argument_or_is_built_inside():
    q, k, v = map(jnp.asarray, ARRAYS[:3])
    expected = attention(*ARRAYS[:3], mask=MASK)
    np.testing.assert_array_equal(
        jax.jit(lambda mask: attention(q, k, v, mask=mask))(MASK), expected
    )

    @jax.jit
    def inside(visible, offset):
        ruled = Mask.from_function(lambda *at: visible[at], QUERIES, KEYS, batch=2, heads=4, like=q)
        mask = causal(offset=offset, window=5, keep_first=1) & causal(offset=offset) & ruled
        return attention(q, k, v, mask=mask)

    np.testing.assert_array_equal(inside(VISIBLE, KEYS - QUERIES), expected)


@pytest.mark.parametrize("first", [0, 1], ids=["through attention", "past it"])
def test_jax_takes_a_second_derivative_of_scanned_layers(first):
    def layers(weight, gain):
        def layer(x, _):
            return x + jnp.sin(gain * attention(jnp.float64(weight) * x, x, x)), None

        start = jnp.asarray(ARRAYS[0][0, 0])
        if first == 0:
            return jax.lax.scan(layer, start, length=2)[0].sum()
        return jax.lax.scan(lambda _, x: (None, layer(x, _)[0]), None, start[None])[1].sum()

    slope = jax.jit(jax.grad(layers, first))
    expected = (slope(0.7 + 1e-6, 0.3) - slope(0.7 - 1e-6, 0.3)) / 2e-6
    np.testing.assert_allclose(jax.grad(slope)(0.7, 0.3), expected, rtol=1e-6)
