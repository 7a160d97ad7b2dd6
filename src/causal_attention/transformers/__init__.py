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
    """Makes `attn_implementation="causal_attention"` available. Calling it again does nothing.

    It wraps the `forward` of each model class that is later given our attention, to see each call's
    packed documents. Models with another attention pass straight through.

    The keywords that a layer passes are treated thus:

    - `scaling`, `dropout`, `softcap`, `s_aux` and `position_bias` are applied, the last two with
      gradients.
    - `is_causal` and `sliding_window` apply where the layer has no mask. A layer with neither a
      mask nor `is_causal` is causal, as in `sdpa`. With several queries and another number of keys,
      it is refused.
    - `position_ids`, `cu_seq_lens_q` and `cu_seq_lens_k` keep packed documents apart.
    - `output_attentions` returns the weights, up to 2^28 a layer. With gradients on, the output is
      computed from them, densely, so that they get eager attention's gradient.
    - `indices`, from models that select their keys such as DeepSeek-V3.2, is applied through the
      4-D mask that comes with it, and is refused without one.
    - Those that mean nothing to attention, such as `labels` and `use_cache`, are ignored.
    - Any other that is not None, such as `window_size`, `sinks` or `head_mask`, raises a
      `ValueError` that names it.

    A packed document starts at each entry of `cu_seq_lens_q` and `cu_seq_lens_k`, and where
    `position_ids` go back or are the row's least again. At the first token after cached ones, it
    starts if the position is 0. With positions of time, height and width, all three must be the
    least again. Padding starts none, and nor do an image's tokens that share a position. Packed
    rows are refused in these cases:

    - The model builds its mask itself and keeps the documents from its layers, as LayoutLM and
      MarkupLM do, and DeepSeek-V3.2 with `position_ids` alone.
    - The model has recurrent, convolutional or compressed layers, as Jamba, Qwen3.5 and DeepSeek-V4
      have, and gets `position_ids` alone.
    - A compiled call of one token starts a cache's second document.

    Whatever else joins neighbouring tokens is the model's own code: attention that never calls the
    kernel, MobileBERT's embeddings, and recurrent layers that are given `seq_idx` or
    `cu_seq_lens_q`.
    """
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
