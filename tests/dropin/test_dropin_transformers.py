"""Encoders, unusual masks, keywords, compilation and the real models."""

import contextlib
import copy
import types

import numpy as np
import pytest
import torch
import transformers
from dropin_models import (
    LAYERS,
    OURS,
    assert_close,
    decoder_twins,
    gradients,
    kernel_calls,
    make_mask,
    runs_without_dense_masks,
    their_mask,
    tiny_config,
    tokens,
    twins,
)
from support import has, needs, skip_before
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers import masking_utils as rules
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from causal_attention.transformers import Cache, register
from causal_attention.transformers._layer import attention_forward

SEQ2SEQ = {
    "bart": {
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        "init_std": 0.2,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
}


def seq2seq_twins(family):
    config = AutoConfig.for_model(
        family, vocab_size=64, decoder_start_token_id=2, **SEQ2SEQ[family]
    )
    return twins(config, AutoModelForSeq2SeqLM)


def padded_source():
    mask = torch.ones(2, 11, dtype=torch.long)
    mask[1, 7:] = 0
    return {"input_ids": tokens(2, 11), "attention_mask": mask}


def layer_inputs(queries=6, keys=6):
    torch.manual_seed(0)
    return torch.randn(1, 2, queries, 8), torch.randn(1, 2, keys, 8), torch.randn(1, 2, keys, 8)


def expected_layer(q, k, v, visible):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)


@pytest.mark.parametrize("family", SEQ2SEQ)
@pytest.mark.parametrize("padded", [False, True])
def test_encoder_decoder_training(family, padded):
    """T5 also needs the gradient of its position bias."""
    skip_before("transformers", "5.16" if family == "t5" else "4.57")  # it had its own attention
    source = padded_source() if padded else {"input_ids": tokens(2, 11)}
    results = []
    with kernel_calls() as plans:
        for model in seq2seq_twins(family):
            result = model(**source, labels=tokens(2, 5, seed=1))
            results.append((result.logits, gradients(model, result.loss)))
    assert sum(not plan.weights_only for plan in plans) == 3 * LAYERS
    assert_close(*results)


@pytest.mark.parametrize("family", SEQ2SEQ)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_encoder_decoder_generation(family, cache):
    skip_before("transformers", "5.16" if family == "t5" else "4.57")
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    with kernel_calls() as plans:
        logits = [
            model.generate(**padded_source(), cache_implementation=cache, **options).logits
            for model in seq2seq_twins(family)
        ]
    assert plans
    assert_close(*logits)


