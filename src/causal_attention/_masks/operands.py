"""A mask as a fixed set of named operands, for crossing a tracer.

Any number of patterns may be joined by `&`, and an operator's operands are fixed. So all but the
first travel end to end in two arrays: `other_bytes`, and `other_integers` for the rest. For each
field, that has the number of axes (-1 for None), their lengths, and then any integers.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._arrays import to_numpy
from .mask import Mask, with_values
from .pattern import BYTES, OWN_ARRAYS, SIZES, Pattern

ARRAYS = (*OWN_ARRAYS, "other_integers", "other_bytes")

# Flattens and joins integers and arrays, into int64 or else uint8.
Join = Callable[[list[Any], bool], Any]


def to_operands(mask: Mask, join: Join) -> dict[str, Any]:
    """Its `SIZES` and `ARRAYS` by name."""
    named: dict[str, Any] = dict(zip(Pattern._fields, mask._pattern, strict=True))
    integers: list[Any] = []
    in_bytes: list[Any] = []
    for other in named.pop("others"):
        for name, value in zip(Pattern._fields[:-1], other[:-1], strict=True):
            shape = getattr(value, "shape", ())
            integers += [-1] if value is None else [len(shape), *shape]
            if value is not None:
                (in_bytes if name in BYTES else integers).append(value)
    named["other_integers"] = join(integers, False) if integers else None
    named["other_bytes"] = join(in_bytes, True) if in_bytes else None
    return named


def from_operands(operands: Mapping[str, Any]) -> Mask:
    """From operands that now have values. Other entries are ignored."""
    pattern = Pattern(*[operands[name] for name in Pattern._fields[:-1]])
    if operands["other_integers"] is not None:
        pattern = pattern._replace(others=_read_others(operands))
    return Mask(with_values(pattern))


def _read_others(operands: Mapping[str, Any]) -> tuple[Pattern, ...]:
    left = {name: to_numpy(operands[name], "mask") for name in ARRAYS[-2:]}
    left["other_integers"] = np.array(left["other_integers"], order="C").view(np.int64).ravel()

    def take(count: int, source: str = "other_integers") -> np.ndarray:
        taken, left[source] = left[source][:count], left[source][count:]
        return taken

    def field(name: str) -> Any:
        if (axes := int(take(1)[0])) < 0:
            return None
        shape = take(axes).tolist()
        value = take(math.prod(shape), "other_bytes" if name in BYTES else "other_integers")
        if name in SIZES or not shape:
            return int(value[0])
        return value.reshape(shape).astype(bool if name in ("dense", "valid") else value.dtype)

    others = []
    while len(left["other_integers"]):
        others.append(Pattern(*map(field, Pattern._fields[:-1])))
    return tuple(others)
