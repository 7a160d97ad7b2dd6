"""How far the kernel's tasks would let it scale, on more cores than can be timed here."""

import heapq

import numpy as np
from harness import print_table
from shapes import ENCODERS, HEADLINE, Shape

from causal_attention import bidirectional
from causal_attention._backends import cpu
from causal_attention._plan import Options, Source, make_plan

THREAD_COUNTS = (8, 16, 64)
ONE_KV_HEAD = [Shape(1, 4, 1, 4096, 64), Shape(1, 1, 1, 4096, 64)]
DECODE = [
    Shape(1, 32, 8, 16384, 128),
    Shape(1, 8, 1, 131072, 128),
    Shape(1, 9, 3, 8000, 64),
    Shape(1, 12, 12, 1024, 64),
]


def best_speed_up(shape: Shape, work: str, threads: int) -> tuple[int, float]:
    """The number of tasks, and the speed-up if each goes in turn to the first thread to be free."""
    queries = 1 if work == "decode" else shape.tokens
    q = np.zeros((shape.batch, shape.heads, queries, shape.dim), np.float32)
    k = np.zeros((shape.batch, shape.kv_heads, shape.tokens, shape.dim), np.float32)
    plan = make_plan(q, k, k, Options(bidirectional() if work == "encoder" else None))
    used, sizes = cpu.kernel.task_sizes(
        plan, plan.bounds(), q, Source(k, k), work == "backward", threads
    )
    ends = [0] * used
    for size in sizes:
        heapq.heapreplace(ends, ends[0] + size)
    return len(sizes), sum(sizes) / max(ends)


CASES = [
    *(("prefill", shape) for shape in HEADLINE),
    *(("encoder", shape) for shape in ENCODERS),
    *(("decode", shape) for shape in DECODE),
    *(("backward", shape) for shape in HEADLINE + ONE_KV_HEAD),
]


def main() -> None:
    rows = []
    for work, shape in CASES:
        found = (best_speed_up(shape, work, threads) for threads in THREAD_COUNTS)
        rows.append([work, shape, *(f"{gain:.1f}x ({tasks})" for tasks, gain in found)])
    header = ["Work", "Shape", *(f"{threads} threads" for threads in THREAD_COUNTS)]
    print_table(
        "Best speed-up that the tasks allow, and their number (target: 12.8x on 16)", header, rows
    )
