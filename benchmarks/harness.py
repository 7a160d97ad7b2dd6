"""Timing in turns, agreement checks and tables, for every benchmark."""

import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

OURS = "ours"
THREADS = 2
SETTLE = 0.03  # seconds for the last contestant's idle workers to stop spinning


def race(
    contestants: Mapping[str, Callable[[], Any]], rounds: int = 7, turn: float = 0.1
) -> dict[str, float]:
    """Each contestant's best time in seconds, over turns of at least one call and `turn` s."""
    best = dict.fromkeys(contestants, float("inf"))
    for call in contestants.values():
        call()
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(SETTLE)
            end = now = time.perf_counter()
            end += turn
            while now < end:
                start = time.perf_counter()
                call()
                now = time.perf_counter()
                best[name] = min(best[name], now - start)
    return best


def as_float64(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        array = array.detach().double().cpu()
    return np.asarray(array).astype(np.float64, copy=False)


def check_agreement(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raises unless every result is within `tolerance` of ours, relative to our largest value."""
    ours = as_float64(results[OURS])
    for name, result in results.items():
        error = np.abs(as_float64(result).reshape(ours.shape) - ours).max() / np.abs(ours).max()
        if not error <= tolerance:
            raise AssertionError(f"{name} differs from ours by {error:.2g}")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 1 else f"{seconds * 1e3:.3g}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Markdown, so that a run can be pasted into the docs."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.M))
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )
