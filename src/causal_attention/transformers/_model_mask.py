"""What travels through a model in place of a 4-D attention mask."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._masks import Mask
from .._plan import Plan
from ._stand_in import StandIn


class ModelMask(StandIn):
    """A `Mask` for every layer of one forward pass.

    It is not a tensor, because models that slice masks would misread a compact one. Code that
    does treat it as a tensor gets eager attention's additive mask, and a warning.
    """

    def __init__(self, request: Any, mask: Mask, any_length: bool = False) -> None:
        self.request, self.mask = request, mask
        self.shape = (request.batch_size, 1, request.q_length, request.kv_length)
        self.dtype, self.device = request.dtype, request.device
        self.any_length = any_length  # whether it holds for other lengths than its shape's
        # What the last layer was told of packed documents, and the mask that this led to.
        self.packed: tuple[Any, Mask] | None = None
        # The last layer's plan, and all that it depended on. The next layer's is usually the same.
        self.planned: tuple[tuple[Any, ...], Plan] | None = None
        self._additive: Tensor | None = None

    def fits(self, queries: int, keys: int) -> bool:
        return self.any_length or (self.shape[2] == queries and self.shape[3] == keys)

    def visible(self) -> Tensor:
        """Booleans (batch, 1, queries, keys)."""
        visible = torch.tensor(self.mask.to_dense(*self.shape[2:]), device=self.device)[:, None]
        return visible.expand(self.shape)

    def contiguous(self) -> "ModelMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Bounds live on the host and have no type, so they go anywhere as they are."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self._as_tensor().to(*args, **kwargs)
        request = self.request._replace(dtype=like.dtype, device=like.device)
        return ModelMask(request, self.mask, self.any_length)

    def __getitem__(self, index: Any) -> Any:
        """A range of queries stays compact. Gemma 4 takes one for its layers that share keys."""
        index = index if isinstance(index, tuple) else (index,)
        if index and index[0] is Ellipsis:
            index = (slice(None),) * (5 - len(index)) + index[1:]
        if len(index) <= 4 and all(isinstance(x, slice) and x.step is None for x in index):
            ranges = [_range(x, self.shape[axis]) for axis, x in enumerate(index)]
            cut = [axis for axis, (_, count) in enumerate(ranges) if count != self.shape[axis]]
            if not cut:
                return self
            if cut == [2]:
                return self.request.for_queries(*ranges[2]).make()
        return self._as_tensor()[index]

    def _as_tensor(self) -> Tensor:
        if self._additive is None:
            warnings.warn(
                "this model computes with its attention mask, so causal_attention builds it in "
                "full. If the model also has attention code of its own, the kernel is not used",
                stacklevel=3,
            )
            hidden = torch.full(
                self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device
            )
            self._additive = hidden.masked_fill_(self.visible(), 0)
        return self._additive


def _range(span: slice, length: int) -> tuple[int, int]:
    """Its first index and its count. `slice.indices` would fix a traced length."""
    first, end = (
        default if x is None else max(length + x, 0) if x < 0 else min(x, length)
        for x, default in ((span.start, 0), (span.stop, length))
    )
    return first, max(end - first, 0)
