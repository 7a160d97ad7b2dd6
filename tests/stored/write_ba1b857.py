"""Wrote the files in ba1b857/. It must be run on that release: python write_ba1b857.py FOLDER"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import causal_attention as ca

TOKENS = 200


def inputs():
    """q, k and v, each (2, 1, TOKENS, 4), in values that every type holds exactly."""
    return (np.arange(3 * 2 * TOKENS * 4) ** 2 % 61 / 16 - 2).astype("f4").reshape(3, 2, 1, -1, 4)


def masks():
    return {
        "plain": ca.causal(),
        "window": ca.causal(window=3, keep_first=1, offset=0),
        "arrays": ca.causal(documents=[0, 0, 1, 1, 1, 2], valid=[0, 1, 1, 1, 0, 1], chunk=2),
        "prefix": ca.causal(prefix=[1, 3], offset=[0, -1]),
        "bounds": ca.Mask.from_bounds(0, [1, 2, 3, 4, 5, 6], expiry=[6, 6, 4, 4, 6, 6]),
    }


CACHES = {
    "plain": ({}, np.asarray, 10),
    "window": ({"window": 5, "keep_first": 2, "dtype": "float16"}, np.asarray, 190),
    "tensors": ({"dtype": "bfloat16"}, torch.from_numpy, 10),
    "empty": ({"window": 4}, np.asarray, 0),
}


class Layer(torch.nn.Module):
    def forward(self, q, k, v, documents):
        mask = ca.causal(documents=documents, window=4)
        return ca.attention(q, k, v, mask=mask, softcap=3.0, alibi=torch.ones(1) / 4)


def main(folder):
    stored = {"masks": masks(), "caches": {}, "pools": {}}
    for mask in stored["masks"].values():
        mask.to_dense(6, 6)  # a mask in use also holds its bounds
    for name, (options, convert, tokens) in CACHES.items():
        cache = stored["caches"][name] = ca.KVCache(**options)
        for t in range(tokens):
            cache.attend(*map(convert, inputs()[..., t : t + 1, :]))
    for name, convert in (("arrays", np.asarray), ("tensors", torch.from_numpy)):
        pool = stored["pools"][name] = ca.PagedKVCache(160)
        pool.free(pool.add())
        pool.attend(*map(convert, inputs()[:, 0, :, :40]), [pool.add()])
        pool.truncate(pool.fork(1), 35)
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))

    tokens = torch.export.Dim("tokens", min=2)
    example = (*(torch.zeros(2, 1, 6, 4) for _ in "qkv"), torch.arange(6) // 4)
    shapes = [{2: tokens}] * 3 + [{0: tokens}]
    program = torch.export.export(Layer(), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, folder / "layer.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
