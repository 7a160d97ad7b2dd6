"""Decides about the keywords that a layer passes on and that we do not implement."""

import inspect
import sys
import warnings
from typing import Any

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
        if name in _CHANGE_THE_MATHS or name in _eager_parameters(type(module).__module__):
            raise ValueError(
                f"{type(module).__name__} passes {name}, which causal_attention does not "
                'implement; expected None. Load this model with attn_implementation="eager"'
            )
        warnings.warn(f"causal_attention ignores the unknown keyword {name}", stacklevel=2)


def _eager_parameters(module_name: str) -> frozenset[str]:
    """A model's own eager function names every keyword that matters to it."""
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    return frozenset(inspect.signature(eager).parameters if eager else ())
