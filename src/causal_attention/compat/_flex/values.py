"""A score function as a graph of the interpreter's operations (csrc/score_program.hpp).

An integer knows the range of its values. That tells whether 32 bits can hold it, and spares most
checks of an index.
"""

import operator
from collections.abc import Callable
from typing import Any

Range = tuple[int, int]

_ANY: Range = (-(2**63), 2**63 - 1)


class Recording:
    def __init__(self) -> None:
        self.values: dict[tuple[Any, ...], Term] = {}  # in order, each computed once
        self.failures: list[tuple[Term, str]] = []  # a condition, and what it means

    def make(
        self, operation: str, *operands: "Term", span: Range | None = None, detail: Any = None
    ) -> "Term":
        key = operation, *(x.number for x in operands), span, repr(detail)
        if key not in self.values:
            self.values[key] = Term(self, operation, operands, span, detail)
        return self.values[key]

    def constant(self, number: "float | Term") -> "Term":
        if isinstance(number, Term):
            return number
        if isinstance(number, float):
            return self.make("constant", detail=number)
        return self.make("constant", span=(int(number), int(number)), detail=int(number))

    def fail_if(self, condition: "Term", meaning: str) -> None:
        if condition.span != (0, 0):
            self.failures.append((condition, meaning))


class Term:
    """A float or, if it has a `span`, an integer. Its operators follow Python's."""

    def __init__(
        self, graph: Recording, operation: str, operands: tuple["Term", ...], span: Any, detail: Any
    ) -> None:
        self.graph, self.operation, self.operands = graph, operation, operands
        self.span, self.number = span, len(graph.values)
        self.detail = detail  # a constant's value, or the number of a table or of a tile
        self.varies_by_key: bool = operation in ("key", "tile") or any(
            x.varies_by_key for x in operands
        )

    @property
    def known(self) -> Any:
        return self.detail if self.operation == "constant" else None

    def apply(self, operation: str, *others: Any) -> "Term":
        """An operation on floats."""
        return self.graph.make(
            operation, self.float(), *(self.graph.constant(x).float() for x in others)
        )

    def float(self) -> "Term":
        if self.span is None:
            return self
        if self.known is not None:
            return self.graph.constant(self.known * 1.0)
        return self.graph.make("to_float", self)

    def truth(self) -> "Term":
        is_boolean = self.span is not None and 0 <= self.span[0] <= self.span[1] <= 1
        return self if is_boolean else self.equals(0) ^ 1

    def select(self, chosen: Any, other: Any) -> "Term":
        a, b = _alike(self.graph, chosen, other)
        if self.span in ((0, 0), (1, 1)):
            return a if self.span[0] else b
        span = a.span and (min(a.span[0], b.span[0]), max(a.span[1], b.span[1]))
        return self.graph.make("select", self, a, b, span=span)

    def narrowed(self, least: int, most: int) -> "Term":
        """Itself, where the caller knows a narrower range than the operations show."""
        span = max(least, self.span[0]), min(most, self.span[1])
        if span[0] > span[1] or self.known is not None:
            return self
        return self.graph.make(self.operation, *self.operands, span=span, detail=self.detail)

    def minimum(self, other: Any) -> "Term":
        return _binary("minimum", min, self, other)

    def maximum(self, other: Any) -> "Term":
        return _binary("maximum", max, self, other)

    def equals(self, other: Any) -> "Term":
        return _compare("equal", self, other)

    def __lt__(self, other: Any) -> "Term":
        return _compare("less", self, other)

    def __le__(self, other: Any) -> "Term":
        return _compare("less_equal", self, other)

    def __gt__(self, other: Any) -> "Term":
        return _compare("less", self.graph.constant(other), self)

    def __ge__(self, other: Any) -> "Term":
        return _compare("less_equal", self.graph.constant(other), self)

    def __add__(self, other: Any) -> "Term":
        return _binary("add", operator.add, self, other, neutral=0)

    def __sub__(self, other: Any) -> "Term":
        return _binary("subtract", operator.sub, self, other, neutral=0)

    def __rsub__(self, other: Any) -> "Term":
        return self.graph.constant(other) - self

    def __mul__(self, other: Any) -> "Term":
        return _binary("multiply", operator.mul, self, other, neutral=1)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Term":
        return self * -1.0 if self.span is None else 0 - self

    def __abs__(self) -> "Term":
        found = self.maximum(-self)
        return found if self.span is None else found.narrowed(0, _ANY[1])

    def __truediv__(self, other: Any) -> "Term":
        return self.apply("divide", other)

    def __rtruediv__(self, other: Any) -> "Term":
        return self.graph.constant(other) / self

    def __floordiv__(self, other: "Term") -> "Term":
        """Of integers, as are the operators below."""
        if other.known and other.known > 0 and other.known.bit_count() == 1:
            shift: int = other.known.bit_length() - 1
            return self >> shift
        self.graph.fail_if(other.equals(0), "divides an integer by zero")
        if other.span[0] > 0:
            return _binary("floor_divide", operator.floordiv, self, other)
        size = max(map(abs, self.span))
        return self.graph.make("floor_divide_", self, other, span=(-size, size))

    def __mod__(self, other: "Term") -> "Term":
        found = self - self // other * other
        return found.narrowed(min(other.span[0] + 1, 0), max(other.span[1] - 1, 0))

    def __and__(self, other: Any) -> "Term":
        return _bitwise("and_", self, other)

    def __or__(self, other: Any) -> "Term":
        return _bitwise("or_", self, other)

    def __xor__(self, other: Any) -> "Term":
        return _bitwise("xor_", self, other)

    def __lshift__(self, other: Any) -> "Term":
        return _binary("shift_left", lambda a, b: 0 if b < 0 else a << min(b, 64), self, other)

    def __rshift__(self, other: Any) -> "Term":
        return _binary("shift_right", lambda a, b: a >> (63 if b < 0 else b), self, other)


