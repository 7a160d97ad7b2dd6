"""What users stored with a release opens in this one."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import write_e585042 as second
import write_version_2 as version_2
from support import assert_same_bits, needs, python_output
from write_ba1b857 import CACHES, inputs, masks
from write_version_1 import caches

import causal_attention as ca
from causal_attention import _masks
from causal_attention._call import Options
from causal_attention._frameworks.torch.operands import NAMES

FIRST_RELEASE = Path(__file__).with_name("ba1b857")
SECOND_RELEASE = Path(__file__).with_name("e585042")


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
    folder, (given, _) = FIRST_RELEASE.with_name("version_1"), caches()
    plain = ca.KVCache.load(folder / "plain.safetensors")
    model = ca.transformers.Cache.load(folder / "model.safetensors")
    assert (len(plain), model.get_seq_length(), model.is_sliding) == (40, 40, [True, False])
    for found, tokens in ((plain.read(), 40), (model.read(0), 5), (model.read(1), 40)):
        for ours, exact in zip(found, given, strict=True):
            np.testing.assert_allclose(ours, exact[:, :, -tokens:], atol=0.35)
    assert_same_bits(plain.read(), np.load(folder / "plain.npy"))  # as e585042 read it


def test_saved_caches_of_format_2():
    folder = FIRST_RELEASE.with_name("version_2")
    plain = ca.KVCache.load(folder / "plain.safetensors")
    assert_same_bits(plain.read(), np.load(folder / "plain.npy"))
    model, ids = version_2.model(), torch.arange(41)[None]
    cache = ca.transformers.Cache.load(folder / "model.safetensors", model.config)
    with torch.no_grad():
        found = model(ids[:, 40:], past_key_values=cache).logits
        torch.testing.assert_close(found, model(ids).logits[:, 40:], atol=0.02, rtol=0)
        model.model.norm.weight += 1
        with pytest.raises(ValueError, match="other weights"):
            model(ids, past_key_values=ca.transformers.Cache.load(folder / "model.safetensors"))


@pytest.fixture
def of_second_release():
    return pickle.loads((SECOND_RELEASE / "objects.pickle").read_bytes())


def test_pickled_masks_of_any_pattern(of_second_release):
    for name, mask in second.masks().items():
        assert (of_second_release["masks"][name].to_dense(6, 6) == mask.to_dense(6, 6)).all()


@pytest.mark.parametrize("name", second.CACHES)
def test_caches_of_each_type_hold_the_same_values_and_decode_on(of_second_release, name):
    step = second.tokens_for(name)[..., -1:, :]
    held = of_second_release["held"][name]
    mask = ca.causal(window=5, keep_first=2) if name == "window" else None
    saved = ca.KVCache.load(SECOND_RELEASE / f"{name}.safetensors")
    for cache in (of_second_release["caches"][name], saved):
        assert_same_bits(cache.read(), held)
        found = cache.attend(*step)
        assert len(cache) == second.tokens_for(name).shape[-2]
        np.testing.assert_allclose(
            found, ca.attention(step[0], *cache.read(), mask=mask), atol=1e-5
        )


def test_a_windowed_integer_cache_of_format_1_still_goes_back_64_tokens(tmp_path):
    ca.KVCache.load(SECOND_RELEASE / "window.safetensors").save(tmp_path / "again")
    cache, tokens = ca.KVCache.load(tmp_path / "again"), second.tokens_for("window")
    cache.truncate(189 - 64)
    whole = ca.attention(*tokens, mask=ca.causal(window=5, keep_first=2))
    np.testing.assert_allclose(cache.attend(*tokens[..., 125:, :]), whole[..., 125:, :], atol=0.3)


@pytest.mark.parametrize("dtype", second.POOLS)
def test_pickled_pools_of_each_type_decode_on(of_second_release, dtype):
    step = second.tokens_for(dtype)[:, 0][:, :, [40, 35]]
    found = of_second_release["pools"][dtype].attend(*step, [0, 1])
    np.testing.assert_allclose(found, of_second_release["next"][dtype], atol=1e-5)


@pytest.mark.parametrize(
    "name", ["model.safetensors", pytest.param("model.pickle", marks=needs("transformers", "5.27"))]
)
def test_a_models_cache_holds_the_same_values(of_second_release, name):
    path = SECOND_RELEASE / name
    is_pickle = path.suffix == ".pickle"  # it holds transformers' own config too
    cache = pickle.loads(path.read_bytes()) if is_pickle else ca.transformers.Cache.load(path)
    for found, held in zip(cache.read(), of_second_release["held"]["model"], strict=True):
        assert_same_bits(found, held)


@needs("torch", "2.13")
def test_an_exported_program_with_every_operand():
    program = torch.export.load(SECOND_RELEASE / "layer.pt2").module()
    arguments = second.layer_arguments()
    for found, expected in zip(program(*arguments), second.Layer()(*arguments), strict=True):
        assert torch.equal(found, expected)


def test_operands_keep_their_places_and_new_ones_have_defaults():
    released = """q k v sinks alibi bias seed offset prefix documents valid expiry start stop
        positions window keep_first chunk scale softcap dropout weights_only query_edges key_edges
        tiles bits dense other_integers other_bytes traced_scale ahead aligned key_count head_count
        precision"""
    assert list(NAMES[:35]) == released.split()
    declared = torch.ops.causal_attention.forward.default._schema.arguments
    assert all(operand.has_default_value() for operand in declared[22:])
    assert {*Options._fields, *_masks.ARRAYS, *_masks.SIZES} - set(NAMES) == {"mask"}
