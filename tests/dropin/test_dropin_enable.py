"""`transformers.enable`."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from dropin_enabled import LOOKUP, SETTINGS, assert_generates_alike, pair
from dropin_models import CACHE, LAYERS, OURS, tiny_config, tokens
from transformers import AutoModel, AutoModelForSeq2SeqLM

from causal_attention import usage
from causal_attention.transformers import Cache, enable, register


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, LOOKUP], ids=str)
def test_generate_runs_on_our_attention_and_cache(family, options):
    model, plain = pair(family)
    assert type(assert_generates_alike(model, plain, tokens(1, 9), **options)[0]) is Cache
    assert type(plain.generate(tokens(1, 9), **SETTINGS)[CACHE]) is transformers.DynamicCache


def test_the_cache_has_its_type_in_copies_too_and_usage_sees_the_calls():
    model, _ = pair(cache_dtype="int8")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with usage() as seen:
            cache = each.generate(tokens(1, 9), **SETTINGS)[CACHE]
        assert cache.layers[0].history.types == ("int8", "int8")
        assert (seen.served, seen.passed_on) == (4 * LAYERS, {})


def test_the_callers_choice_of_cache_or_attention_stays():
    model, plain = pair()
    found, _ = assert_generates_alike(model, plain, tokens(1, 9), cache_implementation="static")
    assert type(found) is transformers.StaticCache
    model.set_attn_implementation("sdpa")
    assert type(model.generate(tokens(1, 9), **SETTINGS)[CACHE]) is transformers.DynamicCache


def test_an_encoder_decoder_keeps_its_cache():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "forced_eos_token_id": None}
    model, plain = pair("bart", AutoModelForSeq2SeqLM, **sizes)
    cache, _ = assert_generates_alike(model, plain, tokens(1, 9))
    assert type(cache) is transformers.EncoderDecoderCache
    with pytest.warns(UserWarning, match="cache_dtype has no effect"):
        enable(model, cache_dtype="int8")


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_that_never_calls_the_kernel_says_so_once(by_name):
    register()
    config = tiny_config("deberta-v2", intermediate_size=8)
    with warnings.catch_warnings(record=True) as caught, usage() as seen:
        warnings.simplefilter("always")
        model = AutoModel.from_config(config, attn_implementation=OURS if by_name else None)
        for _ in range(2):
            (model if by_name else enable(model))(tokens(1, 5))
    assert len([x for x in caught if "DebertaV2Model never calls" in str(x.message)]) == 1
    assert (seen.served, list(seen.passed_on.values())) == (0, [2])


def test_it_finds_a_model_in_a_module_and_refuses_anything_else():
    _, plain = pair()
    with pytest.raises(TypeError, match="int3"):
        enable(plain, cache_dtype="int3")
    assert plain.config._attn_implementation != OURS
    enable(torch.nn.Sequential(plain))
    assert plain.config._attn_implementation == OURS
    with pytest.raises(TypeError, match=r"Linear; expected a transformers model.*activate"):
        enable(torch.nn.Linear(1, 1))
