"""PyTorch's and flash-attn's attention functions, under their own names and conventions."""

from ._compat.flash import flash_attn_func, flash_attn_varlen_func
from ._compat.flash_cache import flash_attn_with_kvcache
from ._compat.sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
]
