"""Small GGUF files with random weights, and the builds of llama.cpp that the tests run.

scripts/test-llama-cpp.sh makes those builds, and names their folders in the environment.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

RUN = [sys.executable, "-m", "causal_attention", "--run"]
LAYERS, HEADS, KV_HEADS, DIM, CONTEXT = 2, 6, 2, 32, 2048
WIDTH, HIDDEN = HEADS * DIM, 64
# ASCII alone: llama-cli aborts if a model writes broken UTF-8.
WORDS = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(128))]


def folder(name):
    assert name in os.environ, f"{name} is not set; run `make test-llama-cpp`"
    return Path(os.environ[name])


def program(name, release="conda"):
    return folder("LLAMA_CPP_CONDA" if release == "conda" else "LLAMA_CPP_LIB_PATH") / name


def run(*command, **options):
    options = {"input": "", "capture_output": True, "text": True, "errors": "replace"} | options
    return subprocess.run([*map(str, command)], **options)


def counted(table, row):
    return int(re.search(rf"^ *{row} +([\d,]+)", table, re.MULTILINE)[1].replace(",", ""))


def _linear(name, rows, columns, with_bias=False):
    return {f"{name}.weight": (rows, columns), **({f"{name}.bias": (rows,)} if with_bias else {})}


def _norms(*names, with_bias=False):
    return {
        f"{name}.{part}": (WIDTH,) for name in names for part in ["weight", "bias"][: 1 + with_bias]
    }


def _attention(with_bias=False):
    heads = {"attn_q": HEADS, "attn_k": KV_HEADS, "attn_v": KV_HEADS, "attn_output": HEADS}
    parts = [_linear(name, count * DIM, WIDTH, with_bias) for name, count in heads.items()]
    return {name: shape for part in parts for name, shape in part.items()}


_MLP = _linear("ffn_up", HIDDEN, WIDTH) | _linear("ffn_down", WIDTH, HIDDEN)
_LLAMA = _attention() | _MLP | _linear("ffn_gate", HIDDEN, WIDTH) | _norms("attn_norm", "ffn_norm")
_EXPERTS = {
    **_linear("ffn_gate_inp", 2, WIDTH, with_bias=True),
    **{f"ffn_{name}_exps.weight": (2, HIDDEN, WIDTH) for name in ("gate", "up")},
    **{f"ffn_{name}_exps.bias": (2, HIDDEN) for name in ("gate", "up")},
    "ffn_down_exps.weight": (2, WIDTH, HIDDEN),
    "ffn_down_exps.bias": (2, WIDTH),
}
_DECODER = _norms("output_norm")
_UNTIED = _DECODER | _linear("output", len(WORDS), WIDTH)

# For each architecture: a layer's tensors, the model's other tensors, and its settings.
ARCHITECTURES = {
    "llama": (_LLAMA, _DECODER, {}),
    "gemma2": (  # softcap, and a window in every other layer
        _LLAMA | _norms("post_attention_norm", "post_ffw_norm"),
        _DECODER,
        {"attention.sliding_window": 40, "attn_logit_softcapping": 2.0},
    ),
    "mpt": (  # ALiBi
        _linear("attn_qkv", (HEADS + 2 * KV_HEADS) * DIM, WIDTH)
        | _linear("attn_output", WIDTH, WIDTH)
        | _MLP
        | _norms("attn_norm", "ffn_norm"),
        _DECODER,
        {"attention.max_alibi_bias": 8.0},
    ),
    "gpt-oss": (  # sinks
        _attention(with_bias=True)
        | {"attn_sinks.weight": (HEADS,)}
        | _EXPERTS
        | _norms("attn_norm", "post_attention_norm"),
        _UNTIED,
        {
            "attention.sliding_window": 8,
            "expert_count": 2,
            "expert_used_count": 2,
            "expert_feed_forward_length": HIDDEN,
        },
    ),
    "bert": (  # an encoder
        _attention(with_bias=True)
        | _MLP
        | _norms("attn_output_norm", "layer_output_norm", with_bias=True),
        _norms("token_embd_norm", with_bias=True)
        | _linear("position_embd", CONTEXT, WIDTH)
        | _linear("token_types", 2, WIDTH),
        {"attention.causal": False, "pooling_type": 1},
    ),
}


def write_model(path, architecture):
    import gguf

    layer, others, own_settings = ARCHITECTURES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    settings = {
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    for key, value in (settings | own_settings).items():
        add[type(value)](f"{architecture}.{key}", value)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_scores([0.0] * len(WORDS))
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, kinds.NORMAL, *[kinds.BYTE] * 128])
    writer.add_token_type_count(2)

    shapes = _linear("token_embd", len(WORDS), WIDTH) | others
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            values = 1 + values / 10
        elif "sinks" not in name:
            values /= shape[-1] ** 0.5
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
