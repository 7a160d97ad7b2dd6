"""Shrinks any architecture of transformers, and says how it fares on our kernel.

`python tests/dropin/dropin_architectures.py [MODEL_TYPE ...]` prints a line for each.
"""

import copy
import inspect
import re
import sys
import warnings

import torch
import transformers
from dropin_models import OURS, SPAN, kernel_calls
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from causal_attention.transformers import register

MATCHES, UNUSED, REFUSED, UNBUILT, WRONG = "matches", "never calls", "refused", "not built", "WRONG"
MOST_ELEMENTS = 60e6
BATCH, TOKENS, PADDING = 2, 14, 2  # every query, padded or not, has a key in its window or chunk

_DEPTHS = r"(num_|n_)(\w+_)?layers?|(en|de)coder_layers|depth"
_HEADS = r"(num_|n_)(attention_|query_)?heads?|(en|de)coder_(num_)?attention_heads|attention_heads"
_WIDTHS = r"hidden_size|d_model|n_embd|emb(ed)?_dim|dim|lru_width"
_CAPS = {
    r"\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|d_ff|n_inner|\w+_lora_rank": 64,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window|attention_chunk_size": SPAN,
}
_VOCABULARY_CAPS = {r"\w*vocab_size\w*": 512, r"\w+_token_(id|index)": 500}
# Some default configs leave these out, and cannot be built without them.
_NEEDED = {
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "head_dim": 16,
    "vocab_size": 512,
    "prediction_length": 4,
    "vocabulary_map": {"<image>": 499},
}
# Tried in turn, as each step breaks some models.
_RECIPES = [
    {"narrow", "shallow", "vocabulary"},
    {"narrow", "shallow", "vocabulary", "fill"},
    {"shallow", "vocabulary"},
    {"narrow", "vocabulary"},
    {"narrow", "shallow"},
]


def model_classes():
    """The bare model of each architecture, or else the first that has a head."""
    found = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_FOR") and name.endswith("_NAMES"):
            found = mapping | found
    return {kind: x if isinstance(x, str) else x[0] for kind, x in sorted(found.items())}


