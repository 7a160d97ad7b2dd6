"""Nine families of decoders against eager attention, in the ways that people use them."""

import pytest
import torch
from dropin_models import (
    CACHE,
    DECODERS,
    LAYERS,
    apart,
    assert_close,
    decoder_twins,
    edges_of,
    gradients,
    kernel_calls,
    positions_of,
    runs_without_dense_masks,
    tokens,
)
from support import skip_before
from transformers import DynamicCache, StaticCache

pytestmark = [
    pytest.mark.parametrize("family", DECODERS),
    pytest.mark.filterwarnings("error:.*causal_attention"),
]

LENGTH = 13
PADDED = {"none": [], "left": [0, 1, 2], "right": [10, 11, 12], "holes": [0, 4, 5, 9]}
DOCUMENTS = [7, 1, 9]


def padding(kind):
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[1, PADDED[kind]] = 0
    return mask


def run_both(family, use):
    ours, eager = decoder_twins(family)
    with runs_without_dense_masks():
        actual = use(ours)
    return actual, use(eager)


def test_one_prompt(family):
    assert_close(*run_both(family, lambda model: model(tokens(1, LENGTH)).logits))


@pytest.mark.parametrize("kind", PADDED)
def test_padding(family, kind):
    mask = padding(kind)
    ids = tokens(2, LENGTH)
    assert_close(*run_both(family, lambda model: model(ids, attention_mask=mask).logits[mask == 1]))


@pytest.mark.parametrize("kind", ["none", "holes"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(family, cache, beams, kind):
    if (family, cache) == ("deepseek_v3", "static"):
        skip_before("transformers", "5.0")  # its static cache takes no narrower V

    def generate(model):
        return model.generate(
            tokens(2, LENGTH),
            attention_mask=padding(kind),
            max_new_tokens=6,
            num_beams=beams,
            cache_implementation=cache,
            return_dict_in_generate=True,
            output_logits=True,
        )

    actual, expected = run_both(family, generate)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("kind", ["none", "left"])
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_chunked_prefill(family, static, kind):
    if family == "deepseek_v3" and static:
        skip_before("transformers", "5.0")
    ids, mask = tokens(2, LENGTH), padding(kind)

    def prefill(model):
        config = model.config
        cache = (
            StaticCache(config=config, max_cache_len=20) if static else DynamicCache(config=config)
        )
        parts = [
            model(
                ids[:, first:end],
                attention_mask=None if kind == "none" else mask[:, :end],
                **{CACHE: cache},
            ).logits
            for first, end in [(0, 3), (3, 4), (4, 11), (11, LENGTH)]
        ]
        return torch.cat(parts, 1)[mask == 1]

    assert_close(*run_both(family, prefill))


def test_packed_training(family):
    ours, eager = decoder_twins(family)
    ids = tokens(1, sum(DOCUMENTS))
    with runs_without_dense_masks():
        packed = ours(ids, position_ids=positions_of(DOCUMENTS)).logits
    alone = apart(eager, ids, DOCUMENTS)
    assert_close(gradients(ours, packed.square().mean()), gradients(eager, alone.square().mean()))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marks", ["position_ids", "and attention_mask", "and cu_seq_lens"])
@torch.no_grad()
def test_each_packed_document_is_as_if_alone(family, marks, use_cache):
    ours, eager = decoder_twins(family)
    ids = tokens(1, sum(DOCUMENTS))
    more = {
        "and attention_mask": {"attention_mask": torch.ones_like(ids)},
        "and cu_seq_lens": edges_of(DOCUMENTS),
    }.get(marks, {})
    with runs_without_dense_masks():
        packed = ours(ids, position_ids=positions_of(DOCUMENTS), use_cache=use_cache, **more)
    assert_close(packed.logits, apart(eager, ids, DOCUMENTS))


def test_output_attentions(family):
    ids = tokens(2, LENGTH)
    actual, expected = run_both(family, lambda model: model(ids, output_attentions=True).attentions)
    assert len(actual) == LAYERS
    assert_close(actual, expected)


@pytest.mark.parametrize("boolean", [False, True])
def test_a_4d_mask_replaces_causality(family, boolean):
    ours, eager = decoder_twins(family)
    torch.manual_seed(1)
    visible = (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    if any(name.endswith("attn.bias") for name, _ in eager.named_buffers()):
        visible = visible.tril()  # the eager attention of an older GPT-2 adds its own causality
    scores = 0.0 if boolean else torch.randn(visible.shape)
    additive = torch.where(visible, scores, torch.finfo(torch.float32).min)
    ids = tokens(2, LENGTH)
    with kernel_calls() as plans:
        actual = ours(ids, attention_mask=visible if boolean else additive).logits
    assert len(plans) == LAYERS
    assert_close(actual, eager(ids, attention_mask=additive).logits)


def test_the_gradient_of_the_attention_maps(family):
    def gradients_of_maps(model):
        result = model(tokens(2, LENGTH), output_attentions=True)
        return torch.autograd.grad(result.logits[0, -1, 3], result.attentions)

    assert_close(*run_both(family, gradients_of_maps))
