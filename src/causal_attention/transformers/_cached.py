"""What a cache hands to attention in place of K and V, so that they are read where they lie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._masks import Mask
from .._plan import Source
from ._stand_in import StandIn


class CachedPair:
    """K and V of one layer. `read` copies them out, for a model that computes with them itself."""

    def __init__(
        self,
        source: Callable[[], Source],
        read: Callable[[], tuple[Tensor, Tensor]],
        mask: Mask | None = None,
    ) -> None:
        self.source = source  # asked for late, since a cache's memory moves as it grows
        self.mask = mask  # where the cache, and not the model, knows which query sees what
        self._read = read
        self._copies: tuple[Tensor, Tensor] | None = None

    def stand_ins(self, k: Tensor, v: Tensor, keys: int) -> tuple["Cached", "Cached"]:
        """`k` and `v` are the newest tokens."""
        return Cached(self, 0, k, keys), Cached(self, 1, v, keys)

    def copies(self) -> tuple[Tensor, Tensor]:
        if self._copies is None:
            self._copies = self._read()
        return self._copies


class Cached(StandIn):
    def __init__(self, pair: CachedPair, index: int, newest: Tensor, keys: int) -> None:
        self.pair, self.index, self.newest = pair, index, newest
        batch, heads, _, dim = newest.shape
        self.shape = (batch, heads, keys, dim)

    @property
    def dtype(self) -> torch.dtype:
        return self.newest.dtype

    @property
    def device(self) -> torch.device:
        return self.newest.device

    def contiguous(self) -> "Cached":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        stays = self.newest.to(*args, **kwargs) is self.newest
        return self if stays else self._as_tensor().to(*args, **kwargs)

    def _as_tensor(self) -> Tensor:
        return self.pair.copies()[self.index].to(self.dtype)


def pair_of(key: Any, value: Any) -> CachedPair | None:
    """Unless the model has changed or swapped either since the cache gave them."""
    if type(key) is type(value) is Cached and key.pair is value.pair and key.index < value.index:
        return key.pair
    return None


def as_tensor(states: Any) -> Tensor:
    return states._as_tensor() if type(states) is Cached else states


def detached(states: Tensor, *inputs: Tensor) -> Tensor:
    """`states`, with a gradient that raises instead of coming out short."""
    return _NoGradient.apply(states, *inputs)  # type: ignore[no-any-return]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *_: Tensor) -> Tensor:
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise RuntimeError(
            "no gradient passes through causal_attention.transformers.Cache; train without it"
        )
