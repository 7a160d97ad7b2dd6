"""flash-attn's decoding call, on caches that the caller owns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import check_integer
from .._masks import placed
from .._older_torch import ON_HOST
from .._plan import Source, reads_in_place
from .._torch_internals import has_tangents, is_watched
from . import _rotary as rotary
from ._arguments import check_floats, in_pages, read_block_table, read_per_row
from ._flash import PAGES, ROWS, attend, empty_results, plan_for_pool
from ._flash_options import as_operand, read_options, sides_of, window_as_tensor

_PLACES = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table")


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches, then attends. It has no gradient.

    A refused call writes nothing. The options not listed are those of `flash_attn_func`.

    Args:
        q: (batch, queries, heads, dim).
        k_cache, v_cache: (rows, capacity, KV heads, dim), or with `block_table`
            (pages, page size, KV heads, dim).
        k, v: (batch, new tokens, KV heads, dim), written from `cache_seqlens` on.
        rotary_cos, rotary_sin: (positions, rotary dim / 2). They turn k and q from position
            `cache_seqlens` on. With neither `causal` nor a window, every query is at that position.
        cache_seqlens: an integer or (batch,): where each row's keys end. It is not advanced.
        cache_batch_idx: (batch,), the cache row of each batch row; by default the first ones.
        cache_leftpad: (batch,), where each row's keys begin, also with `block_table`.
        block_table: (batch, pages each), the pages of each row in order.
        rotary_interleaved: pairs features 2i and 2i + 1, rather than i and i + rotary dim / 2.
        num_splits: has no effect, as the result does not depend on how keys are shared out.
        return_softmax_lse: return (out, lse), with lse (batch, heads, queries).
    """
    check_floats(q, "q", q, ROWS)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_floats(cache, name, q, ROWS if block_table is None else PAGES)
    check_integer(num_splits, "num_splits", 0)
    call: Any = _append_and_attend
    places = [cache_seqlens, cache_batch_idx, cache_leftpad, block_table]
    if is_watched():  # the lengths are read on the host, so the whole call is one operator
        if has_tangents(q, k_cache, v_cache, k, v):  # it would drop them in silence
            raise NotImplementedError(
                "flash_attn_with_kvcache has no forward-mode derivative; expected flash_attn_func"
            )
        call, window_size = _READ if k is None else _APPEND, window_as_tensor(window_size)
        places = [x if x is None else as_operand(x, _PLACES[i]) for i, x in enumerate(places)]
    out, lse = call(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *places, softmax_scale, bool(causal),
        window_size, softcap, bool(rotary_interleaved), alibi_slopes,
    )  # fmt: skip
    return (out, lse) if return_softmax_lse else out


def _append_and_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None, block_table: Tensor | None,
    softmax_scale: float | None, causal: bool, window_size: Tensor, softcap: float,
    rotary_interleaved: bool, alibi_slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pools = {"k_cache": k_cache, "v_cache": v_cache}
    batch, queries = q.shape[:2]
    options = read_options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    added = _count_new_tokens(q, k, v, k_cache, v_cache)
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens is None; expected the positions at which to write k and v")
    ends, table = _locate(k_cache, batch, added, cache_seqlens, cache_batch_idx, block_table)
    held = (ends - added)[:, None]
    new_positions = held + np.arange(added)
    first_keys = _read_leftpad(cache_leftpad, held[:, 0])

    if rotary_cos is not None or rotary_sin is not None:
        tables = rotary.check_tables(rotary_cos, rotary_sin, q)
        if k is None:
            raise ValueError("rotary_cos is given without k and v; expected new keys to turn")
        is_ordered = causal or bool(max(sides_of(window_size)) >= 0)
        q = rotary.rotate(q, *tables, held + np.arange(queries) * is_ordered, rotary_interleaved)
        k = rotary.rotate(k, *tables, new_positions, rotary_interleaved)

    q, keys = q.transpose(1, 2), int(ends.max(initial=0))
    if first_keys is not None or (ends != keys).any():
        positions = ends[:, None] + np.arange(-queries, 0)
        mask = placed(
            options.mask, positions, 0 if first_keys is None else first_keys, ends[:, None]
        )
        options = options._replace(mask=mask)
    plan = plan_for_pool(q, pools, options, keys)

    def attend_to_caches() -> tuple[Tensor, Tensor]:
        if table is not None and reads_in_place(q):
            source = Source(
                k_cache.transpose(1, 2), v_cache.transpose(1, 2), in_pages(table, ends, k_cache)
            )
        else:
            k_rows, v_rows = (
                _as_rows(x, table, batch, keys).transpose(1, 2) for x in pools.values()
            )
            source = Source(k_rows, v_rows)
        return attend(plan, q, source, True)  # type: ignore[no-any-return]

    if k is None or v is None or not added:
        return attend_to_caches()
    page, slot = np.divmod(new_positions, k_cache.shape[1])
    rows = np.arange(batch)[:, None]
    place = torch.tensor(rows if table is None else table[rows, page]), torch.tensor(slot)
    before = k_cache[place], v_cache[place]
    try:
        k_cache[place], v_cache[place] = k.to(k_cache.dtype), v.to(v_cache.dtype)
        return attend_to_caches()
    except BaseException:
        k_cache[place], v_cache[place] = before
        raise


