"""Puts our kernel behind PyTorch's own CPU attention, in its dispatcher.

eager.py      SDPA itself
dropout.py    its calls with dropout
fused.py      PyTorch's fused kernel below it, which compiled programs and checkpoints reach
layer.py      the inference path of `nn.MultiheadAttention`, which does not call SDPA
worth.py      which calls we serve faster
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import attention as registry

from ..._older_torch import HAS_REGISTRY
from ..._torch_internals import (
    FUSED_BACKWARD,
    FUSED_FORWARD,
    FUSED_LAYER,
    SDPA,
    check_activation,
    never_compiled,
    unregister,
)
from ..._usage import pass_on
from ..._versions import require
from . import eager, fused, layer

NAME = "causal_attention"
# For every device. With a kernel for one device, `torch.export` would stop decomposing it.
_COMPOSITE = "CompositeImplicitAutograd"

# Each function returns its operator's results, or else leaves the call to PyTorch: with the reason,
# or with None if it is not to be counted.
_KERNELS: list[tuple[str, str, Callable[..., Any]]] = [
    (FUSED_FORWARD, "CPU", fused.forward),
    (FUSED_BACKWARD, "CPU", fused.backward),
    (FUSED_LAYER, "CPU", layer.attend),
    (FUSED_LAYER, "NestedTensorCPU", layer.attend_nested),
    (SDPA, _COMPOSITE, eager.attend),
]

_lock = threading.RLock()
_library: torch.library.Library | None = None
_served = 0
# Unregistering frees a kernel, even one in which another thread awaits the GIL. These hold it.
_retired: deque[list[Any]] = deque(maxlen=256)


class Activation:
    """What `activate` returns. As a `with` block, it puts back the state that it found."""

    def __init__(self, was_active: bool) -> None:
        self._was_active = was_active
        self._first = _served
        self._last: int | None = None

    @property
    def served(self) -> int:
        """How many calls, forward or backward, our kernel has taken since, in all threads."""
        return (_served if self._last is None else self._last) - self._first

    def __enter__(self) -> "Activation":
        return self

    def __exit__(self, *_: object) -> None:
        self._last = _served
        if not self._was_active:
            deactivate()

    def __repr__(self) -> str:
        return f"<causal_attention served {self.served} calls>"


def activate() -> Activation:
    """Runs PyTorch's CPU attention on our kernel, in every thread, until `deactivate`.

    A call that we cannot serve, or would serve more slowly, runs PyTorch's own code.

    It serves these calls:

    - Eager SDPA with any mask, forward and backward. The result has PyTorch's strides. Dropout
      takes PyTorch's own draw, one for every weight, and its second derivative builds the weights.
    - SDPA under a tracer or an activation checkpoint, where PyTorch would fuse it: on four axes,
      with no dropout, a V as wide as K, and no mask that needs a gradient.
    - `nn.MultiheadAttention` with `need_weights=False`, and `nn.Transformer`'s layers. Their
      inference path gives what training does: a float mask is added, at any size, and a query that
      sees no key gets zeros.

    It leaves these to PyTorch:

    - A call under 2^16 in batch x heads x queries x keys x dim, or 2^22 with a mask or a gradient.
      A half type counts fourfold there, and so do fewer than four queries.
    - Head sizes above 1,024.
    - A half type from 16 queries on a CPU with AMX for it, since we have no product for those
      units.
    - `need_weights=True`, nested tensors, `sdpa_kernel(SDPBackend.MATH)` and other devices.

    Where a float mask such as -1e9 covers a whole row, the gradient is that of `SDPBackend.MATH`.
    That of PyTorch's fused kernel is too large there, by the number of keys.

    Once `compat` is imported,
    `torch.nn.attention.activate_flash_attention_impl("causal_attention")` does the same as this
    function, but replaces any other active implementation.
    """
    require("activate")
    with _lock:
        activation = Activation(_library is not None)
        if HAS_REGISTRY and registry.current_flash_attention_impl() is None:
            registry.activate_flash_attention_impl(NAME)
        else:  # the registry holds one at a time, and a GPU's must not be put out
            _install()
        return activation


def deactivate() -> None:
    """Gives PyTorch its own kernels back. A pending backward pass stays right."""
    with _lock:
        if HAS_REGISTRY and registry.current_flash_attention_impl() == NAME:
            registry.restore_flash_attention_impl()
        _Installed().remove()


class _Installed:
    def remove(self) -> None:
        global _library
        with _lock:
            if _library is not None:
                _retired.append(_current_kernels())
                unregister(_library)
            _library = None


def _install() -> _Installed:
    global _library
    check_activation()
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if _library is None:
            originals = _current_kernels()
            _library = torch.library.Library("aten", "IMPL")
            for (name, key, ours), original in zip(_KERNELS, originals, strict=True):
                kernel = _either(ours, original.call_boxed)
                _library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return _Installed()


def _current_kernels() -> list[Any]:
    return [
        torch.library.get_kernel(name, "CPU" if key == _COMPOSITE else key)
        for name, key, _ in _KERNELS
    ]


def _count(_: Any = None) -> None:
    global _served
    with _lock:
        _served += 1


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(dispatch_keys: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            results = ours(*arguments, **keywords)
        except (TypeError, ValueError):  # PyTorch either takes the call or has its own error
            results = None if ours is eager.attend else "shapes that we do not serve"
        if results is None or type(results) is str:
            if results:
                pass_on(results)
            return theirs(dispatch_keys, *arguments, **keywords)
        _count()
        if ours is eager.attend and results.grad_fn is not None:
            results.grad_fn.register_prehook(_count)
        return results

    return never_compiled(kernel)


if HAS_REGISTRY:
    registry.register_flash_attention_impl(NAME, register_fn=_install)
