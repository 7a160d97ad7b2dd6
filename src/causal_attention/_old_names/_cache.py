"""What pickles look for in `causal_attention._cache`."""

from causal_attention._caches import KVCache as KVCache
