"""Records what a function of scalars does, as text that can cross PyTorch's compiler.

The function is called on *symbols*: empty tensors whose last length numbers the step that made
them. A compiler takes shapes as constants, so it can follow all of this.

Steps are separated by ";". Each is "name dtype argument ...", where an argument is the number of
an earlier step, perhaps after "keyword=". `input n` is the function's nth argument, and `tensor n`
and `number n` are the nth thing that it has captured. The last step is the result.
"""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .functions import FUNCTIONS, KEYWORDS
from .names import BY_TYPE, CASTS, COMPARISONS, IN_PYTHON, plain_name

_AXES = 9  # of a symbol
_STRIDES = (0,) * _AXES  # no operation gives its result these
_TYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}
_HIDDEN = ("abs", "sigmoid", "tanh")  # a compiler hides Python's `abs`, `F.sigmoid` and `F.tanh`
_AS_METHOD = "Use a tensor's method, as in x.abs() for abs(x)"
_DETACH = "For a value without a gradient, use .detach()"
_EACH_AXIS = "Give a captured tensor an index for each axis"


class Trace(NamedTuple):
    steps: str
    captured: list[Any]  # tensors and numbers


class Operation(NamedTuple):
    name: str
    dtype: torch.dtype
    arguments: list[int]
    keywords: dict[str, int]


def read_steps(steps: str) -> Iterator[Operation]:
    for step in steps.split(";"):
        name, dtype, *words = step.split()
        pairs = [word.rpartition("=") for word in words]
        arguments = [int(number) for keyword, _, number in pairs if not keyword]
        keywords = {keyword: int(number) for keyword, _, number in pairs if keyword}
        yield Operation(name, getattr(torch, dtype), arguments, keywords)


def trace(
    function: Callable[..., Any], name: str, types: Sequence[torch.dtype], source: Any = None
) -> Trace:
    """`types` are those of its arguments. The floats among them come from the tensor `source`."""
    recorder = _Recorder(name)
    symbols = [recorder.add("input", x, [str(place)], source) for place, x in enumerate(types)]
    with recorder:
        result = function(*symbols)
    if not isinstance(result, (Tensor, bool, int, float)):
        raise TypeError(f"{name} returned a {type(result).__name__}; expected a tensor")
    dtype = result.dtype if isinstance(result, Tensor) else types[0]
    recorder.apply("cast", dtype, [recorder.scalar(result, "its result")])
    return Trace(";".join(recorder.steps), recorder.captured)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == _AXES


def _holds_symbol(values: Any) -> bool:
    for value in values:
        if _is_symbol(value) or (isinstance(value, (tuple, list)) and _holds_symbol(value)):
            return True
    return False


