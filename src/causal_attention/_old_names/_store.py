"""What pickles look for in `causal_attention._store`."""

from causal_attention._caches.store import Store as Store
