"""Decides about the keywords that a layer passes on and that we do not act on."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import is_watched
from .._versions import require

# Models hand every keyword of `forward` down to each layer. These mean nothing there.
HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "grid_thw",
        "labels",
        "length",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "offset_mapping",
        "output_hidden_states",
        "output_router_logits",
        "position_embeddings",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "special_tokens_mask",
        "token_type_ids",
        "use_cache",
    }
)

# So do the outputs of processors that a model has not taken for itself.
_HARMLESS_PREFIXES = ("image_", "input_", "pixel_", "video_")


def check_unimplemented(module: Any, keywords: dict[str, Any]) -> None:
    """Any keyword may change the result, so all are refused that are not known to be harmless."""
    for name, value in keywords.items():
        if value is None or name in HARMLESS:
            continue
        if name == "cache":
            require("cache keyword")
        is_input = name.startswith(_HARMLESS_PREFIXES)
        if not is_input or name in _eager_parameters(type(module).__module__):
            raise ValueError(
                f"{type(module).__name__} passes {name}, which causal_attention does not "
                "implement; expected None. Leave it out of the model's call, or load this model "
                'with attn_implementation="eager"'
            )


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


def says_causal(module: Any, queries: int, keys: int) -> bool:
    """For a layer with no mask: the module's `is_causal`, which `sdpa` takes as true if absent.

    Eager attention never reads it, so a model that runs on nothing else may have it wrong.
    """
    if not _heeds_flags(type(module).__module__):
        return False
    if hasattr(module, "is_causal"):
        return bool(module.is_causal)
    if queries not in (1, keys):
        raise ValueError(
            f"{type(module).__name__} has {queries} queries for {keys} keys, and neither a mask "
            "nor is_causal to tell causal_attention which they see. Give it one of the two"
        )
    return True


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
