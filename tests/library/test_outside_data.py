"""ONNX's node tests and tensors from real models, where ../shared holds them."""

import json

import numpy as np
import pytest
from support import TYPES, assert_matches_reference, shared_files

from causal_attention import Mask, attention, weights


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("path", shared_files("real"))
def test_real_activations(path, dtype):
    with np.load(path) as file:
        (q, k, v), scale = (file[name].astype(dtype) for name in "qkv"), float(file["scale"])
    assert_matches_reference(attention(q, k, v, scale=scale, return_lse=True), q, k, v, scale=scale)


def read_onnx_case(path):
    with np.load(path) as file:
        about = json.loads(str(file["attrs"]))
        return {name: file[name].astype(t) for name, t in about["dtypes"].items()}, about[
            "attributes"
        ]


def split_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def onnx_mask(arrays, attributes, queries, keys):
    lengths = arrays.get("nonpad_kv_seqlen", np.array([keys]))[:, None]
    past = arrays["past_key"].shape[2] if "past_key" in arrays else 0
    position = np.arange(queries) + (lengths - queries if "nonpad_kv_seqlen" in arrays else past)
    left = attributes.get("left_window_size", -1)
    right = 0 if attributes.get("is_causal") else attributes.get("right_window_size", -1)
    start = 0 if left < 0 else np.clip(position - left, 0, keys)
    stop = keys if right < 0 else np.clip(position + right + 1, 0, keys)
    return Mask.from_bounds(start, stop, np.where(np.arange(keys) < lengths, queries, 0))


def onnx_bias(mask, keys):
    if mask is None:
        return None
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    missing = np.full((*bias.shape[:-1], keys - bias.shape[-1]), -np.inf, bias.dtype)
    return np.concatenate([bias, missing], axis=-1)


@pytest.mark.parametrize("path", shared_files("onnx"))
def test_onnx_attention_node(path):
    arrays, attributes = read_onnx_case(path)
    query_heads = attributes.get("q_num_heads")
    q = split_heads(arrays["Q"], query_heads)
    k, v = (split_heads(arrays[name], attributes.get("kv_num_heads")) for name in "KV")
    if "past_key" in arrays:
        k = np.concatenate([arrays["past_key"], k], axis=2)
        v = np.concatenate([arrays["past_value"], v], axis=2)
    options = {
        "mask": onnx_mask(arrays, attributes, q.shape[2], k.shape[2]),
        "bias": onnx_bias(arrays.get("attn_mask"), k.shape[2]),
        "scale": attributes.get("scale"),
        "softcap": attributes.get("softcap") or None,
    }
    pairs = [(attention(q, k, v, **options), split_heads(arrays["Y"], query_heads))]
    if attributes.get("qk_matmul_output_mode") == 3:  # the scores after softmax
        pairs.append((weights(q, k, **options), arrays["qk_matmul_output"]))
    rtol = {"float16": 2e-3, "bfloat16": 1.6e-2}.get(q.dtype.name, 1e-3)
    for ours, expected in pairs:
        np.testing.assert_allclose(ours.astype(float), expected.astype(float), rtol=rtol, atol=1e-7)
