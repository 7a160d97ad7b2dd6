"""Enabled models beside plain ones, and a check that both generate alike."""

import copy

import torch
import transformers
from dropin_models import CACHE, assert_close, kernel_calls, tiny_config
from transformers import AutoModelForCausalLM

from causal_attention.transformers import enable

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
