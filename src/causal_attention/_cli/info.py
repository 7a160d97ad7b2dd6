"""`--version` and `--info`: what a bug report needs."""

import importlib
import os
import sys

from .. import __version__
from .._threads import get_num_threads
from ..learn.words import counted, printable
from .messages import PROGRAM

_LIBRARIES = ("numpy", "torch", "transformers", "jax", "triton")


def version() -> str:
    from .._library import INSTRUCTION_SET

    return f"{PROGRAM} {__version__} ({INSTRUCTION_SET}, {counted(get_num_threads(), 'thread')})"


def info() -> str:
    """A part that fails to load is reported, since that may be the very bug."""
    import platform

    found = {name: _installed(name) for name in _LIBRARIES}
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("CAUSAL_ATTENTION_", "OMP_", "KMP_", "GOMP_"))
    ]
    rows = {
        PROGRAM: __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "CPU": f"{_processor() or platform.processor()} ({platform.machine()})".strip(),
        "instruction set": _instruction_set(),
        "threads": f"{get_num_threads()} of {counted(os.cpu_count() or 1, 'CPU')}",
        "OpenMP": _openmp(has_torch=found["torch"] is not None),
        **{name: installed or "not installed" for name, installed in found.items()},
        "settings": " ".join(settings) or "none",
    }
    return "\n".join(f"{name:<18}{printable(value)}" for name, value in rows.items())


def _installed(name: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=name)), None)


def _processor() -> str:
    import subprocess

    try:
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
        with open("/proc/cpuinfo") as file:
            fields = {name.strip(): x.strip() for name, _, x in (y.partition(":") for y in file)}
    except OSError:
        return ""
    # A virtual machine may give no more of a name than the maker's.
    numbers = ("cpu family", "model", "CPU implementer", "CPU part")
    parts = [fields.get("model name"), *(f"{x} {fields[x]}" for x in numbers if x in fields)]
    return ", ".join(filter(None, parts))


def _instruction_set() -> str:
    try:
        from .._library import INSTRUCTION_SET, INSTRUCTION_SETS
    except (ImportError, ValueError) as error:
        return f"the kernel does not load: {error}"
    return f"{INSTRUCTION_SET} (this CPU runs {', '.join(INSTRUCTION_SETS)})"


def _openmp(has_torch: bool) -> str:
    from .._openmp import describe

    alone = describe()
    if not has_torch:
        return alone
    try:
        threads = importlib.import_module("torch").get_num_threads()
    except Exception as error:
        return f"{alone}; PyTorch does not load: {error}"
    return f"{alone}; beside PyTorch, {describe()} with {counted(threads, 'thread')}"
