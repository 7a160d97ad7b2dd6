"""A cache knows its tokens, so that `generate` can cut it back to what a new prompt shares."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ._documents import TOKENS

# An unknown token is taken to be any. An unmatched one, of which its id says too little, is none.
UNKNOWN, PADDING, UNMATCHED = -1, -2, -3
SHIFTS = "_causal_attention_shifts"  # on a cache: the `rope_deltas` that go with its images
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def is_our_cache(cache: Any) -> bool:
    """By its method, since its class imports this file."""
    return hasattr(cache, "_serve")


def keeps_tokens(cache: Any) -> bool:
    return type(cache) is transformers.DynamicCache or is_our_cache(cache)


def read_tokens(config: Any, given: dict[str, Any], embedding: int) -> Tensor | None:
    """Those of a call with the arguments `given`, with the code `embedding` for each of these."""
    ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    if isinstance(embeddings, Tensor):
        ids = torch.full(embeddings.shape[:2], embedding, device="cpu")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_meta or ids.is_floating_point():
        return None
    ids, length = ids.cpu().long(), ids.shape[1]

    def is_set(name: str) -> Tensor | None:
        flags = given.get(name)
        if not isinstance(flags, Tensor) or flags.ndim != 2 or flags.shape[1] < length:
            return None
        return flags[:, flags.shape[1] - length :].cpu() != 0

    if (is_typed := is_set("token_type_ids")) is not None:
        ids = torch.where(is_typed & ~is_placeholder(config, ids), UNMATCHED, ids)
    return ids if (is_real := is_set("attention_mask")) is None else ids.where(is_real, PADDING)


def is_placeholder(config: Any, ids: Tensor) -> Tensor:
    """Which tokens stand for a part of an image, a video or a sound."""
    codes = [getattr(config, name, None) for name in _PLACEHOLDERS]
    return torch.isin(ids, ids.new_tensor([x for x in codes if type(x) is int and x >= 0]))


def holder_of_shifts(model: Any) -> Any:
    """Qwen-VL and its kin give an image fewer positions than tokens, and remember how many."""
    return next((x for x in (model, model.base_model) if "rope_deltas" in vars(x)), None)


def note_tokens(model: Any, cache: Any, given: dict[str, Any]) -> None:
    """After the model's call with the arguments `given`."""
    ids = read_tokens(model.config, given, UNKNOWN)
    if ids is not None and (held := cache.get_seq_length() - ids.shape[1]) >= 0:
        setattr(cache, TOKENS, torch.cat([tokens_of(cache, len(ids), held), ids], 1))
    if (holder := holder_of_shifts(model)) is not None:
        setattr(cache, SHIFTS, holder.rope_deltas)


def tokens_of(cache: Any, batch: int, length: int) -> Tensor:
    """Its first tokens."""
    known: Tensor | None = getattr(cache, TOKENS, None)
    if known is None or len(known) != batch:
        return torch.full((batch, length), UNKNOWN, device="cpu")
    if known.shape[1] == length:
        return known
    return torch.nn.functional.pad(known, (0, length - known.shape[1]), value=UNKNOWN)


def held_tokens(cache: Any, length: int) -> Tensor | None:
    """Without any that were cropped. None if it has noted none."""
    known = getattr(cache, TOKENS, None)
    return known if known is None else tokens_of(cache, len(known), length)
