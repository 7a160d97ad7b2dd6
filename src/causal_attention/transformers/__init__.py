"""Runs Hugging Face models on this package's kernel."""

from typing import TYPE_CHECKING, Any, TypeVar

from .._versions import check_floor

if TYPE_CHECKING:
    from ._cache import Cache

__all__ = ["Cache", "enable", "register"]


_Model = TypeVar("_Model")


def enable(model: _Model, *, cache_dtype: Any = None) -> _Model:
    """Puts a loaded model on our attention, and makes `generate` and `pipeline` use our cache.

    Where our cache does not serve the model, transformers' own stays. A model that has attention
    code of its own is left as it is, with a warning.

    Args:
        model: a transformers model, or a module that holds some, as a `SentenceTransformer` does.
        cache_dtype: as `dtype` in `Cache`, such as "int8". By default, the model's own type.

    Returns:
        The same model.
    """
    register()
    from ._generating import enable_on

    if not (models := _outermost_models(model)):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a transformers model, or a module that "
            "holds one. For a pipeline, pass its .model; for other PyTorch code, use "
            "causal_attention.compat.activate()"
        )
    for each in models:
        enable_on(each, cache_dtype)
    return model


def _outermost_models(module: Any) -> list[Any]:
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        return [module]
    return [x for child in getattr(module, "children", tuple)() for x in _outermost_models(child)]


def register() -> None:
    """Makes `attn_implementation="causal_attention"` available. Calling it again does nothing."""
    _check_floors()
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._calls import NAME, watch_our_models
    from ._generating import watch_generate
    from ._layer import attention_forward
    from ._masks import mask_for_model
    from ._serving import allow_continuous_batching

    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function, transformers drops padding and packing and says nothing.
    AttentionMaskInterface.register(NAME, mask_for_model)
    watch_our_models()
    watch_generate()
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
