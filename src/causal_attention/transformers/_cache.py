"""A transformers cache on our storage."""

import copy
import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from .._caches import History, check_storage_types, load_histories, save_histories
from .._plan import BLOCK_KEYS
from .._shapes import check_arrays
from .._torch_internals import is_recording, outside_graph
from .._versions import at_least, require
from ._cached import CachedPair, detached
from ._documents import STARTS

_KIND = "causal_attention.transformers.Cache"
_CONFIG = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
_DUMMY = getattr(cache_utils, "DummyLayer", None)  # without it, such layers are left off the end
_OURS = ("full_attention", "sliding_attention", "chunked_attention")
_THEIRS = ("dummy", "conv", "linear_attention")  # they hold no keys
# Older releases tell `crop` the length to keep, and give no notice that it will be called.
_CROPS_UNANNOUNCED = not at_least("transformers", "5.15")


class Layer(cache_utils.CacheLayerMixin):
    is_croppable = True

    def __init__(self, history: History) -> None:
        self.history = history
        self.is_sliding = bool(history.window)
        self.record_past = False  # whether tokens behind the window wait for the next `crop`
        self._uncut: History | None = None  # with all that the last step saw, for such a `crop`

    def __getstate__(self) -> dict[str, Any]:
        return {"contents": self.history.contents(), "record_past": self.record_past}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Layer.__init__(self, History.from_contents(*state["contents"]))
        self.record_past = state["record_past"]

    def __deepcopy__(self, memo: Any) -> "Layer":
        twin = Layer(copy.deepcopy(self.history))
        twin.record_past = self.record_past
        return twin

    @property
    def is_initialized(self) -> bool:
        return self.history.store is not None

    @property
    def keys(self) -> Tensor | None:
        return self.history.read()[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self.history.read()[1] if self.is_initialized else None

    def lazy_initialization(self, *states: Tensor) -> None:
        """The first tokens give the shapes."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if is_recording():
            return _update_outside_graph(self, key_states, value_states)
        first_key = self._first_key()
        history = self.history.extended(key_states, value_states)
        self._adopt(history)
        if _CROPS_UNANNOUNCED and history.window:
            self._uncut = history
        pair = CachedPair(
            functools.partial(history.source, first_key), functools.partial(history.read, first_key)
        )
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            return tuple(detached(x, key_states, value_states) for x in pair.copies())
        return pair.stand_ins(key_states, value_states, history.length - first_key)

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        if isinstance(query_length, Tensor):  # up to transformers 5.3, the queries' positions
            query_length = query_length.shape[0]
        return self.history.length - self._first_key() + query_length, self._first_key()

    def get_seq_length(self) -> int:
        return self.history.length

    def get_max_length(self) -> int:
        return self.history.window or -1

    get_max_cache_shape = get_max_length  # its earlier name

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        request = f"crop({tokens_to_remove}) comes without activate_past_recording()"
        if _CROPS_UNANNOUNCED and tokens_to_remove >= 0:
            tokens_to_remove = min(tokens_to_remove - self.history.length, 0)
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; expected 0 or less")
        length = max(self.history.length + int(tokens_to_remove), 0)
        self._adopt((self._uncut or self.history).truncated(length, request), keeps_past=False)

    def reset(self) -> None:
        self._adopt(History(self.history.types, self.history.window))

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.is_initialized:
            self.history, self._uncut = self.history.with_rows(beam_idx), None

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self.reorder_cache(self._rows()[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.reorder_cache(self._rows().repeat_interleave(repeats))

    def _rows(self) -> Tensor:
        return torch.arange(self.history.store.slabs, device="cpu")

    def _first_key(self) -> int:
        """That of the block which the next query's window begins in. The mask hides the rest."""
        length, window = self.history.length, self.history.window
        return max(length - window + 1, 0) // BLOCK_KEYS * BLOCK_KEYS if window else 0

    def _adopt(self, history: History, keeps_past: bool = True) -> None:
        if history.window and history.store and not (keeps_past and self.record_past):
            history = history.without_keys_before(history.length - history.window + 1)
        self.history, self._uncut = history, None


@outside_graph
def _update_outside_graph(layer: Layer, key_states: Tensor, value_states: Tensor) -> Any:
    if is_recording():
        raise TypeError(f"the model is being traced; {_KIND} expects to run outside any graph")
    return layer.update(key_states, value_states)


class Cache(transformers.Cache):
    """For `model.generate(..., cache=Cache(model.config))`.

    It appends in place, and the kernel reads it where it lies. The model must run with
    `attn_implementation="causal_attention"`.

    Args:
        config: the model's.
        dtype: as in `KVCache`: "float16", "bfloat16", "int8", "int4", or a pair for K and V.
    """

    __module__ = "causal_attention.transformers"  # pickles name it so, wherever its file moves

    def __init__(self, config: Any, *, dtype: Any = None) -> None:
        if not isinstance(config, _CONFIG):
            raise TypeError(f"config is a {type(config).__name__}; expected model.config")
        if config.is_encoder_decoder:
            raise ValueError(
                f"{config.model_type} has an encoder and a decoder; {_KIND} expects a decoder alone"
            )
        self._config = config.get_text_config(decoder=True)
        types = check_storage_types(dtype)
        layers: list[Any] = []
        for kind, sizes in _layer_kinds(self._config):
            if kind in _OURS:
                layers.append(Layer(History(types, sizes.get("sliding_window") or 0)))
            elif kind in _THEIRS:
                require("recurrent layers")
                layers.append(transformers.DynamicCache(config=self._config).layers[len(layers)])
            else:
                raise ValueError(
                    f"{config.model_type} has {kind} layers, which {_KIND} cannot serve; "
                    f"expected {', '.join(_OURS + _THEIRS[1:])}"
                )
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """The bytes of the keys and values held, scales included."""
        return sum(layer.history.nbytes for layer in self.layers if isinstance(layer, Layer))

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        """The model calls this with a layer's new tokens. To fill a cache yourself, `append`."""
        if self._config is not None and self._config._attn_implementation != "causal_attention":
            raise ValueError(
                f"{self._config.model_type} runs with attn_implementation="
                f"{self._config._attn_implementation!r}, which would copy {_KIND} at every token; "
                'expected "causal_attention", after causal_attention.transformers.register()'
            )
        return self.layers[layer_idx].update(key_states, value_states)

    def append(self, k: Tensor, v: Tensor, layer_idx: int) -> None:
        """Stores one layer's (batch, KV heads, tokens, dim) keys and values."""
        check_arrays(k, k, v)
        if not isinstance(k, Tensor) or k.ndim != 4:
            raise TypeError("k is not a 4-D tensor; expected (batch, KV heads, tokens, dim)")
        self._layer(layer_idx).update(k.detach(), v.detach())

    def read(self, layer_idx: int | None = None) -> Any:
        """Copies of a layer's (k, v), or a list of all layers', with None where one has none."""
        if layer_idx is not None:
            return self._layer(layer_idx).history.read()
        return [
            x.history.read() if isinstance(x, Layer) and x.is_initialized else None
            for x in self.layers
        ]

    def save(self, path: Any) -> None:
        """Writes a safetensors file, whole or not at all, that any CPU and later release opens."""
        starts = getattr(self, STARTS, None)
        if starts is not None and starts[:, : self.get_seq_length()].any():
            raise ValueError(
                "the cache holds packed documents, whose boundaries a file cannot keep; "
                "expected one document in each row. Pickle it instead"
            )
        for index, layer in enumerate(self.layers):
            if not isinstance(layer, Layer) and type(layer) is not _DUMMY:
                raise ValueError(
                    f"layer {index} holds a recurrent state, which cannot be saved; "
                    "expected attention layers alone"
                )
        save_histories(path, _KIND, [getattr(layer, "history", None) for layer in self.layers])

    @classmethod
    def load(cls, path: Any, config: Any = None) -> "Cache":
        """The cache that `save` wrote. With `config`, one for other layers is refused."""
        layers = [Layer(x) if x else _DUMMY and _DUMMY() for x in load_histories(path, _KIND)]
        while layers and layers[-1] is None:
            layers.pop()
        if config is None:
            cache = cls.__new__(cls)
            cache._config = None
        else:
            cache = cls(config)
            layers += [x for x in cache.layers[len(layers) :] if type(x) is _DUMMY]
            if _windows(cache.layers) != _windows(layers):
                raise ValueError(
                    f"{path} has layers with the windows {_windows(layers)}; "
                    f"expected {config.model_type}'s {_windows(cache.layers)}"
                )
        transformers.Cache.__init__(cache, layers=layers)
        return cache

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        twin = copy.copy(self)  # it goes on following the model's own config
        twin.layers = copy.deepcopy(self.layers, memo)
        return twin

    def _layer(self, layer_idx: int) -> Layer:
        layer = self.layers[layer_idx]
        if not isinstance(layer, Layer):
            raise ValueError(f"layer_idx is {layer_idx}; expected a layer with keys of its own")
        return layer


def _layer_kinds(config: Any) -> list[tuple[str, dict[str, Any]]]:
    if _DUMMY is not None:
        return list(zip(*cache_utils.get_layer_types_and_kwargs(config), strict=True))
    windows = {
        "sliding_attention": getattr(config, "sliding_window", None),
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    usual = next((kind for kind in windows if windows[kind]), "full_attention")
    if hasattr(config, "layers_block_type"):  # such a model has a cache class of its own
        usual = "hybrid"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    own = len(kinds) - getattr(config, "num_kv_shared_layers", 0)
    return [(kind, {"sliding_window": windows.get(kind)}) for kind in kinds[:own]]


def _windows(layers: list[Any]) -> list[int | None]:
    return [layer.history.window if isinstance(layer, Layer) else None for layer in layers]
