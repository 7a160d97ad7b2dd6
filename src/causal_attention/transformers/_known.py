"""Recognises transformers' mask functions by their source text.

They are private, so a release may change one and keep its name. Trying a function on some
positions would miss a change at others. One whose text we have not read is simply unknown.
"""

import ast
import functools
import hashlib
import inspect
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

_SIZE, _BY_ROW, _BY_TOKEN = 0, 1, 2  # integers, by their number of axes

# By `digest`: the function or its factory, and the variables that its closure must hold.
_KNOWN: dict[str, tuple[str, dict[str, int | None]]] = {
    "b115638f123e": ("causal_mask_function", {}),
    "2a09bc192ac9": ("bidirectional_mask_function", {}),
    "aee50edefa06": ("find_packed_sequence_indices", {}),
    "b16e58e0531f": ("and_masks", {"mask_functions": None}),
    "b1524bb8387a": ("or_masks", {"mask_functions": None}),
    "e71df7ad976e": ("sliding_window_overlay", {"sliding_window": _SIZE}),
    "339ad0bb2a1b": ("sliding_window_bidirectional_overlay", {"sliding_window": _SIZE}),
    "74cdfcfe8597": ("chunked_overlay", {"chunk_size": _SIZE, "left_padding": _BY_ROW}),
    "faa75a0ecfca": ("blockwise_overlay", {"block_sequence_ids": _BY_TOKEN}),
    "9ce8900e1610": ("packed_sequence_mask_function", {"packed_sequence_mask": _BY_TOKEN}),
    "42ef09eb4785": (
        "remap_positions_for_packed_sequence",
        {"mask_function": None, "position_ids": _BY_TOKEN},
    ),
}


def recognise(function: Any) -> tuple[str | None, list[Any]]:
    """Its name and what its closure holds, or None and nothing."""
    known = _KNOWN.get(digest(function.__code__)) if type(function) is FunctionType else None
    if known is None or function.__code__.co_freevars != tuple(known[1]):
        return None, []
    name, variables = known
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return (name, values) if all(map(_fits, values, variables.values())) else (None, [])


@functools.lru_cache(256)
def digest(code: CodeType) -> str:
    """Of a function's parameters and statements, whatever their layout, comments and types."""
    try:
        source = inspect.getsource(code).lstrip()  # its body may keep any indentation
        node = ast.parse(source).body[0]
    except (OSError, SyntaxError):
        return ""
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return ""
    for parameter in node.args.args:
        parameter.annotation = None
    body = node.body[1:] if ast.get_docstring(node) else node.body
    text = "\n".join([ast.unparse(node.args).replace(",", ""), *map(ast.unparse, body)])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _fits(value: Any, axes: int | None) -> bool:
    if not axes:
        return axes is None or type(value) is int
    return isinstance(value, Tensor) and value.ndim == axes and not value.is_floating_point()
