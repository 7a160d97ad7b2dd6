"""The attention functions of PyTorch, flash-attn, JAX and Flax, under their own conventions."""

import importlib.util
import sys
from typing import TYPE_CHECKING

from .._plan import load_jax, load_torch
from .._versions import check_floor, is_supported
from ._jax import dot_product_attention, flax_attention

__all__ = ["dot_product_attention", "flax_attention"]
_FOR_TORCH = [
    "activate",
    "deactivate",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "scaled_dot_product_attention",
]

if is_supported("jax"):
    load_jax()  # an exported program calls the kernel by name

if sys.modules.get("torch") or importlib.util.find_spec("torch"):
    importlib.import_module("torch")

if TYPE_CHECKING or is_supported("torch"):
    from ._activation import activate as activate
    from ._activation import deactivate as deactivate
    from ._flash import flash_attn_func as flash_attn_func
    from ._flash_cache import flash_attn_with_kvcache as flash_attn_with_kvcache
    from ._flash_stacked import flash_attn_kvpacked_func as flash_attn_kvpacked_func
    from ._flash_stacked import flash_attn_qkvpacked_func as flash_attn_qkvpacked_func
    from ._flash_stacked import flash_attn_varlen_kvpacked_func as flash_attn_varlen_kvpacked_func
    from ._flash_stacked import flash_attn_varlen_qkvpacked_func as flash_attn_varlen_qkvpacked_func
    from ._flash_varlen import flash_attn_varlen_func as flash_attn_varlen_func
    from ._flex import flex_attention as flex_attention
    from ._sdpa import scaled_dot_product_attention as scaled_dot_product_attention

    __all__ += _FOR_TORCH
    load_torch()  # importing this module is what lets a saved program load
else:

    def __getattr__(name: str) -> object:
        if name in _FOR_TORCH:
            if sys.modules.get("torch"):
                check_floor("torch")
            raise ImportError(f"{name} needs PyTorch: pip install torch")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
