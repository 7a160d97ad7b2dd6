"""What pickles look for in `causal_attention._paged`."""

from causal_attention._caches import PagedKVCache as PagedKVCache
from causal_attention._caches.pages import Sequence as _Sequence  # noqa: F401
