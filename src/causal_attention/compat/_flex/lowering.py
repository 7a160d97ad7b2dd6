"""From a trace to a graph of the interpreter's operations, for the values that it has captured."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .functions import FUNCTIONS
from .tracing import Operation, Trace, read_steps
from .values import Recording, Term

SCORES, OUTCOME, WEIGHTS = range(3)  # the registers that are tiles
_INDICES = ("batch", "head", "query", "key")
_CHOICES = ("where", "masked_fill")


class _Entries(NamedTuple):
    """A captured tensor with its first axes indexed."""

    place: int  # among the captured
    shape: tuple[int, ...]  # of the other axes
    offset: Term


class Lowered:
    """`sizes` are batch, heads, queries and keys. `learned` says which captured need a gradient."""

    def __init__(self, traced: Trace, sizes: tuple[int, ...], learned: list[bool]) -> None:
        self.sizes, self.captured, self.learned = sizes, traced.captured, learned
        steps = list(read_steps(traced.steps))
        # Whether it needs lanes of 64 bits.
        self.is_wide = any(x.dtype == torch.float64 and x.name != "number" for x in steps)
        self._lower_all(steps)
        spans = (x.span for x in self.graph.values.values() if x.span)
        if not self.is_wide and any(least < -(2**31) or most >= 2**31 for least, most in spans):
            self.is_wide = True
            self._lower_all(steps)

    def _lower_all(self, steps: list[Operation]) -> None:
        self.graph = Recording()
        results: list[Any] = []
        for step in steps:
            results.append(self._lower(step, results))
        self.result: Term = results[-1].float()

    def _lower(self, step: Operation, results: list[Any]) -> Any:
        name, dtype, numbers, keywords = step
        graph = self.graph
        if name == "none":
            return None
        if name == "input":
            if not (place := numbers[0]):
                return graph.make("tile", detail=SCORES)
            return graph.make(_INDICES[place - 1], span=(0, max(self.sizes[place - 1] - 1, 0)))
        if name in ("number", "tensor"):
            return self._capture(numbers[0])
        arguments = [results[x] for x in numbers]
        if name == "index":
            return self._index(*arguments)
        if name == "cast":
            return self._cast(arguments[0], dtype)
        if name == "bitwise_not" and dtype == torch.bool:
            name = "logical_not"
        named = {keyword: results[x] for keyword, x in keywords.items()}
        if dtype.is_floating_point and name not in _CHOICES:
            arguments = [x and self._of_type(x, dtype) for x in arguments]
            named = {keyword: x and self._of_type(x, dtype) for keyword, x in named.items()}
        return self._of_type(FUNCTIONS[name](*arguments, **named), dtype)

    def _of_type(self, value: Term, dtype: torch.dtype) -> Term:
        """Half types are computed in float32, as in compiled FlexAttention. Integers wrap."""
        if dtype.is_floating_point:
            if not self.is_wide or dtype == torch.float64 or value.operation == "round_to_float32":
                return value.float()
            if value.known is not None:
                return self.graph.constant(torch.tensor(value.known, dtype=torch.float32).item())
            return value.apply("round_to_float32")  # the edges of buckets depend on it
        if dtype == torch.bool:
            return value.truth()
        if value.span is None:
            # PyTorch gives any integer for NaN and infinity, which functions then often discard.
            most = 2 ** (62 if self.is_wide else 30)
            too_large = (abs(value) > float(most)) & (abs(value) < math.inf)
            self.graph.fail_if(too_large, f"casts a float beyond {most:,} to an integer")
            value = self.graph.make("to_integer", value, span=(-most, most))
        limits = torch.iinfo(dtype)
        if limits.min <= value.span[0] and value.span[1] <= limits.max:
            return value
        return ((value - limits.min) & (limits.max - limits.min)) + limits.min

    def _cast(self, value: Term, dtype: torch.dtype) -> Term:
        value = self._of_type(value, dtype)
        if dtype.is_floating_point and dtype.itemsize < 4:
            return value.apply(f"round_to_{str(dtype).removeprefix('torch.')}")
        return value

    def _capture(self, place: int) -> Any:
        found = self.captured[place]
        if not isinstance(found, Tensor):
            return self.graph.constant(found)
        if not found.ndim and not self.learned[place]:
            return self.graph.constant(found.item())
        return self._index(_Entries(place, tuple(found.shape), self.graph.constant(0)))

    def _index(self, entries: _Entries, *indices: Term) -> Any:
        place, shape, offset = entries
        table = self.captured[place]
        for index in indices:
            length, shape = shape[0], shape[1:]
            meaning = f"indexes a tensor of shape {tuple(table.shape)} out of range"
            self.graph.fail_if((index < -length) | (index >= length), meaning)
            index = (index < 0).select(index + length, index).narrowed(0, length - 1)
            offset = offset + index * math.prod(shape)
        if shape:
            return _Entries(place, shape, offset)
        span = None
        if not table.is_floating_point():
            ends = table.aminmax() if table.numel() else (0, 0)
            span = int(ends[0]), int(ends[1])
        return self.graph.make("load", offset, span=span, detail=place)
