"""`compat.scaled_dot_product_attention` against PyTorch's own."""

import numpy as np
import pytest
import torch
from dropin_models import kernel_calls
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

from causal_attention._masks import lower
from causal_attention._masks.tensors import split_dense
from causal_attention.compat import scaled_dot_product_attention as ours


def randn(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(tensors, **options):
    leaves = [x for x in tensors if x is not None and x.requires_grad]
    actual, expected = ours(*tensors, **options), theirs(*tensors, **options)
    assert_close(actual, expected)
    incoming = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, leaves, incoming) for out in (actual, expected)))


@settings(max_examples=200)
@given(st.data())
def test_matches_pytorch(data):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
    queries, keys, dim, value_dim = (data.draw(st.integers(1, 20)) for _ in range(4))

    def broadcastable(shape, least=0):
        kept = shape[data.draw(st.integers(0, len(shape) - least)) :]
        return [data.draw(st.sampled_from([length, 1])) for length in kept]

    q, k, v, scores = randn(
        (*leading, queries, dim),
        (*broadcastable(leading), keys, dim),
        (*broadcastable(leading), keys, value_dim),
        broadcastable([*leading, queries, keys], least=2),
    )
    hidden = scores.detach().masked_fill(scores < 0, -torch.inf)
    mask = data.draw(st.sampled_from([None, scores, scores > 0, hidden]))
    assert_same_with_gradients(
        (q, k, v, mask),
        is_causal=mask is None and data.draw(st.booleans()),
        scale=data.draw(st.sampled_from([None, 0.3, 1])),
    )


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (6, 6), (2, 3), (1, 3)])
def test_grouped_heads(batch, k_heads, v_heads):
    shapes = (*batch, 6, 5, 8), (*batch, k_heads, 7, 8), (*batch, v_heads, 7, 4), (6, 5, 7)
    assert_same_with_gradients(randn(*shapes), enable_gqa=True)


def test_the_query_broadcasts_too():
    assert_same_with_gradients(randn((5, 8), (2, 3, 7, 8), (2, 3, 7, 8)))


@pytest.mark.parametrize(
    "shapes",
    [
        *([shape] * 3 for shape in [(0, 5, 8), (1, 2, 0, 8), (2, 0, 5, 4), (2, 2, 5, 0)]),
        [(3, 8), (0, 8), (0, 8)],
        [(2, 3, 0), (2, 4, 0), (2, 4, 5)],
        [(2, 3, 8), (2, 4, 8), (2, 4, 0)],
    ],
)
def test_empty_tensors(shapes):
    q, k, v = randn(*shapes)
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    assert_close(ours(q, k, v, mask), theirs(q, k, v))