def _define(name: str, writes: tuple[str, ...]) -> Any:
    operator = torch.library.custom_op(name, _append_and_attend, mutates_args=writes, **ON_HOST)
    operator.register_fake(empty_results)
    return operator


_READ = _define("causal_attention::flash_read_cache", ())
_APPEND = _define("causal_attention::flash_append_to_cache", ("k_cache", "v_cache"))


def _count_new_tokens(
    q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor
) -> int:
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise ValueError(f"{'k' if k is None else 'v'} is None; expected k and v together")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_floats(new, name, q, ROWS)
        expected = (q.shape[0], k.shape[1], *cache.shape[2:])
        if new.shape != expected:
            raise ValueError(f"{name} has shape {tuple(new.shape)}; expected {expected}")
        if new.dtype not in (q.dtype, cache.dtype):
            raise TypeError(f"{name} is {new.dtype}; expected {name}_cache's {cache.dtype}")
    return k.shape[1]


def _locate(
    cache: Tensor,
    batch: int,
    added: int,
    cache_seqlens: Any,
    cache_batch_idx: Any,
    block_table: Any,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Where each row's keys will end, and its pages. With no table, row b is cache row b."""
    rows, capacity = cache.shape[:2]
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx is given with block_table; expected one of the two")
        capacity *= read_block_table(block_table, np.zeros(batch, np.int64), cache).shape[1]
    elif cache_batch_idx is None and rows < batch:
        raise ValueError(f"k_cache has {rows} rows; expected at least q's {batch}")

    held = capacity if cache_seqlens is None else cache_seqlens
    ends = read_per_row(held, "cache_seqlens", batch, capacity) + added
    if ends.max(initial=0) > capacity:
        raise ValueError(
            f"cache_seqlens and the {added} new keys reach {ends.max()}; "
            f"expected at most the cache's {capacity}"
        )
    if block_table is not None:
        return ends, read_block_table(block_table, ends, cache)
    if cache_batch_idx is not None:
        return ends, read_per_row(cache_batch_idx, "cache_batch_idx", batch, rows - 1)[:, None]
    return ends, None


def _read_leftpad(cache_leftpad: Tensor | None, held: np.ndarray) -> np.ndarray | None:
    if cache_leftpad is None:
        return None
    first_keys = read_per_row(cache_leftpad, "cache_leftpad", len(held), 2**40)
    if (first_keys > held).any():
        raise ValueError(f"cache_leftpad is {first_keys}; expected at most cache_seqlens, {held}")
    return first_keys[:, None]


def _as_rows(cache: Tensor, table: np.ndarray | None, batch: int, keys: int) -> Tensor:
    """(batch, keys, KV heads, dim): a view, or a copy of the table's pages."""
    if table is None:
        return cache[:batch, :keys]
    page, slot = np.divmod(np.arange(keys), cache.shape[1])
    return cache[torch.from_numpy(table[:, page]), torch.from_numpy(slot)]
