"""PyTorch's and flash-attn's attention functions, under their own names and conventions."""

from .._plan import load_torch
from ._flash import flash_attn_func
from ._flash_cache import flash_attn_with_kvcache
from ._flash_varlen import flash_attn_varlen_func
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
]

load_torch()  # importing this module is what lets a saved program load
