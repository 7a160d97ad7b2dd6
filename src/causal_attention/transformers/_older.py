"""What older releases of transformers need. Each part goes when the floor reaches its version."""

from typing import Any

import transformers
from torch import Tensor
from transformers import cache_utils

from .._versions import at_least

# 5.0: the class has the first of these names.
CONFIG = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
# 5.2: outputs are recorded through a collector.
HAS_COLLECTOR = at_least("transformers", "5.2")
# 5.4: masks and caches are told the queries' count and offset, in place of `cache_position`.
TAKES_POSITIONS = not at_least("transformers", "5.4")
# 5.15: `crop` is announced, and told how many tokens to remove, in place of how many to keep.
CROPS_UNANNOUNCED = not at_least("transformers", "5.15")
# 5.27: a layer that shares another's keys has a place in the cache. Before, it was left out.
DUMMY_LAYER = getattr(cache_utils, "DummyLayer", None)


def count_queries(queries: int | Tensor) -> int:
    """5.4: see `TAKES_POSITIONS`."""
    return queries.shape[0] if isinstance(queries, Tensor) else queries


def layer_kinds(config: Any) -> list[tuple[str, dict[str, Any]]]:
    """5.27: `get_layer_types_and_kwargs`."""
    if DUMMY_LAYER is not None:
        return list(zip(*cache_utils.get_layer_types_and_kwargs(config), strict=True))
    windows = {
        "sliding_attention": getattr(config, "sliding_window", None),
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    usual = next((kind for kind in windows if windows[kind]), "full_attention")
    if hasattr(config, "layers_block_type"):  # such a model has a cache class of its own
        usual = "hybrid"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    own = len(kinds) - getattr(config, "num_kv_shared_layers", 0)
    return [(kind, {"sliding_window": windows.get(kind)}) for kind in kinds[:own]]


def scale_of(module: Any, dim: int) -> float | None:
    """5.27: GPT-2 and its kin pass their scale, which they used to leave to eager attention."""
    if not hasattr(module, "scale_attn_by_inverse_layer_idx"):
        return None
    scale: float = dim**-0.5 if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale
