"""Notices when `generate` feeds a model the tokens that its cache already holds.

It does so in assisted decoding, and for a prompt no longer than the cache.
"""

import traceback
from typing import Any

from torch import Tensor


def check_tokens_are_new(held: int, given: dict[str, Any]) -> None:
    """`given` has the arguments of a model's call, on a cache of `held` tokens."""
    if not (held and _overlaps(held, given)):
        return
    # A caller's own positions may start anywhere: another packed document starts at 0.
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "generate" and module.startswith("transformers.generation"):
            if frame.f_locals.get("kwargs", {}).get("position_ids") is not None:
                return
            raise ValueError(
                f"generate is feeding the prompt again, after the {held} tokens that the cache "
                "holds. Give it a prompt longer than the cache (see cache.crop), and an empty "
                "cache for prompt lookup or an assistant model"
            )


def _overlaps(held: int, given: dict[str, Any]) -> bool:
    padding, positions = given.get("attention_mask"), given.get("position_ids")
    new = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if isinstance(padding, Tensor) and padding.ndim == 2 and isinstance(new, Tensor):
        return padding.shape[1] < held + new.shape[1]
    if not isinstance(positions, Tensor) or not positions.numel():
        return False
    # With several axes, an image takes fewer positions than tokens.
    return int(positions[..., 0].max()) < (held if positions.ndim == 2 else 1)
