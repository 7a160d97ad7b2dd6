"""The functions of PyTorch that a score function may use, in the interpreter's operations.

Parameters have PyTorch's names. Operands come as floats if the result is one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from .values import Term

KEYWORDS = (
    "alpha", "beta", "condition", "end", "exponent", "input", "mask", "max", "min",
    "negative_slope", "other", "threshold", "value", "weight",
)  # fmt: skip


def _trunc(x: Term) -> Term:
    return x if x.span else (x < 0).select(-(-x).apply("floor"), x.apply("floor"))


def _round(x: Term) -> Term:
    """Ties go to even."""
    if x.span:
        return x
    below = x.apply("floor")
    rest, is_odd = x - below, (below * 0.5).apply("floor") * 2.0 < below
    return ((rest > 0.5) | (rest.equals(0.5) & is_odd)).select(below + 1.0, below)


def _sign(x: Term) -> Term:
    return (x > 0) - (x < 0)


def _trunc_divide(input: Term, other: Term) -> Term:
    if not input.span:
        return _trunc(input / other)
    return abs(input) // abs(other) * _sign(input) * _sign(other)


def _fmod(input: Term, other: Term) -> Term:
    if not input.span:
        return input.apply("remainder", other)
    return abs(input) % abs(other) * _sign(input)


def _remainder(input: Term, other: Term) -> Term:
    if input.span:
        return input % other
    rest = _fmod(input, other)
    return (rest.truth() & ((rest < 0) ^ (other < 0))).select(rest + other, rest)


def _floor_divide(input: Term, other: Term) -> Term:
    if input.span:
        return input // other
    return other.truth().select(_round((input - _remainder(input, other)) / other), input / other)


def _power(input: Term, exponent: Term) -> Term:
    known = exponent.known
    if known in range(17):
        found = input.graph.constant(1)
        for _ in range(int(known)):
            found = input * found
        return found
    if input.span and exponent.span:  # by squaring; a negative power of all but 1 and -1 is 0
        found, base = input.graph.constant(1), input
        for bit in range(max(map(abs, exponent.span)).bit_length()):
            found, base = (abs(exponent) >> bit & 1).select(found * base, found), base * base
        return ((exponent < 0) & (abs(input).equals(1) ^ 1)).select(0, found)
    if known in (0.5, -0.5, -1, -2):
        positive = input.apply("sqrt") if known % 1 else _power(input, input.graph.constant(-known))
        return positive if known > 0 else 1.0 / positive
    return exponent.apply("exp2") if input.known == 2 else input.apply("power", exponent)


def _clamp(input: Term, min: Any = None, max: Any = None) -> Term:
    for limit, is_past in ((min, operator.lt), (max, operator.gt)):
        if limit is not None and input.span and limit.span:
            input = input.maximum(limit) if is_past is operator.lt else input.minimum(limit)
        elif limit is not None:  # on a limit, the input keeps its whole gradient
            input = is_past(input, limit).select(limit, input)
    return input


def _softplus(input: Term, beta: Any = 1.0, threshold: Any = 20.0) -> Term:
    scaled: Term = input * beta
    is_linear: Term = scaled > threshold
    return is_linear.select(input, -_logsigmoid(-scaled) / beta)


def _logsigmoid(input: Term) -> Term:
    return input.minimum(0.0) - (-abs(input)).apply("exp").apply("log1p")


def _gelu_tanh(x: Term) -> Term:
    return 0.5 * x * (1.0 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh"))


def _primitive(name: str) -> Callable[..., Term]:
    return lambda input: input.apply(name)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{
        name: _primitive(name)
        for name in (
            "sqrt",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log1p",
            "tanh",
            "sigmoid",
            "sin",
            "cos",
            "erf",
        )
    },
    "add": lambda input, other, alpha=1: input + other * alpha,
    "sub": lambda input, other, alpha=1: input - other * alpha,
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input / other,
    "floor_divide": _floor_divide,
    "trunc_divide": _trunc_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "neg": operator.neg,
    "positive": lambda input: input,
    "detach": lambda input: input if input.span else input.graph.make("copy", input),
    "abs": abs,
    "sign": _sign,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1.0 / input,
    "rsqrt": lambda input: 1.0 / input.apply("sqrt"),
    "log10": lambda input: input.apply("log2") * math.log10(2),  # exact at the powers of ten
    "tan": lambda input: input.apply("sin") / input.apply("cos"),
    "atan": lambda input: input.apply("atan2", 1.0),
    "atan2": lambda input, other: input.apply("atan2", other),
    "sinh": lambda input: 0.5 * (input.apply("expm1") - (-input).apply("expm1")),
    "cosh": lambda input: 0.5 * (input.apply("exp") + (-input).apply("exp")),
    "floor": lambda input: input if input.span else input.apply("floor"),
    "ceil": lambda input: input if input.span else -(-input).apply("floor"),
    "trunc": _trunc,
    "round": _round,
    "minimum": lambda input, other: input.minimum(other),
    "maximum": lambda input, other: input.maximum(other),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "relu": lambda input: input.maximum(0) if input.span else (input <= 0).select(0, input),
    "leaky_relu": lambda input, negative_slope=0.01: (input > 0).select(
        input, input * negative_slope
    ),
    "softplus": _softplus,
    "logsigmoid": _logsigmoid,
    "silu": lambda input: input * input.apply("sigmoid"),
    "gelu": lambda input: 0.5 * input * (1.0 + (input * math.sqrt(0.5)).apply("erf")),
    "gelu_tanh": _gelu_tanh,
    "where": lambda condition, input, other: condition.truth().select(input, other),
    "masked_fill": lambda input, mask, value: mask.truth().select(value, input),
    "eq": lambda input, other: input.equals(other),
    "ne": lambda input, other: input.equals(other) ^ 1,
    "lt": lambda input, other: input < other,
    "le": lambda input, other: input <= other,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "isnan": lambda input: input.equals(input) ^ 1,
    "isinf": lambda input: abs(input.float()).equals(math.inf),
    "isfinite": lambda input: abs(input.float()) < math.inf,
    "logical_not": lambda input: input.equals(0),
    "logical_and": lambda input, other: input.truth() & other.truth(),
    "logical_or": lambda input, other: input.truth() | other.truth(),
    "logical_xor": lambda input, other: input.truth() ^ other.truth(),
    "bitwise_not": lambda input: -1 - input,
    "bitwise_and": lambda input, other: input & other,
    "bitwise_or": lambda input, other: input | other,
    "bitwise_xor": lambda input, other: input ^ other,
    "bitwise_left_shift": lambda input, other: input << other,
    "bitwise_right_shift": lambda input, other: input >> other,
}
