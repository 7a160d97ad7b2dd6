"""Sees the arguments of a model's call, which many models keep from their masks and layers.

A class's `forward` is wrapped when the first model of that class takes our attention, and passes
straight through for its other models. Hooks would miss PEFT, which calls `forward` itself.
"""

import functools
import inspect
import threading
import warnings
import weakref
from typing import Any

import torch
import transformers

from .._older_torch import COMPILES_IDENTITY
from .._torch_internals import assert_in_graph, is_recording
from .._usage import pass_on
from ._documents import STARTS, Packing, find_starts, follow_cache_rows, may_restart
from ._model_mask import ModelMask
from ._recording import check_weights_can_be_recorded
from ._tokens import is_our_cache, keeps_tokens, note_tokens

NAME = "causal_attention"
_REGISTERS = "_causal_attention_registers"
_WITH_STATE = (
    "compressed_sparse_attention", "conv", "heavily_compressed_attention", "hybrid",
    "hybrid_sliding", "linear_attention", "mamba",
)  # fmt: skip
_OTHER_SEQUENCE = ("encoder_hidden_states", "cross_attention_states")


class ModelCall:
    def __init__(self, config: Any, given: dict[str, Any], packing: Packing) -> None:
        self.config, self.packing, self.cache = config, packing, _cache_in(given)
        self.has_cross_attention = any([given.get(x) is not None for x in _OTHER_SEQUENCE])  # noqa: C419
        self.attention_mask = given.get("attention_mask")
        self.last_mask: ModelMask | None = None  # it has the documents


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None
        self.has_attended = False  # since the outermost call began


_running = _Running()
_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def note_attention() -> None:
    if not torch.compiler.is_compiling():
        _running.has_attended = True


def note_never_attends(model: Any, calls: int = 1) -> None:
    """Warns once for a model, and counts its calls as passed on."""
    if torch.compiler.is_compiling():
        return
    name = type(model).__name__
    pass_on(f"{name} has attention of its own, or none", calls)
    if model not in _warned:
        _warned.add(model)
        warnings.warn(
            f"{name} never calls causal_attention's kernel, so it is no faster: it has attention "
            "code of its own, or none. If that code uses PyTorch's SDPA, try "
            "causal_attention.compat.activate()",
            stacklevel=4,
        )


def is_ours(owner: Any) -> bool:
    """Whether a model, or anything else with its config, runs on our attention."""
    return getattr(getattr(owner, "config", None), "_attn_implementation", None) == NAME


def takes_text(config: Any) -> bool:
    """The positions of an image's patches may repeat in any order."""
    return config is None or hasattr(config, "vocab_size") or hasattr(config, "text_config")


def current_call() -> ModelCall | None:
    """The innermost call of one of our models in this thread."""
    return _running.call


def check_no_documents_are_lost(module: Any, told: Packing, q: torch.Tensor, selects: bool) -> None:
    """For a layer whose mask is not ours, and whose keywords gave `told`.

    It cannot take the documents from the call, which has ended when a checkpoint recomputes it.
    If the model has asked for a mask of ours, this one came from that, unless it `selects` keys.
    """
    call = current_call()
    if call is None or not told.is_empty() or (call.last_mask is not None and not selects):
        return
    if not call.packing.is_empty() and takes_text(getattr(module, "config", None)):
        cause = f"{type(module).__name__} does not tell causal_attention where they start"
        _refuse_documents(call, q.shape[0], q.shape[2], q.device, cause)


def _check_no_state_crosses(model: Any, call: ModelCall, given: dict[str, Any]) -> None:
    """Recurrent and convolutional layers can start anew only by `seq_idx` or `cu_seq_lens_q`."""
    positions = call.packing.position_ids
    if positions is None or call.packing.query_edges is not None:
        return
    kinds = getattr(model.config, "layer_types", None) or ()
    has_state = getattr(model, "_is_stateful", False) or [x for x in kinds if x in _WITH_STATE]
    if has_state and given.get("seq_idx") is None:
        cause = f"{type(model).__name__} has layers that carry a state from token to token"
        padding = call.attention_mask
        batch = padding.shape[0] if isinstance(padding, torch.Tensor) else positions.shape[-2]
        _refuse_documents(call, batch, positions.shape[-1], positions.device, cause)


def _refuse_documents(call: ModelCall, batch: int, queries: int, device: Any, cause: str) -> None:
    padding = call.attention_mask
    if call.last_mask is not None:
        starts = call.last_mask.request.starts
    elif padding is None or getattr(padding, "ndim", 4) == 2:
        indices = torch.arange(queries, device=device).expand(batch, -1)
        padding = None if padding is None else padding[:, -queries:]
        starts = find_starts(call.packing, indices, 0, queries, padding)
    else:
        starts = None  # a full mask overrules the positions
    if starts is None:
        return
    message = f"packed documents would mix: {cause}. Give each document a row of its own"
    if not is_recording():
        raise ValueError(message)
    assert_in_graph(~starts.any(), message)


