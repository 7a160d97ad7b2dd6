"""`causal_attention.transformers.Cache`, against eager attention on transformers' own cache."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from dropin_models import CACHE, DECODERS, assert_close, decoder_twins, tiny_config, tokens, twins
from support import has, needs
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
)

from causal_attention import KVCache
from causal_attention._caches.blocks import BlockStore
from causal_attention.transformers import Cache, register

pytestmark = pytest.mark.filterwarnings("error:.*causal_attention")

LENGTH = 45  # past a block of keys
LOGITS = {"max_new_tokens": 24, "return_dict_in_generate": True, "output_logits": True}


def padded():
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[1, :7] = 0
    return {"input_ids": tokens(2, LENGTH), "attention_mask": mask}


def repetitive():
    return {"input_ids": tokens(1, 5).repeat(1, 9)}


USES = {
    "greedy": padded,
    "sampled": lambda: padded() | {"do_sample": True, "num_return_sequences": 2},
    "beams": lambda: padded() | {"num_beams": 3},
    "chunked prefill": lambda: padded() | {"prefill_chunk_size": 16},
    "prompt lookup": lambda: repetitive() | {"prompt_lookup_num_tokens": 4, "eos_token_id": 99},
    "assisted": lambda: repetitive() | {"assistant_model": decoder_twins("llama")[1]},
}


def assert_generates_alike(ours, eager, options):
    results, theirs = [], {}
    if not has("transformers", "5.15") and options["input_ids"].shape[0] == 1:
        theirs = {"past_key_values": DynamicCache()}  # their sliding layers could not be cut
    for model, cache in ((ours, {"past_key_values": Cache(ours.config)}), (eager, theirs)):
        torch.manual_seed(0)
        results.append(model.generate(**options, **LOGITS, **cache))
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(results[0].logits, results[1].logits)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, use):
    with mock.patch.object(BlockStore, "read", autospec=True, side_effect=BlockStore.read) as read:
        assert_generates_alike(*decoder_twins(family), USES[use]())
    # Only latent attention copies the cache out, in the releases that cache it compressed.
    assert not read.called or family == "deepseek_v3"
    assert read.called or family != "deepseek_v3" or not has("transformers", "5.27")


GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
UNUSUAL = {
    "gemma3n_text": {
        **GROUPED, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "laurel_rank": 4,
        "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "diffllama": GROUPED,
}  # fmt: skip


@pytest.mark.parametrize(
    "family",
    [
        "gemma3n_text",
        pytest.param("lfm2", marks=needs("recurrent layers")),
        pytest.param("diffllama", marks=needs("transformers", "5.13")),  # once, it had no interface
    ],
)
@pytest.mark.parametrize("use", ["greedy", "beams"])
def test_shared_keys_recurrent_layers_and_models_that_work_on_the_cache(family, use):
    assert_generates_alike(*twins(tiny_config(family, **UNUSUAL[family])), USES[use]())


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [None, ("int8", "int4")])
@torch.no_grad()
def test_a_prompts_cache_serves_several_turns_after_a_copy_or_a_file(tmp_path, family, dtype):
    model, prompt = decoder_twins(family)[0], tokens(1, LENGTH)
    cache = Cache(model.config, dtype=dtype)
    model(prompt[:, :-3], **{CACHE: cache})
    cache.save(path := tmp_path / "prompt")

    def converse(cache):
        reply = model.generate(prompt, **{CACHE: cache}, max_new_tokens=5)
        return model.generate(
            torch.cat([reply, prompt[:, :9]], 1), **{CACHE: cache}, max_new_tokens=5
        )

    expected = converse(
        Cache(model.config, dtype=dtype) if dtype else DynamicCache(config=model.config)
    )
    for twin in (
        copy.deepcopy(cache),
        Cache.load(path),
        Cache.load(path, model.config),
        pickle.loads(pickle.dumps(cache)),
        cache,
    ):
        assert twin.nbytes == cache.nbytes
        assert torch.equal(converse(twin), expected)


@torch.no_grad()
def test_read_append_and_the_size_of_a_sliding_layer():
    ours, eager = twins(tiny_config("gemma2", max_position_embeddings=1024))
    cache, theirs, twin = Cache(ours.config), DynamicCache(config=eager.config), Cache(ours.config)
    ours(tokens(2, 900), **{CACHE: cache}), eager(tokens(2, 900), **{CACHE: theirs})
    assert_close(cache.read(), [(layer.keys, layer.values) for layer in theirs.layers])
    assert cache.nbytes == sum(x.nbytes for pair in cache.read() for x in pair)
    assert cache.layers[0].history.store.room <= 128
    twin.append(*cache.read(1), 1)
    assert_close(twin.read(), [None, cache.read(1)])
    ours(tokens(2, 1), **{CACHE: cache})
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_integers_stay_close_and_weights_can_be_asked_for(dtype):
    ours, eager = (model.to(dtype) for model in twins(tiny_config("llama")))
    expected = eager(tokens(1, LENGTH), output_attentions=True)
    for options in ({}, {"output_attentions": True}):
        found = ours(tokens(1, LENGTH), **{CACHE: Cache(ours.config, dtype="int8")}, **options)
        assert (found.logits - expected.logits).norm() < 0.04 * expected.logits.norm()
    torch.testing.assert_close(found.attentions, expected.attentions, atol=0.05, rtol=0)


def test_with_a_dtype_forward_works_with_gradients_on_and_backward_is_refused():
    ours = decoder_twins("llama")[0]
    logits = ours(tokens(1, 9), **{CACHE: Cache(ours.config, dtype="int8")}).logits
    with torch.no_grad():
        assert_close(logits, ours(tokens(1, 9), **{CACHE: Cache(ours.config, dtype="int8")}).logits)
    with pytest.raises(RuntimeError, match="no gradient passes"):
        logits.sum().backward()


@torch.no_grad()
@pytest.mark.parametrize("part", ["model", "layers"])
def test_a_compiled_model(part):
    (ours, eager), graphs = twins(tiny_config("llama")), []
    torch.compiler.reset()
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    cache, ids = Cache(ours.config), tokens(1, 9)
    found = [ours(part, **{CACHE: cache}).logits for part in ids.split([7, 1, 1], 1)]
    assert_close(torch.cat(found, 1), eager(ids).logits)
    assert bool(graphs) == (part == "layers")  # pieces of a model would be slower than no graph


def test_what_it_cannot_serve_is_refused_by_name(tmp_path):
    ours, eager = decoder_twins("llama")
    with pytest.raises(ValueError, match="llama runs with attn_implementation='eager'"):
        eager.generate(tokens(1, 4), **{CACHE: Cache(eager.config)}, max_new_tokens=2)
    with pytest.raises(ValueError, match="t5 has an encoder"):
        Cache(AutoConfig.for_model("t5"))
    with pytest.raises(ValueError, match="falcon_h1 has hybrid layers"):
        Cache(AutoConfig.for_model("falcon_h1"))
    with pytest.raises(AttributeError, match=r"transformers\.Cache\(model.config\)"):
        ours.generate(tokens(1, 4), **{CACHE: KVCache()}, max_new_tokens=2)
    Cache(ours.config).save(tmp_path / "cache")
    with pytest.raises(ValueError, match="expected mistral's"):
        Cache.load(tmp_path / "cache", tiny_config("mistral"))
    with pytest.raises(ValueError, match=r"holds a 'causal_attention.transformers.Cache'"):
        KVCache.load(tmp_path / "cache")


def saved_by(model, path, **options):
    cache = Cache(model.config, **options)
    model(tokens(1, 9), **{CACHE: cache})
    cache.save(path)
    return cache


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3", {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}, "family"),
        ("llama", {"rope_theta": 500.0}, r"rotary bases \[10000.0\], and not \[500.0\]"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rotary factors"),
        ("llama", {"num_attention_heads": 8}, "heads 4, and not 8"),
        ("llama", {}, "other weights"),
    ],
)
@torch.no_grad()
def test_another_models_file_or_pickle_is_refused(tmp_path, family, changes, words):
    maker, other = decoder_twins("llama")[0], twins(tiny_config(family, **changes))[0]
    cache = saved_by(maker, path := tmp_path / "cache")
    Cache.load(path).save(path)  # it stays the maker's
    if changes:
        with pytest.raises(ValueError, match=words):
            Cache.load(path, other.config)
    else:
        other.model.layers[0].mlp.up_proj.weight.mul_(1.001)  # a light fine-tune
    for loaded in (copy.deepcopy(Cache.load(path)), pickle.loads(pickle.dumps(cache))):
        for _ in range(2):
            with pytest.raises(ValueError, match=words):
                other(tokens(1, 1), **{CACHE: loaded})
        maker(tokens(1, 1), **{CACHE: loaded})
        assert loaded.get_seq_length() == 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_the_same_weights_in_another_type_or_without_the_head_are_accepted(tmp_path, dtype):
    wide, narrow = decoder_twins("llama")[0], twins(tiny_config("llama"))[0].to(dtype)
    for maker, user in ((wide, narrow), (narrow, wide), (wide, wide.model)):
        saved_by(maker, tmp_path / "cache", dtype="int8")
        user(tokens(1, 1), **{CACHE: (loaded := Cache.load(tmp_path / "cache"))})
        assert loaded.get_seq_length() == 10


@pytest.mark.slow
def test_a_real_model_generates_the_tokens_of_sdpa_alone_and_in_a_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    register()
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = tokenizer(["The three primary colours are", "Once upon a time, " * 12]).input_ids
    settings = GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1)

    def alone(make_cache):
        return [
            model.generate(torch.tensor([x]), settings, **{CACHE: make_cache()})[
                0, len(x) :
            ].tolist()
            for x in prompts
        ]

    expected = alone(lambda: None)
    model.set_attn_implementation("causal_attention")
    assert alone(lambda: Cache(model.config)) == expected
    assert alone(lambda: Cache(model.config, dtype="int8"))[1] == expected[1]
    pool = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=32, max_batch_tokens=32)
    together = model.generate_batch(
        prompts, settings, continuous_batching_config=pool, progress_bar=False
    )
    assert [result.generated_tokens for result in together.values()] == expected
