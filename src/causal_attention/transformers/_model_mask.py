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

    def __init__(
        self,
        mask: Mask,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device | str,
        any_length: bool = False,
        chunk: int = 0,
    ) -> None:
        self.mask = mask
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.any_length = any_length  # whether it holds for other lengths than its shape's
        self.chunk = chunk  # the block size, if this is the plain chunked causal mask
        # The last layer's cu_seq_lens tensors, and the mask that they led to.
        self.packed: tuple[Any, Any, Mask] | None = None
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
        return ModelMask(
            self.mask, self.shape, like.dtype, like.device, self.any_length, self.chunk
        )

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
