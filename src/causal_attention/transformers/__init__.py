"""Runs Hugging Face models on this package's kernel."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="causal_attention"` available. Calling it again does nothing."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._layer import attention_forward
    from ._masks import make_mask

    AttentionInterface.register("causal_attention", attention_forward)
    # Without a mask function, transformers drops padding and packing and says nothing.
    AttentionMaskInterface.register("causal_attention", make_mask)
