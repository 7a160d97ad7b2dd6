"""What only the Triton back end promises: refusals by name, skipped tiles and no waiting."""

import numpy as np
import pytest
import torch
from conformance_kit import DEVICE, INTERPRETED, TRITON, random_qkv

import causal_attention as ca
from causal_attention._plan import Options, make_plan

if not TRITON:
    pytest.skip("the CPU kernel is under test", allow_module_level=True)

from causal_attention._backends.triton import backward_kernels, configs, forward_kernels


def test_float64_is_refused():
    with pytest.raises(TypeError, match=r"q is float64.*float32, float16 or bfloat16"):
        ca.attention(*random_qkv(4, 4, torch.float64))


def test_wide_values_are_refused():
    with pytest.raises(ValueError, match=r"v has dim 257.*at most 256"):
        ca.attention(*random_qkv(4, 4, torch.float16, value_dim=257))


def test_more_tokens_than_32_bits_count_are_refused():
    q, k, _ = random_qkv(1, 1, torch.float16)
    k = k.expand(1, 1, 2**30, 16)
    with pytest.raises(ValueError, match=r"1073741824 keys.*at most 2\*\*30"):
        ca.attention(q, k, k)


@pytest.mark.parametrize("queries", [2, 140])
def test_tiles_that_differ_by_head_hide_what_a_bias_would(queries):
    q, k, v = (x.requires_grad_() for x in random_qkv(queries, 200, torch.float32, heads=2))
    visible = torch.rand(q.shape[1], queries, 200, device=DEVICE) < 0.5
    visible[0, :, :128] = False
    found, expected = (
        (out := ca.attention(q, k, v, **options), *torch.autograd.grad(out.sum(), (q, k, v)))
        for options in (
            {"mask": ca.causal() & ca.Mask.from_dense(visible)},
            {"bias": torch.where(visible, 0, -torch.inf)},
        )
    )
    torch.testing.assert_close(found, expected)


def test_pages_are_refused():
    cache = ca.PagedKVCache(64)
    with pytest.raises(NotImplementedError, match="PagedKVCache has no Triton kernel"):
        cache.attend(*random_qkv(4, 4, torch.float16), [cache.add()])


@pytest.mark.skipif(not INTERPRETED, reason="a GPU has bfloat16")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match=r"q is bfloat16.*interpreter"):
        ca.attention(*random_qkv(4, 4, torch.bfloat16))


@pytest.mark.skipif(not INTERPRETED, reason="only interpreted steps can be watched")
@pytest.mark.parametrize(
    "mask",
    [ca.causal(), ca.causal(window=130, keep_first=3), ca.causal(documents=np.arange(256) // 150)],
    ids=repr,
)
def test_kernels_skip_empty_tiles_and_mask_only_partial_ones(mask, monkeypatch):
    visits = {"forward": [], "grad_q": [], "grad_kv": []}

    def watch(stage, module, name):
        step = getattr(module, name)

        def watched(*arguments):
            visits[stage].append(bool(arguments[-1]))  # whether the tile is taken as partial
            return step(*arguments)

        monkeypatch.setattr(module, name, watched)

    watch("forward", forward_kernels, "_absorb")
    watch("grad_q", backward_kernels, "_add_keys")
    watch("grad_kv", backward_kernels, "_add_rows")
    q, k, v = random_qkv(256, 256, torch.float32, heads=1)
    ca.attention(q.requires_grad_(), k, v, mask=mask).sum().backward()

    for stage, partial in visits.items():
        config = configs.choose(stage, q, v, make_plan(q, k, v, Options(mask)))
        tiles = mask.to_dense(256, 256).reshape(
            -1, config.row_tile, 256 // config.key_tile, config.key_tile
        )
        assert len(partial) == tiles.any((1, 3)).sum(), stage
        assert partial.count(False) == tiles.all((1, 3)).sum(), stage


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(
    "options", [{}, {"documents": np.arange(300) // 70}], ids=["plain", "arrays"]
)
def test_no_call_waits_for_the_gpu(options):
    q, k, v = (x.requires_grad_() for x in random_qkv(300, 300, torch.float16))
    expected = ca.attention(q, k, v, mask=ca.causal(**options))
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = ca.attention(q, k, v, mask=ca.causal(**options))
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)
