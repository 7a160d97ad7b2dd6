"""Finds the operations that `torch.compile` runs without showing them to a function mode.

Importing this loads the compiler.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import compile_time_hook

_MAKERS = ("empty_strided", "as_strided")  # of a symbol
_comptime, _noted = compile_time_hook(), threading.local()


def operations_behind(tensor: Tensor) -> list[str]:
    """The names of those that lead from a symbol to `tensor`."""
    _comptime(_note_node)
    return _names().split()  # type: ignore[no-any-return]


def _note_node(context: Any) -> None:
    _noted.node = context.get_local("tensor").as_proxy().node


@torch.compiler.assume_constant_result
def _names() -> str:
    node, names = vars(_noted).pop("node", None), ""
    while node and (name := getattr(node.target, "__name__", node.target)) not in _MAKERS:
        names = f"{name} {names}"
        node = node.args[0] if len(node.args) == 1 and not node.kwargs else None
    return names if node else f"{names} something"
