"""A cache knows its tokens, so that `generate` can cut it back to what a new prompt shares."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ._documents import TOKENS

_UNKNOWN, _PADDING = -1, -2  # an unknown token is taken to be any


def is_our_cache(cache: Any) -> bool:
    """By its method, since its class imports this file."""
    return hasattr(cache, "_serve")


def keeps_tokens(cache: Any) -> bool:
    return type(cache) is transformers.DynamicCache or is_our_cache(cache)


def note_tokens(cache: Any, given: dict[str, Any]) -> None:
    """After a model's call with the arguments `given`."""
    ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    if isinstance(embeddings, Tensor):
        ids = torch.full(embeddings.shape[:2], _UNKNOWN)
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_meta:
        return
    ids, mask = ids.cpu().long(), given.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= ids.shape[1]:
        ids = _with_padding(ids, mask[:, mask.shape[1] - ids.shape[1] :])
    if (held := cache.get_seq_length() - ids.shape[1]) >= 0:
        setattr(cache, TOKENS, torch.cat([tokens_of(cache, len(ids), held), ids], 1))


def tokens_of(cache: Any, batch: int, length: int) -> Tensor:
    """Its first tokens."""
    known: Tensor | None = getattr(cache, TOKENS, None)
    if known is None or len(known) != batch:
        return torch.full((batch, length), _UNKNOWN, device="cpu")
    if known.shape[1] == length:
        return known
    return torch.nn.functional.pad(known, (0, length - known.shape[1]), value=_UNKNOWN)


def cut_back(cache: Any, config: Any, ids: Tensor, mask: Any, rows: int, least: float) -> None:
    """To what the prompt `ids` shares with it, in `rows` copies of each of the prompt's rows.

    It is emptied if it would keep fewer than `least` tokens, or cannot be cut.
    """
    held = cache.get_seq_length()
    if not held or getattr(cache, TOKENS, None) is None:
        return
    known = tokens_of(cache, len(getattr(cache, TOKENS)), held)
    if (known == _UNKNOWN).all():
        return
    ids = ids.cpu() if mask is None else _with_padding(ids.cpu(), mask)
    ids, shared = ids.repeat_interleave(rows, 0), 0
    if len(known) in (1, len(ids)):
        length = min(held, ids.shape[1] - 1)  # the last token's logits are needed
        agree = (known[:, :length] == ids[:, :length]) | (known[:, :length] == _UNKNOWN)
        shared = int(agree.all(0).cumprod(0).sum())
    if shared < max(least, 1) or (shared < held and not _crop(cache, held - shared)):
        _empty(cache, config)
    elif len(known) != len(ids):
        cache.batch_repeat_interleave(len(ids))


def _with_padding(ids: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask.cpu() != 0, ids, _PADDING)


def _crop(cache: Any, count: int) -> bool:
    """A window may have evicted what would be needed, and a recurrent state cannot go back."""
    if not all(
        hasattr(type(x), "history") or type(x).__name__ in ("DynamicLayer", "DummyLayer")
        for x in cache.layers
    ):
        return False
    try:
        cache.crop(-count)
    except ValueError:
        return False
    return True


def _empty(cache: Any, config: Any) -> None:
    if is_our_cache(cache):
        cache.reset()
    else:  # its `reset` leaves zeros in place of the keys
        cache.layers = transformers.DynamicCache(config=config.get_text_config(decoder=True)).layers
    setattr(cache, TOKENS, None)
