"""Wrote the files in version_2/, with the code that brought that format of saved caches."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from write_ba1b857 import inputs

import causal_attention as ca


def model():
    """Its weights come from no random generator, so that they are the same in any release."""
    ca.transformers.register()
    sizes = {"vocab_size": 48, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1)
    found = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="causal_attention"
    )
    for weight in found.parameters():
        weight.data = (torch.arange(weight.numel()) ** 2 % 31 - 15).view_as(weight) / 32
    return found.eval()


def main(folder):
    plain, (_, k, v) = ca.KVCache(dtype=("int8", "int4"), window=5, keep_first=2), inputs()
    for t in range(191):
        plain.append(k[:1, :, t : t + 1] + 3, v[:1, :, t : t + 1])
    plain.save(folder / "plain.safetensors")
    np.save(folder / "plain.npy", plain.read())

    llama = model()
    cache = ca.transformers.Cache(llama.config, dtype="int8")
    with torch.no_grad():
        llama(torch.arange(40)[None], past_key_values=cache)
    cache.save(folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
