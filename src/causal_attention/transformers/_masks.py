"""The function that transformers calls once per forward pass and kind of layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._masks import EVERY_KEY, Mask, causal, with_padding
from .._masks.tensors import split_dense
from .._torch_internals import compiles_one_graph, exports_to_onnx, is_watched
from . import _rules as rules
from ._model_mask import ModelMask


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
    **_: Any,
) -> ModelMask:
    """Query i stands at `q_offset + i` and key j at `kv_offset + j`.

    A static cache later changes `q_offset` in place, so nothing here may keep it.
    """
    if isinstance(attention_mask, ModelMask):
        return attention_mask  # `generate` made it ahead of the forward pass
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; "
            "expected (batch, keys) or (batch, heads or 1, queries, keys)"
        )
    shape = (batch_size, 1, q_length, kv_length)
    valid = _valid_keys(attention_mask, kv_offset, kv_length)

    if mask_function is masking_utils.bidirectional_mask_function:
        mask = with_padding(EVERY_KEY, valid)
        return ModelMask(mask, shape, dtype, device, any_length=True)

    is_causal = mask_function is masking_utils.causal_mask_function
    if not is_causal and torch.compiler.is_dynamo_compiling() and _may_leave_graph():
        return _make_mask_outside_graph(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            dtype, device, use_vmap,
        )  # fmt: skip

    window = 0 if is_causal else rules.causal_span(mask_function, "sliding_window_overlay")
    if is_causal or window:
        offset = q_offset - kv_offset
        # As an array, a static cache's offset is an input of a compiled step and not a constant.
        offset = offset.reshape(-1) if isinstance(offset, Tensor) else offset
        mask = causal(window=window or None, offset=offset, valid=valid)
        return ModelMask(mask, shape, dtype, device)

    positions = torch.arange(q_length, device=device) + q_offset
    positions = positions.expand(batch_size, -1)
    # ONNX has no running maximum, and its attention is dense in any case.
    interval = None if exports_to_onnx() else rules.interval(mask_function, positions)
    if interval is not None:
        start, stop = ((bound - kv_offset).clamp(0, kv_length) for bound in interval)
        mask = with_padding(Mask.from_bounds(start, stop), valid)
        chunk = rules.causal_span(mask_function, "chunked_overlay")
        return ModelMask(mask, shape, dtype, device, chunk=chunk)

    dense = masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
        allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
    )  # fmt: skip
    return ModelMask(split_dense(dense, q_length, kv_length)[0], shape, dtype, device)


_make_mask_outside_graph: Callable[..., ModelMask] = torch.compiler.disable(make_mask)


@torch.compiler.assume_constant_result
def _may_leave_graph() -> bool:
    """Rules can be taken apart only outside a compiled graph, which `fullgraph` forbids."""
    return not compiles_one_graph()


def _valid_keys(attention_mask: Tensor | None, kv_offset: int, kv_length: int) -> Tensor | None:
    """(batch, keys), or None where every key is known to be valid."""
    if attention_mask is None:
        return None
    valid = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    if valid.shape[1] < kv_length:  # the rest of a static cache is still empty
        return torch.nn.functional.pad(valid, (0, kv_length - valid.shape[1]))
    return valid if is_watched() or not valid.all() else None