def test_is_causal_and_a_mask_both_apply():
    q, k, v = randn(*[(1, 2, 6, 8)] * 3)
    mask = torch.rand(6, 6) < 0.7
    assert_close(ours(q, k, v, mask, is_causal=True), theirs(q, k, v, mask.tril()))


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_bias(make, diagonal):
    q, k, v = randn((1, 2, 4, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    assert_close(ours(q, k, v, make(4, 7)), theirs(q, k, v, torch.ones(4, 7).tril(diagonal) > 0))


def test_the_lowest_float_hides_keys_as_in_pytorch():
    q, k, v = randn(*[(1, 2, 6, 8)] * 3, dtype=torch.float32)
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu()  # all of the first row
    assert_close(ours(q, k, v, mask), theirs(q, k, v, mask))


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.integers(1, 30), st.integers(1, 70), st.booleans())
def test_intervals_become_bounds(seed, queries, keys, expanded):
    rng = np.random.default_rng(seed)
    start, stop = rng.integers(0, keys + 1, (2, 3, 1, queries, 1))
    key = np.arange(keys)
    visible = torch.tensor((start <= key) & (key < stop))
    dense = visible.expand(-1, 2, -1, -1) if expanded else visible.repeat(1, 2, 1, 1)
    mask, bias = split_dense(dense, queries, keys)
    assert bias is None
    assert lower(mask, queries, keys).tiles is None
    np.testing.assert_array_equal(mask.to_dense(queries, keys), visible[:, 0].numpy())


@pytest.mark.parametrize("additive", [False, True])
def test_a_large_mask_that_only_hides_reaches_the_kernel_as_tiles(additive):
    q, k, v = randn(*[(2, 2, 200, 8)] * 3)
    mask = torch.rand(1, 2, 200, 200) < 0.5
    with kernel_calls() as plans:
        assert_same_with_gradients((q, k, v, mask.double().log() if additive else mask))
    assert [(plan.options.bias, plan.bounds().tiles.shape) for plan in plans] == [
        (None, (1, 2, 2, 2))
    ]


@pytest.mark.parametrize("tokens", [9, 300])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_hides_nan_and_may_be_written_to_before_backward(tokens, additive):
    q, k, v = (torch.randn(1, 1, tokens, 8, requires_grad=True) for _ in range(3))
    shown = (torch.arange(tokens) < 5).repeat(tokens, 1)
    mask = shown.float().log() if additive else shown.clone()
    out = ours(q, k, v.where(shown[0, :, None], torch.nan), mask)
    mask.fill_(1)
    expected = theirs(q, k, v, shown)
    found, wanted = ((x, *torch.autograd.grad(x.sum(), (q, k))) for x in (out, expected))
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_boolean_mask_reaches_the_kernel_as_bounds():
    q, k, v = randn(*[(2, 2, 300, 8)] * 3)
    mask = torch.ones(2, 1, 300, 300, dtype=torch.bool).tril().triu(-40)
    mask[1, :, :, 100:120] = False
    with kernel_calls() as plans:
        assert_same_with_gradients((q, k, v, mask))
    assert [plan.options.bias for plan in plans] == [None]


def test_dropout_follows_the_generator_and_scales_the_survivors():
    q, k = torch.zeros(2, 1, 2, 100, 8)
    v = torch.eye(100).expand(1, 2, -1, -1)
    torch.manual_seed(1)
    first, second = (ours(q, k, v, dropout_p=0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(ours(q, k, v, dropout_p=0.25), first)
    assert not torch.equal(first, second)
    assert_close(first.unique(), torch.tensor([0, 0.01 / 0.75]))
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert_same_with_gradients(randn(*[(2, 5, 8)] * 3), dropout_p=1.0)


def test_a_learned_mask_gets_its_gradient_under_dropout():
    def call(*tensors):
        torch.manual_seed(2)
        return ours(*tensors, dropout_p=0.4, enable_gqa=True)

    assert torch.autograd.gradcheck(
        call, randn((2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (4, 3, 5))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_and_autocast(dtype):
    q, k, v = (x.to(dtype) for x in randn(*[(1, 2, 9, 8)] * 3))
    expected = theirs(q.double(), k.double(), v.double(), is_causal=True).to(dtype)
    assert_close(ours(q, k, v, is_causal=True), expected)
    with torch.autocast("cpu", dtype):
        assert_close(ours(q.float(), k.float(), v, is_causal=True), expected)


@pytest.mark.parametrize("boolean", [False, True])
def test_it_compiles_whole(boolean):
    q, k, v, scores = randn(*[(2, 2, 6, 8)] * 3, (6, 6))
    mask, leaves = (scores > 0, (q, k, v)) if boolean else (scores, (q, k, v, scores))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    losses = (call(q, k, v, mask).square().sum() for call in (compiled, theirs))
    assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.ones((4, 8))}, TypeError, "query is a ndarray"),
        ({"query": torch.ones(8)}, ValueError, "query has shape"),
        ({"key": torch.ones(2, 4, 5, 8).half()}, TypeError, "key is torch.float16"),
        ({"key": torch.ones(2, 2, 5, 8)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(2, 3, 5, 8), "enable_gqa": True}, ValueError, "divide"),
        ({"key": torch.ones(3, 4, 5, 8)}, ValueError, "broadcast"),
        ({"attn_mask": torch.ones(5, 4)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(5, 5).int()}, TypeError, "attn_mask is torch.int32"),
        ({"attn_mask": causal_lower_right(4, 5)}, ValueError, "CausalBias for"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        ours(**dict.fromkeys(["query", "key", "value"], torch.ones(2, 4, 5, 8)) | changes)
