"""Checks a call, once."""

from typing import Any

from .. import _frameworks
from .._arrays import Array
from .._call import Options, Plan
from .._shapes import check_arrays
from .checks import check_options


def read_inputs(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    """Floating arrays of q's framework, after its own rules, such as autocast."""
    return _frameworks.of(q, k, v).inputs(q, k, v)  # type: ignore[no-any-return]


def make_plan(q: Array, k: Array, v: Array, options: Options, keys: int | None = None) -> Plan:
    """Every check on a call. It reads only the shapes and types of q, k and v.

    Where K and V lie in a cache, `k` and `v` are a few tokens like them and `keys` counts all.
    """
    check_arrays(q, k, v)
    rank = q.ndim
    batch, heads, queries, dim = q.shape if rank == 4 else (1, 1, *q.shape)[-4:]
    if keys is None:
        keys = k.shape[-2]
    sizes = batch, heads, queries, keys, dim
    return Plan(check_options(options, sizes, _convert, q), queries, keys, rank)


def seeded(plan: Plan, q: Array) -> Plan:
    """With its dropout pattern fixed, so that all runs of it agree."""
    if plan.options.dropout and plan.options.seed is None:
        return plan.with_options(seed=_frameworks.of(q, q, q).draw_seed())
    return plan


def _convert(value: Any, name: str, q: Array) -> Array:
    return _frameworks.of(q, q, q).convert(value, name, q)
