"""A later transformers costs only the feature that it changes. Other models stay as they are."""

from unittest import mock

import pytest
import torch
import transformers
from dropin_models import assert_close, decoder_twins, positions_of, tiny_config, tokens, twins
from support import needs

from causal_attention.transformers import _recording, _serving

METHODS = {x[2]: x for x in (_serving._SWITCH, _serving._UPDATE, _serving._PAGES)}


@needs("continuous batching")
@pytest.mark.parametrize("change", ["renamed", "widened"])
@pytest.mark.parametrize("name", METHODS)
def test_a_changed_method_costs_only_our_continuous_batching(name, change, monkeypatch):
    ours, eager = decoder_twins("llama")
    owner = _serving._owner_of(*METHODS[name])
    if change == "renamed":
        for base in owner.__mro__:
            if name in vars(base):
                monkeypatch.delattr(base, name)
    else:
        monkeypatch.setattr(owner, name, lambda self, first, more: None)
    theirs = getattr(owner, name, None)
    for entry in ("generate_batch", "init_continuous_batching"):
        monkeypatch.setattr(transformers.GenerationMixin, entry, lambda self, *_: "theirs")

    _serving.allow_continuous_batching.__wrapped__()
    with pytest.raises(ImportError, match=rf"generate_batch\) needs \w+\.{name}\(.*call generate"):
        ours.generate_batch([[1, 2]])
    assert eager.generate_batch([[1, 2]]) == "theirs"
    assert getattr(owner, name, None) is theirs
    assert_close(ours(tokens(1, 5)).logits, eager(tokens(1, 5)).logits)


@needs("continuous batching")
def test_other_models_batch_continuously_as_before():
    model = twins(tiny_config("llama"))[1]
    model.set_attn_implementation("sdpa")
    expected = model.generate(tokens(1, 5), max_new_tokens=3)[0, 5:].tolist()
    with mock.patch.object(_serving, "_update_in_place", side_effect=AssertionError):
        results = model.generate_batch(
            tokens(1, 5).tolist(),
            transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                page_size=8, num_blocks=16, max_batch_tokens=8
            ),
            progress_bar=False,
        )
    assert [x.generated_tokens for x in results.values()] == [expected]


def test_other_models_of_the_same_class_still_mix_documents_and_take_any_keyword():
    _, eager = decoder_twins("llama")
    ids, positions = tokens(1, 6), positions_of([3, 3])
    causal = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    result = eager(ids, position_ids=positions, window_size=(2, 0))
    assert torch.equal(result.logits, eager(ids, causal, positions).logits)
    assert not any("causal_attention" in name for name in (*vars(eager), *vars(result[1])))


def test_a_moved_recorder_costs_only_output_attentions(monkeypatch):
    ours, eager = decoder_twins("gpt2")
    monkeypatch.setattr(_recording, "_collector", None)
    monkeypatch.setattr(_recording, "_IS_LOST", True)
    assert_close(ours(tokens(1, 5)).logits, eager(tokens(1, 5)).logits)
    with pytest.raises(ImportError, match=r"output_attentions needs .*_active_collector"):
        ours(tokens(1, 5), output_attentions=True)
