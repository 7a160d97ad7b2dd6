"""The caches: storage, with no attention maths."""

from .contiguous import KVCache
from .paged import PagedKVCache

__all__ = ["KVCache", "PagedKVCache"]
