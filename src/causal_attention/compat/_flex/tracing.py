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

import torch
from torch import Tensor

from .functions import FUNCTIONS, KEYWORDS

_AXES = 9  # of a symbol
_TYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}
_OPERATORS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "pos": "positive",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "neg", "abs")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}  # fmt: skip
_ALIASES = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "absolute": "abs", "clip": "clamp", "not_equal": "ne", "less": "lt", "less_equal": "le",
    "greater": "gt", "greater_equal": "ge", "min": "minimum", "max": "maximum", "arctan": "atan",
    "arctan2": "atan2", "log_sigmoid": "logsigmoid", "special_expit": "sigmoid", "fix": "trunc",
}  # fmt: skip
_CASTS = (
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "bool",
    "char", "byte", "as_tensor", "clone", "contiguous",
)  # fmt: skip
# These ask only for a symbol's type and device.
_BY_TYPE = (
    "__get__", "size", "dim", "numel", "is_floating_point", "result_type", "new_ones", "new_zeros",
    "new_full", "new_tensor", "ones_like", "zeros_like", "full_like",
)  # fmt: skip
_IN_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")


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


def trace(function: Callable[..., Any], name: str, types: Sequence[torch.dtype]) -> Trace:
    """`types` are those of its arguments."""
    recorder = _Recorder(name)
    symbols = [recorder.add("input", dtype, [str(place)]) for place, dtype in enumerate(types)]
    with recorder:
        result = function(*symbols)
    if not isinstance(result, (Tensor, bool, int, float)):
        raise TypeError(f"{name} returned a {type(result).__name__}; expected a tensor")
    dtype = result.dtype if isinstance(result, Tensor) else types[0]
    recorder.add("cast", dtype, [recorder.scalar(result, "its result")])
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
        self.name = name
        self.steps: list[str] = []
        self.captured: list[Any] = []
        self.axes_left: list[int] = []  # of each step's result
        self.latest: list[int] = []  # for each step, the one that has since changed it in place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (_holds_symbol(args) or _holds_symbol(kwargs.values())):
            return func(*args, **kwargs)
        name = f"{func.__name__}"  # only so does the compiler take it for a constant
        if name == "__getitem__":
            return self._index(*args)
        if name in _IN_PYTHON:
            self._refuse("a score or an index as a Python value", "For a choice, use torch.where")
        plain, is_reflected, is_in_place = _plain_name(name)
        is_passive = name in _BY_TYPE and not _holds_symbol([*args[1:], *kwargs.values()])
        if not (is_passive or plain in FUNCTIONS or name in _CASTS):
            self._refuse(name)
        if name in ("min", "max") and (len(args) != 2 or not isinstance(args[1], Tensor)):
            self._refuse(f"{name} along an axis")
        # PyTorch checks the arguments, and says what type comes of them.
        sample = func(*[_sample(x) for x in args], **{x: _sample(kwargs[x]) for x in kwargs})
        if is_passive:
            return sample
        if name in _CASTS:
            return self.add("cast", sample.dtype, [self.scalar(args[0], name)])
        if is_reflected:
            args = (args[1], args[0])
        elif plain == "where" and func is not torch.where:  # the method's first is the choice
            args = (args[1], args[0], *args[2:])
        if plain == "div" and kwargs.get("rounding_mode"):
            plain = "floor_divide" if kwargs["rounding_mode"] == "floor" else "trunc_divide"
        elif plain == "gelu" and kwargs.get("approximate") == "tanh":
            plain = "gelu_tanh"
        words = [self.scalar(x, name) for x in args if x is not False or plain != "relu"]
        for keyword in kwargs:
            if keyword in KEYWORDS:
                words.append(f"{keyword}={self.scalar(kwargs[keyword], name)}")
            elif keyword not in ("rounding_mode", "approximate") and kwargs[keyword] is not False:
                self._refuse(f"{name} with {keyword}=")
        symbol = self.add(plain, sample.dtype, words)
        if is_in_place:
            if not _is_symbol(args[0]):
                self._refuse(f"{name} on a captured tensor", "Write x = x + y for x += y")
            self.latest[args[0].shape[-1]] = symbol.shape[-1]
            return args[0]
        return symbol

    def add(self, name: str, dtype: torch.dtype, words: list[str], axes_left: int = 0) -> Tensor:
        if dtype not in _TYPES:
            self._refuse(f"the type {dtype}")
        number = len(self.steps)
        self.steps.append(" ".join([name, _TYPES[dtype], *words]))
        self.axes_left.append(axes_left)
        self.latest.append(number)
        return torch.empty((0,) * (_AXES - 1) + (number,), dtype=dtype, device="cpu")

    def scalar(self, value: Any, user: str) -> str:
        if isinstance(value, Tensor) and not _is_symbol(value) and value.numel() == 1:
            value = value.reshape(())
        number = self._step_of(value, user)
        if self.axes_left[number]:
            self._refuse(f"{user} of a whole axis", "Give a captured tensor an index for each axis")
        return str(number)

    def _step_of(self, value: Any, user: str) -> int:
        if _is_symbol(value):
            return self.latest[value.shape[-1]]  # type: ignore[no-any-return]
        place = [str(len(self.captured))]
        if value is None:
            self.add("none", torch.bool, [])
        elif isinstance(value, Tensor):
            if value.device.type != "cpu":
                raise ValueError(f"{self.name} uses a tensor on {value.device}; expected the CPU")
            self.add("tensor", value.dtype, place, value.ndim)
            self.captured.append(value)
        elif isinstance(value, (bool, int, float)):
            kind = torch.float64 if isinstance(value, float) else torch.int64
            self.add("number", torch.bool if isinstance(value, bool) else kind, place)
            self.captured.append(value)
        else:
            self._refuse(f"{user} with a {type(value).__name__}")
        return len(self.steps) - 1

    def _index(self, table: Tensor, indices: Any) -> Tensor:
        indices = indices if isinstance(indices, tuple) else (indices,)
        number = self._step_of(table, "indexing")
        axes_left = self.axes_left[number] - len(indices)
        for index in indices:
            if not isinstance(index, (Tensor, int)):
                self._refuse(f"indexing with a {type(index).__name__}", "Give each axis an integer")
            if isinstance(index, Tensor) and index.dtype not in (torch.int32, torch.int64):
                self._refuse(f"indexing with {index.dtype}", "Cast the index with .long()")
        if axes_left < 0:
            raise IndexError(f"{self.name} gives a tensor more indices than it has axes")
        words = [str(number)] + [self.scalar(index, "indexing") for index in indices]
        return self.add("index", table.dtype, words, axes_left)

    def _refuse(self, what: str, remedy: str = "docs/flex.md lists what it can") -> None:
        where = "" if torch.compiler.is_dynamo_compiling() else _users_line()
        raise NotImplementedError(
            f"{self.name} uses {what}, which flex_attention cannot fuse{where}. {remedy}"
        )


def _plain_name(name: str) -> tuple[str, bool, bool]:
    """As in `FUNCTIONS`; whether its operands come swapped; and whether it works in place."""
    if name.startswith("__"):
        name = name[2:-2]
        if name not in _OPERATORS and name[1:] in _OPERATORS:
            return _OPERATORS[name[1:]], name[0] == "r", name[0] == "i"
        return _OPERATORS.get(name, name), False, False
    if name == "rsub":
        return "sub", True, False
    plain = name[:-1] if name.endswith("_") else name
    return _ALIASES.get(plain, plain), False, plain != name


def _users_line() -> str:
    ours = os.path.dirname(__file__), os.path.dirname(torch.__file__) + os.sep
    frame = next(x for x in traceback.extract_stack()[::-1] if not x.filename.startswith(ours))
    return f", at {frame.filename}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
