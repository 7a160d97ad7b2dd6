"""What a cache hands to attention in place of K and V, so that they are read where they lie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._masks import Mask, after_hidden_keys
from .._plan import Plan, Source
from .._torch_internals import count_writes
from ._stand_in import StandIn

_READ_ONLY = (
    "the keys and values that `update` returns cannot be written to; "
    "write to cache.layers[i].keys and .values"
)


class CachedPair:
    """K and V of one layer. `read` copies them out, for a model that computes with them itself."""

    def __init__(
        self,
        source: Callable[[], Source],
        read: Callable[[], tuple[Tensor, Tensor]],
        mask: Mask | None = None,
        hidden: int = 0,
    ) -> None:
        self.source = source  # asked for late, since a cache's memory moves as it grows
        self.mask = mask  # where the cache, and not the model, knows which query sees what
        self.hidden = hidden  # how many keys the source has before those that the model knows of
        self.is_in_cache = True
        self._read = read
        self._copies: tuple[Tensor, Tensor] | None = None

    def stand_ins(self, k: Tensor, v: Tensor, keys: int) -> tuple["Cached", "Cached"]:
        """`k` and `v` are the newest tokens."""
        return Cached(self, 0, k, keys), Cached(self, 1, v, keys)

    def copies(self) -> tuple[Tensor, Tensor]:
        if self._copies is None:
            self._copies = self._read()
        return self._copies

    def leave_cache(self) -> None:
        self.copies()
        self.is_in_cache = False

    def for_source(self, plan: Plan) -> Plan:
        """From a plan for the keys that the model knows of."""
        options, keys = plan.options, plan.keys
        mask, bias = after_hidden_keys(options.mask, plan.queries, keys, self.hidden), options.bias
        if bias is not None and bias.shape[3] == keys:
            bias = torch.nn.functional.pad(bias, (self.hidden, 0))
        return plan._replace(keys=keys + self.hidden).with_options(mask=mask, bias=bias)


class WriteGuard:
    """Reports a write to copies of a cache, which would be lost. It holds none of their memory."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int]] = []

    def watch(self, read: Callable[..., tuple[Tensor, Tensor]], *args: Any) -> Any:
        with torch.inference_mode(False):  # its tensors count no writes
            copies, self._watched = read(*args), []
            for copy in copies:
                witness = copy.detach()  # it shares the count of the copy and its views
                witness.data = copy.new_empty(0)
                self._watched.append((witness, count_writes(witness)))
        return copies

    def check(self) -> None:
        if self._watched and any(count_writes(x) != count for x, count in self._watched):
            self._watched = []
            raise RuntimeError(f"a write has not reached the cache: {_READ_ONLY}")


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

    def __setitem__(self, *_: Any) -> Any:
        raise TypeError(_READ_ONLY)

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __setitem__

    def _as_tensor(self) -> Tensor:
        return self.pair.copies()[self.index].to(self.dtype)


def pair_of(key: Any, value: Any) -> CachedPair | None:
    """Unless the model has changed or swapped either since the cache gave them."""
    if type(key) is type(value) is Cached and key.pair is value.pair and key.index < value.index:
        return key.pair if key.pair.is_in_cache else None
    return None


def as_tensor(states: Any) -> Tensor:
    return states._as_tensor() if type(states) is Cached else states


def detached(states: Tensor, *inputs: Tensor | None) -> Tensor:
    """`states`, with a gradient that raises instead of coming out short."""
    return _NoGradient.apply(states, *inputs)  # type: ignore[no-any-return]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *_: Tensor | None) -> Tensor:
        return states.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise RuntimeError(
            "no gradient passes through a causal_attention.transformers.Cache with a dtype; "
            "train with a cache that has none"
        )
