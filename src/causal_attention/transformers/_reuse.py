"""Cuts a cache that `generate` is given back to what the new prompt shares with it."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ._documents import TOKENS
from ._tokens import (
    PADDING,
    SHIFTS,
    UNKNOWN,
    UNMATCHED,
    held_tokens,
    holder_of_shifts,
    is_our_cache,
    is_placeholder,
    keeps_tokens,
    read_tokens,
    tokens_of,
)

CACHE_KEYWORDS = ("cache", "past_key_values")
_ASSISTS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_BY_TOKEN = ("inputs", "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MEDIA = ("pixel_values", "mm_encoder_outputs")  # these need not be tensors of floats


class Generation:
    """One call of `generate`, with the arguments `given`."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        self.model = model
        self.given = given = {name: x for name, x in given.items() if x is not None}
        ids = given.get("inputs", given.get("input_ids"))
        self.prompt = read_tokens(model.config, given | {"input_ids": ids}, UNMATCHED)
        self.copies = max(self._setting(x) or 1 for x in ("num_beams", "num_return_sequences"))
        # Whether it brings what the ids leave out: images, sounds or embeddings.
        self.has_content = any(
            name.startswith(_MEDIA) or (isinstance(x, Tensor) and x.is_floating_point())
            for name, x in given.items()
            if name not in _BY_TOKEN
        )

    def run(self, generate: Callable[[], Any]) -> Any:
        if self._setting("is_assistant"):  # the model that it assists looks after its cache
            return generate()
        cache, start, result = _cache_in(self.given), 0, None
        if cache is not None:
            self._cut_back(cache)
            start = cache.get_seq_length()
            setattr(cache, TOKENS, held_tokens(cache, start))
        try:
            result = generate()
        finally:
            if (cache := _cache_in(result) if cache is None else cache) is not None:
                self._distrust_unknown(cache, start)
        return result

    def _setting(self, name: str) -> Any:
        configs = self.given.get("generation_config"), self.model.generation_config
        found = self.given.get(name), *(getattr(x, name, None) for x in configs)
        return next((x for x in found if x is not None), None)

    def _distrust_unknown(self, cache: Any, start: int) -> None:
        """Embeddings, and what a compiled model took unseen, must not pass for the next prompt."""
        length = cache.get_seq_length()
        if (known := held_tokens(cache, length)) is None:
            batch = self.copies * (1 if self.prompt is None else len(self.prompt))
            known = tokens_of(cache, batch, length)
        is_new = torch.arange(length, device="cpu") >= start
        setattr(cache, TOKENS, known.masked_fill(is_new & (known == UNKNOWN), UNMATCHED))

    def _cut_back(self, cache: Any) -> None:
        held, mask = cache.get_seq_length(), self.given.get("attention_mask")
        if held and is_our_cache(cache):
            cache._checked_origin(self.model)
        known, prompt = held_tokens(cache, held), self.prompt
        if known is None or prompt is None or (known == UNKNOWN).all():
            return
        # Positions of the caller's own, or a longer mask, say that the prompt follows the cache.
        if "position_ids" in self.given or (mask is not None and mask.shape != prompt.shape):
            return
        rows = prompt.repeat_interleave(self.copies, 0)
        shared = _count_shared(known, rows)
        holder = holder_of_shifts(self.model)
        shifts = None if holder is None else self._shifts(cache, known, shared, len(prompt))
        may_keep = self._may_keep(known, prompt, shared) and (holder is None or shifts is not None)

        self._check_nothing_is_lost(known, prompt, shared, shared)
        if not may_keep or (shared < held and not _crop(cache, held - shared)):
            self._check_nothing_is_lost(known, prompt, 0, shared)
            return _empty(cache, self.model.config)
        if len(known) != len(rows):
            cache.batch_repeat_interleave(len(rows))
        if holder is not None:
            holder.rope_deltas = shifts

    def _may_keep(self, known: Tensor, prompt: Tensor, shared: int) -> bool:
        if not shared or any(self._setting(name) is not None for name in _ASSISTS):
            return False  # these feed the whole prompt
        if self.has_content and self._has_media(known) and not self._has_media(prompt[:, shared:]):
            return False  # the images are for cached tokens, and may be others than before
        text = self.model.config.get_text_config(decoder=True)
        must_continue = (
            self.has_content
            or any(isinstance(x, Tensor) for name, x in self.given.items() if name not in _BY_TOKEN)
            or getattr(text, "use_bidirectional_attention", None) is True  # keys saw what follows
        )
        return shared == known.shape[1] or not must_continue

    def _shifts(self, cache: Any, known: Tensor, shared: int, batch: int) -> Tensor | None:
        """The model's `rope_deltas` after the shared tokens, if they are known."""
        kept, noted = known[:, :shared], getattr(cache, SHIFTS, None)
        if self._has_media(kept) or (kept == UNKNOWN).any():
            fits = noted is not None and len(noted) == batch
            return noted if fits and not self._has_media(known[:, shared:]) else None
        if (kept == PADDING).any():  # releases differ in whether it counts
            return None
        return torch.zeros(batch, 1, dtype=torch.long, device=self.model.device)

    def _check_nothing_is_lost(self, known: Tensor, prompt: Tensor, kept: int, shared: int) -> None:
        """The prompt is to be read from `kept` on."""
        if self.has_content:
            return
        if self._has_media(known) and self._has_media(prompt[:, kept:]):
            raise ValueError(
                "generate must read the prompt's images or sounds again, since the cache cannot "
                "be cut back to them. Pass them too, such as pixel_values"
            )
        if (known[:, kept : max(shared, 1)] == UNKNOWN).any():
            raise ValueError(
                "generate cannot cut this cache back, and does not know its first tokens, so it "
                "cannot read them again. Give each call a copy of the cache as it was filled"
            )

    def _has_media(self, ids: Tensor) -> bool:
        return bool(is_placeholder(self.model.config, ids).any())


def _cache_in(values: Any) -> Any:
    found = (values.get(name) for name in CACHE_KEYWORDS) if isinstance(values, dict) else ()
    return next(filter(keeps_tokens, found), None)


def _count_shared(known: Tensor, prompt: Tensor) -> int:
    if len(known) not in (1, len(prompt)):
        return 0
    length = max(min(known.shape[1], prompt.shape[1] - 1), 0)  # the last token's logits are needed
    known, prompt = known[:, :length], prompt[:, :length]
    agree = ((known == prompt) & (known != UNMATCHED)) | (known == UNKNOWN)
    return int(agree.all(0).cumprod(0).sum())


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
