"""Runs Hugging Face models on this package's kernel."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._cache import Cache

__all__ = ["Cache", "register"]


def register() -> None:
    """Makes `attn_implementation="causal_attention"` available. Calling it again does nothing."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._layer import attention_forward
    from ._masks import make_mask
    from ._serving import allow_continuous_batching

    AttentionInterface.register("causal_attention", attention_forward)
    # Without a mask function, transformers drops padding and packing and says nothing.
    AttentionMaskInterface.register("causal_attention", make_mask)
    allow_continuous_batching()


def __getattr__(name: str) -> Any:
    """transformers is slow to import, so `Cache` waits for its first use."""
    if name != "Cache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._cache import Cache

    return Cache
