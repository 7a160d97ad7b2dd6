"""The CPU back end: picks a build of the kernel and hands it NumPy arrays.

A back end is two functions, `forward` and `backward`, that fill arrays which the framework
allocated. All arrays are 4-D and may have any strides, apart from:

    lse, grad_lse   (batch, heads, queries), in the sum type
    stats           (batch, heads, queries, 2), in the sum type: each row's maximum score and its
                    sum of exp(score - maximum). Their lse alone loses the sum when scores are huge.
"""

import importlib
import os
from types import ModuleType
from typing import Any

import numpy as np

from ._problem import Problem

_kernel_baseline = importlib.import_module(f"{__package__}._kernel_baseline")

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")


def runnable_builds() -> list[str]:
    """The instruction sets that this CPU runs, slowest first."""
    return list(_kernel_baseline.runnable_builds())


def load_build(name: str) -> ModuleType:
    lowest = runnable_builds()[0]  # NEON is Arm's baseline
    return importlib.import_module(
        f"{__package__}._kernel_{'baseline' if name == lowest else name}"
    )


def _choose_build() -> str:
    builds = runnable_builds()
    name = os.environ.get("CAUSAL_ATTENTION_ISA", "").lower() or builds[-1]
    if name not in builds:
        raise ValueError(
            f"CAUSAL_ATTENTION_ISA is {name!r}; expected one that this CPU runs: "
            + ", ".join(builds)
        )
    return name


INSTRUCTION_SET = _choose_build()
kernel = load_build(INSTRUCTION_SET)


def sum_type(q: np.ndarray) -> np.dtype:
    return _FLOAT64 if q.itemsize == 8 else _FLOAT32


def forward(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    problem: Problem,
    out: np.ndarray,
    lse: np.ndarray | None,
    stats: np.ndarray | None,
    threads: int,
) -> None:
    """Fills `out`, and `lse` and `stats` where given."""
    kernel.forward(q, k, v, problem, problem.bounds(q, k), (out, lse, stats), threads)


def backward(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    problem: Problem,
    saved: tuple[np.ndarray, np.ndarray],
    incoming: tuple[np.ndarray, np.ndarray | None],
    gradients: tuple[Any, ...],
    threads: int,
) -> None:
    """Fills `gradients` from `saved` = (out, stats) and `incoming` = (grad_out, grad_lse or None).

    `gradients` is (grad_q, grad_k, grad_v, grad_sinks). The first has q's type and the others the
    sum type. grad_sinks is None or (batch, heads, queries): each query's share, to be summed.
    """
    kernel.backward(q, k, v, problem, problem.bounds(q, k), saved, incoming, gradients, threads)
