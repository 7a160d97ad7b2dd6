"""Evaluates `rule(b, h, i, j)` a piece at a time, on the arrays of any framework."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays import Array
from . import tiles
from .pattern import OPEN, Pattern

Rule = Callable[[Any, Any, Any, Any], Any]

# Pairs in a piece. NumPy gains if its temporaries stay in cache; the others pay more for a call.
_PIECE = {"numpy": 2**18, "torch": 2**19, "jax": 2**21}


class _TracedError(Exception):
    """The rule has captured an array that has no values yet."""


def evaluate(rule: Rule, shape: tuple[int, int, int, int], like: Any) -> Pattern:
    """`shape` is (batch, heads, queries, keys)."""
    if not callable(rule):
        raise TypeError(f"rule is a {type(rule).__name__}; expected a function of (b, h, i, j)")
    name = _arrays.framework_name(like)
    if name == "numpy" and like is not None:
        _arrays.to_numpy(like, "like")  # refuses what only stands for an array
    if 0 in shape:
        return Pattern(ahead=OPEN, dense=np.zeros(shape, bool))
    if _arrays.torch_is_watched():  # any tensor that the rule has captured may be an input
        ways = [(_whole, "torch"), (_by_pieces, name)]
    else:
        # A rule written for FlexAttention may call PyTorch's functions on its indices.
        ways = [(_by_pieces, name), (_by_pieces, "torch")]
    (first, first_name), (second, second_name) = ways
    try:
        return first(rule, shape, _Indices(first_name, like))
    except Exception as error:
        if name != "numpy" or "torch" not in sys.modules:
            raise
        with contextlib.suppress(Exception):
            return second(rule, shape, _Indices(second_name, like))
        raise error


class _Indices:
    """Calls a rule on the index arrays of one framework."""

    def __init__(self, name: str, like: Any) -> None:
        self.name = name
        self.xp: Any = sys.modules["jax.numpy" if name == "jax" else name]
        self.kind = {} if name == "jax" else {"dtype": self.xp.int64}
        if name == "torch":
            self.kind["device"] = getattr(like, "device", "cpu")
        self.is_traced = _arrays.torch_is_watched()
        self.is_mapped = name == "torch" and not self.is_traced

    def call(self, rule: Rule, row: int, head: int, queries: slice, keys: slice) -> Array:
        """Booleans (queries, keys)."""
        b, h = (self.xp.full((), x, **self.kind) for x in (row, head))
        i, j = (self.xp.arange(x.start, x.stop, **self.kind) for x in (queries, keys))
        shape = (i.shape[0], j.shape[0])
        if self.is_mapped:
            # FlexAttention maps a rule over scalars, so one may say `table[i][j]`, or reduce.
            with contextlib.suppress(Exception):
                return self._checked(self._mapped(rule, b, h, i, j), shape)
            self.is_mapped = False
        if self.name == "torch" and self.is_traced:
            return self._traced(rule, b, h, i, j)
        found = rule(b, h, i[:, None], j[None])
        if self.name == "numpy" and _arrays.framework_name(found) == "torch":
            with contextlib.suppress(Exception):  # it has captured tensors, and may have reduced
                found = self._mapped(rule, *map(sys.modules["torch"].as_tensor, (b, h, i, j)))
        return self._checked(found, shape)

    def _traced(self, rule: Rule, b: Any, h: Any, i: Any, j: Any) -> Array:
        """`vmap` leaves broken graphs in some tracers, so they broadcast a rule if they can."""
        from .._torch_internals import Reductions

        shape = (i.shape[0], j.shape[0])
        reductions = Reductions()
        try:
            with reductions:
                found = rule(b, h, i[:, None], j[None])
            if not reductions.seen:
                return self._checked(found, shape)
        except (ValueError, RuntimeError, IndexError):  # Dynamo cannot follow `suppress`
            pass
        return self._checked(self._mapped(rule, b, h, i, j), shape)

    @staticmethod
    def _mapped(rule: Rule, *indices: Any) -> Any:
        from .._torch_internals import mapped_indexing

        vmap = sys.modules["torch"].vmap
        with mapped_indexing():
            return vmap(vmap(rule, (None, None, None, 0)), (None, None, 0, None))(*indices)

    def _checked(self, found: Any, shape: tuple[int, int]) -> Array:
        found = np.bool_(found) if isinstance(found, bool) else found
        kind = _arrays.type_name(found) if hasattr(found, "dtype") else type(found).__name__
        if kind != "bool":
            given = f" of shape {tuple(found.shape)}" if hasattr(found, "shape") else ""
            raise TypeError(f"rule returned {kind}{given}; expected booleans of shape {shape}")
        lengths = zip(reversed(found.shape), (*reversed(shape), 1, 1))  # noqa: B905 (older compilers)
        if found.ndim > 4 or any(length not in (1, wanted) for length, wanted in lengths):
            raise ValueError(
                f"rule returned shape {tuple(found.shape)} for {shape[0]} queries and "
                f"{shape[1]} keys; expected one that broadcasts to {shape}"
            )
        xp = {"torch": "torch", "jax": "jax.numpy", "numpy": "numpy"}[_arrays.framework_name(found)]
        return sys.modules[xp].broadcast_to(found.reshape(found.shape[-2:]), shape)


def _by_pieces(rule: Rule, shape: tuple[int, int, int, int], indices: _Indices) -> Pattern:
    batch, heads, queries, keys = shape
    most = _PIECE[indices.name]
    width = min(-(-keys // 8) * 8, most // tiles.TILE)
    height = most // width // tiles.TILE * tiles.TILE

    def bands() -> Iterator[np.ndarray]:
        for top in range(0, queries, height):
            rows = slice(top, min(top + height, queries))
            band = np.empty((batch, heads, rows.stop - top, -(-keys // 8)), np.uint8)
            for b, h, left in itertools.product(range(batch), range(heads), range(0, keys, width)):
                piece = indices.call(rule, b, h, rows, slice(left, min(left + width, keys)))
                if _arrays.is_traced(piece):
                    raise _TracedError
                piece = _arrays.to_numpy(piece, "the rule's result")
                band[b, h, :, left // 8 : (left + width) // 8] = tiles.pack(piece)
            yield band

    # Under `jit`, even arithmetic on known indices would otherwise be traced.
    at_once = sys.modules["jax"].ensure_compile_time_eval if indices.name == "jax" else None
    try:
        with (at_once or contextlib.nullcontext)():
            return tiles.from_bands(bands(), keys)
    except _TracedError:
        return _whole(rule, shape, indices)


def _whole(rule: Rule, shape: tuple[int, int, int, int], indices: _Indices) -> Pattern:
    """A graph cannot hold a loop over values that it does not have, so it gets the dense mask."""
    batch, heads, queries, keys = shape
    pieces = [
        indices.call(rule, b, h, slice(0, queries), slice(0, keys))
        for b in range(batch)
        for h in range(heads)
    ]
    if indices.name == "torch":
        pieces = [indices.xp.as_tensor(piece) for piece in pieces]
    return Pattern(ahead=OPEN, dense=indices.xp.stack(pieces).reshape(shape))
