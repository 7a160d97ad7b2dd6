"""The caches: storage, with no attention maths.

contiguous.py, paged.py    `KVCache` and `PagedKVCache`
steps.py                   the checks on one call
files.py, records.py       saving and loading, a piece at a time
history.py, pages.py       which tokens are held, and where
blocks.py, tensors.py      the memory: in the CPU kernel's layout, or on a GPU
forms.py                   element types, and the arrays that files and pickles hold
"""

from .contiguous import KVCache
from .files import Saved, load_histories, save_histories
from .forms import check_storage_types
from .history import History, check_rows
from .paged import PagedKVCache

__all__ = [
    "History",
    "KVCache",
    "PagedKVCache",
    "Saved",
    "check_rows",
    "check_storage_types",
    "load_histories",
    "save_histories",
]
