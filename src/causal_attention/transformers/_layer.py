"""The function that transformers calls in every attention layer."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from .._masks import (
    EVERY_KEY,
    PLAIN_CAUSAL,
    Mask,
    bidirectional,
    causal,
    read_edges,
    within_sequences,
)
from .._masks.tensors import check_dense, split_dense
from .._plan import Options, Plan, Source, make_plan, read_inputs, run, run_weights, seeded
from .._torch_internals import is_watched, outside_graph
from .._versions import at_least
from ._cached import Cached, as_tensor, pair_of
from ._keywords import (
    HARMLESS,
    check_unimplemented,
    says_causal,
    scale_of,
    selection_mask,
    warn_if_documents_mix,
)
from ._model_mask import ModelMask

# GPT-2 and others keep `output_attentions` from their layers. This says what is being recorded.
_RECORDED = None
if at_least("transformers", "5.2"):
    _capturing = importlib.import_module("transformers.utils.output_capturing")
    _RECORDED = getattr(_capturing, "_active_collector", None)
# What continuous batching tells its cache, which has used them by the time that a layer attends.
_SERVING = ("read_index", "write_index", "block_table", "logits_indices", "logits_processor_args")


def attention_forward(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: ModelMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    indices: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, tokens, dim). Returns (batch, tokens, heads, dim) and any weights."""
    if [x for x in keywords if x not in HARMLESS]:  # older compilers lack `issuperset`
        served = _SERVING if "write_index" in keywords else ()
        check_unimplemented(module, {x: keywords[x] for x in keywords if x not in served})
    if scaling is None:
        scaling = scale_of(module, query.shape[-1])
    if indices is not None:
        attention_mask, by_row = selection_mask(module, attention_mask, indices)
        if by_row is not None:
            position_bias = by_row if position_bias is None else position_bias + by_row
    wants_weights = output_attentions or _records_weights()
    pair = None
    if type(key) is Cached or type(value) is Cached:
        pair = pair_of(key, value)
        if (
            pair is None
            or is_watched()
            or wants_weights
            or _needs_gradient(query, s_aux, position_bias)
        ):
            pair, key, value = None, *_copied_out(key, value)
        else:
            key, value = key.newest, value.newest
    q, k, v = read_inputs(query, key, value)
    source = Source(k, v) if pair is None else pair.source()
    keys = source.k.shape[2] if source.placement is None else source.placement.keys
    if q.shape[0] == 1 != k.shape[0]:  # learned queries serve the whole batch
        q = q.expand(k.shape[0], -1, -1, -1)

    # A layer's matrix products push the interpreter out of the processor's caches, so in a decode
    # step the checks would cost more than attention itself. One layer's plan serves the rest.
    form = None
    if (
        type(attention_mask) is ModelMask
        and s_aux is position_bias is cu_seq_lens_q is cu_seq_lens_k is None
        and not is_watched()
    ):
        form = keys, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, scaling, softcap, dropout
    if form and (planned := attention_mask.planned) and planned[0] == form:  # type: ignore[union-attr]
        plan = planned[1]
    else:
        is_causal = says_causal(module) if is_causal is None else is_causal
        shape = (*q.shape[:3], keys)
        mask, bias = _read_attention_mask(attention_mask, shape, q, is_causal, sliding_window)
        if pair is not None and pair.mask is not None:
            mask = pair.mask
        elif cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            mask = _packed(attention_mask, mask, cu_seq_lens_q, cu_seq_lens_k, shape)
        if position_bias is not None:
            bias = position_bias if bias is None else position_bias + bias
        plan = make_plan(q, k, v, Options(mask, scaling, softcap, None, s_aux, bias, dropout), keys)
        if form:
            attention_mask.planned = form, plan  # type: ignore[union-attr]
        if pair is None or pair.mask is None:
            warn_if_documents_mix(keywords.get("position_ids"), plan)

    if wants_weights:
        out, weights = _with_weights(seeded(plan, q), q, k, v)
    else:
        out, weights = run(plan, q, source), None
    return out.transpose(1, 2).contiguous(), weights


@outside_graph
def _copied_out(key: Any, value: Any) -> tuple[Tensor, Tensor]:
    return as_tensor(key), as_tensor(value)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _read_attention_mask(
    attention_mask: ModelMask | Tensor | None,
    shape: tuple[int, ...],
    q: Tensor,
    is_causal: bool,
    window: int | None,
) -> tuple[Mask, Tensor | None]:
    """As a mask, and a bias for what that cannot say.

    It overrules `is_causal` and `window`, which several models get wrong. Where a layer has none,
    they mean what they mean to flash attention.
    """
    if attention_mask is None:
        if not window:
            return PLAIN_CAUSAL if is_causal else EVERY_KEY, None
        return causal(window=window) if is_causal else bidirectional(window=window), None
    if isinstance(attention_mask, ModelMask):
        if attention_mask.fits(*shape[2:]):
            return attention_mask.mask, None
        attention_mask = attention_mask.visible()  # it may still broadcast
    check_dense(attention_mask, "attention_mask", shape, q)
    return split_dense(attention_mask[(None,) * (4 - attention_mask.ndim)], *shape[2:])


def _packed(
    attention_mask: Any, mask: Mask, for_q: Any, for_k: Any, shape: tuple[int, ...]
) -> Mask:
    """Keeps each query to its own sequence. The totals run through all the batch rows."""
    batch, _, queries, keys = shape
    is_shared = isinstance(attention_mask, ModelMask) and mask is attention_mask.mask
    if is_shared and (last := attention_mask.packed) and last[0] is for_q and last[1] is for_k:
        return last[2]  # type: ignore[no-any-return]
    if for_q is None or for_k is None:
        missing = "cu_seq_lens_q" if for_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None; expected cu_seq_lens_q and cu_seq_lens_k together")
    if not is_watched():
        edges = {"cu_seq_lens_q": for_q, "cu_seq_lens_k": for_k}
        end = read_edges(edges, batch * queries, batch * keys)[0][-1]
        if end != batch * queries:
            raise ValueError(f"cu_seq_lens_q ends at {end}; expected all {batch * queries} tokens")
    chunk = attention_mask.chunk if is_shared else 0
    packed = within_sequences(mask, for_q, for_k, attention_mask is None, chunk)
    if is_shared:
        attention_mask.packed = for_q, for_k, packed
    return packed


def _with_weights(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    weights = run_weights(plan, q, k)
    if not weights.requires_grad:
        return run(plan, q, Source(k, v)), weights
    # Attribution methods take the gradient of the weights, so the output must come from them.
    by_group = weights.unflatten(1, (v.shape[1], -1)) @ v[:, :, None].to(weights.dtype)
    return by_group.flatten(1, 2), weights


def _records_weights() -> bool:
    if torch.compiler.is_compiling():
        return False
    if _RECORDED is None:  # then only the layer that has called us knows
        return sys._getframe(2).f_locals.get("output_attentions") is True
    recorded = _RECORDED.get()
    return any(name.endswith("attentions") for name in recorded) if recorded else False
