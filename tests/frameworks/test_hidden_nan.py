"""NaN and Inf in padding reach no real token, whichever route a call takes."""

import pytest
import torch
from support import needs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa

import causal_attention as ca
from causal_attention import compat
from causal_attention.compat._activation import worth

TOKENS, REAL = 8, 5
VALID = torch.arange(TOKENS) < REAL
HIDING = torch.where(VALID, torch.arange(TOKENS).double(), -torch.inf)
EDGES = torch.tensor([0, 2, REAL, TOKENS])


def merged(x):
    halves = (ca.causal(valid=VALID & (torch.arange(TOKENS) % 2 == odd)) for odd in (0, 1))
    return ca.merge([ca.attention(x, x, x, mask=mask, return_lse=True) for mask in halves])[0]


def packed(x, in_pages=False, **options):
    x = x[0].transpose(0, 1)
    pool = x.unflatten(0, (TOKENS, 1)) if in_pages else x
    table = torch.tensor([[0, 1, 7], [2, 3, 4], [5, 6, 7]]) if in_pages else None
    out = compat.flash_attn_varlen_func(
        x, pool, pool, EDGES, EDGES, 3, 3, block_table=table, **options
    )
    return out.transpose(0, 1)


def jagged(x):
    rows = torch.nested.nested_tensor_from_jagged(x[0].transpose(0, 1), EDGES).transpose(1, 2)
    return compat.scaled_dot_product_attention(rows, rows, rows).values()


# Each takes (1, heads, tokens, dim), and returns a row for each token.
CALLS = {
    "every option": lambda x: ca.attention(
        x, x, x, softcap=2.0, alibi=[0.1, 0.2], sinks=x[0, :, 0, 0], dropout=0.3, seed=1
    ),
    "a learned bias": lambda x: ca.attention(x, x, x, bias=x[..., :1].mT),
    "weights": lambda x: ca.weights(x, x, mask=ca.bidirectional(valid=VALID)),
    "sdpa with booleans": lambda x: compat.scaled_dot_product_attention(x, x, x, VALID),
    "sdpa with floats": lambda x: compat.scaled_dot_product_attention(x, x, x, HIDING),
    "packed": packed,
    "packed with slopes": lambda x: packed(x, alibi_slopes=torch.ones(3, 2)),
    "packed pages": lambda x: packed(x, in_pages=True),
}


def first_derivative(call, x, create_graph=False):
    out = call(x.requires_grad_())
    return out, *torch.autograd.grad(out.square().sum(), x, create_graph=create_graph)


def second_derivative(call, x):
    return torch.autograd.grad(first_derivative(call, x, True)[1].square().sum(), x)


ROUTES = {
    "no gradient": lambda call, x: call(x),
    "backward": first_derivative,
    "second derivative": second_derivative,
    "forward mode": lambda call, x: torch.func.jvp(call, (x,), (x,)),
    "torch.func": lambda call, x: torch.func.vmap(torch.func.grad(lambda x: call(x).sum()))(
        x[None]
    ),
    "traced": lambda call, x: first_derivative(make_fx(call)(x.clone().requires_grad_()), x),
}


def assert_padding_is_ignored(route, call):
    def run(padding):
        torch.manual_seed(0)
        x = torch.randn(1, 2, TOKENS, 4, dtype=torch.float64)
        x[:, :, REAL:] = torch.tensor(padding)[:, None]
        return ROUTES[route](lambda x: call(x)[..., :REAL, :], x)

    torch.testing.assert_close(run([torch.nan, torch.inf, -torch.inf]), run([1.0, 2.0, 3.0]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CALLS)
def test_our_calls(name, route):
    assert_padding_is_ignored(route, CALLS[name])


@pytest.mark.parametrize("route", ["no gradient", "backward", "forward mode"])
def test_merge(route):
    assert_padding_is_ignored(route, merged)


@pytest.mark.parametrize("route", ["no gradient", "backward"])
def test_jagged_tensors(route):
    assert_padding_is_ignored(route, jagged)


@needs("activate")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("route", "is_fused"),
    [("backward", True), ("backward", False), ("second derivative", False)],
)
def test_the_calls_that_activate_serves(route, is_fused, dropout, monkeypatch):
    monkeypatch.setattr(worth, "_LEAST_WORK", 0)
    with compat.activate() as activation:
        assert_padding_is_ignored(
            route, lambda x: sdpa(*[x if is_fused else x[0]] * 3, HIDING[None], dropout)
        )
    assert activation.served
