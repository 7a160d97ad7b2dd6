"""A few new tokens against a long cache."""

from functools import partial
from typing import Any

import numpy as np
import peers
from harness import OURS, check_agreement, milliseconds, print_table, race
from machine import race_with_bandwidth, race_with_limit
from shapes import Shape

from causal_attention import KVCache, PagedKVCache, attention

TYPICAL = Shape(1, 32, 8, 16384, 128)


def contestants(inputs: list[np.ndarray]) -> dict[str, Any]:
    return peers.checked(partial(attention, *inputs), peers.all_causal(*inputs))


def cells(times: dict[str, float]) -> list[str]:
    best = min(time for name, time in times.items() if name != OURS)
    return [*map(milliseconds, times.values()), f"{best / times[OURS]:.2f}x"]


def one_token() -> None:
    rows = []
    grouped = [TYPICAL._replace(heads=8 * group) for group in (3, 4, 7)]
    others = [
        TYPICAL._replace(tokens=65536),
        Shape(1, 8, 1, 131072, 128),
        TYPICAL._replace(heads=8),
    ]
    for shape in grouped + others:
        inputs = shape.inputs(queries=1)
        size = inputs[1].nbytes + inputs[2].nbytes
        times, bandwidth = race_with_bandwidth(contestants(inputs), inputs[1:])
        share = f"{size / times[OURS] / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        rows.append([shape, *cells(times), share])
    shape = Shape(1, 32, 1, 131072, 128)
    times, limit = race_with_limit(contestants(shape.inputs(queries=1)), rounds=5)
    share = f"{shape.operations(1) / times[OURS] / limit:.0%} of {limit / 1e9:.0f} GFLOP/s"
    rows.append([shape, *cells(times), share])
    shape = Shape(1, 12, 12, 1024, 64)
    rows.append([shape, *cells(race(contestants(shape.inputs(queries=1)))), "fits in cache"])
    title = "One token, ms (targets: 3x with grouped heads; 80% of bandwidth or 60% of the limit)"
    print_table(title, ["Shape", *times, "Speed-up", "Share of the bound"], rows)


def several_tokens() -> None:
    rows, shape = [], TYPICAL._replace(tokens=8192)
    for queries in (1, 2, 4, 8, 16, 64):
        times = race(contestants(shape.inputs(queries)), rounds=5)
        rows.append([queries, *cells(times)])
    print_table(f"Several tokens, {shape}, ms (target: 1x)", ["Queries", *times, "Speed-up"], rows)


def contiguous_step(inputs: list[np.ndarray], dtype: str | None) -> Any:
    q, k, v = inputs
    cache = KVCache(dtype=dtype)
    cache.attend(q[:, :, :0], k[:, :, :-1], v[:, :, :-1])

    def step() -> np.ndarray:
        cache.truncate(k.shape[2] - 1)
        return cache.attend(q, k[:, :, -1:], v[:, :, -1:])

    return step


def paged_step(inputs: list[np.ndarray]) -> Any:
    """The sequence's pages lie scattered, as in a pool that has been in use."""
    q, k, v = inputs
    tokens = k.shape[2]
    cache = PagedKVCache(tokens)
    short = [cache.add() for _ in range(tokens // 32)]
    cache.attend(k[:, :, : len(short)], k[:, :, : len(short)], v[:, :, : len(short)], short)
    for sequence in np.random.default_rng(0).permutation(short):
        cache.free(sequence)
    sequence = cache.add()
    cache.attend(k, k, v, [sequence])

    def step() -> np.ndarray:
        cache.truncate(sequence, tokens - 1)
        return cache.attend(q, k[:, :, -1:], v[:, :, -1:], [sequence])

    return step


def caches() -> None:
    inputs = TYPICAL.inputs(queries=1)
    steps = {
        f"KVCache, {t}": contiguous_step(inputs, t) for t in ("float32", "float16", "bfloat16")
    }
    steps["PagedKVCache, float32"] = paged_step(inputs)
    check_agreement({OURS: attention(*inputs)} | {n: step() for n, step in steps.items()}, 1e-2)
    times = race(steps)
    rows = [[n, milliseconds(t), f"{times['KVCache, float32'] / t:.2f}x"] for n, t in times.items()]
    title = f"One step through a cache, {TYPICAL} (targets: half types 1.6x, paged 0.9x)"
    print_table(title, ["Cache", "ms", "Speed"], rows)


def main() -> None:
    one_token()
    several_tokens()
    caches()
