"""Every kernel compiles for Ampere and Hopper within their shared memory, with no GPU present."""

import re

import numpy as np
import pytest
import torch

import causal_attention as ca

pytest.importorskip("triton")

from offline_compiler import SHARED_BYTES, compile_call

from causal_attention._backends.triton import configs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(configs.INTERPRETED, reason="TRITON_INTERPRET turns the compiler off"),
    pytest.mark.parametrize("capability", SHARED_BYTES),
]

TRAINING = ["attend", "differentiate_rows", "differentiate_keys"]
DECODE = ["attend", "merge_splits"]


def compile_within_limits(names, capability, *arguments, **options):
    kernels = compile_call(capability, *arguments, **options)
    assert [kernel.name for kernel in kernels] == names
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel.name
        assert not re.search(r"\s(atom|red)\.", kernel.ptx), kernel.name
    return kernels


def every_option(queries, keys):
    return {
        "mask": ca.causal(valid=np.arange(keys) > 2, window=4000),
        "softcap": 30.0,
        "alibi": torch.ones(8),
        "sinks": torch.ones(8),
        "bias": torch.zeros(queries, keys, dtype=torch.float64),
        "dropout": 0.1,
        "seed": 2**64 - 1,
    }


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_half_precision_runs_on_tensor_cores_and_spills_nothing_among_full_tiles(capability, dim):
    for kernel in compile_within_limits(TRAINING, capability, torch.bfloat16, dim):
        assert ("wgmma" if capability == 90 and dim <= 128 else "mma") in kernel.ptx, kernel.name
        assert kernel.spills_among_full_tiles == 0, kernel.name


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_float32_does_not_use_tf32(capability, dim):
    for kernel in compile_within_limits(TRAINING, capability, torch.float32, dim):
        assert ".tf32" not in kernel.ptx, kernel.name


@pytest.mark.parametrize("dim", [64, 256])
def test_high_precision_uses_tf32(capability, dim):
    for kernel in compile_within_limits(TRAINING, capability, torch.float32, dim, precision="high"):
        assert ".tf32" in kernel.ptx, kernel.name


def test_a_mask_of_tiles(capability):
    mask = ca.Mask.from_dense(np.random.default_rng(0).random((1, 8, 1024, 1024)) < 0.5)
    compile_within_limits(TRAINING, capability, torch.bfloat16, 128, mask=mask)


def test_every_option_at_once(capability):
    compile_within_limits(TRAINING, capability, torch.float16, 256, **every_option(1024, 1024))


def test_a_ragged_head_size_and_group_with_documents(capability):
    mask = ca.causal(documents=np.arange(1000) // np.arange(300, 308)[:, None])
    sizes = {"queries": 1000, "keys": 1000, "group": 3, "kv_heads": 1}
    compile_within_limits(TRAINING, capability, torch.float16, 7, **sizes, mask=mask, softcap=30.0)


@pytest.mark.parametrize(
    ("dtype", "kv_type", "dim", "with_options"),
    [(torch.bfloat16, None, 128, False), (torch.float32, torch.bfloat16, 256, True)],
)
def test_decode(capability, dtype, kv_type, dim, with_options):
    options = every_option(1, 8192) if with_options else {}
    sizes = {"queries": 1, "keys": 8192, "backward": False, "kv_type": kv_type}
    compile_within_limits(DECODE, capability, dtype, dim, **sizes, **options)
