"""Records what a mask rule computes, by calling it on symbols in place of indices.

Trying a rule on some positions would miss what it does at others. A record holds for all of them.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., Any]

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BINARY = ("add", "sub", "mul", "floordiv", "mod", "and", "or")
_UNARY = ("neg", "abs", "invert")
_SYNONYMS = {
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne",
    "subtract": "sub", "multiply": "mul", "floor_divide": "floordiv", "remainder": "mod",
    "logical_and": "and", "logical_or": "or", "logical_not": "invert", "absolute": "abs",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_not": "invert", "iand": "and", "ior": "or",
}  # fmt: skip
_EXACT_TYPES = (torch.bool, torch.int32, torch.int64)


class UnreadableError(Exception):
    """The rule does something that cannot be turned into bounds."""


class Expression:
    """One integer or boolean for each batch row, query and key."""

    device = torch.device("cpu")

    def __init__(self, name: str, *operands: Any, is_boolean: bool = False) -> None:
        self.name, self.operands, self.is_boolean = name, operands, is_boolean
        self.reads_key: bool = name == "key" or any(
            x.reads_key for x in operands if type(x) is Expression
        )

    def evaluate(self, rows: Tensor, queries: Tensor) -> Any:
        """Of an expression that does not read the key."""
        if self.name in ("row", "query", "constant"):
            return (*self.operands, rows if self.name == "row" else queries)[0]
        if self.name == "lookup":
            table, *indices = self.operands
            return table[tuple(x.evaluate(rows, queries) for x in indices)]
        values = [x.evaluate(rows, queries) for x in self.operands]
        if self.name == "invert":
            return ~torch.as_tensor(values[0])
        return getattr(operator, f"__{self.name}__")(*values)

    def to(self, device: Any = None, **keywords: Any) -> "Expression":
        dtype = device if isinstance(device, torch.dtype) else keywords.get("dtype")
        if isinstance(device, Tensor) or dtype not in (None, self.dtype):
            raise UnreadableError("it changes a type")
        return self

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.is_boolean else torch.int64

    def new_ones(self, size: Any, dtype: Any = None, **_: Any) -> "Expression":
        return _filled(1, size, dtype or self.dtype)

    def new_zeros(self, size: Any, dtype: Any = None, **_: Any) -> "Expression":
        return _filled(0, size, dtype or self.dtype)

    def __bool__(self) -> bool:
        raise UnreadableError("it branches on an index")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "Expression":
        if function is Tensor.__getitem__:
            return _lookup(args[0], args[1] if type(args[1]) is tuple else args[1:])
        name, kwargs = _name_of(function), kwargs or {}
        if name in ("ones_like", "zeros_like"):
            return _filled(int(name == "ones_like"), (), kwargs.get("dtype", args[0].dtype))
        if name == "div" and kwargs == {"rounding_mode": "floor"}:
            name, kwargs = "floordiv", {}
        name = _SYNONYMS.get(name, name)
        if kwargs or name not in COMPARISONS + _BINARY + _UNARY:
            raise UnreadableError(f"it calls {name}")
        return _apply(name, *args)


def record(rule: Rule) -> Expression:
    """transformers gives every head the mask of the first."""
    with _Lookups():
        return _expression(rule(Expression("row"), _expression(0), Expression("query"), KEY))


class _Lookups(torch.overrides.TorchFunctionMode):
    """`torch.compile` asks only a mode about `table[symbol]`, and not the symbol."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = [y for x in args for y in (x if type(x) is tuple else (x,))]
        if any([type(x) is Expression for x in operands]):  # noqa: C419
            return Expression.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


KEY = Expression("key")


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return str(function.__name__).strip("_")


def _expression(value: Any) -> Expression:
    if type(value) is Expression:
        return value
    if isinstance(value, Tensor) and not value.ndim and value.dtype in _EXACT_TYPES:
        return Expression("constant", value, is_boolean=value.dtype == torch.bool)
    if type(value) not in (int, bool):
        raise UnreadableError(f"it computes with a {type(value).__name__} that is not one integer")
    return Expression("constant", value, is_boolean=type(value) is bool)


def _filled(value: int, size: Any, dtype: torch.dtype) -> Expression:
    if size != () or dtype not in _EXACT_TYPES:
        raise UnreadableError("it makes an array")
    return _expression(bool(value) if dtype == torch.bool else value)


def _lookup(table: Tensor, indices: tuple[Any, ...]) -> Expression:
    indices = tuple(map(_expression, indices))
    is_one_entry = len(indices) == table.ndim and not any(x.is_boolean for x in indices)
    if not is_one_entry or table.dtype not in _EXACT_TYPES:
        raise UnreadableError("it reads more than one integer from a table")
    return Expression("lookup", table, *indices, is_boolean=table.dtype == torch.bool)


def _apply(name: str, *values: Any) -> Expression:
    operands = [_expression(x) for x in values]
    is_logic = name in ("and", "or", "invert")
    if any(x.is_boolean != is_logic for x in operands):
        raise UnreadableError("it mixes booleans and integers")
    return Expression(name, *operands, is_boolean=is_logic or name in COMPARISONS)


def _define(name: str) -> None:
    def method(*operands: Any) -> Expression:
        return _apply(name, *operands)

    for spelling in (f"__{name}__", name, *(x for x in _SYNONYMS if _SYNONYMS[x] == name)):
        setattr(Expression, spelling, method)
    if name in _BINARY:
        setattr(Expression, f"__r{name}__", lambda self, other: _apply(name, other, self))


for _name in COMPARISONS + _BINARY + _UNARY:
    _define(_name)
