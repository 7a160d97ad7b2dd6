"""What a `Mask` was asked for, and the checks on it."""

import sys
from typing import Any, NamedTuple

import numpy as np

from .. import _arrays
from .._arrays import Array

FAR = 2**60  # beyond any index, yet a few of them add up within 64 bits
OPEN = 2 * FAR  # a side of a window that no offset can close


class Pattern(NamedTuple):
    """A size of 0 and an array of None mean "not given". Pickles go by position: add at the end."""

    window: int = 0
    keep_first: int = 0
    chunk: int = 0
    offset: Any = None  # an integer, () or (batch,)
    prefix: Any = None  # an integer, () or (batch,)
    documents: Any = None  # (keys,) or (batch, keys), as are valid and expiry
    valid: Any = None
    expiry: Any = None
    start: Any = None  # (), (queries,) or (batch, queries); with stop, replaces causality
    stop: Any = None
    positions: Any = None  # (batch, queries); replaces `i + offset`
    ahead: int = 0  # how many keys after its own a query sees
    query_edges: Any = None  # (sequences + 1,) running totals, through all the batch rows
    key_edges: Any = None
    aligned: int = 0  # whether the last query of each of those sequences stands on its last key

    def is_banded(self) -> bool:
        """Whether it is the same for every query, but for a shift."""
        return not self.chunk and all(getattr(self, x) is None for x in ARRAYS if x != "offset")


SIZES = ("window", "keep_first", "chunk", "ahead", "aligned")
ARRAYS = tuple(name for name in Pattern._fields if name not in SIZES)

_PER_ROW = ("offset", "prefix")
_PER_KEY = ("documents", "valid", "expiry")
_EDGES = ("query_edges", "key_edges")


def is_array(value: Any) -> bool:
    return value is not None and not _arrays.is_integer(value)


def checked(pattern: Pattern) -> Pattern:
    """With its arrays checked and copied. Traced ones are checked again once they have values."""
    pattern = Pattern(
        *[
            value if value is None or name in SIZES else _snapshot(value, name)
            for name, value in zip(Pattern._fields, pattern, strict=True)
        ]
    )
    batch_name, batch = "", 1
    for name, shape in _shapes(pattern):
        rows = _batch_rows(name, shape)
        if rows != 1:
            if batch != 1 and rows != batch:
                raise ValueError(f"{name} has {rows} batch rows; expected {batch} as {batch_name}")
            batch_name, batch = name, rows
    return pattern


def check_lengths(pattern: Pattern, batch: int | None, queries: int, keys: int) -> None:
    for name, shape in _shapes(pattern):
        if name not in _PER_ROW:
            unit, count = ("key", keys) if name in _PER_KEY else ("query", queries)
            if shape[-1] != count:
                raise ValueError(
                    f"mask: {name} has length {shape[-1]}; expected {count}, one per {unit}"
                )
        rows = _batch_rows(name, shape)
        if batch is not None and rows != 1 and rows != batch:
            raise ValueError(f"mask: {name} has {rows} batch rows; expected q's {batch}")


def own_lengths(pattern: Pattern) -> tuple[int | None, int | None]:
    """The numbers of queries and of keys, where its arrays fix them."""
    found = {
        name in _PER_KEY: shape[-1] for name, shape in _shapes(pattern) if name not in _PER_ROW
    }
    return found.get(False), found.get(True)


def spelled(pattern: Pattern) -> str:
    """As the call that would make it."""
    given = {
        name: _describe(name, value)
        for name, value in pattern._asdict().items()
        if (value if name in SIZES else value is not None)
    }
    maker = "causal" if pattern.start is None else "Mask.from_bounds"
    if given.pop("ahead", None):
        maker, left = "bidirectional", pattern.window - 1 if pattern.window else None
        sides = (left, None if pattern.ahead == OPEN else pattern.ahead)
        given = given if sides == (None, None) else {"window": "", **given} | {"window": str(sides)}
    return f"{maker}({', '.join(f'{name}={text}' for name, text in given.items())})"


def _snapshot(value: Any, name: str) -> Any:
    if name not in _PER_KEY + _EDGES and _arrays.is_integer(value):
        value = int(value) if isinstance(value, np.integer) else value
        _check_range(value, value, name)
        return value
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        value = sys.modules["torch"].as_tensor(value)
    if _arrays.is_operand(value):
        _check_form(value, name)
        return value.clone() if _arrays.framework_name(value) == "torch" else value

    array = _arrays.to_numpy(value, name)
    if not array.size:
        array = array.astype(np.int64)  # an empty list reads as floats
    _check_form(array, name)
    if name == "valid":
        if array.dtype != bool and ((array != 0) & (array != 1)).any():
            raise ValueError("valid holds integers other than 0 and 1; expected a boolean per key")
        return array.astype(bool)
    if name == "documents":
        # Numbering the runs keeps 64-bit ids apart in frameworks that hold 32 bits.
        return np.cumsum(array != np.roll(array, 1, axis=-1), axis=-1)
    if name == "expiry":
        array = np.minimum(array.astype(np.float64), np.iinfo(np.int32).max)  # that is "never"
    if array.size:
        _check_range(int(array.min()), int(array.max()), name)
    return array.astype(np.int64) if array.ndim else int(array)


def _check_form(array: Array, name: str) -> None:
    found = _arrays.type_name(array)
    if not (_arrays.holds_integers(array) or (found == "bool" and name in ("valid", "documents"))):
        expected = "booleans" if name == "valid" else "integers"
        raise TypeError(f"{name} holds {found}; expected {expected}")
    if name in _PER_ROW:
        fits, expected = array.ndim <= 1, "an integer or (batch,)"
    elif name in _EDGES:
        fits, expected = array.ndim == 1, "(sequences + 1,)"
    elif name in _PER_KEY:
        fits, expected = 1 <= array.ndim <= 2, "(keys,) or (batch, keys)"
    else:
        fits, expected = array.ndim <= 2, "an integer, (queries,) or (batch, queries)"
    if not fits:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")


def _check_range(least: int, most: int, name: str) -> None:
    if least < 0 and name not in ("offset", "positions"):
        raise ValueError(f"{name} holds {least}; expected at least 0")
    if least < -FAR or most > FAR:
        raise ValueError(f"{name} spans {least} to {most}; expected magnitudes up to 2**60")


def _shapes(pattern: Pattern) -> list[tuple[str, Any]]:
    fields: tuple[Any, ...] = pattern
    return [
        (name, value.shape)
        for name, value in zip(Pattern._fields, fields, strict=True)
        if is_array(value) and name not in _EDGES and value.ndim
    ]


def _batch_rows(name: str, shape: tuple[int, ...]) -> int:
    return shape[0] if name in _PER_ROW or len(shape) == 2 else 1


def _describe(name: str, value: Any) -> str:
    if not hasattr(value, "shape"):
        return str(value)
    shape = " x ".join(map(str, value.shape)) or "scalar"
    if not isinstance(value, np.ndarray):
        return f"<traced {shape}>"
    if name == "valid":
        return f"<{shape}, {value.size - value.sum()} padded>"
    if name == "documents" and value.size:
        return f"<{shape}, {np.sum(value[..., -1] - value[..., 0] + 1)} runs>"
    return str(value.tolist()) if value.size <= 8 else f"<{shape}, {value.min()}..{value.max()}>"
