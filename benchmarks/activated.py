"""Programs on PyTorch's own attention, with `compat.activate()` and without."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import OURS, check_agreement, milliseconds, print_table
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from causal_attention import compat

TYPES = (torch.float32, torch.float16, torch.bfloat16)
# batch, heads, KV heads, queries, keys, dim
SHAPES = [
    (1, 4, 4, 32, 32, 32),
    (1, 8, 8, 64, 64, 64),
    (1, 1, 1, 256, 256, 64),
    (8, 12, 12, 128, 128, 64),
    (1, 8, 2, 512, 512, 128),
    (1, 2, 2, 1024, 1024, 16),
    (64, 8, 8, 8, 8, 64),
    (32, 8, 8, 16, 16, 64),
    (16, 8, 8, 40, 40, 32),
    (1, 8, 8, 1, 1024, 64),
    (1, 9, 3, 1, 4000, 64),
    (32, 8, 8, 1, 64, 64),
    (1, 32, 8, 8, 1024, 64),
    (1, 16, 16, 1024, 8, 64),
]
USES = ("plain", "causal", "masked", "three axes", "with backward")
# From 100 microseconds, a call may take so much of the better of PyTorch's time and our drop-in's.
SHORTEST, SLACK = 100e-6, 1.15


def best_times(
    calls: list[tuple[Callable[[], Any], bool]], rounds: int, turn: float
) -> list[float]:
    """Each call says if it is to be activated. `race` cannot keep the switch out of the timing."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, (call, is_on) in enumerate(calls):
            with compat.activate() if is_on else contextlib.nullcontext():
                end = (now := time.perf_counter()) + turn
                while now < end:
                    start = time.perf_counter()
                    call()
                    now = time.perf_counter()
                    best[index] = min(best[index], now - start)
    return best


def one_call(function: Any, shape: tuple[int, ...], dtype: torch.dtype, use: str) -> Any:
    batch, heads, kv_heads, queries, keys, dim = shape
    q, k, v = (
        torch.randn(batch, *size, dim, dtype=dtype, requires_grad=use == "with backward")
        for size in ((heads, queries), (kv_heads, keys), (kv_heads, keys))
    )
    if use == "with backward":
        return lambda: torch.autograd.grad(function(q, k, v, enable_gqa=True), (q, k, v), q)
    if use == "three axes":  # PyTorch has no fused kernel for these
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    mask = torch.rand(batch, 1, queries, keys) < 0.9 if use == "masked" else None
    return lambda: function(q, k, v, mask, is_causal=use == "causal", enable_gqa=True)


def calls() -> None:
    for dtype in TYPES:
        rows, misses = [], 0
        for shape in SHAPES:
            rows.append(["{} x {}/{} x {} x {} x {}".format(*shape)])
            for use in USES:
                theirs, ours = (
                    one_call(function, shape, dtype, use)
                    for function in (sdpa, compat.scaled_dot_product_attention)
                )
                *others, on = best_times([(theirs, False), (ours, False), (theirs, True)], 4, 0.008)
                missed = min(others) >= SHORTEST and on > SLACK * min(others)
                misses += missed
                cell = " / ".join(f"{x * 1e6:,.0f}" for x in (*others, on))
                rows[-1].append(cell + " MISS" * missed)
        print_table(
            f"Single calls in {dtype}, microseconds: PyTorch / our drop-in / activated "
            f"({misses} past {SLACK}x the better of the first two)",
            ["Batch x heads x queries x keys x dim", *USES],
            rows,
        )


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt_step(width: int = 256) -> Callable[[], Any]:
    blocks = (Block(width, width // 64) for _ in range(4))
    model = nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)  # so that every step is the same
    text = torch.randint(256, (1, 2049))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1])[0], text[0, 1:]).backward()
        optimizer.step()
        return model[0].weight.grad

    return step


def encoder_layer(batch: int, tokens: int, training: bool) -> Callable[[], Any]:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).train(training)
    x = torch.randn(batch, tokens, 256)
    if training:
        return lambda: layer(x).sum().backward()
    return torch.inference_mode()(lambda: layer(x))


def models() -> None:
    rows = []
    for name, call in {
        "A training step of a GPT: 4 layers of 256, 2,048 tokens": gpt_step(),
        "`nn.TransformerEncoderLayer`, inference, 2 x 256 tokens": encoder_layer(2, 256, False),
        "The same, 1,024 tokens": encoder_layer(1, 1024, False),
        "The same in training, with its dropout of 0.1": encoder_layer(1, 1024, True),
    }.items():
        if (expected := call()) is not None:
            with compat.activate():
                check_agreement({OURS: call(), "PyTorch": expected})
        off, on = best_times([(call, False), (call, True)], 7, 0.1)
        rows.append([name, milliseconds(off), milliseconds(on), f"{off / on:.2f}x"])
    print_table("Whole models, in ms", ["Model", "PyTorch", "Activated", "Speed-up"], rows)


def main() -> None:
    torch.manual_seed(0)
    calls()
    models()


if __name__ == "__main__":
    main()
