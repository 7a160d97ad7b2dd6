"""The function that transformers calls in every attention layer."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing

from .._bounds import Pattern
from .._compat import kernel
from .._compat.dense_mask import EVERY_KEY, check_dense, split_dense
from .._frameworks import torch as framework
from .._mask import PLAIN_CAUSAL, Mask
from .._problem import check_arrays, check_options, check_weights_size
from .keywords import HARMLESS, check_unimplemented
from .model_mask import ModelMask
from .packing import within_sequences
from .repeat import CheckedCall, attend_again, form_of

# GPT-2 and others keep `output_attentions` from their layers. This says what is being recorded.
_RECORDED = getattr(output_capturing, "_active_collector", None)


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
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
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, tokens, dim). Returns (batch, tokens, heads, dim) and any weights."""
    if not HARMLESS.issuperset(keywords):
        check_unimplemented(module, keywords)
    wants_weights = output_attentions or _records_weights()
    form = None
    if (
        type(attention_mask) is ModelMask
        and s_aux is position_bias is cu_seq_lens_q is cu_seq_lens_k is None
        and not (dropout or wants_weights)
    ):
        form, last = form_of(query, key, value, scaling, softcap), attention_mask.last_call
        if form is not None and last is not None and last.form == form:
            return attend_again(query, key, value, last), None

    q, k, v = framework.inputs(query, key, value)
    if q.shape[0] == 1 != k.shape[0]:  # learned queries serve the whole batch
        q = q.expand(k.shape[0], -1, -1, -1)
    check_arrays(q, k, v)
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]

    # A mask overrules `is_causal` and `sliding_window`, which several models get wrong.
    if isinstance(attention_mask, ModelMask) and not attention_mask.fits(queries, keys):
        attention_mask = attention_mask.visible()  # it may still broadcast
    if isinstance(attention_mask, ModelMask):
        mask, bias = attention_mask.mask, attention_mask.bias
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask, bias = _implied_mask(is_causal, sliding_window, keys - queries), None
    else:
        check_dense(attention_mask, "attention_mask", (batch, heads, queries, keys), q)
        mask, bias = split_dense(attention_mask[(None,) * (4 - attention_mask.ndim)], queries, keys)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _packed(attention_mask, mask, cu_seq_lens_q, cu_seq_lens_k, (batch, queries, keys))
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias

    problem = check_options(
        q, keys, framework.convert, mask, scaling, softcap, None, s_aux, bias, dropout
    )
    if form is not None and isinstance(attention_mask, ModelMask) and bias is None and q is query:
        attention_mask.last_call = CheckedCall(form, problem, (batch, queries, heads, v.shape[3]))
    weights = None
    if wants_weights:
        check_weights_size(q, keys)
        weights = kernel.weights_of(q, k, problem)
        if dropout:
            problem = kernel.with_seed(problem)
            weights = weights * kernel.survivors(q, k, problem) / (1 - dropout)
    return kernel.attend(q, k, v, problem).transpose(1, 2).contiguous(), weights


def _implied_mask(is_causal: bool, window: int | None, offset: int) -> Mask:
    """For layers that build no mask, the keywords mean what they mean to flash attention."""
    if not window:
        return PLAIN_CAUSAL if is_causal else EVERY_KEY
    ahead = 0 if is_causal else window - 1
    return Mask(Pattern(window=window + ahead, offset=offset + ahead))


def _packed(given: Any, mask: Mask, cu_q: Any, cu_k: Any, shape: tuple[int, int, int]) -> Mask:
    if not isinstance(given, ModelMask) or given.shape[2:] != shape[1:]:
        return within_sequences(mask, cu_q, cu_k, shape, align=given is None)
    if given.packed is None or given.packed[0] is not cu_q or given.packed[1] is not cu_k:
        given.packed = (cu_q, cu_k, within_sequences(mask, cu_q, cu_k, shape, chunk=given.chunk))
    return given.packed[2]


def _records_weights() -> bool:
    recorded = None if _RECORDED is None or torch.compiler.is_compiling() else _RECORDED.get()
    return any(name.endswith("attentions") for name in recorded) if recorded else False
