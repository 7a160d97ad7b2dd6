"""`transformers.enable`, and a cache that is passed to `generate` again."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from dropin_models import CACHE, LAYERS, OURS, assert_close, kernel_calls, tiny_config, tokens
from support import needs
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from causal_attention import usage
from causal_attention.transformers import Cache, enable, register

SETTINGS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
LOOKUP = {"prompt_lookup_num_tokens": 2, "eos_token_id": 99}


def pair(family="llama", auto_class=AutoModelForCausalLM, cache_dtype=None, **changes):
    """(enabled, as loaded)."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    plain = auto_class.from_config(tiny_config(family, **changes)).eval()
    model = copy.deepcopy(plain)
    assert enable(model, cache_dtype=cache_dtype) is model
    if family == "gpt2":  # in 4.57 its sdpa leaves out the scale of each layer
        plain.set_attn_implementation("eager")
    return model, plain


def assert_generates_alike(model, plain, prompt, cache=None, **options):
    """Returns our cache, and how many tokens our first call took."""
    with kernel_calls() as plans:
        found = model.generate(prompt, **{CACHE: cache}, **SETTINGS, **options)
    expected = plain.generate(prompt, **SETTINGS, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)
    return found[CACHE], plans[0].queries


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


DOCUMENT = tokens(1, 40)


def question(seed, length=5):
    return torch.cat([DOCUMENT, torch.full((1, 1), 2 + seed), tokens(1, length - 1, seed)], 1)


@pytest.mark.parametrize("kind", [Cache, lambda config: transformers.DynamicCache(config=config)])
def test_a_second_question_reads_only_what_is_new(kind):
    model, plain = pair()
    cache = kind(model.config)
    prompts = question(1), question(2, 20), question(3, 2), question(3, 2), tokens(1, 7, 9)
    fed = [assert_generates_alike(model, plain, x, cache)[1] for x in prompts]
    assert fed == [45, 20, 2, 1, 7]


@pytest.mark.parametrize("way", ["file", "pickle", "copy"])
def test_a_stored_cache_knows_its_tokens(way, tmp_path):
    model, plain = pair()
    cache = Cache(model.config)
    with torch.no_grad():
        model(question(1), **{CACHE: cache})
    cache.save(tmp_path / "cache")
    cache = {
        "file": lambda: Cache.load(tmp_path / "cache"),
        "pickle": lambda: pickle.loads(pickle.dumps(cache)),
        "copy": lambda: copy.deepcopy(cache),
    }[way]()
    assert assert_generates_alike(model, plain, question(2, 9), cache)[1] == 9


def test_a_cache_that_does_not_know_its_tokens_is_trusted():
    model, plain = pair()
    cache = Cache(model.config)
    for index, (k, v, *_) in enumerate(plain(DOCUMENT)[CACHE]):
        cache.append(k, v, index)
    prompt = torch.cat([DOCUMENT * 0 + 2, question(1)[:, 40:]], 1)
    found = model.generate(prompt, **{CACHE: cache}, **SETTINGS)
    assert_close(found.logits, plain.generate(question(1), **SETTINGS).logits)
    assert assert_generates_alike(model, plain, question(2), cache)[1] == 5


@needs("transformers", "5.4")  # before, `generate` cannot take the new tokens alone
def test_a_longer_mask_says_that_the_prompt_follows_the_cache():
    model, plain = pair()
    cache = Cache(model.config)
    with torch.no_grad():
        model(DOCUMENT, **{CACHE: cache})
    given = {CACHE: cache, "attention_mask": torch.ones(1, 45, dtype=torch.long)}
    found = model.generate(question(1)[:, 40:], **given, **SETTINGS)
    assert_close(found.logits, plain.generate(question(1), **SETTINGS).logits)


@pytest.mark.parametrize("kind", [Cache, lambda config: transformers.DynamicCache(config=config)])
def test_windows_beams_padding_and_lookup_give_what_a_new_cache_gives(kind):
    model, plain = pair("gemma3_text")
    cache = kind(model.config)
    for seed in (1, 2):
        assert_generates_alike(model, plain, question(seed, 9), cache)

    model, plain = pair()
    cache = kind(model.config)
    assert_generates_alike(model, plain, question(1), cache)
    assert assert_generates_alike(model, plain, question(2), cache, num_beams=2)[1] == 5
    assert assert_generates_alike(model, plain, question(3), cache, num_beams=2)[1] == 5
    assert_generates_alike(model, plain, question(4), cache)
    assert_generates_alike(model, plain, question(5), cache, **LOOKUP)
    padded = {"attention_mask": (torch.arange(45) > 2)[None].long()}
    assert assert_generates_alike(model, plain, question(5), cache, **padded)[1] == 45
