"""A cache that is passed to `generate` again."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from dropin_enabled import LOOKUP, SETTINGS, assert_generates_alike, pair
from dropin_models import CACHE, assert_close, tiny_config, tokens
from support import needs

from causal_attention.transformers import Cache, enable

DOCUMENT = tokens(1, 40)
either_cache = pytest.mark.parametrize(
    "kind", [Cache, lambda config: transformers.DynamicCache(config=config)]
)


def question(seed, length=5):
    return torch.cat([DOCUMENT, torch.full((1, 1), 2 + seed), tokens(1, length - 1, seed)], 1)


@either_cache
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


def test_a_shallow_copy_leaves_the_cache_as_it_was():
    model, plain = pair()
    cache = model.generate(DOCUMENT, **SETTINGS)[CACHE]
    assert_generates_alike(model, plain, question(1, 9), copy.copy(cache))
    assert cache.get_seq_length() == 43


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


@either_cache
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


@either_cache
def test_embeddings_and_token_types_never_pass_for_another_prompt(kind):
    model, plain = pair("gpt2")
    cache, embed = kind(model.config), torch.no_grad()(model.get_input_embeddings())
    for seed, as_ids in enumerate([False, False, True, False]):
        ids = question(seed, 5 + 6 * seed)
        given = {"prompt": ids} if as_ids else {"prompt": None, "inputs_embeds": embed(ids)}
        assert_generates_alike(model, plain, cache=cache, **given)
    for kind_of_token in (0, 3, 4, 0):
        types = torch.full((1, 45), kind_of_token)
        assert_generates_alike(model, plain, question(1), cache, token_type_ids=types)

    own, _ = assert_generates_alike(model, plain, None, inputs_embeds=embed(question(1)))
    assert_generates_alike(model, plain, question(2, 20), own)


def test_what_a_compiled_model_fed_does_not_pass_for_another_prompt():
    model, plain = pair(num_hidden_layers=1)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    cache = transformers.DynamicCache(config=model.config)
    model.generate(question(1), **{CACHE: cache}, max_new_tokens=1)
    del model.forward
    assert_generates_alike(model, plain, question(2, 20), cache)


@torch.no_grad()
def test_unknown_tokens_are_not_read_again_from_their_stand_ins():
    model, _ = pair("mistral")
    cache = Cache(model.config)
    model(inputs_embeds=torch.randn(1, 40, 32), **{CACHE: cache})
    model.generate(question(1), **{CACHE: cache}, **SETTINGS)
    with pytest.raises(ValueError, match="does not know its first tokens"):
        model.generate(question(2), **{CACHE: cache}, **SETTINGS)
    assert cache.get_seq_length() == 48


def test_other_weights_are_refused_before_anything_is_cut(tmp_path):
    model, _ = pair("mistral")
    cache = model.generate(question(1), **SETTINGS)[CACHE]
    cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="family 'mistral', and not 'llama'"):
        pair()[0].generate(tokens(1, 7, 9), **{CACHE: Cache.load(tmp_path / "cache")})
    model.model.norm.weight.data += 1
    with pytest.raises(ValueError, match="other weights"):
        model.generate(question(2), **{CACHE: cache}, **SETTINGS)
    assert cache.get_seq_length() == 48


IMAGE = 2
TEXT = DOCUMENT[:, :9].clamp(min=8)


def with_image(length, ending):
    return torch.tensor([[*TEXT[0], 4, *[IMAGE] * length, 5, *ending]])


def pair_that_sees(config):
    torch.manual_seed(0)
    plain = transformers.AutoModelForImageTextToText.from_config(config).eval()
    plain.generation_config.suppress_tokens = [IMAGE]
    return enable(copy.deepcopy(plain)), plain


def assert_answers_from_the_cache(model, plain, prompt, cache, image):
    found = model.generate(prompt, **{CACHE: cache}, **SETTINGS)
    assert_close(found.logits, plain.generate(prompt, **image, **SETTINGS).logits)


def test_an_image_is_kept_or_read_again_but_never_lost():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
    vision |= {"model_type": "clip_vision_model", "num_attention_heads": 2, "image_size": 8}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_config("llama").to_dict(), image_token_index=IMAGE,
        image_seq_length=4, vision_feature_layer=-1,
    )  # fmt: skip
    model, plain = pair_that_sees(config)
    cache, (first, second) = Cache(model.config), torch.randn(2, 1, 3, 8, 8)
    with torch.no_grad():
        model(with_image(4, []), pixel_values=first, **{CACHE: cache})
    assert_generates_alike(model, plain, with_image(4, [9, 10]), cache, pixel_values=second)
    assert_answers_from_the_cache(
        model, plain, with_image(4, [11]), cache, {"pixel_values": second}
    )
    held = cache.get_seq_length()
    with pytest.raises(ValueError, match="must read the prompt's images or sounds again"):
        model.generate(with_image(4, [12]), **{CACHE: cache}, **LOOKUP)
    assert cache.get_seq_length() == held


def test_positions_that_an_image_shifts_go_with_the_cache(tmp_path):
    rotary = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_scaling": rotary, "bos_token_id": 1, "eos_token_id": None},
        vision_config=vision | {"temporal_patch_size": 1}, image_token_id=IMAGE, video_token_id=3,
        vision_start_token_id=4, vision_end_token_id=5,
    )  # fmt: skip
    model, plain = pair_that_sees(config)
    pixels = {"pixel_values": torch.randn(64, 12), "image_grid_thw": torch.tensor([[1, 8, 8]])}

    def image_in(prompt):
        is_marked = "mm_token_type_ids" in inspect.signature(plain.forward).parameters
        return pixels | ({"mm_token_type_ids": (prompt == IMAGE).int()} if is_marked else {})

    cache, first, second = Cache(model.config), with_image(16, [9, 10]), with_image(16, [11, 12])
    assert_generates_alike(model, plain, first, cache, **image_in(first))
    cache.save(tmp_path / "cache")
    assert_generates_alike(model, plain, TEXT)  # the model forgets the shift
    assert_answers_from_the_cache(model, plain, second, cache, image_in(second))
    assert assert_generates_alike(model, plain, TEXT, cache)[1] == 1
    with pytest.raises(ValueError, match="must read the prompt's images"):
        model.generate(second, **{CACHE: Cache.load(tmp_path / "cache")}, **SETTINGS)
