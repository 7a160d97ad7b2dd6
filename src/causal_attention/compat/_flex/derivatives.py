"""Differentiates a score function in reverse, into more operations of the same graph."""

import math
from collections.abc import Callable
from typing import Any

from .lowering import OUTCOME, SCORES, WEIGHTS, Lowered
from .values import Term


def _share(is_chosen: Term, is_tied: Term, grad: Term) -> Term:
    return is_tied.select(grad * 0.5, is_chosen.select(grad, 0.0))


def _over_radius_squared(part: Term, a: Term, b: Term) -> Term:
    """0 at the origin, which an angle between positions meets on the diagonal."""
    squared = a * a + b * b
    return squared.equals(0).select(0.0, part / squared)


# For each operand, its gradient from (the result's gradient, the result, the operands).
_RULES: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "select": (None, lambda g, y, c, *_: c.select(g, 0.0), lambda g, y, c, *_: c.select(0.0, g)),
    "add": (lambda g, *_: g, lambda g, *_: g),
    "subtract": (lambda g, *_: g, lambda g, *_: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "minimum": (
        lambda g, y, a, b: _share(a < b, a.equals(b), g),
        lambda g, y, a, b: _share(b < a, a.equals(b), g),
    ),
    "maximum": (
        lambda g, y, a, b: _share(a > b, a.equals(b), g),
        lambda g, y, a, b: _share(b > a, a.equals(b), g),
    ),
    "sqrt": (lambda g, y, a: g * 0.5 / y,),
    "exp": (lambda g, y, a: g * y,),
    "exp2": (lambda g, y, a: g * y * math.log(2),),
    "expm1": (lambda g, y, a: g * (y + 1.0),),
    "log": (lambda g, y, a: g / a,),
    "log2": (lambda g, y, a: g / (a * math.log(2)),),
    "log1p": (lambda g, y, a: g / (a + 1.0),),
    "tanh": (lambda g, y, a: g * (1.0 - y * y),),
    "sigmoid": (lambda g, y, a: g * y * (1.0 - y),),
    "sin": (lambda g, y, a: g * a.apply("cos"),),
    "cos": (lambda g, y, a: -g * a.apply("sin"),),
    "erf": (lambda g, y, a: g * (2 / math.sqrt(math.pi)) * (-a * a).apply("exp"),),
    "power": (
        lambda g, y, a, b: b.equals(0).select(0.0, g * b * a.apply("power", b - 1.0)),
        lambda g, y, a, b: (a.equals(0) & (b >= 0)).select(0.0, g * y * a.apply("log")),
    ),
    "atan2": (
        lambda g, y, a, b: _over_radius_squared(g * b, a, b),
        lambda g, y, a, b: _over_radius_squared(-g * a, a, b),
    ),
    "remainder": (lambda g, *_: g, lambda g, y, a, b: g * (y - a) / b),
    **{f"round_to_{name}": (lambda g, *_: g,) for name in ("float32", "float16", "bfloat16")},
}


def differentiate(lowered: Lowered) -> tuple[Term, list[Term]]:
    """The gradient of the score that it took, and an `add_to` for each read of a learned tensor."""
    graph = lowered.graph
    moving: list[Term] = []  # the floats that depend on something with a gradient
    grads: dict[Term, Any] = {}
    for value in graph.values.values():
        is_learned = value.operation == "load" and lowered.learned[value.detail]
        follows = value.operation in _RULES and any(x in grads for x in value.operands)
        if value.span is None and (value.operation == "tile" or is_learned or follows):
            moving.append(value)
            grads[value] = None

    grads[lowered.result] = graph.make("tile", detail=OUTCOME)
    additions = []
    for value in reversed(moving):
        if (grad := grads[value]) is None or value.operation == "tile":
            continue
        if value.operation == "load":
            # A hidden pair has no weight, but its slopes may be NaN.
            grad = graph.make("tile", detail=WEIGHTS).equals(0).select(0.0, grad)
            additions.append(graph.make("add_to", value.operands[0], grad, detail=value.detail))
            continue
        for operand, rule in zip(value.operands, _RULES[value.operation], strict=True):
            if rule and operand in grads:
                part = rule(grad, value, *value.operands)
                grads[operand] = part if grads[operand] is None else grads[operand] + part
    return grads[graph.make("tile", detail=SCORES)] or graph.constant(0.0), additions
