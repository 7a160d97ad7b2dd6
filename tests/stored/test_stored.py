"""What users stored with a release opens in this one."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_bits, needs, python_output
from write_ba1b857 import CACHES, inputs, masks
from write_version_1 import caches

import causal_attention as ca

FIRST_RELEASE = Path(__file__).with_name("ba1b857")


@pytest.fixture(params=["as stored", "pickled again", "copied"])
def stored(request):
    found = pickle.loads((FIRST_RELEASE / "objects.pickle").read_bytes())
    again = {"pickled again": lambda x: pickle.loads(pickle.dumps(x)), "copied": copy.deepcopy}
    return again.get(request.param, lambda x: x)(found)


def test_pickled_masks(stored):
    q, k, v = inputs()[..., :6, :]
    for name, mask in masks().items():
        assert repr(stored["masks"][name]) == repr(mask)
        assert_same_bits(*(ca.attention(q, k, v, mask=x) for x in (stored["masks"][name], mask)))


@pytest.mark.parametrize("name", CACHES)
def test_pickled_caches_decode_on(stored, name):
    (options, convert, tokens), cache = CACHES[name], stored["caches"][name]
    assert len(cache) == tokens
    whole = ca.KVCache(**options).attend(*map(convert, inputs()))
    back = min(tokens, 64)
    cache.truncate(tokens - back)
    out = cache.attend(*map(convert, inputs()[..., tokens - back :, :]))
    assert_same_bits(out, whole[..., tokens - back :, :])


@pytest.mark.parametrize(("name", "convert"), [("arrays", np.asarray), ("tensors", torch.tensor)])
def test_pickled_pools_decode_on(stored, name, convert):
    pool, sequence = stored["pools"][name], inputs()[:, 0]
    assert (pool.length(1), pool.length(2), pool.free_tokens, pool.add()) == (40, 35, 96, 3)
    out = pool.attend(*map(convert, sequence[:, :, [40, 35]]), [1, 2])
    assert_same_bits(out, ca.attention(*sequence)[:, [40, 35]])


def test_new_pickles_name_no_private_module():
    assert b"causal_attention._" not in pickle.dumps(masks())


@needs("torch", "2.13")  # which wrote the file
@pytest.mark.parametrize("imports", ["causal_attention.compat, torch", "torch, causal_attention"])
def test_an_exported_program_loads_in_a_fresh_process(imports):
    source = f"""
    import {imports}
    program = torch.export.load({str(FIRST_RELEASE / "layer.pt2")!r}).module()
    arguments = *torch.randn(3, 2, 1, 11, 4), torch.arange(11) // 5
    found = program(*arguments)
    from write_ba1b857 import Layer
    print(torch.equal(found, Layer()(*arguments)))
    """
    assert python_output(source, PYTHONPATH=str(FIRST_RELEASE.parent)) == "True"


def test_saved_caches_of_format_1():
    folder, (given, anew) = FIRST_RELEASE.with_name("version_1"), caches()
    plain = ca.KVCache.load(folder / "plain.safetensors")
    model = ca.transformers.Cache.load(folder / "model.safetensors")
    assert (len(plain), model.get_seq_length(), model.is_sliding) == (40, 40, [True, False])
    for found, tokens in ((plain.read(), 40), (model.read(0), 5), (model.read(1), 40)):
        for ours, exact in zip(found, given, strict=True):
            np.testing.assert_allclose(ours, exact[:, :, -tokens:], atol=0.35)
    assert_same_bits(plain.read(), anew["plain"].read())
