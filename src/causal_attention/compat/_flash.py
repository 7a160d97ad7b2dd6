"""flash-attn's call for rows of equal length, and what its other calls share with it."""

from typing import Any

import torch
from torch import Tensor

from .._plan import Options, Plan, Source, make_plan, run, run_weights, seeded
from ._arguments import check_floats
from ._flash_options import read_options

ROWS = ("batch", "tokens", "heads", "dim")
PAGES = ("pages", "page size", "heads", "dim")
PACKED = ("total tokens", "heads", "dim")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention with flash-attn's arguments. The last query stands on the last key.

    Args:
        q: (batch, queries, heads, dim).
        k, v: (batch, keys, KV heads, dim).
        window_size: how many keys (before, after) its own a query sees; -1 is all of them.
        softcap: 0 is off.
        alibi_slopes: (heads,) or (batch, heads).
        deterministic: has no effect, as gradients are always deterministic.
        return_attn_probs: return (out, lse, probs), with lse (batch, heads, queries). probs is
            empty without dropout; with it, the weights, negated where they were dropped.

    Returns:
        (batch, queries, heads, dim).

    These hold for all the flash-attn functions:

    - They take CPU tensors, float32 and float64 too. K and V may be narrower than q, and
      `window_size` may be a tensor.
    - `lse` includes ALiBi. A query that sees no key gets `-inf`, where flash-attn gives `+inf`.
      So `merge` takes it, beside `out.transpose(1, 2)`.
    - Pages may have any size. They are read in place on the CPU, and copied on a GPU or for a
      gradient.
    - Lengths and tables are always checked, but for `max_seqlen_q` and `max_seqlen_k` under a
      tracer.
    - They compile with `fullgraph=True`, and a replay follows new lengths, tables and windows.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_floats(tensor, name, q, ROWS)
    queries, keys = q.shape[1], k.shape[1]
    options = read_options(
        q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        lambda: (torch.arange(queries, device=q.device) + (keys - queries), keys),
    )  # fmt: skip
    return attend_rows(q, k, v, options, return_attn_probs)


def attend_rows(q: Tensor, k: Tensor, v: Tensor, options: Options, return_attn_probs: bool) -> Any:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    plan = seeded(make_plan(q, k, v, options), q)
    found = attend(plan, q, Source(k, v), return_attn_probs)
    if not return_attn_probs:
        return found
    return *found, _signed_weights(plan, q, k) if options.dropout else q.new_empty(0)


def attend(plan: Plan, q: Tensor, source: Source, return_lse: bool) -> Any:
    """`run`, with the output in flash-attn's layout."""
    out, lse = run(plan, q, source, True) if return_lse else (run(plan, q, source), None)
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if return_lse else out


def empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Like (out, lse), for rows or packed sequences."""
    sums = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=sums)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


def plan_for_pool(q: Tensor, pools: dict[str, Tensor], options: Options, keys: int) -> Plan:
    """For K and V in flash-attn's layout, whose first axis is not q's batch. q is in ours."""
    (k_name, k), (v_name, v) = pools.items()
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}; expected {k_name}'s first three axes, "
            f"{tuple(k.shape[:3])}"
        )
    no_k, no_v = (x.new_empty(q.shape[0], x.shape[2], 0, x.shape[3]) for x in (k, v))
    return make_plan(q, no_k, no_v, options, keys)


def _signed_weights(plan: Plan, q: Tensor, k: Tensor) -> Tensor:
    with torch.no_grad():
        weights = run_weights(plan.with_options(dropout=0.0), q, k)
        return torch.where(run_weights(plan, q, k) == 0, -weights, weights)
