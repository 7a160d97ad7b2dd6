"""What older releases of PyTorch need. Each part goes when the floor reaches its version.

Until 2.13 they also need some plain spellings in traced code, marked "older compilers".
"""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch

from ._versions import at_least, check_floor

check_floor("torch")  # ahead of the names that an older one lacks

# 2.8: a `custom_op` can keep itself out of CUDA graphs.
ON_HOST: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if at_least("torch", "2.8") else {}
)
# 2.13: `vmap` maps `table[i]` by itself.
MAPS_INDICES = at_least("torch", "2.13")
# 2.13: `torch.compile` can follow our solver of mask rules, and `is` on two configs.
COMPILES_SOLVER = COMPILES_IDENTITY = at_least("torch", "2.13")
# 2.13: there is a registry of flash attention implementations.
HAS_REGISTRY = hasattr(torch.nn.attention, "restore_flash_attention_impl")

_ONNX_SAYS_SO, _ONNX_EXPORTER = at_least("torch", "2.8"), "torch.onnx._internal.exporter._core"


def is_in_onnx_export() -> bool:
    """2.8: PyTorch's own function knows of both exporters."""
    if _ONNX_SAYS_SO or _ONNX_EXPORTER not in sys.modules:
        return torch.onnx.is_in_onnx_export()
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return torch.onnx.is_in_onnx_export() or _ONNX_EXPORTER in callers


def cpu_capabilities() -> Mapping[str, Any]:
    """2.13: `torch.cpu.get_capabilities`."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    names = {"amx_bf16": "amx_tile", "amx_fp16": "amx_fp16"}
    return {x: getattr(torch.cpu, f"_is_{name}_supported", bool)() for x, name in names.items()}
