"""Runs Hugging Face models on this package's kernel."""

from typing import TYPE_CHECKING, Any

from .._versions import check_floor

if TYPE_CHECKING:
    from ._cache import Cache

__all__ = ["Cache", "register"]


def register() -> None:
    """Makes `attn_implementation="causal_attention"` available. Calling it again does nothing."""
    _check_floors()
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._calls import NAME, watch_our_models
    from ._layer import attention_forward
    from ._masks import mask_for_model
    from ._serving import allow_continuous_batching

    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function, transformers drops padding and packing and says nothing.
    AttentionMaskInterface.register(NAME, mask_for_model)
    watch_our_models()
    allow_continuous_batching()


def __getattr__(name: str) -> Any:
    """transformers is slow to import, so `Cache` waits for its first use."""
    if name != "Cache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_floors()
    from ._cache import Cache

    return Cache


def _check_floors() -> None:
    check_floor("torch")
    check_floor("transformers")
