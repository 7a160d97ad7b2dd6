"""Wrote the files in version_1/, with the release that brought that format of saved caches."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from write_ba1b857 import inputs

import causal_attention as ca

CONFIG = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
}


def caches():
    """Of 40 tokens of dim 7, which takes both stages of the rotation."""
    k, v = (np.concatenate([x, x[..., :3] / 2], -1)[:, :, :40] for x in inputs()[1:])
    plain = ca.KVCache(dtype=("int8", "int4"))
    plain.append(k, v)
    model = ca.transformers.Cache(transformers.Gemma2Config(**CONFIG), dtype=("int4", "bfloat16"))
    for layer in (0, 1):
        model.append(torch.from_numpy(k), torch.from_numpy(v), layer)
    return (k, v), {"plain": plain, "model": model}


if __name__ == "__main__":
    for name, cache in caches()[1].items():
        cache.save(Path(sys.argv[1]) / f"{name}.safetensors")
