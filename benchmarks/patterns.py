"""Masks and score options."""

from functools import partial
from typing import Any

import numpy as np
import peers
import torch
from harness import OURS, milliseconds, print_table, race
from machine import extra_megabytes
from shapes import HEADLINE, LONG, Shape
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from causal_attention import attention, causal


def flex(inputs: list[np.ndarray], predicate: Any) -> peers.Peer:
    """Compiled, with its block mask built beforehand, at the faster of two block sizes."""
    torch.compiler.reset()
    tensors = [torch.from_numpy(x) for x in inputs]
    batch, _, tokens, _ = inputs[0].shape
    compiled, calls = torch.compile(flex_attention, dynamic=False), {}
    for size in (64, 128):
        blocks = create_block_mask(predicate, batch, None, tokens, tokens, "cpu", BLOCK_SIZE=size)
        calls[str(size)] = partial(compiled, *tensors, block_mask=blocks)
    times = race(calls, rounds=2)
    return peers.Peer(calls[min(times, key=times.__getitem__)])


def against_peers() -> None:
    documents = torch.arange(LONG.tokens) // 400
    padded = Shape(2, 4, 4, 4096, 64)
    valid = torch.arange(padded.tokens) >= torch.tensor([[0], [padded.tokens // 2]])
    cases = {
        "window of 512": (LONG, {"window": 512}, lambda b, h, i, j: (j <= i) & (j > i - 512)),
        "documents of 400": (
            LONG,
            {"documents": documents},
            lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]),
        ),
        "window of 512, first 4 kept": (
            LONG,
            {"window": 512, "keep_first": 4},
            lambda b, h, i, j: (j <= i) & ((j > i - 512) | (j < 4)),
        ),
        "one row half padding": (
            padded,
            {"valid": valid},
            lambda b, h, i, j: (j <= i) & valid[b, j],
        ),
    }
    rows = []
    for name, (shape, pattern, predicate) in cases.items():
        inputs = shape.inputs()
        visible = causal(**pattern).to_dense(shape.tokens, shape.tokens)[:, None]
        others = {"Flex": flex(inputs, predicate), "SDPA": peers.pytorch(*inputs, visible)}
        if list(pattern) == ["window"]:
            others["ORT GQA"] = peers.onnx_grouped(*inputs, window=pattern["window"])

        def ours(inputs: list[np.ndarray] = inputs, pattern: Any = pattern) -> np.ndarray:
            return attention(*inputs, mask=causal(**pattern))

        times = race(peers.checked(ours, others), rounds=5)
        cells = [
            milliseconds(times[n]) if n in times else "" for n in (OURS, "Flex", "SDPA", "ORT GQA")
        ]
        rows.append([name, shape, *cells, f"{min(times[n] for n in others) / times[OURS]:.2f}x"])
    header = ["Pattern", "Shape", OURS, "FlexAttention", "SDPA", "ORT GQA", "Speed-up"]
    print_table(
        "Masks, ms, ours with the mask's construction (targets: window 3x, documents 4.5x)",
        header,
        rows,
    )


def growth() -> None:
    rows = []
    for name, pattern in (("window", ""), ("window and prefix, through expiry", ", prefix=4")):
        call = f"attention(*inputs, mask=causal(window=512{pattern}))"
        calls, memory = {}, []
        for tokens in (10**5, 10**6):
            setup = "from causal_attention import attention, causal\nfrom shapes import Shape\n"
            setup += f"inputs = Shape(1, 1, 1, {tokens}, 64).inputs()\n"
            memory.append(extra_megabytes(setup, call))
            inputs = Shape(1, 1, 1, tokens, 64).inputs()
            mask = partial(causal, window=512, prefix=4 if pattern else None)
            calls[str(tokens)] = lambda inputs=inputs, mask=mask: attention(*inputs, mask=mask())
        short, long = race(calls, rounds=5).values()
        rows.append(
            [name, milliseconds(long), f"{long / short:.1f}x", f"{memory[1] / memory[0]:.1f}x"]
        )
    header = ["Pattern", "A million tokens, ms", "Time", "Memory"]
    print_table("From 100,000 tokens to a million, window 512 (target: at most 11x)", header, rows)


def score_options() -> None:
    rows = []
    for shape in HEADLINE[1:3]:
        plain = partial(attention, *shape.inputs())
        per_head = np.geomspace(0.5, 2**-8, shape.heads, dtype=np.float32)
        options = {"softcap": 50.0, "alibi": per_head, "sinks": per_head}
        calls = {name: partial(plain, **{name: value}) for name, value in options.items()}
        times = race({"plain": plain} | calls)
        rows.append([shape, *(f"{times[name] / times['plain'] - 1:+.1%}" for name in options)])
    print_table("Cost of score options (targets: 20%, 5%, 5%)", ["Shape", *options], rows)


def main() -> None:
    against_peers()
    growth()
    score_options()
