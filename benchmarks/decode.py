"""A few new tokens against a long cache."""

import math
import timeit
from functools import partial
from typing import Any

import numpy as np
import peers
import torch
from harness import OURS, check_agreement, milliseconds, print_table, race
from machine import extra_megabytes, race_with_bandwidth, race_with_limit
from shapes import Shape

from causal_attention import KVCache, PagedKVCache, attention, causal

TYPICAL = Shape(1, 32, 8, 16384, 128)
_STEPS = 16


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
    title = "One token, ms (target: 85% of the bandwidth)"
    print_table(title, ["Shape", *times, "Speed-up", "Share of the bound"], rows)


def short_caches() -> None:
    rows = []
    for keys in (128, 256, 512, 1024):
        shape = Shape(1, 12, 12, keys, 64)
        times = race(contestants(shape.inputs(queries=1)), rounds=5)
        rows.append([shape, *cells(times)])
    print_table(
        "One token on a short cache, ms (target: 1.3x)", ["Shape", *times, "Speed-up"], rows
    )


def several_rows() -> None:
    rows, shape = [], TYPICAL._replace(heads=8)
    for queries in (4, 8, 9, 12, 14, 16, 20, 24, 32, 64):
        inputs = shape.inputs(queries)
        others = {"KVCache": peers.Peer(contiguous_step(inputs)), "PyTorch": peers.pytorch(*inputs)}
        calls = peers.checked(partial(attention, *inputs), others)
        times, bandwidth = race_with_bandwidth(calls, inputs[1:], rounds=3)
        again, limit = race_with_limit({n: calls[n] for n in (OURS, "KVCache")}, rounds=3)
        ours = [min(times[name], time) for name, time in again.items()]
        bound = max(2 * inputs[1].nbytes / bandwidth, shape.operations(queries) / limit)
        over_bound = (f"{milliseconds(time)} ({time / bound:.2f}x)" for time in ours)
        rows.append([queries, milliseconds(bound), *over_bound, milliseconds(times["PyTorch"])])
    title = f"Several rows a KV head, {shape}, ms (target: 1.25x the larger bound)"
    print_table(title, ["Rows", "Larger bound", "Plain arrays", "KVCache", "PyTorch"], rows)


def layouts() -> None:
    rows = []
    for shape in (TYPICAL, Shape(1, 12, 12, 16384, 64), Shape(4, 8, 2, 16384, 64)):
        inputs = shape.inputs(queries=1)
        views = [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in inputs]
        by_head, by_token = race(
            {"head": partial(attention, *inputs), "token": partial(attention, *views)}
        ).values()
        rows.append(
            [shape, milliseconds(by_head), milliseconds(by_token), f"{by_token / by_head:.2f}x"]
        )
    print_table(
        "Layouts of K and V, ms (target: 1.25x)",
        ["Shape", "Head-major", "Token-major", "Ratio"],
        rows,
    )


def contiguous_step(inputs: list[np.ndarray], dtype: str | None = None) -> Any:
    q, k, v = inputs
    held = k.shape[2] - q.shape[2]
    cache = KVCache(dtype=dtype)
    cache.append(k[:, :, :held], v[:, :, :held])

    def step() -> np.ndarray:
        cache.truncate(held)
        return cache.attend(q, k[:, :, held:], v[:, :, held:])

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
    cache.attend(k, k, v, [sequence], mask=causal(window=1))

    def step() -> np.ndarray:
        cache.truncate(sequence, tokens - 1)
        return cache.attend(q, k[:, :, -1:], v[:, :, -1:], [sequence])

    return step


