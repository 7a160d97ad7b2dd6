"""Each document that is packed into a row gives what it gives alone, on every route."""

import copy
import pickle

import pytest
import torch
import transformers
from dropin_models import (
    CACHE,
    OURS,
    apart,
    assert_close,
    decoder_twins,
    edges_of,
    gradients,
    make_mask,
    positions_of,
    runs_without_dense_masks,
    tiny_config,
    tokens,
    twins,
)
from support import has, needs, python_output
from transformers import AutoModel, DynamicCache, StaticCache

from causal_attention.transformers import Cache
from causal_attention.transformers._documents import Packing, find_starts
from causal_attention.transformers._layer import attention_forward

pytestmark = pytest.mark.filterwarnings("error:.*causal_attention builds")

ROWS = [7, 1, 4], [3, 9]
IDS, POSITIONS = tokens(2, 12), positions_of(*ROWS)
SMALL = {"intermediate_size": 32, "num_key_value_heads": 4}
ENCODERS = {
    "bert": {"intermediate_size": 32},
    "modernbert": {
        "intermediate_size": 32,
        "local_attention": 4,
        "cls_token_id": 1,
        "sep_token_id": 1,
    },
}
CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config=config, max_cache_len=16),
    "ours": Cache,
}


@needs("transformers", "5.3")  # before, they had attention of their own
@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_encoders(family, method):
    ours, eager = twins(tiny_config(family, **ENCODERS[family]), AutoModel)
    with runs_without_dense_masks():
        packed = getattr(ours, method)(IDS, position_ids=POSITIONS)[0]
    assert_close(packed, apart(eager, IDS, *ROWS))


@needs("transformers", "5.0")
def test_cu_seq_lens_alone_where_the_layers_are_not_given_them():
    ours, eager = twins(tiny_config("stablelm", **SMALL))
    with runs_without_dense_masks():
        packed = ours(IDS, **edges_of(ROWS[0] + ROWS[1])).logits
    assert_close(packed, apart(eager, IDS, *ROWS))


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_a_model_that_hides_the_documents_from_its_layers_is_refused(route):
    ours, eager = twins(tiny_config("markuplm", intermediate_size=32), AutoModel)
    if route == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="eager")
    assert_close(ours(IDS, position_ids=positions_of([12], [12]) + 1)[0], eager(IDS)[0])
    with pytest.raises((ValueError, RuntimeError), match=r"would mix: Markup.* does not tell"):
        ours(IDS, position_ids=POSITIONS)


def test_a_model_whose_other_layers_would_mix_the_documents_is_refused():
    ours, eager = twins(tiny_config("lfm2", full_attn_idxs=[1], **SMALL))
    padded = {"attention_mask": (torch.arange(12) >= torch.tensor([[0], [3]])).long()}
    assert torch.equal(*(x.generate(IDS, **padded, max_new_tokens=2) for x in (ours, eager)))
    with pytest.raises(ValueError, match=r"would mix: Lfm2.* carry a state"):
        ours(IDS, position_ids=POSITIONS)


def test_cu_seq_lens_alone_on_gpt2():
    ours, eager = twins(tiny_config("gpt2"))
    for model in (ours, eager):  # its positions are absolute, and these count on
        torch.nn.init.zeros_(model.transformer.wpe.weight)
    assert_close(ours(IDS, **edges_of(ROWS[0] + ROWS[1])).logits, apart(eager, IDS, *ROWS))


