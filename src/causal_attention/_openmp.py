"""Finds an OpenMP runtime that the process has already loaded, to run on its threads.

PyTorch's idle workers spin after each operation, and would starve a second pool. A second runtime
is worse: beside PyTorch on macOS it aborts the process. So the kernel links none and loads none.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ._threads import is_fork

_SOFT_PAUSE = 1  # omp_pause_soft
_LLVM_ENTRIES = ("__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_global_thread_num")


class Runtime(NamedTuple):
    """Addresses of entry points, 0 where there is none. Intel's runtime has LLVM's."""

    gnu_parallel: int
    llvm_fork: int
    llvm_set_threads: int
    llvm_thread: int
    team_size: int
    library: ctypes.CDLL

    @property
    def is_gnu(self) -> bool:
        return not self.llvm_fork


def runtime() -> Runtime | None:
    """None leaves the kernel to its own threads."""
    return _usable("torch.nn" in sys.modules)  # by then PyTorch's libraries are loaded


def describe() -> str:
    found = runtime()
    if found is None:
        return "none, so the kernel's own threads"
    return "GNU's runtime" if found.is_gnu else "LLVM's or Intel's runtime"


def runtime_in(library: ctypes.CDLL) -> Runtime | None:
    """In that library, or one that it depends on."""
    gnu, fork, set_threads, thread, size = (
        ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0
        for name in ("GOMP_parallel", *_LLVM_ENTRIES, "omp_get_max_threads")
    )
    has_llvm = all((fork, set_threads, thread))
    found = Runtime(gnu, fork * has_llvm, set_threads, thread, size, library)
    return found if gnu or has_llvm else None


@functools.cache
def _usable(has_torch: bool) -> Runtime | None:
    found = _find(has_torch)
    if found and not has_torch:  # nobody may ever start that team, whose size ignores CPU quotas
        found = found._replace(team_size=0)
    return None if found and found.is_gnu and _has_lost_workers else found


def _find(has_torch: bool) -> Runtime | None:
    return next(filter(None, map(runtime_in, _loaded_libraries(has_torch))), None)


def _loaded_libraries(has_torch: bool) -> Iterator[ctypes.CDLL]:
    """Those that may lead to a runtime, PyTorch's first."""
    if sys.platform == "win32":
        names = ["libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll"]
        handle_of = ctypes.WinDLL("kernel32").GetModuleHandleW
        handle_of.restype = ctypes.c_void_p
        yield from map(ctypes.CDLL, filter(handle_of, names))
    else:
        if sys.platform == "darwin":
            torch, names = "libtorch_cpu.dylib", ["@rpath/libomp.dylib"]
        else:
            yield ctypes.CDLL(None)  # PyTorch too would use one from LD_PRELOAD
            torch, names = "libtorch_cpu.so", ["libgomp.so.1", "libomp.so", "libiomp5.so"]
        if has_torch:
            names.insert(0, os.path.join(sys.modules["torch"].__path__[0], "lib", torch))
        for name in names:
            try:
                yield ctypes.CDLL(name, os.RTLD_NOLOAD)
            except OSError:
                continue


# After a fork, GNU's runtime waits for ever on workers that were not copied. LLVM's copes.
_has_lost_workers = is_fork() and _find("torch.nn" in sys.modules) is not None
_would_lose_workers = False


def _release_workers() -> None:
    global _would_lose_workers
    _usable.cache_clear()  # the child will find whatever has been loaded by now
    found = runtime()
    if found and found.is_gnu:
        pause = getattr(found.library, "omp_pause_resource_all", None)  # since GCC 9
        _would_lose_workers = pause is None or pause(_SOFT_PAUSE) != 0


def _note_fork() -> None:
    global _has_lost_workers
    _has_lost_workers |= _would_lose_workers
    _usable.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(before=_release_workers, after_in_child=_note_fork)
