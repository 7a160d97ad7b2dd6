"""The one operator that `nn.MultiheadAttention` and `nn.TransformerEncoder` run for inference."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._masks import EVERY_KEY, Mask, bidirectional
from ..._masks.tensors import split_dense, without_repeats
from ..._plan import Options, Source, make_plan, run_part
from .worth import reason_to_pass_on

_LAYER_COST = 64  # times the least work of a call of SDPA
_KEY_PADDING = 1  # PyTorch's `mask_type` of a (batch, keys) mask


def attend(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor,
    in_bias: Tensor, out_weight: Tensor, out_bias: Tensor, hidden: Tensor | None = None,
    need_weights: bool = True, average: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, None] | str:  # fmt: skip
    if reason := _cannot_serve(query, key, value, width, heads, need_weights):
        return reason
    batch, tokens, _ = query.shape
    mask, bias = EVERY_KEY, None
    if hidden is not None:
        if mask_type == _KEY_PADDING and hidden.shape == (batch, tokens):
            hidden = hidden[:, None, None]
        elif hidden.shape != (batch, heads, tokens, tokens):
            return "an unusual mask"
    # PyTorch would read a bias as booleans here, though it adds it when gradients are on.
    if (reason := _gains_nothing(query, tokens)) and not _is_a_bias(hidden):
        return reason
    if hidden is not None:
        mask, bias = split_dense(
            hidden if hidden.is_floating_point() else hidden == 0, tokens, tokens
        )
    out = _self_attention(linear(query, in_weight, in_bias), heads, mask, bias)
    return linear(out, out_weight, out_bias), None


def attend_nested(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor,
    in_bias: Tensor, out_weight: Tensor, out_bias: Tensor, hidden: Tensor | None = None,
    need_weights: bool = True, *_: object,
) -> tuple[Tensor, None] | str:  # fmt: skip
    """An encoder turns a padded batch into a nested one. Here it is packed."""
    if reason := _cannot_serve(query, key, value, width, heads, need_weights):
        return reason
    if hidden is not None:
        return "an unusual mask"
    rows = query.unbind()
    lengths = [len(row) for row in rows]
    if reason := _gains_nothing(rows[lengths.index(max(lengths))], sum(lengths)):
        return reason
    documents = torch.arange(len(rows)).repeat_interleave(torch.tensor(lengths))
    projected = linear(torch.cat(rows)[None], in_weight, in_bias)
    out = _self_attention(projected, heads, bidirectional(documents=documents), None)
    parts = linear(out[0], out_weight, out_bias).split(lengths)
    return torch.nested.as_nested_tensor(list(parts)), None


def _cannot_serve(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, need_weights: bool
) -> str | None:
    if need_weights:
        return "need_weights=True"
    if not query is key is value or query.ndim != 3 or heads <= 0 or width % heads:
        return "an unusual MultiheadAttention"
    return None


def _gains_nothing(query: Tensor, tokens: int) -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "MultiheadAttention under autocast"
    # PyTorch's whole layer is one operator, and ours is several.
    return reason_to_pass_on(query, tokens / _LAYER_COST)


def _is_a_bias(mask: Tensor | None) -> bool:
    if mask is None or not mask.is_floating_point():
        return False
    mask = without_repeats(mask)
    return bool(mask.count_nonzero() != mask.isneginf().count_nonzero())


def _self_attention(projected: Tensor, heads: int, mask: Mask, bias: Tensor | None) -> Tensor:
    q, k, v = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    out: Tensor = run_part(make_plan(q, k, v, Options(mask, bias=bias)), q, Source(k, v))[0]
    return out.transpose(1, 2).flatten(2)
