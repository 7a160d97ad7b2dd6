"""`Mask` and `causal`: which keys a query may see, checked and held in linear size."""

import functools
import sys
from typing import Any

import numpy as np

from . import _arrays, _bounds
from ._arrays import Array, check_integer
from ._bounds import FAR, SIZES, Bounds, Pattern

_PER_ROW = ("offset", "prefix")
_PER_KEY = ("documents", "valid", "expiry")
_PER_QUERY = ("start", "stop", "positions")


class Mask:
    """Which keys each query sees. Build one with `causal` or `Mask.from_bounds`.

    A mask is immutable and copies the arrays it is given. Reuse it across layers: it remembers
    its bounds for the last lengths it met.
    """

    __slots__ = ("__weakref__", "_memo", "_pattern")

    def __init__(self, pattern: Pattern) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError("build a Mask with causal(...) or Mask.from_bounds(...)")
        self._pattern = pattern
        self._memo: tuple[int, int, Bounds] | None = None

    @classmethod
    def from_bounds(cls, start: Any, stop: Any, expiry: Any = None) -> "Mask":
        """Query i sees key j when `start[i] <= j < stop[i]` and `i < expiry[j]`.

        Args:
            start, stop: an integer, (queries,) or (batch, queries), from 0 to the number of keys.
                `from_bounds(0, keys)` is full or cross attention.
            expiry: (keys,) or (batch, keys); 0 marks padding.
        """
        for name, bound in (("start", start), ("stop", stop)):
            if bound is None:
                raise TypeError(f"{name} is None; expected an integer or an array of integers")
        return build_mask(Pattern(start=start, stop=stop, expiry=expiry))

    def to_dense(self, queries: int, keys: int) -> np.ndarray:
        """Booleans (batch or 1, queries, keys), True where the key is visible."""
        queries, keys = check_integer(queries, "queries", 0), check_integer(keys, "keys", 0)
        if self._is_traced():
            raise TypeError("to_dense needs values, but this mask holds traced arrays")
        self._check_fit(None, queries, keys)
        return _bounds.to_dense(self._lower(queries, keys), queries, keys)

    def __repr__(self) -> str:
        given = [
            f"{name}={_describe(name, value)}"
            for index, (name, value) in enumerate(zip(Pattern._fields, self._pattern, strict=True))
            if (value if index < SIZES else value is not None)
        ]
        maker = "causal" if self._pattern.start is None else "Mask.from_bounds"
        return f"{maker}({', '.join(given)})"

    def _lower(self, queries: int, keys: int) -> Bounds:
        memo = self._memo
        if memo is None or memo[0] != queries or memo[1] != keys:
            memo = self._memo = (queries, keys, _bounds.lower(self._pattern, queries, keys))
        return memo[2]

    def _is_traced(self) -> bool:
        return any(_arrays.framework_name(x) != "numpy" for x in self._pattern[SIZES:])

    def _check_fit(self, batch: int | None, queries: int, keys: int) -> None:
        for name, shape in _shapes(self._pattern):
            if name not in _PER_ROW:
                unit, count = ("key", keys) if name in _PER_KEY else ("query", queries)
                if shape[-1] != count:
                    raise ValueError(
                        f"mask: {name} has length {shape[-1]}; expected {count}, one per {unit}"
                    )
            rows = _batch_rows(name, shape)
            if batch is not None and rows != 1 and rows != batch:
                raise ValueError(f"mask: {name} has {rows} batch rows; expected q's {batch}")


def causal(
    *,
    offset: Any = None,
    window: int | None = None,
    keep_first: int = 0,
    chunk: int | None = None,
    prefix: Any = None,
    documents: Any = None,
    valid: Any = None,
) -> Mask:
    """A causal mask: query i stands at position `p = i + offset` and sees keys `j <= p`.

    Args:
        offset: an integer or one per batch row. Defaults to `keys - queries`.
        window: only keys `p - window < j`; the query counts itself.
        keep_first: this many first keys stay visible past the window.
        chunk: only keys in the query's block of positions, counted from the first valid key.
        prefix: every query also sees this many first keys. An integer or one per batch row.
        documents: an id per key, (keys,) or (batch, keys). Only the query's own run of equal ids.
        valid: a boolean per key, same shapes. False keys are padding.
    """
    pattern = Pattern(
        window=0 if window is None else min(check_integer(window, "window", 1), 2 * FAR),
        keep_first=min(check_integer(keep_first, "keep_first", 0), FAR),
        chunk=0 if chunk is None else min(check_integer(chunk, "chunk", 1), FAR),
        offset=offset,
        prefix=prefix,
        documents=documents,
        valid=valid,
    )
    if pattern.keep_first or prefix is not None:
        first = "keep_first" if pattern.keep_first else "prefix"
        if chunk is not None or documents is not None:
            parts = "chunk" if chunk is not None else "documents"
            raise ValueError(
                f"{first} with {parts} is undefined: the first keys could be the row's or each "
                "part's. Say which with Mask.from_bounds"
            )
    return build_mask(pattern)


def build_mask(pattern: Pattern) -> Mask:
    """Checks and copies the arrays. Traced ones are checked when they come back with values."""
    fields = Pattern._fields[SIZES:]
    arrays = [_snapshot(pattern[SIZES + index], name) for index, name in enumerate(fields)]
    pattern = Pattern(pattern.window, pattern.keep_first, pattern.chunk, *arrays)
    batch_name, batch = "", 1
    for name, shape in _shapes(pattern):
        rows = _batch_rows(name, shape)
        if rows != 1:
            if batch != 1 and rows != batch:
                raise ValueError(f"{name} has {rows} batch rows; expected {batch} as {batch_name}")
            batch_name, batch = name, rows
    if "jax" in sys.modules and not _arrays.torch_is_tracing():
        _register_with_jax()
    return Mask(pattern)


def _snapshot(value: Any, name: str) -> Any:
    if value is None:
        return None
    if name not in _PER_KEY and _arrays.is_integer(value):
        value = int(value) if isinstance(value, np.integer) else value
        _check_range(value, value, name)
        return value
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        value = sys.modules["torch"].as_tensor(value)
    if _arrays.is_traced(value):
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
        (Pattern._fields[index], value.shape)
        for index, value in enumerate(fields)
        if value is not None and not _arrays.is_integer(value) and value.ndim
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


@functools.cache
def _register_with_jax() -> None:
    """Lets a Mask be an argument of a jitted function, which may run before any call of ours."""
    sys.modules["jax"].tree_util.register_pytree_node(
        Mask,
        lambda mask: (mask._pattern[SIZES:], mask._pattern[:SIZES]),
        lambda sizes, arrays: Mask(Pattern(*sizes, *arrays)),
    )


PLAIN_CAUSAL = Mask(Pattern())
