"""The function that transformers calls once per forward pass and kind of layer."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from .._arrays import traceable
from .._masks import EVERY_KEY, Mask, bidirectional, causal, with_padding
from .._masks.tensors import split_dense
from .._older_torch import COMPILES_SOLVER
from .._torch_internals import compiles_one_graph, exports_to_onnx, is_watched
from . import _rules as rules
from ._calls import current_call
from ._documents import Packing, find_starts, own_run, with_length
from ._expressions import Rule, UnreadableError
from ._model_mask import ModelMask
from ._older import TAKES_POSITIONS

# These only let other implementations do without a mask.
_HINTS = ("allow_is_causal_skip", "allow_is_bidirectional_skip", "local_size", "config")


def _causal_rule(row: Any, head: Any, query: Any, key: Any) -> Any:
    return key <= query


# Solved here, so that `torch.compile` has only to compare functions.
_PLAIN_RULES = [
    (rule, rules.band_of(rule))
    for rule in (
        _causal_rule,
        getattr(masking_utils, "causal_mask_function", None),
        getattr(masking_utils, "bidirectional_mask_function", None),
    )
    if rule
]


@traceable
class Request(NamedTuple):
    """Query i stands at `q_offset + i`, or `cache_position[i]`, and key j at `kv_offset + j`."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: Any = 0
    kv_offset: int = 0
    mask_function: Rule = _causal_rule
    attention_mask: Any = None
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    use_vmap: bool = False
    cache_position: Tensor | None = None
    chunk: int = 0  # the size of the rule's chunks, for where it cannot be solved
    starts: Tensor | None = None  # of packed documents
    knows_packing: bool = False  # whether the model's call has been searched for them

    def locate_queries(self) -> Tensor:
        indices = self.cache_position
        if indices is None:
            indices = torch.arange(self.q_length, device=self.device) + self.q_offset
        return indices.expand(self.batch_size, -1)

    def packed(self, packing: Packing) -> "Request":
        starts = self.starts
        if not packing.is_empty():
            where = self.locate_queries(), self.kv_offset, self.kv_length
            starts = find_starts(packing, *where, self.attention_mask)
        return self._replace(starts=starts, knows_packing=True)

    def for_queries(self, first: int, count: int) -> "Request":
        indices = None if self.cache_position is None else self.cache_position[first:][:count]
        return self._replace(q_length=count, q_offset=self.q_offset + first, cache_position=indices)

    def documents(self) -> Tensor | None:
        """An id for each token so far."""
        return None if self.starts is None else self.starts.long().cumsum(1)

    def make(self) -> ModelMask:
        return ModelMask(self, *_mask_of(self))


_UNDERSTOOD = Request._fields[: Request._fields.index("chunk")]


def mask_for_model(**keywords: Any) -> ModelMask | Tensor:
    padding = keywords.get("attention_mask")
    if isinstance(padding, ModelMask):
        return padding  # `generate` made it ahead of the forward pass
    if padding is not None and padding.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(padding.shape)}; "
            "expected (batch, keys) or (batch, heads or 1, queries, keys)"
        )
    request, call = _read_request(keywords), current_call()
    is_cross = call is not None and call.has_cross_attention and _sees_every_key(request)
    if call is not None:
        request = request.packed(Packing() if is_cross else call.packing)

    unknown = [x for x in keywords if x not in _UNDERSTOOD + _HINTS and keywords[x] is not None]
    if unknown:  # it may change the mask, so eager attention's is used
        _warn_of_dense_mask(f"transformers passes the unknown keyword {unknown[0]}")
        never_skipped = {name: False for name in keywords if name.endswith("_skip")}
        eager: Tensor = masking_utils.eager_mask(**{**keywords, **never_skipped})
        if request.starts is None:
            return eager
        return eager.masked_fill(~_same_document(request), torch.finfo(eager.dtype).min)
    mask = request.make()
    if call is not None and not is_cross:
        call.last_mask = mask
    return mask


def _read_request(keywords: dict[str, Any]) -> Request:
    given = {name: keywords[name] for name in _UNDERSTOOD if keywords.get(name) is not None}
    if (indices := given.get("cache_position")) is not None:  # see `TAKES_POSITIONS`
        given.update(q_length=indices.shape[0], device=indices.device)
        if _are_consecutive(indices):
            # A static cache allows no skip, and needs its offset as an array.
            may_skip = keywords.get("allow_is_causal_skip", True)
            given.update(q_offset=int(indices[0]) if may_skip else indices[0], cache_position=None)
    if isinstance(given.get("q_offset"), Tensor):
        given["q_offset"] = given["q_offset"].clone()  # a static cache changes it in place
    padding, tokens = given.get("attention_mask"), given.get("kv_offset", 0) + given["kv_length"]
    if padding is not None and padding.shape[1] < tokens:  # one shape for each compiled step
        given["attention_mask"] = with_length(padding, tokens)
    chunk = getattr(keywords.get("config"), "attention_chunk_size", None)
    return Request(**given, chunk=chunk if chunk and chunk == keywords.get("local_size") else 0)


def _plain_band(rule: Rule) -> rules.Span | None:
    for known, band in _PLAIN_RULES:
        if rule is known:
            return band
    return None


def _sees_every_key(request: Request) -> bool:
    """As cross-attention does."""
    band = _plain_band(request.mask_function)
    return band is not None and band.end == rules.FAR


