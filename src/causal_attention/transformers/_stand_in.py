"""Objects that travel through a model in place of a tensor, and become one if it insists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import tree_map_only


class StandIn:
    """Subclasses give `shape`, `dtype`, `device` and `_as_tensor`."""

    ndim = 4
    shape: tuple[int, int, int, int]

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return torch.Size(self.shape) if axis is None else self.shape[axis]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._as_tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(StandIn, lambda x: x._as_tensor(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _forward_to_tensor(operator: str) -> None:
    def method(self: StandIn, *operands: Any) -> Any:
        return getattr(self._as_tensor(), operator)(*operands)

    setattr(StandIn, operator, method)


# Python looks operators up on the class, past `__getattr__`.
for _name in "getitem eq ne lt le gt ge neg add radd sub rsub mul rmul truediv matmul".split():  # noqa: SIM905
    _forward_to_tensor(f"__{_name}__")