@pytest.mark.parametrize(
    ("positions", "real", "expected"),
    [
        ([0, 1, 2, 0, 0, 1], None, [3, 4]),
        ([2, 3, 4, 2, 3, 2], None, [3, 5]),  # RoBERTa counts from 2
        ([7, 8, 9, 0, 1, 2], None, [3]),  # the end of a document that began in another row
        ([0, 1, 2, 3, 2, 3], None, [4]),
        ([0, 1, 5, 6, 7, 9], None, []),
        ([0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1], []),
        ([1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1], []),
        ([0, 1, 0, 2, 1, 1], [1, 1, 0, 1, 0, 0], []),
        ([1, 0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 1], [4]),
        ([0, 1, 1, 1, 2, 3], None, []),  # an image whose tokens share a position
        ([0, 0, 0, 1, 2, 2], None, []),
        ([[0, 1, 1, 1, 1, 4], [0, 1, 1, 1, 2, 4], [0, 1, 2, 3, 1, 4]], None, []),  # and as a grid
        ([[0, 0, 0, 0, 0, 1], [0, 0, 1, 1, 0, 1], [0, 1, 0, 1, 0, 1]], None, [4]),
    ],
)
def test_where_documents_start(positions, real, expected):
    packing = Packing(torch.tensor(positions)[..., None, :])
    starts = find_starts(packing, torch.arange(6)[None], 0, 6, real and torch.tensor([real]))
    assert ([] if starts is None else starts[0].nonzero()[:, 0].tolist()) == expected