def shrunk(fields, recipe):
    """A config's fields, with few layers and heads. Heads keep their size, which much hangs on."""
    fields = {
        name: shrunk(x, recipe)
        if isinstance(x, dict) and ("model_type" in x or "config" in str(name))
        else x
        for name, x in fields.items()
    }

    def named(pattern):
        return [n for n, x in fields.items() if type(x) is int and re.fullmatch(pattern, str(n))]

    if "fill" in recipe:
        fields |= {name: min(fields[name], 128) for name in named("image_size")}
        fields |= dict.fromkeys(named("mamba_n_heads"), 2)
        fields |= dict.fromkeys(named("mamba_d_head"), "auto")
        fields |= {name: x for name, x in _NEEDED.items() if fields.get(name, 0) is None}
    for pattern, most in (_CAPS | (_VOCABULARY_CAPS if "vocabulary" in recipe else {})).items():
        fields |= {name: min(fields[name], most) for name in named(pattern)}
    fields |= {name: 0.1 for name in ("initializer_range", "init_std") if name in fields}
    if "narrow" in recipe and (heads := named(_HEADS)) and (count := fields[heads[0]]) > 2:
        fields |= {name: max(fields[name] // count * 2, 2) for name in named(_WIDTHS)}
        for name in named(r"num_(global_)?(key_value|kv)_heads"):
            fields[name] = 2 if fields[name] == count else 1
        fields |= dict.fromkeys(heads, 2)
    for name in named(_DEPTHS) if "shallow" in recipe else ():
        depth = fields[name]
        lists = [n for n, x in fields.items() if isinstance(x, list) and len(x) == depth > 4]
        kinds = [str([fields[n][i] for n in lists if "type" in n]) for i in range(depth)]
        kept = sorted({*range(min(depth, 2)), *map(kinds.index, kinds)})
        fields |= {n: [fields[n][i] for i in kept] for n in lists} | {name: len(kept)}
        if own := fields.get("per_layer_config"):
            own = {int(index): x for index, x in own.items()}
            fields["per_layer_config"] = {kept.index(i): own[i] for i in kept if i in own}
    return fields


def setting(config, names, default):
    parts = [getattr(config, x, None) for x in ("vision_config", "audio_config", "encoder_config")]
    for part in (*parts, config):
        for name in names.split():
            if value := getattr(part, name, None):
                return value
    return default


def input_sets(model):
    """Guesses at what the model takes, the fullest first."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    size = setting(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    size = size if max(size) <= 640 else (64, 64)
    image = (setting(config, "num_channels", 3), *size)
    video = (BATCH, setting(config, "num_frames frames_per_clip", 2), *image)
    bins = setting(config, "num_mel_bins feature_size feature_projection_input_dim", 80)
    frames = 2 * setting(config, "max_source_positions", 32)
    ids = torch.randint(3, 20, (BATCH, TOKENS))
    valid = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - PADDING]])).long()
    text = {"input_ids": ids, "attention_mask": valid}
    embedded = torch.randn(BATCH, TOKENS, setting(config, "hidden_size", 1))
    series = (BATCH, setting(config, "context_length", 8), setting(config, "num_input_channels", 1))
    patch, frames_each = setting(config, "patch_size", 1), setting(config, "temporal_patch_size", 1)
    patches = torch.randn(24, 3 * frames_each * patch**2 if isinstance(patch, int) else 1)
    grid = {"grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    others = [
        {"pixel_values": torch.randn(BATCH, *image)},
        {"pixel_values": torch.randn(video)},
        {"pixel_values_videos": torch.randn(video)},
        {"input_features": torch.randn(BATCH, bins, min(frames, 3000))},
        {"input_features": torch.randn(BATCH, 64, bins)},
        {"input_values": torch.randn(BATCH, 4000)},
        {"input_values": torch.randn(BATCH, 1, 4000)},
        {"input_values": torch.randn(BATCH, setting(config, "max_length", 8), bins)},
        {"hidden_states": patches, **grid},
        {"pixel_values": patches, **grid},
        {"past_values": torch.randn(series)},
        {"inputs_embeds": embedded, "attention_mask": valid},
    ]
    decoder = {"decoder_input_ids": ids[:, :7]} if "decoder_input_ids" in takes else {}
    for guess in (text | others[0], text | others[3], text, {"input_ids": ids}, *others):
        if guess.keys() <= takes.keys():
            yield guess | decoder


def build(model_class, config, implementation):
    torch.manual_seed(0)
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=implementation
    ).eval()


@torch.no_grad()
def results(model, inputs):
    torch.manual_seed(2)
    found = model(**copy.deepcopy(inputs))
    if isinstance(found, dict):  # a few return eager's weights unasked, and SDPA gives none either
        found = [x for name, x in found.items() if not name.endswith("attentions")]
    found = tree_leaves(found)
    return [x for x in found if isinstance(x, torch.Tensor) and x.is_floating_point()]


def eager_run(model_class):
    """The first (config, inputs, results) that works with eager attention."""
    fields = model_class.config_class().to_dict()
    reason = "takes no input that we can make"
    tried = []
    for recipe in _RECIPES:
        try:
            if (small := shrunk(fields, recipe)) in tried:
                continue
            tried.append(copy.deepcopy(small))
            config = model_class.config_class.from_dict(small)
            with torch.device("meta"):
                outline = build(model_class, config, "eager")
            if sum(x.numel() for x in (*outline.parameters(), *outline.buffers())) > MOST_ELEMENTS:
                raise MemoryError("too large")
            guesses = list(input_sets(outline))
            model = guesses and build(model_class, config, "eager")
        except Exception as error:
            reason = repr(error)
            continue
        for inputs in guesses:
            try:
                expected = results(model, inputs)
            except Exception as error:
                reason = repr(error)
                continue
            if expected and not any(x.isnan().any() for x in expected):
                return config, inputs, expected
    raise LookupError(reason)


def verdict(class_name):
    """One of the five outcomes, and why."""
    register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        try:
            model_class = getattr(transformers, class_name)
            config, inputs, expected = eager_run(model_class)
        except Exception as error:
            return UNBUILT, repr(error)
        try:
            with kernel_calls() as plans:
                found = results(build(model_class, config, OURS), inputs)
        except Exception as error:
            is_named = isinstance(error, (KeyError, ValueError)) and OURS in str(error)
            return REFUSED if is_named else WRONG, repr(error)
    if [x.shape for x in found] != [x.shape for x in expected]:
        return WRONG, "other shapes"
    if not (error := distance(found, expected)) <= 2e-4:
        # A deep random model magnifies rounding. Eager's own, seen from float64, is the yardstick.
        wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        exact = results(build(model_class, config, "eager").double(), wide)
        if not distance(found, exact) <= 3 * (rounding := distance(expected, exact)):
            return WRONG, f"off by {error:.2g}, where eager's rounding is {rounding:.2g}"
    return MATCHES if plans else UNUSED, ""


def distance(found, expected):
    """The largest error, each relative to its tensor's largest finite value. NaN stays NaN."""
    errors = [
        torch.where(x == y, 0, (x - y).abs() / y.nan_to_num(0, 0, 0).abs().max()).max().double()
        for x, y in zip(found, expected, strict=True)
        if y.numel()
    ]
    return float(torch.stack(errors).max())


if __name__ == "__main__":
    classes = model_classes()
    for kind in sys.argv[1:] or classes:
        outcome, why = verdict(classes[kind])
        print(kind, outcome, why[:300], sep="\t", flush=True)
