"""A transformers cache on our storage."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from .._caches import History, Saved, check_storage_types, load_histories, save_histories
from .._torch_internals import outside_graph
from .._versions import require
from ._cache_layer import KIND, check_tokens, refuse_tracing
from ._cache_layer import Layer as Layer  # pickles name it here
from ._documents import STARTS, TOKENS
from ._older import CONFIG, DUMMY_LAYER, layer_kinds
from ._origin import Origin, check_same, describe_config, describe_model
from ._repeats import check_tokens_are_new
from ._tokens import held_tokens

_OURS = ("full_attention", "sliding_attention", "chunked_attention")
_THEIRS = ("dummy", "conv", "linear_attention")  # they hold no keys


class Cache(transformers.Cache):
    """The cache that `generate` makes after `enable`. Make one yourself to keep or save it.

    It appends in place, and the kernel reads it where it lies. It knows its tokens, so
    `generate(..., cache=cache)` cuts it back to those that it shares with the new prompt.

    Args:
        config: the model's.
        dtype: as in `KVCache`: "float16", "bfloat16", "int8", "int4", or a pair for K and V.

    It serves greedy and sampled decoding, beams, padding, assisted and prompt-lookup decoding,
    several turns and chunked prefill, one model call at a time. Each step of a beam search copies
    it.

    - Sliding and chunked layers hold their window, and show a model the same keys as
      `DynamicCache`. After `activate_past_recording()`, which assisted decoding calls, they hold
      everything since the last `crop`.
    - Shared, convolutional and linear-attention layers are served. Latent attention, other models
      that compute with the cache, `output_attentions` and layers that are compiled one by one are
      served from a copy at each step.
    - `layers[i].keys` and `.values` are tensors that you may write to or replace, as eviction tools
      do. The cache holds them beside its own storage until that layer's next step, and an integer
      cache rounds a changed layer again. Writing to what `update` returns raises.
    - Gradients pass through a cache without `dtype`, which then copies itself at each step. With
      `dtype`, the backward pass is refused.
    - Under `torch.compile`, a call with this cache runs uncompiled, since its graph would break in
      every layer. To compile decoding, use transformers' static cache.
    - A refusal, an error in the model or Ctrl-C leaves every layer as it was. A recurrent state
      that has changed cannot be put back, so the cache then refuses calls until `reset()`.
    - It refuses other attention implementations, encoder-decoder models, and hybrid, indexed and
      compressed layers.

    Where it cannot be cut back, `generate` empties it and reads the whole prompt again. That
    happens if a window has evicted keys that would be needed, with a recurrent state, in assisted
    or prompt-lookup decoding, with `inputs_embeds` or `token_type_ids`, and if a prompt with images
    or sound does not simply continue the cache. If it would have to read an image that the call
    does not bring, it refuses. The cache is left as it is if `position_ids` or a longer
    `attention_mask` say that the prompt follows it. `generate` refuses a cache that other weights
    have filled.

    Tokens that a cache does not know are taken for the start of the prompt. They come from an old
    file, from `append`, or from calling the model itself with `inputs_embeds`. `generate` refuses a
    call that would feed them twice or lose them, such as one with assisted decoding.
    """

    __module__ = "causal_attention.transformers"  # pickles name it so, wherever its file moves
    _origin: Origin | None = None  # the first model that ran on its tokens
    _awaits_check = False  # it comes from a file or a pickle, and has not met a model since
    _is_torn = False  # a call failed after it had changed a recurrent state

    def __init__(self, config: Any, *, dtype: Any = None) -> None:
        if not isinstance(config, CONFIG):
            raise TypeError(f"config is a {type(config).__name__}; expected model.config")
        if config.is_encoder_decoder:
            raise ValueError(
                f"{config.model_type} has an encoder and a decoder; {KIND} expects a decoder alone"
            )
        self._config = config.get_text_config(decoder=True)
        types = check_storage_types(dtype)
        layers: list[Any] = []
        for kind, sizes in layer_kinds(self._config):
            if kind in _OURS:
                layers.append(Layer(History(types, sizes.get("sliding_window") or 0)))
            elif kind in _THEIRS:
                require("recurrent layers")
                layers.append(transformers.DynamicCache(config=self._config).layers[len(layers)])
            else:
                raise ValueError(
                    f"{config.model_type} has {kind} layers, which {KIND} cannot serve; "
                    f"expected {', '.join(_OURS + _THEIRS[1:])}"
                )
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """The bytes of the keys and values held, scales included."""
        return sum(layer.history.nbytes for layer in self.layers if isinstance(layer, Layer))

    @property
    def max_cache_len(self) -> int:
        """PEFT asks this of any cache but a `DynamicCache`."""
        return max(x.get_max_length() for x in self.layers if isinstance(x, Layer))

    def __iter__(self) -> Iterator[Any]:
        return transformers.DynamicCache.__iter__(self)  # type: ignore[no-any-return]

    def crop(self, *args: Any, **kwargs: Any) -> None:
        self._change_all(super().crop, *args, **kwargs)

    def reorder_cache(self, beam_idx: Any) -> None:
        self._change_all(super().reorder_cache, beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        self._change_all(super().batch_select_indices, indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_all(super().batch_repeat_interleave, repeats)

    def reset(self) -> None:
        self._change_all(super().reset)
        self._origin, self._is_torn = None, False
        setattr(self, TOKENS, None)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        """The model calls this with a layer's new tokens. To fill a cache yourself, `append`."""
        if self._config is not None and self._config._attn_implementation != "causal_attention":
            raise ValueError(
                f"{self._config.model_type} runs with attn_implementation="
                f"{self._config._attn_implementation!r}, which would copy {KIND} at every token; "
                'expected "causal_attention", as causal_attention.transformers.enable sets'
            )
        return self.layers[layer_idx].update(key_states, value_states)

    def append(self, k: Tensor, v: Tensor, layer_idx: int) -> None:
        """Stores one layer's (batch, KV heads, tokens, dim) keys and values."""
        check_tokens(k, v)
        layer = self._layer(layer_idx)
        tokens = held_tokens(self, layer.get_seq_length())
        layer.update(k.detach(), v.detach())
        setattr(self, TOKENS, tokens)  # without any that were cropped

    def read(self, layer_idx: int | None = None) -> Any:
        """Copies of a layer's (k, v), or a list of all layers', with None where one has none."""
        if layer_idx is not None:
            return self._layer(layer_idx).history.read()
        return [
            x.history.read() if isinstance(x, Layer) and x.is_initialized else None
            for x in self.layers
        ]

    def save(self, path: Any) -> None:
        """Writes a safetensors file, whole or not at all, that any CPU and later release opens.

        A cache with packed documents or a recurrent state is refused. Pickle those.
        """
        starts = getattr(self, STARTS, None)
        if starts is not None and starts[:, : self.get_seq_length()].any():
            raise ValueError(
                "the cache holds packed documents, whose boundaries a file cannot keep; "
                "expected one document in each row. Pickle it instead"
            )
        for index, layer in enumerate(self.layers):
            if not isinstance(layer, Layer) and type(layer) is not DUMMY_LAYER:
                raise ValueError(
                    f"layer {index} holds a recurrent state, which cannot be saved; "
                    "expected attention layers alone"
                )
        histories = [getattr(layer, "history", None) for layer in self.layers]
        origin = self._origin or (self._config and describe_config(self._config))
        tokens = held_tokens(self, self.get_seq_length())
        ids = None if tokens is None else tokens.contiguous().numpy()
        save_histories(path, KIND, Saved(histories, origin, ids))

    @classmethod
    def load(cls, path: Any, config: Any = None) -> "Cache":
        """The cache that `save` wrote. Another model is refused: by `config`, or on first use."""
        histories, origin, tokens = load_histories(path, KIND)
        layers = [Layer(x) if x else DUMMY_LAYER and DUMMY_LAYER() for x in histories]
        while layers and layers[-1] is None:
            layers.pop()
        if config is None:
            cache = cls.__new__(cls)
            cache._config = None
        else:
            cache = cls(config)
            layers += [x for x in cache.layers[len(layers) :] if type(x) is DUMMY_LAYER]
            if _windows(cache.layers) != _windows(layers):
                raise ValueError(
                    f"{path} has layers with the windows {_windows(layers)}; "
                    f"expected {config.model_type}'s {_windows(cache.layers)}"
                )
            check_same(origin or {}, describe_config(cache._config), str(path))
        transformers.Cache.__init__(cache, layers=layers)
        cache._origin, cache._awaits_check = origin, True
        setattr(cache, TOKENS, tokens if tokens is None else torch.from_numpy(tokens))
        return cache

    def __copy__(self) -> "Cache":
        """Two caches with the same layers would not know of each other's tokens."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        twin = type(self).__new__(type(self))
        # It goes on following the model's own config.
        twin.__dict__ = self.__dict__ | {"layers": copy.deepcopy(self.layers, memo)}
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_awaits_check": True}

    @outside_graph
    def _serve(self, model: Any, given: dict[str, Any], run: Callable[..., Any], *args: Any) -> Any:
        """One call of a model, which adds its tokens to all the layers or to none.

        It is never compiled: a graph would break twice in each layer, and be slower than none.
        """
        refuse_tracing()
        if self._is_torn:
            raise ValueError(
                "an earlier call failed half way through the model, and a recurrent state cannot "
                "be put back. Call reset(), and feed the tokens again"
            )
        ours = [x for x in self.layers if isinstance(x, Layer)]
        held = max((x.get_seq_length() for x in ours), default=0)
        check_tokens_are_new(held, given)
        origin = self._origin
        if self._awaits_check or not held or origin is None:
            origin = self._checked_origin(model)
        for layer in ours:
            layer.finish_reordering()
        lengths = self._recurrent_lengths()
        try:
            with self._undone_on_failure(ours):
                self._origin, self._awaits_check = origin, False
                return run(*args)
        except BaseException:
            self._is_torn = None in lengths or lengths != self._recurrent_lengths()
            raise

    def _checked_origin(self, model: Any) -> Origin:
        """Too slow for every step, so it comes with each `generate` and after loading."""
        origin = describe_model(model)
        if self._origin is not None and self.get_seq_length():
            check_same(self._origin, origin, "the cache")
        return origin

    def _recurrent_lengths(self) -> list[int | None]:
        theirs = (x for x in self.layers if not isinstance(x, Layer) and type(x) is not DUMMY_LAYER)
        return [int(x.get_seq_length()) if hasattr(x, "get_seq_length") else None for x in theirs]

    def _change_all(self, change: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._undone_on_failure(self.layers):
            change(*args, **kwargs)

    @contextlib.contextmanager
    def _undone_on_failure(self, layers: list[Any]) -> Iterator[None]:
        before = [(self, dict(vars(self)))] + [(x, _attributes_of(x)) for x in layers]
        try:
            yield
        except BaseException:
            for owner, attributes in before:
                owner.__dict__ = attributes
            raise

    def _layer(self, layer_idx: int) -> Layer:
        layer = self.layers[layer_idx]
        if not isinstance(layer, Layer):
            raise ValueError(f"layer_idx is {layer_idx}; expected a layer with keys of its own")
        return layer


def _attributes_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, Layer):
        return dict(vars(layer))
    # A recurrent layer changes its dictionaries and its count in place.
    return {
        name: x.clone()
        if isinstance(x, Tensor) and not x.ndim
        else copy.copy(x)
        if isinstance(x, (dict, list))
        else x
        for name, x in vars(layer).items()
    }


def _windows(layers: list[Any]) -> list[int | None]:
    return [layer.history.window if isinstance(layer, Layer) else None for layer in layers]
