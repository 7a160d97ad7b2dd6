"""`compat.flex_attention`, beside PyTorch's compiled FlexAttention."""

import math
import time
from functools import partial
from typing import Any

import torch
from harness import OURS, check_agreement, milliseconds, print_table, race
from machine import extra_megabytes
from torch.nn.attention import flex_attention as theirs

from causal_attention.compat import flex_attention

HEADS, TOKENS, DIM = 8, 4096, 64
torch.manual_seed(0)
INPUTS = [torch.randn(1, HEADS, TOKENS, DIM) for _ in range(3)]
TABLE, BUCKETS, GAINS = torch.randn(HEADS, 2 * TOKENS), torch.randn(32, HEADS), torch.rand(HEADS)
CAUSAL = theirs.create_block_mask(lambda b, h, i, j: i >= j, None, None, TOKENS, TOKENS, "cpu")


def relative(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return s + TABLE[h, i - j + TOKENS]


def t5(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    distance = (i - j).clamp(min=0)
    far = 16 + (torch.log(distance.float() / 16) / math.log(128 / 16) * 16).long()
    return s + BUCKETS[torch.where(distance < 16, distance, far.clamp(max=31)), h]


def softcap(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return 30 * torch.tanh(s / 30)


def ten_operations(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    distance = (i - j).abs()
    return s * torch.sigmoid(s + GAINS[h]) - torch.log1p(distance * 0.1) + (distance % 7 == 0)


def step(score_mod: Any) -> Any:
    leaves = [x.detach().requires_grad_() for x in INPUTS]
    out = flex_attention(*leaves, score_mod, CAUSAL)
    learned = [x for x in (TABLE, BUCKETS, GAINS) if x.requires_grad]
    return torch.autograd.grad(out, [*leaves, *learned], INPUTS[0], allow_unused=True)


def learn_tables() -> None:
    for table in (TABLE, BUCKETS, GAINS):
        table.requires_grad_()


def main() -> None:
    start = time.perf_counter()
    flex_attention(*INPUTS, relative, CAUSAL)
    print(f"\nThe first call: {time.perf_counter() - start:.2f} s (target: 1)")

    functions = {x.__name__: x for x in (relative, t5, softcap, ten_operations)} | {"none": None}
    compiled, rows = torch.compile(theirs.flex_attention, dynamic=False), []
    for name, score_mod in functions.items():
        calls = {OURS: flex_attention, "FlexAttention": compiled}
        calls = {who: partial(call, *INPUTS, score_mod, CAUSAL) for who, call in calls.items()}
        check_agreement({who: call() for who, call in calls.items()})
        ours, other = race(calls, rounds=3).values()
        rows.append([name, milliseconds(ours), milliseconds(other), f"{other / ours:.2f}x"])
    learn_tables()
    times = race({name: partial(step, x) for name, x in functions.items()}, rounds=3)
    for row in rows:
        row += [milliseconds(times[row[0]]), f"{times[row[0]] / times['none']:.2f}x"]
    print_table(
        "ms (targets: relative 1.5x, and with backward 2x the time of none; ten operations 1x)",
        ["Function", "Ours", "FlexAttention", "Speed-up", "With backward", "Of the time of none"],
        rows,
    )
    setup = "import flex; flex.learn_tables()"
    peaks = [extra_megabytes(setup, f"flex.step({x})") for x in ("flex.relative", "None")]
    print(
        f"\nA training step's peak: {peaks[0]:.0f} MB, and {peaks[1]:.0f} with none (target: +50)"
    )
