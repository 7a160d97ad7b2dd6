"""The CPU back end: hands the C library the caller's own memory."""

from collections.abc import Callable
from typing import Any

from .._arrays import Array
from .._call import Gradients, Plan, Source
from .._library import Share, kernel, share_nothing
from .._masks import Bounds
from .._openmp import runtime
from .._precision import in_force


def forward(
    plan: Plan,
    q: Array,
    source: Source,
    results: tuple[Any, ...],
    threads: int,
    share: Share = share_nothing,
) -> None:
    level = in_force(plan.options.precision)
    kernel.forward(plan, plan.bounds(), q, source, results, threads, runtime(), share, level)


def prepared(plan: Plan, share: Share) -> Callable[..., None]:
    """`forward` for out alone, in the fewest steps. A placement may hold more keys than `plan`."""
    bounds, level, new = plan.bounds(), plan.options.precision, tuple.__new__

    def run(q: Array, k: Array, v: Array, placement: Any, out: Array, threads: int) -> None:
        call, seen, source = plan, bounds, new(Source, (k, v, placement))
        if placement is not None:  # the queries stand on the last keys
            more, (start, stop, position, *rest) = placement.keys - plan.keys, bounds
            call = new(Plan, (plan.options, plan.queries, placement.keys, *plan[3:]))
            seen = new(Bounds, (start + more, stop + more, position + more, *rest))
        kernel.forward(
            call, seen, q, source, (out, None, None), threads, runtime(), share, in_force(level)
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
    share: Share = share_nothing,
) -> None:
    level = in_force(plan.options.precision)
    kernel.backward(
        plan, plan.bounds(), q, source, saved, incoming, gradients, threads, runtime(), share, level
    )


def transfer(
    source: Source,
    k: Array,
    v: Array,
    first_keys: Any,
    stores: bool,
    threads: int,
    share: Share = share_nothing,
) -> None:
    """Stores k and v in a source of blocks, or fills them from it."""
    kernel.transfer(source, k, v, first_keys, stores, threads, runtime(), share)
