"""Wrote the files in e585042/. It must be run on that release: python write_e585042.py FOLDER"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from write_ba1b857 import inputs
from write_version_1 import CONFIG

import causal_attention as ca
from causal_attention import compat

CACHES = {
    "float64": {"dtype": "float64"},
    "float32": {},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "int8"},
    "int4": {"dtype": "int4"},
    "window": {"dtype": ("int8", "int4"), "window": 5, "keep_first": 2},
}
POOLS = (None, "float16", "bfloat16", "int8", "int4")


def tokens_for(name):
    """q, k and v, of which a cache holds all but the last token."""
    found = inputs()[:, :1, :, : 191 if name == "window" else 41]
    return found.astype("f8" if name == "float64" else "f4")


def masks():
    i, j = np.ogrid[:6, :6]
    return {
        "both ways": ca.bidirectional(window=(1, 2), valid=[1, 1, 1, 1, 1, 0]),
        "dense": ca.Mask.from_dense((i * j) % 3 != 1),
        "dense row": ca.Mask.from_dense(j % 2 == 0),
        "rule": ca.Mask.from_function(lambda b, h, i, j: (i - j) % 2 == 0, 6, 6),
        "joined": ca.causal(window=4) & ca.bidirectional(documents=[0, 0, 0, 1, 1, 1]),
    }


class Layer(torch.nn.Module):
    """Sets every operand that the release added to the operator."""

    def forward(self, q, k, v, visible, documents, scale):
        fixed = np.arange(11)[:, None] * np.arange(11) % 3 != 1
        edges = torch.tensor([0, 4, 11], dtype=torch.int32)
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        return (
            ca.attention(q, k, v, mask=ca.bidirectional(window=(2, 3)), precision="high"),
            ca.attention(q, k, v, mask=ca.Mask.from_dense(visible), scale=scale),
            ca.attention(q, k, v, mask=ca.Mask.from_dense(fixed), precision="highest"),
            ca.attention(q, k, v, mask=ca.causal(window=4) & ca.causal(documents=documents)),
            compat.flash_attn_varlen_func(*packed, edges, edges, 7, 7, causal=True),
        )


def layer_arguments():
    q, k, v = torch.from_numpy(inputs()[..., :11, :].copy())
    visible = torch.arange(121).view(11, 11) % 4 != 2
    return q.clone(), k.clone(), v.clone(), visible, torch.arange(11) // 5, torch.tensor(0.3)


def main(folder):
    """Beside each object goes what this release made of it, for later ones to match."""
    stored = {"masks": masks(), "caches": {}, "pools": {}, "held": {}, "next": {}}
    for name, options in CACHES.items():
        q, k, v = tokens_for(name)
        cache = stored["caches"][name] = ca.KVCache(**options)
        for t in range(k.shape[2] - 1):
            cache.append(k[:, :, t : t + 1], v[:, :, t : t + 1])
        cache.save(folder / f"{name}.safetensors")
        stored["held"][name] = cache.read()
    for dtype in POOLS:
        q, k, v = tokens_for(dtype)[:, 0]
        pool = stored["pools"][dtype] = ca.PagedKVCache(128, dtype=dtype)
        pool.attend(q[:, :40], k[:, :40], v[:, :40], [pool.add()])
        pool.truncate(pool.fork(0), 35)
        twin = pickle.loads(pickle.dumps(pool))
        stored["next"][dtype] = twin.attend(*(x[:, [40, 35]] for x in (q, k, v)), [0, 1])

    model = ca.transformers.Cache(transformers.Gemma2Config(**CONFIG), dtype="int8")
    for layer in (0, 1):
        model.append(*torch.from_numpy(tokens_for("int8")[1:, :, :, :40]), layer)
    model.save(folder / "model.safetensors")
    stored["held"]["model"] = [[x.numpy() for x in pair] for pair in model.read()]
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    (folder / "model.pickle").write_bytes(pickle.dumps(model))

    program = torch.export.export(Layer(), layer_arguments())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, folder / "layer.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