def _mask_of(request: Request) -> tuple[Mask, bool]:
    """The mask, and whether it holds for other lengths too."""
    span = _plain_band(request.mask_function)
    if span is None and torch.compiler.is_dynamo_compiling():
        if _may_leave_graph():
            return _mask_outside_graph(request)  # type: ignore[no-any-return]
        if not COMPILES_SOLVER:
            return _dense_instead(request, "fullgraph=True needs PyTorch 2.13 to solve its rule")
    if span is None and exports_to_onnx():
        span = rules.band_of(request.mask_function)
    elif span is None:
        origins = None
        if (documents := request.documents()) is not None:
            origins = own_run(documents)[0].gather(1, request.locate_queries())
        try:
            span = rules.solve(request.mask_function, request.locate_queries, origins)
        except UnreadableError as error:
            return _dense_instead(
                request, f"its rule cannot be solved for the key: {error.args[0]}"
            )
    if span is None:
        return _dense_mask(request), False
    return _mask_of_span(request, span)


_mask_outside_graph = torch.compiler.disable(_mask_of)


def _mask_of_span(request: Request, span: rules.Span) -> tuple[Mask, bool]:
    first, end, _ = span
    valid = _valid_keys(request.attention_mask, request.kv_offset, request.kv_length)
    documents = request.documents()
    is_band = isinstance(first, int) and isinstance(end, int) and first <= 0 < end
    if is_band and first <= -rules.FAR and end >= rules.FAR and documents is None:
        return with_padding(EVERY_KEY, valid), True
    if is_band and request.cache_position is None:
        offset = request.q_offset - request.kv_offset
        # As an array, a static cache's offset is an input of a compiled step and not a constant.
        offset = offset.reshape(-1) if isinstance(offset, Tensor) else offset
        ids = None if documents is None else documents[:, request.kv_offset :]
        behind, ahead = (None if x >= rules.FAR - 1 else x for x in (-first, end - 1))
        if ahead == 0:
            window = None if behind is None else behind + 1
            return causal(window=window, offset=offset, documents=ids, valid=valid), False
        sides = behind, ahead
        return bidirectional(window=sides, offset=offset, documents=ids, valid=valid), False
    if exports_to_onnx():  # it has no running maximum, and its attention is dense in any case
        return _dense_mask(request), False

    queries = request.locate_queries()
    start, stop = queries + first, queries + end
    if documents is not None:
        own_start, own_stop = (x.gather(1, queries) for x in own_run(documents))
        start, stop = start.maximum(own_start), stop.minimum(own_stop)
    start, stop = ((x - request.kv_offset).clamp(0, request.kv_length) for x in (start, stop))
    return with_padding(Mask.from_bounds(start, stop), valid), False


def _dense_instead(request: Request, reason: str) -> tuple[Mask, bool]:
    if request.q_length > 1:
        _warn_of_dense_mask(reason)
    return _dense_mask(request), False


def _dense_mask(request: Request) -> Mask:
    queries: dict[str, Any] = {"q_length": request.q_length, "q_offset": request.q_offset}
    if TAKES_POSITIONS:
        queries = {"cache_position": request.locate_queries()[0]}
    dense = masking_utils.sdpa_mask(
        batch_size=request.batch_size, kv_length=request.kv_length, kv_offset=request.kv_offset,
        mask_function=request.mask_function, attention_mask=request.attention_mask,
        allow_is_causal_skip=False, use_vmap=request.use_vmap, device=request.device, **queries,
    )  # fmt: skip
    if request.starts is not None:
        same = _same_document(request)
        dense = (_with_own_chunks(request, dense) if request.chunk else dense) & same
    return split_dense(dense, request.q_length, request.kv_length)[0]


def _same_document(request: Request) -> Tensor:
    ids: Any = request.documents()
    own = ids.gather(1, request.locate_queries())
    return own[:, None, :, None] == ids[:, None, None, request.kv_offset :]  # type: ignore[no-any-return]


def _with_own_chunks(request: Request, dense: Tensor) -> Tensor:
    """The rule counts chunks from the start of the row. Later documents count their own."""
    starts: Any = request.starts
    query = request.locate_queries()[:, None, :, None]
    token = torch.arange(starts.shape[1], device=request.device)
    origin = (token * (starts[:, None, None] & (token <= query))).amax(-1, keepdim=True)
    key = token[request.kv_offset :]
    own = (key <= query) & (key >= query - (query - origin) % request.chunk)
    valid = _valid_keys(request.attention_mask, request.kv_offset, request.kv_length)
    own = own if valid is None else own & valid[:, None, None]
    return torch.where(origin > 0, own, dense)


@torch.compiler.assume_constant_result
def _warn_of_dense_mask(reason: str) -> None:
    warnings.warn(
        f"causal_attention builds this model's mask in full, because {reason}. The numbers are "
        "the same, but time and memory grow with the square of the length",
        stacklevel=2,
    )


@torch.compiler.assume_constant_result
def _may_leave_graph() -> bool:
    """More rules can be solved where their tables have values, but `fullgraph` forbids it."""
    return not compiles_one_graph()


def _are_consecutive(positions: Tensor) -> bool:
    if is_watched() or positions.is_meta or not len(positions):
        return False
    return len(positions) == 1 or bool((positions.diff() == 1).all())


def _valid_keys(attention_mask: Tensor | None, kv_offset: int, kv_length: int) -> Tensor | None:
    """(batch, keys), or None where every key is known to be valid."""
    if attention_mask is None:
        return None
    valid = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    if valid.shape[1] < kv_length:  # the rest of a static cache is still empty
        return with_length(valid, kv_length)
    return valid if is_watched() or not valid.all() else None
