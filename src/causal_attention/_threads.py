"""How many threads the CPU kernel uses."""

import functools
import math
import os
import sys
from collections.abc import Callable

from ._arrays import check_integer

MAX_THREADS = 1024  # OpenMP aborts the process when it cannot start a thread

_chosen: int | None = None
listeners: list[Callable[[], None]] = []  # for hosts that cannot ask Python


def set_num_threads(n: int) -> None:
    """Sets the number of threads for every later call, on arrays of any framework."""
    global _chosen
    n = check_integer(n, "n", 1)
    if n > MAX_THREADS:
        raise ValueError(f"n is {n}; expected at most {MAX_THREADS} threads")
    _chosen = n
    for listener in listeners:
        listener()


def get_num_threads() -> int:
    """The number set, or else the CPUs that affinity, cgroup quota and OMP_NUM_THREADS allow.

    Until a number is set, calls on PyTorch tensors follow `torch.get_num_threads()` instead.
    """
    return _chosen or _allowed_cpus()


def chosen_or(default: int) -> int:
    return _chosen or default


@functools.cache
def _allowed_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cpus or 1, *cgroup_quotas("/proc/self/cgroup", "/sys/fs/cgroup")]
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal():
        limits.append(int(asked))
    return max(1, min(limits))


def cgroup_quotas(membership: str, root: str) -> list[int]:
    """The CPU quotas, rounded up, of this process's cgroup and its ancestors (v1 and v2)."""
    quotas = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = group.rstrip("/").split("/")
        # The folder may list the controllers in another order, or be known by the one name alone.
        mounts = (controllers, ",".join(sorted(controllers.split(","))), "cpu")
        mount = next((x for x in mounts if os.path.isdir(os.path.join(root, x))), controllers)
        for depth in range(len(path), 0, -1):
            folder = os.path.join(root, mount, *path[:depth])
            numbers = " ".join(_read(f"{folder}/{name}") for name in names).split()
            if len(numbers) == 2 and numbers[0].isdecimal():
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return quotas


def is_fork() -> bool:
    """Whether this process was forked and has run no other program since. Only Linux tells."""
    status = _read("/proc/self/stat").rpartition(")")[2].split()
    return bool(status and int(status[6]) & 0x40)  # PF_FORKNOEXEC


def _read(path: str) -> str:
    """One of Linux's files about the process, or nothing."""
    if sys.platform != "linux":
        return ""
    try:
        with open(path, errors="replace") as file:  # pathlib would slow the command's start
            return file.read()
    except OSError:
        return ""


if sys.platform != "win32":
    # A forked worker often pins itself to fewer CPUs than its parent had.
    os.register_at_fork(after_in_child=_allowed_cpus.cache_clear)
