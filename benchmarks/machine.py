"""The machine's own limits, as contestants that take their turns beside the kernels."""

import ctypes
import functools
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from harness import THREADS, race

from causal_attention._library import INSTRUCTION_SET

LIMIT = "limit"


@functools.cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        flags += ["-mno-avx512f"] * (INSTRUCTION_SET == "avx2")
        subprocess.run(
            ["c++", *flags, Path(__file__).with_name("limits.cpp"), "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    library.multiply_add.restype = ctypes.c_double
    library.multiply_add_integers.restype = ctypes.c_double
    return library


def limit_of(product: str) -> Callable[[], float]:
    """A loop of that product's multiply-adds alone, which returns its count of operations."""
    steps = ctypes.c_int64(8_000_000)
    if product == "float32":
        return functools.partial(_library().multiply_add, THREADS, steps)
    return functools.partial(_library().multiply_add_integers, THREADS, steps, product == "int8")


def race_with_limit(
    contestants: Mapping[str, Callable[[], Any]], **settings: Any
) -> tuple[dict[str, float], float]:
    """The contestants' times, and the multiply-add limit in operations a second."""
    spin = limit_of("float32")
    times = race({**contestants, LIMIT: spin}, **settings)
    return times, spin() / times.pop(LIMIT)


def race_with_bandwidth(
    contestants: Mapping[str, Callable[[], Any]], arrays: list[np.ndarray], **settings: Any
) -> tuple[dict[str, float], float]:
    """The contestants' times, and the best rate at which `arrays` are read, in bytes a second.

    They should be the contestants' own, since one allocation can be a third slower than another.
    """

    def read(streams: int) -> None:
        for array in arrays:
            skipped = -array.ctypes.data % 64
            start, size = array.ctypes.data + skipped, array.nbytes - skipped
            _library().read_memory(THREADS, streams, ctypes.c_void_p(start), ctypes.c_int64(size))

    readers = {f"{streams} streams": functools.partial(read, streams) for streams in (1, 2, 4, 8)}
    times = race({**contestants, **readers}, **settings)
    return times, sum(array.nbytes for array in arrays) / min(times.pop(name) for name in readers)


def extra_megabytes(setup: str, call: str) -> float:
    """How far `call` raises the resident memory of a fresh process that has run `setup`. Linux."""
    source = textwrap.dedent(setup) + textwrap.dedent(f"""
        import re, pathlib
        def resident(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(field + r":\\s*(\\d+)", status)[1])
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        {call}
        print((resident("VmHWM") - before) * 1024 / 1e6)
    """)
    folder = Path(__file__).parent
    return float(subprocess.check_output([sys.executable, "-c", source], cwd=folder))
