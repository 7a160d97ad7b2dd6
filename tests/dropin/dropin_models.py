"""Tiny random models, each paired with an eager twin, and a record of the kernel's calls."""

import contextlib
import copy
import functools
from unittest import mock

import torch
import transformers
from support import has
from transformers import AutoConfig, AutoModelForCausalLM

from causal_attention._backends import cpu
from causal_attention.transformers import register
from causal_attention.transformers._masks import Request

OURS = "causal_attention"
VOCABULARY = 64
LAYERS = 2
CACHE = "cache" if has("transformers", "5.24") else "past_key_values"
SPAN = 5  # of windows and chunks

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {
    **_GROUPED,
    "sliding_window": SPAN,
    "layer_types": ["sliding_attention", "full_attention"],
}
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": SPAN},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 4},
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        **_GROUPED,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
        "attention_chunk_size": SPAN,
        "no_rope_layers": [1, 0],
    },
    "deepseek_v3": {
        "intermediate_size": 32,
        "num_key_value_heads": 4,
        "first_k_dense_replace": LAYERS,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}


def twins(config, auto_class=AutoModelForCausalLM):
    """(ours, eager), with the same weights."""
    register()
    transformers.logging.set_verbosity_error()
    models = []
    for implementation in (OURS, "eager"):
        torch.manual_seed(0)
        model = auto_class.from_config(copy.deepcopy(config), attn_implementation=implementation)
        models.append(model.eval())
    return tuple(models)


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **_COMMON | DECODERS.get(family, {}) | changes)


@functools.cache
def decoder_twins(family):
    return twins(tiny_config(family))


def tokens(batch, length, seed=0):
    return torch.randint(
        2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)
    )


def positions_of(*rows):
    """For the lengths of each row's documents."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def edges_of(lengths):
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}


def apart(model, ids, *rows):
    """The model's first output, from a call of its own for each document."""
    documents = [x[None].split(lengths, 1) for x, lengths in zip(ids, rows, strict=True)]
    return torch.cat([torch.cat([model(x)[0] for x in row], 1) for row in documents])


@contextlib.contextmanager
def kernel_calls():
    """Yields the list of the plans that reach the CPU kernel."""
    plans, forward = [], cpu.forward

    def record(plan, *rest):
        plans.append(plan)
        forward(plan, *rest)

    with mock.patch.object(cpu, "forward", record):
        yield plans


@contextlib.contextmanager
def runs_without_dense_masks():
    refuse = mock.patch("transformers.masking_utils.sdpa_mask", side_effect=AssertionError("dense"))
    with kernel_calls() as plans, refuse:
        yield
    assert len(plans) >= LAYERS
    assert all(plan.options.bias is None and plan.bounds().tiles is None for plan in plans)


def make_mask(*sizes, **keywords):
    return Request(*sizes, **keywords).make()


def their_mask(maker, batch, queries, keys, q_offset=0, **keywords):
    """From transformers' `sdpa_mask` or `eager_mask`, however it takes the queries."""
    where = {"q_length": queries, "q_offset": q_offset}
    if not has("transformers", "5.4"):
        where = {"cache_position": torch.arange(queries) + q_offset}
    return maker(batch_size=batch, kv_length=keys, allow_is_causal_skip=False, **where, **keywords)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def gradients(model, loss):
    named = dict(model.named_parameters())
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    return {name: grad for name, grad in zip(named, found, strict=True) if grad is not None}