def _alike(graph: Recording, first: Any, second: Any) -> tuple[Term, Term]:
    a, b = graph.constant(first), graph.constant(second)
    return (a, b) if a.span and b.span else (a.float(), b.float())


def _binary(
    operation: str, function: Callable[..., Any], first: Term, second: Any, neutral: Any = None
) -> Term:
    """On integers, `function` must have its extremes at the ends of their ranges, or at b = 0."""
    a, b = _alike(first.graph, first, second)
    if neutral is not None and b.known == neutral:
        return a
    if a.span is None:
        return a.graph.make(operation, a, b)
    zero = (0,) if b.span[0] < 0 < b.span[1] else ()
    ends = [function(x, y) for x in a.span for y in (*b.span, *zero)]
    span = min(ends), max(ends)
    if span[0] < _ANY[0] or span[1] > _ANY[1]:  # it may wrap
        span = _ANY
    elif span[0] == span[1]:
        return a.graph.constant(span[0])
    return a.graph.make(f"{operation}_", a, b, span=span)


def _compare(operation: str, first: Term, second: Any) -> Term:
    a, b = _alike(first.graph, first, second)
    if a.span is None:
        return a.graph.make(operation, a, b, span=(0, 1))
    if a.span[1] < b.span[0] or (a.span[1] == b.span[0] and operation == "less_equal"):
        return a.graph.constant(operation != "equal")
    if a.span[0] > b.span[1] or (a.span[0] == b.span[1] and operation == "less"):
        return a.graph.constant(0)
    return a.graph.make(f"{operation}_", a, b, span=(0, 1))


def _bitwise(operation: str, a: Term, second: Any) -> Term:
    b = a.graph.constant(second)
    if a.known is not None and b.known is not None:
        return a.graph.constant(getattr(operator, f"__{operation}_")(a.known, b.known))
    if operation != "and_" and 0 in (a.known, b.known):
        return b if a.known == 0 else a
    size = 1 << max((~x if x < 0 else x).bit_length() for x in (*a.span, *b.span))
    span = -size if min(a.span[0], b.span[0]) < 0 else 0, size - 1
    if operation == "and_" and (limits := [x.span[1] for x in (a, b) if x.span[0] >= 0]):
        span = 0, min(limits)
    return a.graph.make(operation, a, b, span=span)
