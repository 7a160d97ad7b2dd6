"""Decides about the keywords that a layer passes on and that we do not act on."""

import functools
import inspect
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from .._masks import sees
from .._plan import Plan
from .._torch_internals import is_watched
from .._versions import require

# Models hand every keyword of `forward` down to each layer. These mean nothing there.
HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_embeddings",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)

# Key selection, sinks per token, weights per head, and caches that attention itself must read.
_CHANGE_THE_MATHS = frozenset(
    {"indices", "block_indices", "sinks", "head_mask", "alibi", "block_table", "read_index"}
)


def check_unimplemented(module: Any, keywords: dict[str, Any]) -> None:
    """Refuses what would change the result, and names whatever else it does not know."""
    for name, value in keywords.items():
        if value is None or name in HARMLESS:
            continue
        if name == "cache":
            require("cache keyword")
        if name in _CHANGE_THE_MATHS or name in _eager_parameters(type(module).__module__):
            raise ValueError(
                f"{type(module).__name__} passes {name}, which causal_attention does not "
                'implement; expected None. Load this model with attn_implementation="eager"'
            )
        warnings.warn(f"causal_attention ignores the unknown keyword {name}", stacklevel=2)


def selection_mask(
    module: Any, attention_mask: Any, indices: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A mask and any bias, for a layer that selects its keys.

    Beside `indices` it passes the same as a 4-D mask, with the lowest float for a key that is left
    out. Eager attention reads only that, so a query that selects nothing averages all the values.
    """
    is_dense = isinstance(attention_mask, Tensor) and attention_mask.ndim == 4
    if not is_dense or "indices" in _eager_parameters(type(module).__module__):
        check_unimplemented(module, {"indices": indices})
    if not attention_mask.is_floating_point():
        return attention_mask, None
    lowest = torch.finfo(attention_mask.dtype).min
    left_out = attention_mask == lowest
    selects_nothing = left_out.all(-1, keepdim=True)
    mask = attention_mask.masked_fill(left_out, -torch.inf).masked_fill_(selects_nothing, 0)
    if not is_watched() and not selects_nothing.any():
        return mask, None
    return mask, selects_nothing.to(mask.dtype) * lowest


def _eager_parameters(module_name: str) -> frozenset[str]:
    """A model's own eager function names every keyword that matters to it."""
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    return frozenset(inspect.signature(eager).parameters if eager else ())


def scale_of(module: Any, dim: int) -> float | None:
    """Older releases of GPT-2 and its kin leave their scale to eager attention."""
    if not hasattr(module, "scale_attn_by_inverse_layer_idx"):
        return None
    scale: float = dim**-0.5 if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale


def says_causal(module: Any) -> bool:
    """The module's `is_causal`, where it can be trusted.

    Eager attention never reads it, so a model that runs on nothing else may have it wrong.
    """
    return bool(getattr(module, "is_causal", False)) and _heeds_flags(type(module).__module__)


@torch.compiler.assume_constant_result
def _heeds_flags(module_name: str) -> bool:
    return not (module_name.startswith("transformers.models.") and _is_eager_only(module_name))


@functools.cache
def _is_eager_only(module_name: str) -> bool:
    return not any(
        getattr(x, "_supports_sdpa", False) or getattr(x, "_supports_flash_attn", False)
        for x in vars(sys.modules[module_name]).values()
        if isinstance(x, type)
    )


_warned_of: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def warn_if_documents_mix(positions: Any, plan: Plan) -> None:
    """`position_ids` that start again mark packed documents, which transformers may not heed."""
    if type(positions) is not Tensor or is_watched() or plan.options.bias is not None:
        return
    if positions.ndim != 2 or not 1 < plan.queries == positions.shape[1] <= plan.keys:
        return
    restarts = (positions[:, 1:] < positions[:, :-1]) & (positions[:, 1:] == positions[:, :1])
    if positions.is_meta or id(positions) in _warned_of or not restarts.any():
        return
    row, last = restarts.nonzero().cpu().numpy().T
    # Padding has made-up positions, and is hidden.
    both = (sees(plan.bounds(), plan.queries, row, last + 1, key) for key in (last, last + 1))
    if (next(both) & next(both)).any():
        _warned_of[id(positions)] = positions  # every layer is given the same tensor
        warnings.warn(
            "position_ids start again within a row, but attention will cross from one document "
            "to the next. To keep them apart, pass use_cache=False and no attention_mask, or use "
            "DataCollatorWithFlattening(return_flash_attn_kwargs=True)",
            stacklevel=1,
        )
