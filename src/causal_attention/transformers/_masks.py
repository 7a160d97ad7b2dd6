"""The function that transformers calls once per forward pass and kind of layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._masks import EVERY_KEY, Mask, causal, with_padding
from .._masks.tensors import split_dense
from .._torch_internals import compiles_one_graph, exports_to_onnx, is_watched
from .._versions import at_least
from . import _rules as rules
from ._model_mask import ModelMask

_TAKES_POSITIONS = not at_least("transformers", "5.4")
_UNDERSTOOD = (
    "batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "cache_position",
    "mask_function", "attention_mask", "dtype", "device", "use_vmap",
    # These only let other implementations do without a mask.
    "allow_is_causal_skip", "allow_is_bidirectional_skip", "local_size", "config",
)  # fmt: skip


def mask_for_model(**keywords: Any) -> ModelMask | Tensor:
    """A keyword that we do not know may change the mask, so then eager attention's is used."""
    if isinstance(made := keywords.get("attention_mask"), ModelMask):
        return made  # `generate` made it ahead of the forward pass
    if any(name not in _UNDERSTOOD and keywords[name] is not None for name in keywords):
        never_skipped = {name: False for name in keywords if name.endswith("_skip")}
        return masking_utils.eager_mask(**{**keywords, **never_skipped})  # type: ignore[no-any-return]
    if (positions := keywords.get("cache_position")) is not None:  # up to transformers 5.3
        keywords.update(q_length=positions.shape[0], device=positions.device)
    return make_mask(**keywords)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: rules.Rule = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    cache_position: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    **_: Any,
) -> ModelMask:
    """Query i stands at `q_offset + i`, or `cache_position[i]`, and key j at `kv_offset + j`.

    A static cache later changes `q_offset` in place, so nothing here may keep it.
    """
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; "
            "expected (batch, keys) or (batch, heads or 1, queries, keys)"
        )
    shape = (batch_size, 1, q_length, kv_length)
    valid = _valid_keys(attention_mask, kv_offset, kv_length)
    if cache_position is not None and _are_consecutive(cache_position):
        # A static cache allows no skip, and needs its offset as an array.
        q_offset = int(cache_position[0]) if allow_is_causal_skip else cache_position[0]
        cache_position = None

    if mask_function is rules.BIDIRECTIONAL:
        mask = with_padding(EVERY_KEY, valid)
        return ModelMask(mask, shape, dtype, device, any_length=True)

    is_causal = mask_function is rules.CAUSAL
    if not is_causal and torch.compiler.is_dynamo_compiling() and _may_leave_graph():
        return _make_mask_outside_graph(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            dtype, device, use_vmap, cache_position,
        )  # fmt: skip

    window = 0 if is_causal else rules.causal_span(mask_function, "sliding_window_overlay")
    if (is_causal or window) and cache_position is None:
        offset = q_offset - kv_offset
        # As an array, a static cache's offset is an input of a compiled step and not a constant.
        offset = offset.reshape(-1) if isinstance(offset, Tensor) else offset
        mask = causal(window=window or None, offset=offset, valid=valid)
        return ModelMask(mask, shape, dtype, device)

    if cache_position is None:
        cache_position = torch.arange(q_length, device=device) + q_offset
    positions = cache_position.expand(batch_size, -1)
    # ONNX has no running maximum, and its attention is dense in any case.
    interval = None if exports_to_onnx() else rules.interval(mask_function, positions)
    if interval is not None:
        start, stop = ((bound - kv_offset).clamp(0, kv_length) for bound in interval)
        mask = with_padding(Mask.from_bounds(start, stop), valid)
        chunk = rules.causal_span(mask_function, "chunked_overlay")
        return ModelMask(mask, shape, dtype, device, chunk=chunk)

    queries: dict[str, Any] = {"q_length": q_length, "q_offset": q_offset}
    if _TAKES_POSITIONS:
        queries = {"cache_position": cache_position}
    dense = masking_utils.sdpa_mask(
        batch_size=batch_size, kv_length=kv_length, kv_offset=kv_offset,
        mask_function=mask_function, attention_mask=attention_mask,
        allow_is_causal_skip=False, use_vmap=use_vmap, device=device, **queries,
    )  # fmt: skip
    return ModelMask(split_dense(dense, q_length, kv_length)[0], shape, dtype, device)


_make_mask_outside_graph: Callable[..., ModelMask] = torch.compiler.disable(make_mask)


@torch.compiler.assume_constant_result
def _may_leave_graph() -> bool:
    """Rules can be taken apart only outside a compiled graph, which `fullgraph` forbids."""
    return not compiles_one_graph()


def _are_consecutive(positions: Tensor) -> bool:
    if is_watched() or positions.is_meta or not len(positions):
        return False
    return len(positions) == 1 or bool((positions.diff() == 1).all())


def _valid_keys(attention_mask: Tensor | None, kv_offset: int, kv_length: int) -> Tensor | None:
    """(batch, keys), or None where every key is known to be valid."""
    if attention_mask is None:
        return None
    valid = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    if valid.shape[1] < kv_length:  # the rest of a static cache is still empty
        return torch.nn.functional.pad(valid, (0, kv_length - valid.shape[1]))
    return valid if is_watched() or not valid.all() else None
