"""What every reader must find, Q, K and V or X and three projections, and their shapes."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..._shapes import check_arrays
from ...learn.exercise import Shape
from ...learn.words import quoted
from ..limits import MAX_NUMBERS
from ..messages import CommandError, report
from .settings import objection

DIRECT = ("Q", "K", "V")
PROJECTED = ("X", "Wq", "Wk", "Wv")


class Given(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    is_projected: bool = False


def to_inputs(matrices: Mapping[str, np.ndarray]) -> Given:
    check_shapes({name: matrix.shape for name, matrix in matrices.items()})
    is_projected = "X" in matrices
    with np.errstate(all="ignore"):
        q, k, v = (
            to_finite(matrices["X"] @ matrices[weights], f"(X {weights})")
            if is_projected
            else matrices[name]
            for name, weights in zip(DIRECT, PROJECTED[1:], strict=True)
        )
    return Given(q, k, v, is_projected)


def find_names(stored: Collection[str]) -> dict[str, str]:
    """For each matrix that is needed, its name in the file."""

    def spellings(name: str) -> list[str]:
        return [key for key in stored if key.lower().replace("w_", "w") == name.lower()]

    is_projected = not spellings("Q") and any(map(spellings, PROJECTED))
    names = {}
    for name in PROJECTED if is_projected else DIRECT:
        matches = spellings(name)
        if len(matches) > 1:
            first, second, *_ = sorted(matches, reverse=True)
            raise CommandError(f"holds both {first} and {second}; expected one of them")
        if not matches:
            expected = "x, wq, wk and wv" if is_projected else "q, k and v"
            raise CommandError(
                f"has no array named {name.lower()}; expected {expected}, found {listed(stored)}"
            )
        names[name] = matches[0]
    return names


def check_unused(stored: Mapping[str, object], names: Mapping[str, str]) -> None:
    """What else a file holds is passed over only if it does not change the formula."""
    unused = {name: value for name, value in stored.items() if name not in names.values()}
    members = list(unused.items())
    for name, value in members:
        if message := objection(name, value):
            raise CommandError(message)
        members += value.items() if isinstance(value, dict) else ()
    if unused:
        *others, last = map(str.lower, names)
        report("warning", f"only {', '.join(others)} and {last} are read; ignored {listed(unused)}")


def listed(names: Collection[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(quoted, list(names)[:shown])) + rest or "none"


def to_finite(array: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        array = array.astype(np.float64, copy=False)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        index = np.unravel_index(is_finite.argmin(), array.shape)
        where = ", ".join(map(str, index))
        raise CommandError(f"{name}[{where}] is {array[index]}; expected a finite number")
    return array


def check_shapes(shapes: Mapping[str, Shape]) -> None:
    """Needs no data, so that a file can be refused for what it declares."""
    for name, shape in shapes.items():
        if min(shape, default=1) < 1:
            raise CommandError(f"{name.lower()} has shape {shape}; expected at least one number")
    if "X" in shapes:
        check_count("X, Wq, Wk and Wv hold", *shapes.values())
        q, k, v = (_projected_shape(shapes["X"], shapes[name], name) for name in PROJECTED[1:])
    else:
        q, k, v = (shapes[name] for name in DIRECT)
    check_count("q, k and v hold", q, k, v)
    try:
        check_arrays(*(np.broadcast_to(0.0, shape) for shape in (q, k, v)))
    except ValueError as error:
        raise CommandError(str(error)) from None
    check_count("the output would hold", (*q[:-1], v[-1]))


def check_count(subject: str, *shapes: Shape) -> None:
    if (count := sum(map(math.prod, shapes))) > MAX_NUMBERS:
        raise CommandError(f"{subject} {count:,} numbers; expected at most {MAX_NUMBERS:,}")


def _projected_shape(x: Shape, weights: Shape, name: str) -> Shape:
    if len(x) != 2:
        raise CommandError(f"X has shape {x}; expected (tokens, features)")
    if len(weights) not in (2, 3) or weights[-2] != x[1]:
        is_transposed = len(weights) > 1 and weights[-1] == x[1]
        raise CommandError(
            f"{name} has shape {weights}; expected ({x[1]}, dim) or (heads, {x[1]}, dim), with a "
            "row per column of X" + " (transpose the weight of an nn.Linear)" * is_transposed
        )
    return (*weights[:-2], x[0], weights[-1])
