"""What `generate` does for a model on our attention: it cuts back a cache that it is given and,
after `enable`, makes ours. For any other model it runs as it was."""

import contextlib
import functools
import warnings
from typing import Any

import transformers

from .._caches import check_storage_types
from .._torch_internals import is_recording
from ._cache import Cache
from ._calls import NAME, is_ours, note_never_attends
from ._reuse import CACHE_KEYWORDS, Generation

_CACHE_OPTIONS = "_causal_attention_cache"  # a model's attribute, so that its copies have it too
_MAKES_CACHE = "_prepare_cache_for_generation"


def enable_on(model: Any, cache_dtype: Any) -> None:
    check_storage_types(cache_dtype)
    if not model._can_set_attn_implementation():
        if not hasattr(model, _CACHE_OPTIONS):
            model.register_forward_pre_hook(_note_own_attention)
            setattr(model, _CACHE_OPTIONS, None)
        return note_never_attends(model, calls=0)
    model.set_attn_implementation(NAME)
    if not model.can_generate():
        return
    try:
        Cache(model.config, dtype=cache_dtype)
        if not hasattr(transformers.GenerationMixin, _MAKES_CACHE):
            warnings.warn(
                f"transformers {transformers.__version__} has no {_MAKES_CACHE}, so generate keeps "
                "its own, slower cache. Upgrade causal-attention, or pass a Cache to generate",
                stacklevel=3,
            )
    except (ValueError, ImportError) as error:
        if cache_dtype is not None:
            warnings.warn(f"cache_dtype has no effect: {error}", stacklevel=3)
    else:
        setattr(model, _CACHE_OPTIONS, {"dtype": cache_dtype})


def _note_own_attention(model: Any, _: Any) -> None:
    note_never_attends(model)


@functools.cache
def watch_generate() -> None:
    mixin = transformers.GenerationMixin
    generate = mixin.generate

    @functools.wraps(generate)
    def cutting_back(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(self) or is_recording():
            return generate(self, *args, **kwargs)
        given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        return Generation(self, given).run(lambda: generate(self, *args, **kwargs))

    mixin.generate = cutting_back
    with contextlib.suppress(AttributeError):
        setattr(mixin, _MAKES_CACHE, _then_ours(getattr(mixin, _MAKES_CACHE)))


def _then_ours(make_cache: Any) -> Any:
    @functools.wraps(make_cache)
    def making(self: Any, settings: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        was_given = any(arguments.get(name) is not None for name in CACHE_KEYWORDS)
        result = make_cache(self, settings, arguments, *args, **kwargs)
        options = getattr(self, _CACHE_OPTIONS, None)
        if options is None or was_given or settings.is_assistant:
            return result
        if self.config.get_text_config(decoder=True)._attn_implementation == NAME:
            for name in CACHE_KEYWORDS:
                theirs = arguments.get(name)
                if type(theirs) is transformers.DynamicCache and not theirs.offloading:
                    arguments[name] = Cache(self.config, **options)
        return result

    return making
