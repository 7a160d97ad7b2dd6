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
# batch, heads, queries, keys, dim. Several lie just past the size at which we begin to serve.
SHAPES = [
    (1, 1, 8, 8, 8),
    (1, 4, 32, 32, 32),
    (1, 8, 64, 64, 64),
    (1, 1, 256, 256, 64),
    (1, 1, 512, 512, 64),
    (1, 4, 256, 256, 64),
    (1, 2, 512, 512, 64),
    (1, 32, 128, 128, 64),
    (1, 16, 128, 128, 128),
    (1, 2, 1024, 1024, 16),
    (64, 8, 8, 8, 64),
    (128, 8, 16, 16, 64),
    (1, 8, 1, 128, 64),
    (1, 8, 1, 1024, 64),
    (32, 8, 1, 64, 64),
    (4, 32, 1, 2048, 64),
    (1, 32, 8, 1024, 64),
    (1, 32, 1024, 8, 64),
    (2, 12, 197, 197, 64),
    (1, 4, 512, 512, 128),
]
SLACK, ALLOWANCE = 1.1, 15e-6  # no call may be slower by more than 10% plus 15 microseconds


def off_and_on(call: Callable[[], Any], rounds: int, turn: float) -> tuple[float, float, bool]:
    """The best times, and whether we served. `race` cannot keep the switch out of the timing."""
    best = [float("inf")] * 2
    for _ in range(rounds):
        for index, switch in enumerate((contextlib.nullcontext, compat.activate)):
            with switch() as activation:
                end = (now := time.perf_counter()) + turn
                while now < end:
                    start = time.perf_counter()
                    call()
                    now = time.perf_counter()
                    best[index] = min(best[index], now - start)
    return best[0], best[1], activation.served > 0


def one_call(shape: tuple[int, ...], dtype: torch.dtype, use: str) -> Callable[[], Any]:
    batch, heads, queries, keys, dim = shape
    q, k, v = (
        torch.randn(batch, heads, tokens, dim, dtype=dtype, requires_grad=use == "backward")
        for tokens in (queries, keys, keys)
    )
    if use == "backward":
        out = sdpa(q, k, v)
        return lambda: torch.autograd.grad(out, (q, k, v), out, retain_graph=True)
    if use == "three axes":  # PyTorch has no fused kernel for these
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    mask = torch.rand(batch, 1, queries, keys) < 0.9 if use == "masked" else None
    return lambda: sdpa(q, k, v, mask, is_causal=use == "causal")


def calls() -> None:
    uses = ("plain", "causal", "masked", "three axes", "backward")
    for dtype in TYPES:
        rows, misses = [], 0
        for shape in SHAPES:
            rows.append([" x ".join(map(str, shape))])
            for use in uses:
                off, on, served = off_and_on(one_call(shape, dtype, use), 3, 0.015)
                missed = on > SLACK * off + ALLOWANCE
                misses += missed
                change = f"{off / on:.2f}x" if served else f"{(on - off) * 1e6:+.0f}"
                rows[-1].append(f"{off * 1e6:,.0f}, {change}" + " MISS" * missed)
        print_table(
            f"Single calls in {dtype}: PyTorch's microseconds, then our speed-up or, where we "
            f"leave the call to PyTorch, the microseconds added ({misses} past the allowance)",
            ["Batch x heads x queries x keys x dim", *uses],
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


def whisper_encoder() -> Callable[[], Any]:
    from transformers import WhisperConfig, WhisperModel

    encoder = WhisperModel(WhisperConfig()).encoder.eval()  # its defaults are whisper-tiny's
    sound = torch.randn(1, 80, 3000)
    return torch.inference_mode()(lambda: encoder(sound).last_hidden_state)


def encoder_layer(batch: int, tokens: int, training: bool) -> Callable[[], Any]:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).train(training)
    x = torch.randn(batch, tokens, 256)
    if training:
        return lambda: layer(x).sum().backward()
    return torch.inference_mode()(lambda: layer(x))


def models() -> None:
    rows = []
    for name, call in {
        "Whisper's encoder (tiny), 30 s of sound": whisper_encoder(),
        "A training step of a GPT: 4 layers of 256, 2,048 tokens": gpt_step(),
        "`nn.TransformerEncoderLayer`, inference, 2 x 256 tokens": encoder_layer(2, 256, False),
        "The same, 1,024 tokens": encoder_layer(1, 1024, False),
        "The same in training, with its dropout of 0.1": encoder_layer(1, 1024, True),
    }.items():
        if (expected := call()) is not None:
            with compat.activate():
                check_agreement({OURS: call(), "PyTorch": expected})
        off, on, _ = off_and_on(call, 7, 0.1)
        rows.append([name, milliseconds(off), milliseconds(on), f"{off / on:.2f}x"])
    print_table("Whole models, in ms", ["Model", "PyTorch", "Activated", "Speed-up"], rows)


def main() -> None:
    torch.manual_seed(0)
    calls()
    models()


if __name__ == "__main__":
    main()