@functools.cache
def watch_our_models() -> None:
    """A model gets its attention when it is built, switched or unpickled."""
    for name in ("post_init", "set_attn_implementation", "__setstate__"):
        method = getattr(transformers.PreTrainedModel, name)
        setattr(transformers.PreTrainedModel, name, _then_watch(method))


def _then_watch(method: Any) -> Any:
    with_parts = method.__name__ == "set_attn_implementation"

    @functools.wraps(method)
    def watching(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for model in self.modules() if with_parts else [self]:
            vars(model).pop(_REGISTERS, None)
            if isinstance(model, transformers.PreTrainedModel) and is_ours(model):
                _watch(model.__class__)
                setattr(model, _REGISTERS, _Registers())
        return result

    return watching


class _Registers:
    """On a model, so that a process that unpickles the model gets our attention."""

    def __reduce__(self) -> Any:
        from . import register

        return register, ()


@functools.cache
def _watch(model_class: Any) -> None:
    follow_cache_rows()
    forward = model_class.forward
    parameters = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(self):
            return forward(self, *args, **kwargs)
        given = {**dict(zip(parameters, args)), **kwargs}  # noqa: B905
        cache, outer = _cache_in(given), current_call()
        if is_our_cache(cache) and (outer is None or outer.cache is not cache):
            return cache._serve(self, given, run, self, given, args, kwargs)
        return run(self, given, args, kwargs)

    def run(self: Any, given: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = _read_call(self.config, given)
        # For a static cache, `generate` makes the masks ahead of the call.
        if isinstance(made := kwargs.get("attention_mask"), dict):
            kwargs["attention_mask"] = {name: _packed_for(call, x) for name, x in made.items()}
        elif isinstance(made, ModelMask):
            kwargs["attention_mask"] = _packed_for(call, made)
        _check_no_state_crosses(self, call, given)
        outer, _running.call = _running.call, call
        is_outermost = outer is None and not is_recording()
        if is_outermost:
            _running.has_attended = False
        try:
            output = forward(self, *args, **kwargs)
        finally:
            _running.call = outer
        _keep_starts(call, given, output)
        if is_outermost:
            _take_notes(self, given, output)
        return output

    model_class.forward = watched


def _take_notes(model: Any, given: dict[str, Any], output: Any) -> None:
    if keeps_tokens(cache := _cache_after(given, output)):
        note_tokens(model, cache, given)
    if not _running.has_attended and not _is_partly_compiled(model):
        note_never_attends(model)


def _is_partly_compiled(model: Any) -> bool:
    """Such layers attend unseen. `torch.compile` marks a wrapper, and `Module.compile` a module."""
    marks = ("_orig_mod", "_compiled_call_impl")
    return any(
        any(getattr(x, mark, None) is not None for mark in marks) or "forward" in vars(x)
        for x in model.modules()
    )


def _read_call(config: Any, given: dict[str, Any]) -> ModelCall:
    if given.get("output_attentions"):
        check_weights_can_be_recorded()
    if not takes_text(config):
        return ModelCall(config, given, Packing())
    positions, cached = given.get("position_ids"), getattr(_cache_in(given), STARTS, None)
    for_q, for_k = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    if (outer := current_call()) is not None and _is_decoder_of(config, outer):
        # The model around it may have dropped them.
        positions = outer.packing.position_ids if positions is None else positions
        if for_q is None and for_k is None:
            for_q, for_k = outer.packing.query_edges, outer.packing.key_edges
    packing = Packing(positions if may_restart(positions) else None, for_q, for_k, cached)
    return ModelCall(config, given, packing)


def _is_decoder_of(config: Any, outer: ModelCall) -> bool:
    if getattr(outer.config, "is_encoder_decoder", False):
        return False
    return _is_same(config, outer.config) or _is_same(
        config, getattr(outer.config, "text_config", None)
    )


def _is_same(config: Any, other: Any) -> bool:
    if COMPILES_IDENTITY or not torch.compiler.is_dynamo_compiling():
        return config is other
    return bool(config.model_type == getattr(other, "model_type", None))


def _packed_for(call: ModelCall, mask: Any) -> Any:
    if not isinstance(mask, ModelMask):
        return mask
    request = mask.request.packed(call.packing)
    if request.starts is None:
        call.last_mask = ModelMask(request, mask.mask, mask.any_length)
    else:
        call.last_mask = request.make()
    return call.last_mask


def _keep_starts(call: ModelCall, given: dict[str, Any], output: Any) -> None:
    """Later calls on the same cache must know where its documents start."""
    mask = call.last_mask
    if mask is None or (mask.request.starts is None and call.packing.cached_starts is None):
        return
    cache = _cache_after(given, output)
    # Other tracers would leave a tensor without values on the cache.
    if cache is not None and (not is_recording() or torch.compiler.is_dynamo_compiling()):
        setattr(cache, STARTS, mask.request.starts)


def _cache_after(given: dict[str, Any], output: Any) -> Any:
    cache = _cache_in(output)
    return _cache_in(given) if cache is None else cache


def _cache_in(values: Any) -> Any:
    if isinstance(values, dict):
        values = tuple(values.values())
    for value in values if isinstance(values, tuple) else ():
        if isinstance(value, transformers.Cache):
            return value
    return None
