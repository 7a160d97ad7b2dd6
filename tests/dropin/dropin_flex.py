"""A dense reference for `compat.flex_attention`, in float64."""

import torch
from torch.testing import assert_close

from causal_attention.compat import flex_attention


def leaves(batch=2, heads=4, kv_heads=2, queries=37, keys=150, dim=8, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2
    return [torch.randn(x).to(dtype).requires_grad_() for x in shapes]


def learned(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()


def dense(q, k, v, score_mod=None, mask_mod=None):
    """(out, lse). The functions get indices that broadcast."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *indices).double()
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*indices), -torch.inf)
    is_empty = scores.isneginf().all(3, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    lse = scores.logsumexp(3).masked_fill(is_empty[..., 0], -torch.inf)
    return scores.softmax(3).masked_fill(is_empty, 0) @ v, lse


def with_gradients(results, inputs):
    out, lse = results
    weights = torch.arange(out.numel()).reshape(out.shape).cos()
    loss = (out * weights).sum() + lse.nan_to_num(neginf=0).sum()
    grads = torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)
    return [x.double() for x in (out, lse, *grads)]


def assert_matches(inputs, score_mod, block_mask=None, captured=(), within=2e-5, call=None):
    """`within` is relative to each result's largest element, or to 1."""
    call = call or flex_attention
    found = call(*inputs, score_mod, block_mask, enable_gqa=True, return_lse=True)
    assert found[0].dtype == inputs[0].dtype
    expected = dense(*inputs, score_mod, block_mask and block_mask.mask_mod)
    pairs = zip(*(with_gradients(x, [*inputs, *captured]) for x in (found, expected)), strict=True)
    for ours, exact in pairs:
        size = max(float(exact.detach().nan_to_num(neginf=0).abs().max()), 1)
        assert_close(ours, exact, rtol=0, atol=within * size)
