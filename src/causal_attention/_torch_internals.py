"""Every use of PyTorch's private APIs. Import it only where PyTorch is already loaded."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo as outside_graph  # the public one imports all of Dynamo
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

__all__ = ["is_transforming", "outside_graph", "tree_map_only"]

_MODES = torch._C._TorchDispatchModeKey


def is_watched() -> bool:
    """Whether a tracer, a transform or any dispatch mode expects to see each operator."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or is_transforming()
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _traces_before_dispatch())
    )


def is_recording() -> bool:
    """Whether the values of tensors are unknown, or would be frozen into a graph if read."""
    return is_watched() and bool(
        is_compiling()
        or is_transforming()
        or _is_tracing()
        or _traces_before_dispatch()
        or any(torch._C._get_dispatch_mode(key) for key in (_MODES.PROXY, _MODES.FAKE))
    )


def _traces_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether vmap, or autograd's `is_grads_batched`, is mapping over it."""
    functorch = torch._C._functorch
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def compiles_one_graph() -> Any:
    """Whether the running `torch.compile` has `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return getattr(InstructionTranslator.current_tx(), "one_graph", True)
