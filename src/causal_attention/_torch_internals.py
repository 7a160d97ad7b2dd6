"""Every use of PyTorch's private APIs. Import it only where PyTorch is already loaded."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from ._versions import at_least, check_floor

check_floor("torch")  # ahead of the names that an older one lacks

# ruff: noqa: E402
from torch import Tensor
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo as outside_graph  # the public one imports all of Dynamo
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map_only

__all__ = ["is_transforming", "outside_graph", "tree_map_only"]

_MODES = torch._C._TorchDispatchModeKey
_MAPS_INDICES = at_least("torch", "2.13")
# Before, `is_in_onnx_export` may know only of the TorchScript exporter.
_ONNX_SAYS_SO, _ONNX_EXPORTER = at_least("torch", "2.8"), "torch.onnx._internal.exporter._core"
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Keeps a `custom_op` out of CUDA graphs, in the versions that have a way to.
ON_HOST: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if at_least("torch", "2.8") else {}
)

FUSED_FORWARD = "aten::_scaled_dot_product_flash_attention_for_cpu"
FUSED_BACKWARD = f"{FUSED_FORWARD}_backward"
UNFUSED = "aten::_scaled_dot_product_attention_math"
FUSED_LAYER = "aten::_native_multi_head_attention"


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


def modes_only_set_a_device() -> bool:
    """As `torch.set_default_device` does, with a function mode that records nothing."""
    return all(type(x) is DeviceContext for x in torch.overrides._get_current_function_mode_stack())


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


def exports_to_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    if _ONNX_SAYS_SO or _ONNX_EXPORTER not in sys.modules:
        return torch.onnx.is_in_onnx_export()
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return torch.onnx.is_in_onnx_export() or _ONNX_EXPORTER in callers


def may_be_recomputed() -> bool:
    """Whether this may be either run of an activation checkpoint, but for a reentrant first one."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return has_hooks or torch._C._current_graph_task_id() != -1


def cpu_capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    names = {"avx512_bf16": "avx512_bf16", "amx_bf16": "amx_tile", "amx_fp16": "amx_fp16"}
    return {x: getattr(torch.cpu, f"_is_{name}_supported", bool)() for x, name in names.items()}


def mapped_indexing() -> contextlib.AbstractContextManager[Any]:
    """Lets `table[i]` take a scalar that `vmap` maps, as FlexAttention does."""
    if _MAPS_INDICES:
        return contextlib.nullcontext()
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


class Reductions(torch.overrides.TorchFunctionMode):
    """Notes whether an operation has turned a matrix into a scalar."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_scalar = isinstance(result, Tensor) and result.ndim == 0
        if is_scalar and func is not Tensor.__getitem__:
            self.seen = self.seen or any(isinstance(x, Tensor) and x.ndim > 1 for x in args)
        return result


def unregister(library: torch.library.Library) -> None:
    library._destroy()


is_profiling = _profiler_enabled


def profiled(kernel: _Function, name: str) -> _Function:
    """`kernel`, under `name` if a profiler runs. `record_function` would cost microseconds."""
    if not _profiler_enabled():
        return kernel
    return cast(_Function, functools.partial(_call_named, name, kernel))


def _call_named(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._profiler._RecordFunctionFast(name):
        return kernel(*arguments)


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


def length_range(jagged: Any) -> tuple[int | None, int | None]:
    """Its shortest and longest sequences, where it knows them already."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