def test_whisper():
    config = AutoConfig.for_model(
        "whisper", vocab_size=64, num_mel_bins=8, max_source_positions=10, pad_token_id=0,
        **SEQ2SEQ["bart"],
    )  # fmt: skip
    ours, eager = twins(config, transformers.AutoModelForSpeechSeq2Seq)
    inputs = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens(2, 5)}
    with runs_without_dense_masks():
        actual = ours(**inputs).logits
    assert_close(actual, eager(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_decoder_can_be_made_bidirectional(family):
    ours, eager = decoder_twins(family)
    with runs_without_dense_masks():
        actual = ours(**padded_source(), is_causal=False).logits
    assert_close(actual, eager(**padded_source(), is_causal=False).logits)


def test_gemma3_image_tokens_look_ahead():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config={**vision, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=1,
    )
    ours, eager = twins(config, transformers.AutoModelForImageTextToText)
    ids = tokens(1, 14)
    ids[0, 2:6] = ids[0, 8:12] = 1
    inputs = {"token_type_ids": (ids == 1).long(), "pixel_values": torch.randn(2, 3, 8, 8)}
    for model in (ours, eager):  # it starts as zeros, which would make all image tokens alike
        torch.manual_seed(0)
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    # Earlier releases use a function of the model's own, which can only be evaluated densely.
    in_bounds = runs_without_dense_masks if has("transformers", "5.9") else contextlib.nullcontext
    with kernel_calls() as plans, in_bounds():
        actual = ours(ids, **inputs).logits
    assert plans[-1].options.mask.to_dense(14, 14)[0, 2, 5]
    assert_close(actual, eager(ids, **inputs).logits)


@needs("transformers", "5.13")  # before, this one also made its own mask
def test_a_model_with_its_own_attention_stays_right_and_says_so():
    ours, eager = twins(tiny_config("bloom"))
    with pytest.warns(UserWarning, match="the kernel is not used"):
        actual = ours(**padded_source()).logits
    assert_close(actual, eager(**padded_source()).logits)


def test_a_model_mask_reads_as_the_eager_mask():
    mask, expected = make_mask(2, 3, 5, q_offset=2), their_mask(rules.eager_mask, 2, 3, 5, 2)
    assert mask.to("cpu").mask is mask.mask
    with pytest.warns(UserWarning, match="builds it in full"):
        assert torch.equal(mask[:, :, :, :4], expected[:, :, :, :4])
    assert torch.equal(mask == 0, expected == 0)
    assert torch.equal(torch.cat([mask, mask]), torch.cat([expected, expected]))
    assert torch.equal(mask.squeeze(1), expected.squeeze(1))


def test_a_mask_does_not_follow_a_changing_offset():
    offset = torch.tensor(2)
    mask = make_mask(1, 1, 6, q_offset=offset)
    offset += 1
    assert mask.visible().flatten().tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_layers_share_one_mask_that_holds_no_arrays(family):
    ids = tokens(2, 9)
    with kernel_calls() as plans:
        decoder_twins(family)[0].generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=3
        )
    assert len({id(plan.options.mask) for plan in plans}) == 3
    assert not any(isinstance(x, np.ndarray) for p in plans for x in p.bounds())


@pytest.mark.parametrize(
    ("attribute", "keywords", "sees"),
    [
        (True, {}, lambda ahead: ahead <= 0),
        (False, {}, lambda ahead: ahead < 99),
        (True, {"is_causal": False}, lambda ahead: ahead < 99),
        (False, {"is_causal": True}, lambda ahead: ahead <= 0),
        (True, {"sliding_window": 2}, lambda ahead: (ahead <= 0) & (ahead > -2)),
        (False, {"sliding_window": 2}, lambda ahead: ahead.abs() < 2),
    ],
)
def test_with_no_mask_the_keywords_then_the_module_decide(attribute, keywords, sees):
    q, k, v = layer_inputs(4, 6)
    out, _ = attention_forward(
        types.SimpleNamespace(is_causal=attribute), q, k, v, None, **keywords
    )
    assert out.is_contiguous()
    assert_close(out, expected_layer(q, k, v, sees(torch.arange(6) - torch.arange(2, 6)[:, None])))


def test_a_layer_with_neither_a_mask_nor_is_causal_is_causal_as_in_sdpa():
    module = torch.nn.Module()
    for inputs in (layer_inputs(6, 6), layer_inputs(1, 6)):
        expected, _ = sdpa_attention_forward(module, *inputs, None)
        assert_close(attention_forward(module, *inputs, None)[0], expected)
    with pytest.raises(ValueError, match="4 queries for 6 keys, and neither a mask nor is_causal"):
        attention_forward(module, *layer_inputs(4, 6), None)


def test_cu_seq_lens_with_no_mask_align_each_sequence():
    q, k, v = layer_inputs(3, 6)
    edges = {"cu_seq_lens_q": torch.tensor([0, 2, 3]), "cu_seq_lens_k": torch.tensor([0, 3, 6])}
    out, _ = attention_forward(None, q, k, v, None, is_causal=True, **edges)
    visible = torch.tensor([[1, 1, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]).bool()
    assert_close(out, expected_layer(q, k, v, visible))


@pytest.mark.parametrize(
    ("for_q", "for_k", "message"),
    [
        ([0, 3], None, "cu_seq_lens_k is None"),
        ([0, 2], [0, 6], "cu_seq_lens_q ends at 2"),
        ([0, 3], [0, 3], "cover the cached keys"),
        ([0, 3], [0, 3, 6], "cu_seq_lens_k has 3 entries"),
    ],
)
def test_cu_seq_lens_that_do_not_fit_are_refused(for_q, for_k, message):
    mask = make_mask(1, 3, 6, q_offset=3)
    with pytest.raises(ValueError, match=message):
        attention_forward(None, *layer_inputs(3, 6), mask, cu_seq_lens_q=for_q, cu_seq_lens_k=for_k)


@pytest.mark.parametrize("name", ["indices", "sinks", "head_mask", "window_size", "never_seen"])
def test_a_keyword_that_is_not_known_to_be_harmless_is_refused_by_name(name):
    model = decoder_twins("llama")[0]
    with pytest.raises(ValueError, match=f"passes {name},"):
        model(tokens(1, 4), **{name: torch.zeros(1)})
    assert_close(model(tokens(1, 4), **{name: None}).logits, model(tokens(1, 4)).logits)


def test_a_processors_output_is_harmless_unless_eager_attention_reads_it(monkeypatch):
    model = decoder_twins("qwen2")[0]
    assert_close(model(tokens(1, 4), image_sizes=[2]).logits, model(tokens(1, 4)).logits)
    monkeypatch.setattr(
        "transformers.models.qwen2.modeling_qwen2.eager_attention_forward", lambda image_sizes: None
    )
    with pytest.raises(ValueError, match="passes image_sizes,"):
        model(tokens(1, 4), image_sizes=[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_later_layers_reuse_the_checks_only_for_the_same_call(dtype):
    q, k, v = (x.to(dtype) for x in layer_inputs())
    mask = make_mask(1, 6, 6)
    with kernel_calls() as plans:
        first, again = (attention_forward(None, q, k, v, mask)[0] for _ in range(2))
    assert plans[0] is plans[1]
    assert torch.equal(first, again)

    for values, options in [
        (v[..., :4], {}),
        (v, {"scaling": 2.0}),
        (v, {"softcap": 0.5}),
        (v, {"s_aux": torch.ones(2)}),
        (v, {"position_bias": torch.eye(6)}),
        (v.clone().requires_grad_(), {}),
    ]:
        attention_forward(None, q, k, v, mask)
        actual, expected = (
            attention_forward(None, q, k, values, x, **options)[0]
            for x in (mask, make_mask(1, 6, 6))
        )
        assert torch.equal(actual, expected)
        assert actual.requires_grad == values.requires_grad


def test_autocast_mixes_types():
    q, k, v = layer_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = attention_forward(None, q, k, v.bfloat16(), None, is_causal=False)
    exact = expected_layer(*(x.bfloat16().float() for x in (q, k, v)), None)
    torch.testing.assert_close(out, exact.bfloat16())


def test_returned_weights_are_those_left_by_dropout():
    q, k, v = layer_inputs()
    out, weights = attention_forward(None, q, k, v, None, dropout=0.5, output_attentions=True)
    assert (weights == 0).any()
    assert_close(out, (weights @ v).transpose(1, 2))


def test_checkpointing_replays_dropout():
    plain = twins(tiny_config("llama", attention_dropout=0.3))[0].train()
    checkpointed = copy.deepcopy(plain)
    enable = getattr(checkpointed, "activation_checkpointing_enable", None)
    enable() if enable else checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    ids, results = tokens(2, 9), []
    with kernel_calls() as plans:
        for model in (plain, checkpointed):
            torch.manual_seed(3)
            results.append(gradients(model, model(ids, labels=ids, use_cache=False).loss))
    assert {plan.options.dropout for plan in plans} == {0.3}
    assert_close(*results)


@pytest.mark.parametrize(
    ("family", "padded", "whole"),
    [("llama", True, True), ("mistral", False, False), ("gemma2", False, True)],
)
@torch.no_grad()
def test_a_model_compiles(family, padded, whole):
    ours, eager = decoder_twins(family)
    inputs = padded_source() if padded else {"input_ids": tokens(2, 11)}
    is_dense = family == "gemma2" and not (has("torch", "2.13") and has("transformers", "5.23"))
    torch.compiler.reset()
    with pytest.warns(match="mask in full") if is_dense else runs_without_dense_masks():
        actual = torch.compile(ours, fullgraph=whole, backend="eager")(**inputs, use_cache=False)
    assert_close(actual.logits, eager(**inputs, use_cache=False).logits)


def test_static_decoding_compiles_once():
    ours, eager = twins(tiny_config("llama"))
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    options = {"max_new_tokens": 6, "cache_implementation": "static", **padded_source()}
    assert torch.equal(ours.generate(**options, compile_config=config), eager.generate(**options))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_generate_the_same_tokens_as_eager(name):
    register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=OURS, dtype=torch.float32
    )
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The three primary colours are", "Once upon a time, in a town by the sea, there was"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 20, "do_sample": False, **inputs}
    with runs_without_dense_masks():
        results = [model.generate(**options, cache_implementation=x) for x in ("dynamic", "static")]
    model.set_attn_implementation("eager")
    with kernel_calls() as plans:
        expected = model.generate(**options)
    assert not plans
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@needs("transformers", "5.27")
def test_gemma4_prefills_images_without_a_dense_mask(cache):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    text = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "sliding_window": 5}
    config = transformers.Gemma4Config(
        text_config={**sizes, **text, "use_bidirectional_attention": "vision"},
        vision_config={**sizes, "patch_size": 2, "pooling_kernel_size": 2},
        image_token_id=1,
    )
    ours, eager = twins(config, transformers.AutoModelForImageTextToText)
    ids = tokens(2, 14)
    ids[0, 2:6] = ids[1, 8:12] = 1
    places = torch.tensor([[i % 4, i // 4] for i in range(16)] + [[-1, -1]] * 4)
    inputs = {
        "attention_mask": (torch.arange(14) >= torch.tensor([[0], [3]])).long(),
        "mm_token_type_ids": (ids == 1).long(),
        "pixel_values": torch.rand(2, 20, 12),
        "image_position_ids": places.expand(2, -1, -1),
        "max_new_tokens": 3,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with kernel_calls() as plans, runs_without_dense_masks():
        actual = ours.generate(ids, **inputs).logits
    assert plans[2].options.mask.to_dense(14, plans[2].keys)[0, 2, 5]
    assert_close(actual, eager.generate(ids, **inputs).logits)


@pytest.mark.filterwarnings("error:.*causal_attention")
@pytest.mark.parametrize("cache", ["dynamic", "static", "ours"])
@needs("transformers", "5.27")
def test_gemma4_shares_keys_without_a_dense_mask(cache):
    """Its last layers attend only from the tokens whose logits are kept."""
    config = tiny_config(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=5,
        layer_types=["sliding_attention", "full_attention"] * 2, vocab_size_per_layer_input=64,
        hidden_size_per_layer_input=8, intermediate_size=16, head_dim=8, num_key_value_heads=2,
    )  # fmt: skip
    ours, eager = twins(config)
    inputs = {"attention_mask": (torch.arange(14) >= torch.tensor([[0], [3]])).long()}
    inputs |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    choice = {"cache": Cache(ours.config)} if cache == "ours" else {"cache_implementation": cache}
    with kernel_calls() as plans, runs_without_dense_masks():
        actual = ours.generate(tokens(2, 14), **inputs, **choice).logits
    assert [plan.queries for plan in plans[:4]] == [14, 14, 1, 1]
    assert_close(actual, eager.generate(tokens(2, 14), **inputs).logits)
