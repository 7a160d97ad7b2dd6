"""The precision setting, through every way in."""

import jax
import numpy as np
import pytest
import torch
from support import narrow_products
from torch.nn.functional import scaled_dot_product_attention

import causal_attention as ca
from causal_attention import compat
from causal_attention.transformers._layer import attention_forward


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()  # or it remembers frames that it gave up on in other tests


@pytest.fixture(autouse=True)
def _build_that_rounds():
    with narrow_products():
        yield


def inputs():
    torch.manual_seed(0)
    return torch.randn(3, 1, 2, 300, 64)


def through_jax(function):
    return lambda *x: torch.tensor(np.asarray(function(*(jax.numpy.asarray(y) for y in x))))


NAMES = ("highest", "high", "medium")
WAYS = {
    "attention": lambda: ca.attention,
    "compiled": lambda: torch.compile(ca.attention, fullgraph=True, backend="aot_eager"),
    "jitted": lambda: through_jax(jax.jit(ca.attention)),
    "sdpa": lambda: lambda *x: compat.scaled_dot_product_attention(*x, is_causal=True),
    "flash": lambda: (
        lambda *x: compat.flash_attn_func(*(y.transpose(1, 2) for y in x), causal=True).transpose(
            1, 2
        )
    ),
    "transformers": lambda: (
        lambda *x: attention_forward(None, *x, is_causal=True)[0].transpose(1, 2)
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_call_follows_the_setting_of_its_time(way):
    function = WAYS[way]()
    expected = {name: ca.attention(*inputs(), precision=name) for name in NAMES}
    assert len({x.numpy().tobytes() for x in expected.values()}) == len(NAMES)
    for name in (*NAMES, "highest"):
        ca.set_precision(name)
        assert ca.get_precision() == name
        assert torch.equal(function(*inputs()), expected[name])


@pytest.mark.parametrize("way", [x for x in WAYS if x != "jitted"])
def test_half_types_get_high_by_default(way):
    halves = inputs().half()
    assert torch.equal(WAYS[way]()(*halves), ca.attention(*halves, precision="high"))
    assert not torch.equal(ca.attention(*halves), ca.attention(*halves, precision="highest"))


@pytest.mark.parametrize("way", ["attention", "compiled"])
def test_medium_is_high_for_gradients(way):
    def results(name):
        ca.set_precision(name)
        leaf = inputs().requires_grad_()
        out = WAYS[way]()(*leaf)
        return out, *torch.autograd.grad(out.square().sum(), leaf)

    assert all(map(torch.equal, results("medium"), results("high")))


def test_medium_is_high_for_jaxs_gradients():
    def gradient(name):
        return jax.grad(lambda x: (ca.attention(*x, precision=name) ** 2).sum())(given)

    given = jax.numpy.asarray(inputs())
    np.testing.assert_array_equal(gradient("medium"), gradient("high"))


def test_a_program_traced_without_gradients_still_has_them():
    class Attends(torch.nn.Module):
        def forward(self, x):
            return ca.attention(*x)

    program, leaf = torch.export.export(Attends(), (inputs(),)).module(), inputs().requires_grad_()
    found, expected = (torch.autograd.grad(f(leaf).sum(), leaf) for f in (program, Attends()))
    assert torch.equal(*found, *expected)


def test_a_named_precision_holds_in_a_graph():
    def function(*x):
        return ca.attention(*x, precision="high")

    for traced in (
        torch.compile(function, fullgraph=True, backend="aot_eager"),
        through_jax(jax.jit(function)),
    ):
        assert torch.equal(traced(*inputs()), function(*inputs()))


def test_results_and_gradients_err_less_than_pytorchs_float16():
    def results(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs()]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, inputs()[0].flip(2).to(dtype))

    def theirs(*x):
        return scaled_dot_product_attention(*x, is_causal=True)

    ours = results(lambda *x: ca.attention(*x, precision="high"), torch.float32)
    for found, half, exact in zip(
        ours, results(theirs, torch.float16), results(theirs, torch.float64), strict=True
    ):
        assert (found - exact).norm() < (half - exact).norm()


@pytest.mark.parametrize("name", ["low", "HIGH", 16])
def test_another_name_is_refused(name):
    for call in (ca.set_precision, lambda name: ca.attention(*inputs(), precision=name)):
        with pytest.raises(ValueError, match="expected 'auto', 'highest', 'high' or 'medium'"):
            call(name)
    assert ca.get_precision() == "auto"


def test_a_jax_call_that_is_still_queued_keeps_its_precision():
    late = jax.jit(lambda x, delay: ca.attention(*(x + 0 * (delay @ delay @ delay).sum())))
    given = jax.numpy.asarray(inputs()), jax.numpy.zeros((700, 700))
    expected, found = np.asarray(late(*given)), late(*given)
    ca.set_precision("medium")
    np.testing.assert_array_equal(found, expected)