@needs("transformers", "5.3")
def test_the_grid_of_an_image_is_not_packing():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Qwen2VLConfig(
        text_config={**text, **SMALL, "initializer_range": 0.2, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=1,
    )
    ids = IDS[:1].index_fill(1, torch.arange(2, 8), 1)
    inputs = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    inputs |= {"mm_token_type_ids": (ids == 1).long(), "max_new_tokens": 2}
    assert_close(
        *(
            model.generate(ids, **inputs, output_logits=True, return_dict_in_generate=True).logits
            for model in twins(config, transformers.AutoModelForImageTextToText)
        )
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("cache", CACHES)
@torch.no_grad()
def test_documents_stay_apart_in_a_cache(family, cache):
    ours, eager = decoder_twins(family)
    held = {CACHE: CACHES[cache](ours.config)}
    with runs_without_dense_masks():
        parts = [
            ours(IDS[:, first:end], position_ids=POSITIONS[:, first:end], **held).logits
            for first, end in [(0, 3), (3, 4), (4, 9), (9, 10), (10, 12)]
        ]
    assert_close(torch.cat(parts, 1), apart(eager, IDS, *ROWS))


@needs("transformers", "5.3")  # before, `generate` did not count on from the given positions
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_continues_the_last_document(cache):
    ours, eager = decoder_twins("qwen2")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual = ours.generate(
        IDS[1:], position_ids=POSITIONS[1:], cache_implementation=cache, **options
    )
    assert_close(actual.logits, eager.generate(IDS[1:, 3:], **options).logits)


@pytest.mark.parametrize("cache", ["dynamic", "ours"])
@torch.no_grad()
def test_documents_follow_a_caches_copies_rows_and_cuts(cache):
    ours, eager = decoder_twins("llama")
    held = CACHES[cache](ours.config)
    ours(IDS, position_ids=POSITIONS, **{CACHE: held})
    held = pickle.loads(pickle.dumps(copy.deepcopy(held)))
    held.batch_repeat_interleave(2)
    held.batch_select_indices(torch.tensor([0, 3]))
    held.reorder_cache(torch.tensor([1, 0]))
    held.crop(-6)
    rest = ours(IDS.flip(0)[:, 6:], position_ids=POSITIONS.flip(0)[:, 6:], **{CACHE: held}).logits
    assert_close(rest.flip(0), apart(eager, IDS, *ROWS)[:, 6:])


@torch.no_grad()
def test_a_file_would_lose_the_documents_and_is_refused(tmp_path):
    ours, _ = decoder_twins("llama")
    ours(IDS, position_ids=POSITIONS, **{CACHE: (held := Cache(ours.config))})
    with pytest.raises(ValueError, match="holds packed documents"):
        held.save(tmp_path / "cache")


@pytest.mark.parametrize(
    ("family", "whole"),
    [
        ("llama", True),
        ("gemma2", False),
        pytest.param("llama4_text", True, marks=[needs("torch", "2.13"), pytest.mark.slow]),
    ],
)
@torch.no_grad()
def test_one_compiled_model_serves_any_packing(family, whole):
    ours, eager = decoder_twins(family)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=whole, backend="eager")
    for rows in (([12], [12]), ROWS):
        with runs_without_dense_masks():
            packed = compiled(IDS, position_ids=positions_of(*rows), use_cache=True).logits
        assert_close(packed, apart(eager, IDS, *rows))


@torch.no_grad()
def test_a_compiled_step_keeps_to_its_document_and_refuses_to_start_one():
    ours, eager = decoder_twins("llama")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")

    def step_after(length):
        held = {CACHE: CACHES["static"](ours.config)}
        ours(IDS[:, :length], position_ids=POSITIONS[:, :length], **held)
        if not has("transformers", "5.4"):
            held["cache_position"] = torch.tensor([length])
        return compiled(IDS[:, [length]], position_ids=POSITIONS[:, [length]], **held).logits

    assert_close(step_after(7), apart(eager, IDS, *ROWS)[:, [7]])
    with pytest.raises(RuntimeError, match="cannot start a cache's second document"):
        step_after(3)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_follows_new_positions(strict):
    ours, eager = decoder_twins("llama")
    inputs = {"attention_mask": torch.ones_like(IDS), "use_cache": False, "return_dict": False}
    unpacked = {**inputs, "position_ids": positions_of([12], [12])}
    program = torch.export.export(ours, (IDS,), unpacked, strict=strict).module()
    assert_close(program(IDS, **inputs, position_ids=POSITIONS)[0], apart(eager, IDS, *ROWS))


def test_checkpointing_recomputes_with_the_same_documents():
    ours, eager = twins(tiny_config("mistral"))
    enable = getattr(ours.train(), "activation_checkpointing_enable", None)
    enable() if enable else ours.gradient_checkpointing_enable({"use_reentrant": False})
    packed = ours(IDS, position_ids=POSITIONS, attention_mask=torch.ones_like(IDS)).logits
    alone = apart(eager, IDS, *ROWS)
    assert_close(gradients(ours, packed.square().mean()), gradients(eager, alone.square().mean()))


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_layer_outside_any_model_reads_its_own_positions(has_mask):
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    mask = make_mask(1, 6, 6) if has_mask else None
    out, _ = attention_forward(None, q, k, v, mask, position_ids=positions_of([4, 2]))
    assert_close(out[:, 4:], attention_forward(None, *(x[:, :, 4:] for x in (q, k, v)))[0])


def test_a_4d_mask_overrules_the_positions():
    ours, eager = decoder_twins("llama")
    inputs = {"position_ids": POSITIONS, "attention_mask": torch.zeros(2, 1, 12, 12)}
    assert_close(ours(IDS, **inputs).logits, eager(IDS, **inputs).logits)


def test_the_default_collator_needs_no_options():
    ours, eager = decoder_twins("llama")
    documents = [{"input_ids": x.tolist()} for x in IDS[0].split(ROWS[0])]
    packed = ours(**transformers.DataCollatorWithFlattening()(documents)).logits
    assert_close(packed, apart(eager, IDS[:1], ROWS[0]))


@torch.no_grad()
def test_a_model_that_is_unpickled_or_switched_in_a_new_process(tmp_path):
    models = twins(tiny_config("gpt2"))[0], twins(tiny_config("llama"))[1]
    torch.save((models, IDS, POSITIONS), tmp_path / "saved")
    source = f"""
    import torch
    models, ids, positions = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
    models[1].set_attn_implementation({OURS!r})
    for model in models:
        last = model(ids, position_ids=positions).logits[1:, 3:]
        print(torch.allclose(last, model(ids[1:, 3:]).logits, atol=1e-4))
    """
    assert python_output(source).split() == ["True", "True"]
