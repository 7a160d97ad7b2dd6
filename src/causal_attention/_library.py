"""The C library, and `kernel`, its host in Python: csrc/hosts/python."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

kernel: Any = importlib.import_module("causal_attention._kernel")

INSTRUCTION_SET: str = kernel.instruction_set()
INSTRUCTION_SETS: list[str] = kernel.instruction_sets()  # that this CPU runs, slowest first

Share = Callable[[Any], Any]  # makes a DLPack capsule of an array that is not NumPy's


def share_nothing(value: object) -> None:
    raise TypeError(f"the kernel was given a {type(value).__name__}; expected a NumPy array")


def get_include() -> str:
    """The folder that holds the C library's header, `causal_attention.h`."""
    return beside_kernel("include")


def get_library() -> str:
    """The C library's file. It needs no Python."""
    return shared_library("causal_attention")


def shared_library(name: str) -> str:
    suffix = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
    return beside_kernel(f"lib{name}.{suffix}")


def beside_kernel(name: str) -> str:
    """An editable install keeps what was built apart from the sources."""
    return os.path.join(os.path.dirname(kernel.__file__), name)
