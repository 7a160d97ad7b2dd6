"""Every use of PyTorch's private APIs. Import it only where PyTorch is already loaded.

Any release may move one of them, so each is looked up through `_private`. A name that one feature
needs makes that feature fail, by name. A name that every call needs has a stand-in.
"""

import contextlib
import functools
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._older_torch import MAPS_INDICES, is_in_onnx_export

# isort: split
# After that import, which refuses a release too old to have this name.
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key: Any = torch.DispatchKey

# The types of argument that have no say in how an operator runs.
ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))

FUSED_FORWARD = "aten::_scaled_dot_product_flash_attention_for_cpu"
FUSED_BACKWARD = f"{FUSED_FORWARD}_backward"
SDPA = "aten::scaled_dot_product_attention"
FUSED_LAYER = "aten::_native_multi_head_attention"

_REMEDY = "Upgrade causal-attention, or use an earlier PyTorch"


def _private(name: str) -> Any:
    """What `name`, as in "module:attribute", refers to. None if it has moved."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _lacks(name: str) -> str:
    return f"PyTorch {torch.__version__} has no {name.replace(':', '.')}"


def _moved(name: str, feature: str) -> ImportError:
    return ImportError(f"{_lacks(name)}, which causal-attention needs for {feature}. {_REMEDY}")


def _needed(name: str, feature: str) -> Any:
    """The private function, or one that refuses `feature`."""

    def refuse(*_: Any) -> Any:
        raise _moved(name, feature)

    return _private(name) or refuse


def _assuming(name: str, answer: Any, cost: str) -> Callable[..., Any]:
    """Stands in for a question, with the `answer` whose route is right in either case."""

    def assume(*_: Any) -> Any:
        warnings.warn(f"{_lacks(name)}, so {cost}. {_REMEDY}", RuntimeWarning, stacklevel=1)
        return answer

    return assume


def _asking(name: str, answer: Any, cost: str = "small attention calls are slower") -> Any:
    return _private(name) or _assuming(name, answer, cost)


# No answer to these is right in either case, so each stand-in reads the same state another way.
_includes = _private("torch._C:_dispatch_tls_is_dispatch_key_included") or (
    lambda key: torch._C._dispatch_tls_local_include_set().has(key)
)
_has_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack") or (
    lambda: _includes(_Key.Python)
)
_is_transforming = _private("torch._C:_are_functorch_transforms_active") or (
    lambda: _includes(_Key.FuncTorchDynamicLayerFrontMode)
)
_is_tracing = _private("torch._C:_is_tracing") or (lambda: torch._C._get_tracing_state())
# The public one imports all of Dynamo.
outside_graph: Callable[[_Function], _Function] = (
    _private("torch._compile:_disable_dynamo") or torch.compiler.disable
)

_has_function_modes = _asking("torch._C:_is_torch_function_mode_enabled", True)
_function_modes = _asking("torch.overrides:_get_current_function_mode_stack", [None])
_DEVICE_MODE = _asking("torch.utils._device:DeviceContext", False)
is_profiling = _asking("torch._C._autograd:_profiler_enabled", True)
# By autograd's `is_grads_batched`, which is no transform of torch.func.
is_batched = _asking("torch._C._functorch:is_legacy_batchedtensor", True)

_MODES = _private("torch._C:_TorchDispatchModeKey")
_dispatch_mode = _needed("torch._C:_get_dispatch_mode", "calls under a dispatch mode")
_excludes = _needed("torch._C:_dispatch_tls_is_dispatch_key_excluded", "forward-mode derivatives")
assert_in_graph = _needed("torch:_assert_async", "checks inside a compiled graph")
tree_map_only = _needed("torch.utils._pytree:tree_map_only", "tensors that are built on first use")

_FOR_ACTIVATE = (
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    "torch._C:_current_graph_task_id",
    "torch.library:Library._destroy",
    "torch:_fused_sdp_choice",
)
_activation = tuple(map(_private, _FOR_ACTIVATE))
_saving_hooks, _backward_pass, unregister, _choose_kernel = _activation
_FLASH = torch.nn.attention.SDPBackend.FLASH_ATTENTION.value


def check_activation() -> None:
    """Raises before anything is registered, rather than in the middle of a program."""
    for name, found in zip(_FOR_ACTIVATE, _activation, strict=True):
        if found is None:
            raise _moved(name, "compat.activate()")
    for name in (FUSED_FORWARD, FUSED_BACKWARD, SDPA, FUSED_LAYER):
        if not hasattr(torch.ops.aten, name.removeprefix("aten::")):
            raise _moved(f"torch.ops.{name.replace('::', ':')}", "compat.activate()")


def is_watched() -> bool:
    """Whether a tracer, a transform or any dispatch mode expects to see each operator."""
    return bool(
        is_compiling()
        or _has_dispatch_modes()
        or _is_transforming()
        or _is_tracing()
        or (_has_function_modes() and _includes(_Key.PreDispatch))
    )


def is_recording() -> bool:
    """Whether the values of tensors are unknown, or would be frozen into a graph if read."""
    return is_watched() and bool(
        is_compiling()
        or _is_transforming()
        or _is_tracing()
        or _includes(_Key.PreDispatch)
        or _a_mode_records()
    )


def _a_mode_records() -> bool:
    if _MODES is None:
        raise _moved("torch._C:_TorchDispatchModeKey", "calls under a dispatch mode")
    return any(_dispatch_mode(key) for key in (_MODES.PROXY, _MODES.FAKE))


def modes_only_set_a_device() -> bool:
    """As `torch.set_default_device` does, with a function mode that records nothing."""
    if not isinstance(_DEVICE_MODE, type):  # its stand-in
        return bool(_DEVICE_MODE())
    return all(type(x) is _DEVICE_MODE for x in _function_modes())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


if _private("torch.autograd.forward_ad:_current_level") is None:
    in_forward_mode = _assuming(
        "torch.autograd.forward_ad:_current_level",
        True,
        "attention is slower, breaks compiled graphs, and leaves more of activate()'s calls alone",
    )


def has_tangents(*values: Any) -> bool:
    """False inside a dispatch mode's handler, where PyTorch has no way to look."""
    if not in_forward_mode() or _excludes(_Key.ADInplaceOrView):
        return False
    tensors = (x for x in values if isinstance(x, Tensor))
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where `torch.compile` gives up on a caller, it goes on to compile what that calls."""
    shielded = outside_graph(function)  # its first call loads the compiler

    def entry(*arguments: Any, **keywords: Any) -> Any:
        return (shielded if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return entry


def compiles_one_graph() -> Any:
    """Whether the running `torch.compile` has `fullgraph=True`."""
    name = "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"
    feature = "compiling a transformers model"
    return _attribute(_needed(name, feature)(), "one_graph", feature)


def compile_time_hook() -> Any:
    """It calls a function while `torch.compile` traces, and shows it the locals of the caller."""
    return _needed("torch._dynamo.comptime:comptime", "abs() in a compiled score function")


def _attribute(owner: Any, name: str, feature: str) -> Any:
    if not hasattr(owner, name):
        raise _moved(f"{type(owner).__name__}:{name}", feature)
    return getattr(owner, name)


def exports_to_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return is_in_onnx_export()


def may_be_recomputed() -> bool:
    """Whether this may be either run of an activation checkpoint, but for a reentrant first one."""
    return _saving_hooks(True) is not None or _backward_pass() != -1


def refuse_second_derivative(function: str) -> None:
    """In its backward pass. With `once_differentiable`, `hessian` would give zeros."""
    if torch.is_grad_enabled():
        raise ValueError(
            f"create_graph is True; expected False, as {function} has no second derivative"
        )


def is_fused(*arguments: Any, **keywords: Any) -> bool:
    """Whether PyTorch would give this call of SDPA to its fused kernel."""
    return bool(_choose_kernel(*arguments, **keywords) == _FLASH)


def mapped_indexing() -> contextlib.AbstractContextManager[Any]:
    """Lets `table[i]` take a scalar that `vmap` maps, as FlexAttention does."""
    if MAPS_INDICES:
        return contextlib.nullcontext()
    name = "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex"
    return _needed(name, "Mask.from_function on tensors")()  # type: ignore[no-any-return]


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


def profiled(kernel: _Function, name: str) -> _Function:
    """`kernel`, under `name` if a profiler runs. Otherwise the name would cost microseconds."""
    if not is_profiling():
        return kernel
    return cast(_Function, functools.partial(_call_named, name, kernel))


def _call_named(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    with torch.profiler.record_function(name):
        return kernel(*arguments)


def count_writes(tensor: Tensor) -> int:
    return _attribute(tensor, "_version", "copies of a cache")  # type: ignore[no-any-return]


def ragged_axis(jagged: Any) -> int:
    return _attribute(jagged, "_ragged_idx", "jagged tensors")  # type: ignore[no-any-return]


def length_range(jagged: Any) -> tuple[int | None, int | None]:
    """Its shortest and longest sequences, where it knows them already."""
    return (
        _attribute(jagged, "_maybe_min_seqlen", "jagged tensors"),
        _attribute(jagged, "_maybe_max_seqlen", "jagged tensors"),
    )
