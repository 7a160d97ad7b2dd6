"""Masks that bounds cannot say, and a learned bias."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import OURS, check_agreement, milliseconds, print_table, race
from machine import extra_megabytes
from patterns import flex
from torch.nn.functional import scaled_dot_product_attention as sdpa

from causal_attention import Mask, attention, bidirectional, compat

HEADS, TOKENS, DIM = 4, 8192, 64
BLOCK = 128
WIDTH, REACH = 128, 6  # an image of 64 x 128 tokens, and neighbourhoods of 13 x 13


def inputs(tokens: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(1, HEADS, tokens, DIM) for _ in range(3)]


def random_blocks(share: float) -> Any:
    """Each block of queries sees its own keys, and others at random."""
    count, generator = TOKENS // BLOCK, torch.Generator().manual_seed(0)
    draws = torch.rand(count, count, generator=generator).fill_diagonal_(0)
    blocks = draws <= draws.quantile(share)
    return lambda b, h, i, j: blocks[i // BLOCK, j // BLOCK]


def neighbourhood(b: Any, h: Any, i: Any, j: Any) -> Any:
    return (abs(i // WIDTH - j // WIDTH) <= REACH) & (abs(i % WIDTH - j % WIDTH) <= REACH)


def training(function: Any, *tensors: torch.Tensor) -> Callable[[], Any]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, tensors[0])[-1]


def ratio(times: dict[str, float], name: str) -> str:
    return f"{milliseconds(times[name])} ({times[name] / times[OURS]:.1f}x)"


def against_peers() -> None:
    tensors, rows = inputs(TOKENS), []
    for name, rule in {"random blocks": random_blocks(0.1), "neighbourhood": neighbourhood}.items():
        start = time.perf_counter()
        mask = Mask.from_function(rule, TOKENS, TOKENS, like=tensors[0])
        attention(*tensors, mask=mask)
        first = time.perf_counter() - start
        visible = torch.from_numpy(mask.to_dense(TOKENS, TOKENS))[None]
        ours, dense = partial(attention, mask=mask), partial(sdpa, attn_mask=visible)
        forward = {
            OURS: partial(ours, *tensors),
            "Flex": flex([x.numpy() for x in tensors], rule).call,
            "SDPA": partial(dense, *tensors),
        }
        both = {OURS: training(ours, *tensors), "SDPA": training(dense, *tensors)}
        for calls in (forward, both):
            check_agreement({who: call() for who, call in calls.items()})
        once, trained = race(forward, rounds=3), race(both, rounds=2)
        rows.append([
            name, f"{visible.float().mean():.1%}", milliseconds(first), milliseconds(once[OURS]),
            ratio(once, "Flex"), ratio(once, "SDPA"), milliseconds(trained[OURS]),
            ratio(trained, "SDPA"),
        ])  # fmt: skip
    header = [
        "Pattern",
        "Visible",
        "Rule to result",
        "Forward",
        "Flex",
        "SDPA",
        "With backward",
        "SDPA",
    ]
    print_table(f"Any mask, {HEADS} x {TOKENS:,} x {DIM} (ms)", header, rows)


def by_visible_share() -> None:
    tensors, shares = inputs(TOKENS), (0.05, 0.1, 0.25, 0.5)
    masks = {
        x: Mask.from_function(random_blocks(x), TOKENS, TOKENS, like=tensors[0]) for x in shares
    }
    masks[1] = bidirectional()
    times = race({f"{x:.0%}": partial(attention, *tensors, mask=masks[x]) for x in masks}, 3)
    rows = [[name, milliseconds(x), f"{x / times['100%']:.1%}"] for name, x in times.items()]
    print_table("Random blocks, forward", ["Visible", "ms", "Of the time for all keys"], rows)


def dense_band() -> None:
    """As a drop-in gets it: the mask is a new tensor in every call, so lowering counts."""
    tensors, rows = inputs(4000), []
    band = torch.ones(4000, 4000, dtype=torch.bool).tril().triu(-299)
    for name, mask in {"booleans": band, "0 and -inf": band.float().log()}.items():

        def activated(mask: torch.Tensor = mask) -> torch.Tensor:
            compat.activate()
            try:
                return sdpa(*tensors, mask)
            finally:
                compat.deactivate()

        calls = {
            OURS: partial(compat.scaled_dot_product_attention, *tensors, mask),
            "activate()": activated,
            "SDPA": partial(sdpa, *tensors, mask),
        }
        check_agreement({who: call() for who, call in calls.items()})
        times = race(calls, rounds=3)
        ours = (
            f"{milliseconds(times[x])} ({times['SDPA'] / times[x]:.1f}x)" for x in list(calls)[:2]
        )
        rows.append([name, milliseconds(times["SDPA"]), *ours])
    title = f"A band of 300 as a dense mask, {HEADS} x 4,000 x {DIM}, ms (target: 4x)"
    print_table(title, ["Mask", "SDPA", "Our drop-in", "Under activate()"], rows)


def long_rule() -> None:
    rule = "lambda b, h, i, j: (i - 512 < j) & (j <= i) & (j % 2 == i % 2)"
    peak = extra_megabytes(
        "from causal_attention import Mask", f"Mask.from_function({rule}, 65536, 65536)"
    )
    print_table(
        "from_function at 65,536 tokens", ["Rule", "Peak MB"], [["dilated band", f"{peak:.0f}"]]
    )


def learned_bias() -> None:
    tokens, rows = 2048, []
    for heads in (HEADS, 1):
        tensors = *inputs(tokens), torch.randn(1, heads, tokens, tokens)
        calls = {
            OURS: training(
                lambda q, k, v, b: attention(q, k, v, mask=bidirectional(), bias=b), *tensors
            ),
            "SDPA": training(sdpa, *tensors),
        }
        check_agreement({who: call() for who, call in calls.items()})
        times = race(calls, rounds=5)
        rows.append(
            [f"{heads} x {tokens:,} x {tokens:,}", milliseconds(times[OURS]), ratio(times, "SDPA")]
        )
    print_table("A learned bias, forward and backward (ms)", ["Bias", "Ours", "SDPA"], rows)


def main() -> None:
    against_peers()
    by_visible_share()
    dense_band()
    long_rule()
    learned_bias()
