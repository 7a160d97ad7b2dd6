"""The CPU back end: picks a build of the kernel, and hands it the caller's own memory."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._arrays import Array
from .._call import Gradients, Plan, Source
from .._precision import is_high
from .openmp import runtime

Share = Callable[[Any], Any]  # makes a DLPack capsule of an array that is not NumPy's

# The instruction sets that this CPU runs, slowest first.
RUNNABLE_BUILDS: list[str] = importlib.import_module(
    "causal_attention._kernel_baseline"
).runnable_builds()


def load_build(name: str) -> ModuleType:
    lowest = RUNNABLE_BUILDS[0]  # NEON is Arm's baseline
    return importlib.import_module(
        f"causal_attention._kernel_{'baseline' if name == lowest else name}"
    )


def _choose_build() -> str:
    name = os.environ.get("CAUSAL_ATTENTION_ISA", "").lower() or RUNNABLE_BUILDS[-1]
    if name not in RUNNABLE_BUILDS:
        raise ValueError(
            f"CAUSAL_ATTENTION_ISA is {name!r}; expected one that this CPU runs: "
            + ", ".join(RUNNABLE_BUILDS)
        )
    return name


INSTRUCTION_SET = _choose_build()
kernel = load_build(INSTRUCTION_SET)


def _refuse(value: object) -> None:
    raise TypeError(f"the kernel was given a {type(value).__name__}; expected a NumPy array")


def forward(
    plan: Plan,
    q: Array,
    source: Source,
    results: tuple[Any, ...],
    threads: int,
    share: Share = _refuse,
) -> None:
    high = is_high(plan.options.precision)
    kernel.forward(plan, plan.bounds(), q, source, results, threads, runtime(), share, high)


def prepared(plan: Plan, share: Share) -> Callable[[Array, Array, Array, Array, int], None]:
    """`forward` for plain K and V and out alone, in the fewest steps."""
    bounds, level, new = plan.bounds(), plan.options.precision, tuple.__new__

    def run(q: Array, k: Array, v: Array, out: Array, threads: int) -> None:
        source = new(Source, (k, v, None))
        kernel.forward(
            plan, bounds, q, source, (out, None, None), threads, runtime(), share, is_high(level)
        )

    return run


def backward(
    plan: Plan,
    q: Array,
    source: Source,
    saved: tuple[Any, ...],
    incoming: tuple[Any, ...],
    gradients: Gradients,
    threads: int,
    share: Share = _refuse,
) -> None:
    kernel.backward(
        plan, plan.bounds(), q, source, saved, incoming, gradients, threads, runtime(), share
    )


def transfer(
    source: Source,
    k: Array,
    v: Array,
    first_keys: Any,
    stores: bool,
    threads: int,
    share: Share = _refuse,
) -> None:
    """Stores k and v in a source of blocks, or fills them from it."""
    kernel.transfer(source, k, v, first_keys, stores, threads, runtime(), share)