def _sample(value: Any) -> Any:
    return torch.ones((), dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.has_gradients = name, torch.is_grad_enabled()
        self.steps: list[str] = []
        self.captured: list[Any] = []
        self.parts: list[tuple[Tensor, int]] = []  # of tensors that need more indices, and steps
        # For each step:
        self.sources: list[Any] = []  # a tensor that gets a gradient through it, or None
        self.latest: list[int] = []  # the step that has since changed it in place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = f"{func.__name__}"  # only so does the compiler take it for a constant
        plain, is_reflected, is_in_place = plain_name(name)
        has_symbol = _holds_symbol(args) or _holds_symbol(kwargs.values())
        is_part = len(args) > 0 and self._part(args[0]) is not None
        if plain == "getitem" and (has_symbol or is_part):
            return self._index(*args)
        if is_part and name not in BY_TYPE:
            self._refuse(f"{name} of a whole axis", _EACH_AXIS)
        if not has_symbol:
            writes = (is_in_place or plain == "setitem") and len(args) > 0
            if writes and [x for x in self.captured if x is args[0]]:
                self._refuse(f"{name} on a tensor that it has read", "Write x = x + y for x += y")
            return func(*args, **kwargs)
        if name in IN_PYTHON:
            self._refuse("a score or an index as a Python value", "For a choice, use torch.where")
        is_passive = name in BY_TYPE and not _holds_symbol([*args[1:], *kwargs.values()])
        if not (is_passive or plain in FUNCTIONS or name in CASTS):
            self._refuse(name)
        second = args[1] if len(args) == 2 else kwargs.get("other")
        if name in ("min", "max") and not isinstance(second, Tensor):
            self._refuse(f"{name} along an axis")
        # PyTorch checks the arguments, and says what type comes of them.
        sample = func(*[_sample(x) for x in args], **{x: _sample(kwargs[x]) for x in kwargs})
        if name == "__get__" and isinstance(sample, Tensor):
            self._refuse("an attribute such as .data", _DETACH)
        if is_passive:
            return sample
        dtype = sample.dtype
        if name in CASTS:
            if not _is_symbol(args[0]):  # as in table.type_as(score)
                return args[0].to(dtype)
            is_copy = dtype != args[0].dtype or name == "clone" or kwargs.get("copy")
            return self.apply("cast", dtype, [self.scalar(args[0], name)]) if is_copy else args[0]

        if is_reflected:
            args = (args[1], args[0])
        elif plain == "where" and func is not torch.where:  # the method's first is the choice
            other = {"other": args[2]} if len(args) > 2 else {}
            args, kwargs = args[1:2], {"input": args[0], **other, **kwargs}
        symbol = self._record(name, plain, dtype, args, kwargs)
        if not is_in_place:
            return symbol
        if not _is_symbol(args[0]):
            self._refuse(f"{name} on a captured tensor", "Write x = x + y for x += y")
        if args[0].stride() != _STRIDES:
            self._refuse(f"{name} on a result that a compiler hides", _AS_METHOD)
        self.latest[args[0].shape[-1]] = symbol.shape[-1]
        return args[0]

    def _record(self, name: str, plain: str, dtype: Any, args: Any, kwargs: Any) -> Tensor:
        if plain == "div" and kwargs.get("rounding_mode"):
            plain = "floor_divide" if kwargs["rounding_mode"] == "floor" else "trunc_divide"
        elif plain == "gelu" and kwargs.get("approximate") == "tanh":
            plain = "gelu_tanh"
        operands = [("", x) for x in args if x is not False or plain != "relu"]
        for keyword in kwargs:
            if keyword in KEYWORDS:
                operands.append((f"{keyword}=", kwargs[keyword]))
            elif keyword not in ("rounding_mode", "approximate") and kwargs[keyword] is not False:
                self._refuse(f"{name} with {keyword}=")
        numbers = [self.scalar(x, name) for _, x in operands]
        if plain in COMPARISONS:  # their result does not show the type in which they work
            common = torch.mul(*[_sample(x) for _, x in operands]).dtype
            if common != torch.int64:
                numbers = [self.apply("cast", common, [x]).shape[-1] for x in numbers]
        return self.apply(plain, dtype, numbers, [keyword for keyword, _ in operands])

    def apply(self, name: str, dtype: Any, numbers: list[int], keywords: Any = None) -> Tensor:
        """Adds an operation on earlier steps."""
        sources = [self.sources[x] for x in numbers if self.sources[x] is not None]
        if name == "detach" or not dtype.is_floating_point:
            sources = []
        if sources and not torch.is_grad_enabled():
            self._refuse("torch.no_grad() or an autograd.Function", _DETACH)
        words = [f"{keywords[i] if keywords else ''}{x}" for i, x in enumerate(numbers)]
        return self.add(name, dtype, words, sources[0] if sources else None)

    def add(self, name: str, dtype: Any, words: list[str], source: Any = None) -> Tensor:
        if dtype not in _TYPES:
            self._refuse(f"the type {dtype}")
        learns = self.has_gradients and dtype.is_floating_point and source is not None
        source = source if learns and source.requires_grad else None
        number = len(self.steps)
        self.steps.append(" ".join([name, _TYPES[dtype], *words]))
        self.sources.append(source)
        self.latest.append(number)
        lengths = (0,) * (_AXES - 1) + (number,)
        if source is None:
            return torch.empty_strided(lengths, _STRIDES, dtype=dtype, device="cpu")
        # Without a gradient, a compiler would take an autograd.Function for its forward alone.
        return source[None][:0].to(dtype).as_strided(lengths, _STRIDES)  # type: ignore[no-any-return]

    def scalar(self, value: Any, user: str) -> int:
        if isinstance(value, Tensor) and not _is_symbol(value):
            if value.numel() != 1 or value.is_meta:
                self._refuse(f"{user} of a whole axis", _EACH_AXIS)
            value = value.reshape(()).clone()  # the function may go on to change it
        return self._step_of(value, user)

    def _part(self, value: Any) -> int | None:
        """The step of a partly indexed tensor, which has its true shape and no values."""
        is_meta = isinstance(value, Tensor) and value.is_meta
        found = [number for x, number in self.parts if x is value] if is_meta else []
        return found[0] if found else None

    def _step_of(self, value: Any, user: str) -> int:
        if _is_symbol(value):
            return self._step_of_symbol(value)
        place = [str(len(self.captured))]
        value = value.item() if isinstance(value, np.generic) else value
        if value is None:
            self.add("none", torch.bool, [])
        elif isinstance(value, Tensor):
            if value.device.type != "cpu":
                raise ValueError(f"{self.name} uses a tensor on {value.device}; expected the CPU")
            self.add("tensor", value.dtype, place, value)
            self.captured.append(value)
        elif isinstance(value, (bool, int, float)):
            kind = torch.float64 if isinstance(value, float) else torch.int64
            self.add("number", torch.bool if isinstance(value, bool) else kind, place)
            self.captured.append(value)
        else:
            self._refuse(f"{user} with a {type(value).__name__}")
        return len(self.steps) - 1

    def _step_of_symbol(self, symbol: Tensor) -> int:
        """A compiler runs some operations without showing them to us, but each leaves a trace."""
        number: int = symbol.shape[-1]
        if sum(symbol.shape) != number or (
            self.sources[number] is not None and not symbol.requires_grad
        ):
            self._refuse("an attribute such as .data", _DETACH)
        if symbol.stride() == _STRIDES:
            return self.latest[number]
        from .hidden import operations_behind

        is_unchanged = self.latest[number] == number
        for name in operations_behind(symbol):
            if not (name in _HIDDEN and is_unchanged):
                self._refuse(f"{name} where a compiler hides it", _AS_METHOD)
            number = self.apply(name, symbol.dtype, [number]).shape[-1]
        return number

    def _index(self, table: Tensor, indices: Any) -> Tensor:
        indices = indices if isinstance(indices, tuple) else (indices,)
        shape = () if _is_symbol(table) else table.shape
        if (number := self._part(table)) is None:
            number = self._step_of(table, "indexing")
        for index in indices:
            if not isinstance(index, (Tensor, int, np.integer)):
                self._refuse(f"indexing with a {type(index).__name__}", "Give each axis an integer")
            if isinstance(index, Tensor) and index.dtype not in (torch.int32, torch.int64):
                self._refuse(f"indexing with {index.dtype}", "Cast the index with .long()")
        if len(indices) > len(shape):
            raise IndexError(f"{self.name} gives a tensor more indices than it has axes")
        numbers = [number] + [self.scalar(index, "indexing") for index in indices]
        symbol = self.apply("index", table.dtype, numbers)
        if len(indices) == len(shape):
            return symbol
        part = torch.empty(shape[len(indices) :], dtype=table.dtype, device="meta")
        self.parts.append((part, symbol.shape[-1]))
        return part

    def _refuse(self, what: str, remedy: str = "docs/flex.md lists what it can") -> None:
        where = "" if torch.compiler.is_dynamo_compiling() else _users_line()
        raise NotImplementedError(
            f"{self.name} uses {what}, which flex_attention cannot fuse{where}. {remedy}"
        )


def _users_line() -> str:
    ours = os.path.dirname(__file__), os.path.dirname(torch.__file__) + os.sep
    frame = next(x for x in traceback.extract_stack()[::-1] if not x.filename.startswith(ours))
    return f", at {frame.filename}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
