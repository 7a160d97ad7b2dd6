"""The function that transformers calls in every attention layer."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._masks import (
    EVERY_KEY,
    PLAIN_CAUSAL,
    Mask,
    bidirectional,
    causal,
    within_sequences,
)
from .._masks.tensors import check_dense, split_dense
from .._plan import Options, Plan, Source, make_plan, read_inputs, run, run_weights, seeded
from .._torch_internals import is_watched, outside_graph
from ._cached import Cached, as_tensor, pair_of
from ._calls import check_no_documents_are_lost, note_attention, takes_text
from ._documents import Packing, check_edges, find_starts, may_restart
from ._keywords import HARMLESS, check_unimplemented, says_causal, selection_mask
from ._model_mask import ModelMask
from ._older import scale_of
from ._recording import records_weights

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
    note_attention()
    if [x for x in keywords if x not in HARMLESS]:  # older compilers lack `issuperset`
        served = _SERVING if "write_index" in keywords else ()
        check_unimplemented(module, {x: keywords[x] for x in keywords if x not in served})
    if scaling is None:
        scaling = scale_of(module, query.shape[-1])
    if indices is not None:
        attention_mask, by_row = selection_mask(module, attention_mask, indices)
        if by_row is not None:
            position_bias = by_row if position_bias is None else position_bias + by_row
    wants_weights = output_attentions or records_weights()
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
    hidden = 0 if pair is None else pair.hidden
    keys -= hidden
    if q.shape[0] == 1 != k.shape[0]:  # learned queries serve the whole batch
        q = q.expand(k.shape[0], -1, -1, -1)

    # A dense mask overrules the positions, and ours has usually taken them from the model's call.
    positions = keywords.get("position_ids")
    if attention_mask is not None and (
        type(attention_mask) is not ModelMask or attention_mask.request.knows_packing
    ):
        positions = None
    if not may_restart(positions) or not takes_text(getattr(module, "config", None)):
        positions = None

    # A layer's matrix products push the interpreter out of the processor's caches, so in a decode
    # step the checks would cost more than attention itself. One layer's plan serves the rest.
    form = None
    if (
        type(attention_mask) is ModelMask
        and s_aux is position_bias is cu_seq_lens_q is cu_seq_lens_k is positions is None
        and not is_watched()
    ):
        shapes = keys, hidden, q.shape, k.shape, v.shape
        form = shapes, q.dtype, k.dtype, v.dtype, scaling, softcap, dropout
    if form and (planned := attention_mask.planned) and planned[0] == form:  # type: ignore[union-attr]
        plan = planned[1]
    else:
        shape = (*q.shape[:3], keys)
        if pair is not None and pair.mask is not None:
            mask, bias = pair.mask, None
        else:
            packing = Packing(positions, cu_seq_lens_q, cu_seq_lens_k)
            if type(attention_mask) is not ModelMask:
                check_no_documents_are_lost(module, packing, q, indices is not None)
            if attention_mask is None:
                is_causal = says_causal(module, *shape[2:]) if is_causal is None else is_causal
                mask, bias = _without_mask(packing, shape, q, is_causal, sliding_window), None
            else:
                mask, bias = _read_attention_mask(attention_mask, packing, shape, q)
        if position_bias is not None:
            bias = position_bias if bias is None else position_bias + bias
        plan = make_plan(q, k, v, Options(mask, scaling, softcap, None, s_aux, bias, dropout), keys)
        if pair is not None and hidden:
            plan = pair.for_source(plan)
        if form:
            attention_mask.planned = form, plan  # type: ignore[union-attr]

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


def _without_mask(
    packing: Packing, shape: tuple[int, ...], q: Tensor, is_causal: bool, window: int | None
) -> Mask:
    """`is_causal` and `window` mean what they mean to flash attention."""
    batch, _, queries, keys = shape
    documents = None
    if packing.position_ids is not None and packing.key_edges is None and queries == keys:
        indices = torch.arange(queries, device=q.device).expand(batch, -1)
        starts = find_starts(packing, indices, 0, keys, None)
        documents = None if starts is None else starts.long().cumsum(1)
    if window or documents is not None:
        mask = (causal if is_causal else bidirectional)(window=window or None, documents=documents)
    else:
        mask = PLAIN_CAUSAL if is_causal else EVERY_KEY
    return _within_sequences(mask, packing, shape, aligned=True)


def _read_attention_mask(
    given: ModelMask | Tensor, packing: Packing, shape: tuple[int, ...], q: Tensor
) -> tuple[Mask, Tensor | None]:
    """As a mask, and a bias for what that cannot say.

    It overrules `is_causal` and `sliding_window`, which several models get wrong.
    """
    if isinstance(given, ModelMask):
        if given.fits(*shape[2:]):
            return _packed(given, packing, shape), None
        given = given.visible()  # it may still broadcast
        if shape[2] == 1 and not is_watched() and given.all():
            return EVERY_KEY, None  # eviction may leave each layer with a length of its own
    check_dense(given, "attention_mask", shape, q)
    mask, bias = split_dense(given[(None,) * (4 - given.ndim)], *shape[2:])
    return _within_sequences(mask, packing, shape), bias


def _packed(given: ModelMask, packing: Packing, shape: tuple[int, ...]) -> Mask:
    """With the documents that the layer is told of, and that the mask may have missed."""
    if packing.is_empty():
        return given.mask
    if not is_watched() and given.packed and all(map(operator.is_, given.packed[0], packing)):
        return given.packed[1]
    mask, request = given.mask, given.request
    is_self_attention = given.shape[2:] == shape[2:] and (
        not given.any_length or shape[2] == shape[3]
    )
    needs_starts = packing.position_ids is not None or request.chunk
    if request.starts is None and is_self_attention and needs_starts:
        request = request.packed(packing)
        mask = mask if request.starts is None else request.make().mask
    mask = _within_sequences(mask, packing, shape)
    if not is_watched():
        given.packed = packing, mask
    return mask


def _within_sequences(
    mask: Mask, packing: Packing, shape: tuple[int, ...], aligned: bool = False
) -> Mask:
    """Keeps each query to its own sequence. The totals run through all the batch rows."""
    if packing.query_edges is None and packing.key_edges is None:
        return mask
    batch, _, queries, keys = shape
    check_edges(packing.query_edges, packing.key_edges, batch * queries, batch * keys)
    return within_sequences(mask, packing.query_edges, packing.key_edges, aligned)


def _with_weights(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    weights = run_weights(plan, q, k)
    if not weights.requires_grad:
        return run(plan, q, Source(k, v)), weights
    # Attribution methods take the gradient of the weights, so the output must come from them.
    by_group = weights.unflatten(1, (v.shape[1], -1)) @ v[:, :, None].to(weights.dtype)
    return by_group.flatten(1, 2), weights