def caches() -> None:
    shape = TYPICAL._replace(tokens=65536)
    inputs = shape.inputs(queries=1)
    tolerances = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-2, "int8": 2e-2, "int4": 0.3}
    steps = {f"KVCache, {name}": contiguous_step(inputs, name) for name in tolerances}
    steps["PagedKVCache, float32"] = paged_step(inputs)
    for (name, step), tolerance in zip(steps.items(), [*tolerances.values(), 1e-4], strict=True):
        check_agreement({OURS: attention(*inputs), name: step()}, tolerance)
    times = race(steps, rounds=11)
    rows = [[n, milliseconds(t), f"{times['KVCache, float32'] / t:.2f}x"] for n, t in times.items()]
    integers = "int8 2.9x and int4 3.4x, or with VNNI 3.3x and 5x"
    title = f"One step through a cache, {shape} (targets: half 1.8x, paged 0.9x, {integers})"
    print_table(title, ["Cache", "ms", "Speed"], rows)


def small_steps() -> None:
    rows = []
    for shape in (Shape(1, 1, 1, 16, 8), Shape(1, 4, 4, 32, 64), Shape(1, 12, 12, 128, 64)):
        for name, convert in (("NumPy", np.asarray), ("PyTorch", torch.tensor)):
            plain, step = (time / _STEPS for time in race(sixteen_steps(shape, convert)).values())
            cells = f"{plain * 1e6:.1f}", f"{step * 1e6:.1f}", f"{step / plain:.2f}x"
            rows.append([shape, name, *cells])
    title = "One step of a small KVCache, us (target: at most 3x a plain call)"
    print_table(title, ["Shape", "Arrays", "attention", "KVCache", "Ratio"], rows)


def sixteen_steps(shape: Shape, convert: Any) -> dict[str, Any]:
    """The cache grows through the length of the plain call, and then goes back."""
    q, k, v = map(convert, shape.inputs(queries=1))
    held, new = shape.tokens - _STEPS // 2, (k[:, :, -1:], v[:, :, -1:])
    cache = KVCache()
    cache.append(k[:, :, :held], v[:, :, :held])
    return {
        "plain": lambda: [attention(q, k, v) for _ in range(_STEPS)],
        "cache": lambda: ([cache.attend(q, *new) for _ in range(_STEPS)], cache.truncate(held)),
    }


def many_sequences() -> None:
    pool = PagedKVCache(12_000 * 32)
    ids = [pool.add() for _ in range(10_000)][:1000]
    q, k, v = Shape(1000, 8, 8, 40, 64).inputs()
    pool.attend(q, k, v, ids)
    new = [x[:, :, -1:].copy() for x in (q, k, v)]
    step = free = math.inf
    for _ in range(5):
        step = min(step, *timeit.repeat(lambda: pool.attend(*new, ids), number=1, repeat=4))
        free = min(free, timeit.timeit(lambda: pool.free_tokens, number=100) / 100)
        for sequence in ids:
            pool.truncate(sequence, 39)
    plain = race({"plain": partial(attention, new[0], k, v)})["plain"]
    print_table(
        "A pool of 10,000 sequences, of which 1,000 of 40 tokens take a step",
        ["Step, ms", "attention alone, ms", "free_tokens, us"],
        [[milliseconds(step), milliseconds(plain), f"{free * 1e6:.1f}"]],
    )


def growth() -> None:
    rows = []
    for tokens in (10_000, 100_000):
        setup = "import numpy as np, causal_attention as ca\nx = np.ones((8, 10, 128), 'f4')\n"
        work = f"cache = ca.KVCache(); any(cache.append(x, x) for _ in range({tokens // 10}))"
        seconds = min(timeit.repeat(work, setup, number=1, repeat=3))
        peak = extra_megabytes(setup + "ca.KVCache().append(x, x)\n", work) * 1e6
        rows.append(
            [f"{tokens:,}", f"{seconds / tokens * 1e6:.1f}", f"{peak / (tokens * 8192):.2f}x"]
        )
    title = "Growing a cache of 8 heads x 128, ten tokens at a time (targets: linear; 1.5x)"
    print_table(title, ["Tokens", "us a token", "Peak memory over the bytes held"], rows)


def main() -> None:
    one_token()
    short_caches()
    several_rows()
    layouts()
    caches()
    small_steps()
    many_sequences()
    growth()
