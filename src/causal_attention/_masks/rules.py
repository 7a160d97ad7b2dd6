"""Evaluates `rule(b, h, i, j)` a piece at a time, on the arrays of any framework."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays import Array
from . import pairwise, tiles
from .pattern import OPEN, Pattern

Rule = Callable[[Any, Any, Any, Any], Any]

# Pairs in a piece. NumPy gains if its temporaries stay in cache; the others pay more for a call.
_PIECE = {"numpy": 2**18, "torch": 2**19, "jax": 2**21}


class _TracedError(Exception):
    """The rule has captured an array that has no values yet."""


class _Unread:
    """Stands for `b` or `h`, and fails in any rule that uses its value."""

    def __init__(self, index: Any) -> None:
        self._index = index

    # FlexAttention's `and_masks` and `or_masks` start from these.
    def new_ones(self, *args: Any, **kwargs: Any) -> Any:
        return self._index.new_ones(*args, **kwargs)

    def new_zeros(self, *args: Any, **kwargs: Any) -> Any:
        return self._index.new_zeros(*args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("the rule reads this index")

    __array__ = __bool__ = __eq__ = __ne__ = __hash__ = _refuse


def evaluate(
    rule: Rule, batch: int | None, heads: int | None, queries: int, keys: int, like: Any
) -> Pattern:
    """A `batch` or `heads` of None says that the rule does not read that index."""
    shape = (batch or 1, heads or 1, queries, keys)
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
    indices = _Indices(first_name, like)
    try:
        pattern = first(rule, shape, indices)
    except Exception as error:
        if name != "numpy" or "torch" not in sys.modules:
            raise
        indices = _Indices(second_name, like)
        try:
            pattern = second(rule, shape, indices)
        except Exception:
            raise error from None
    for axis, (count, index, keyword) in enumerate([(batch, "b", "batch"), (heads, "h", "heads")]):
        if count is None and indices.tells_apart(rule, axis):
            raise ValueError(
                f"rule reads {index}, but {keyword} is not given; expected {keyword}= as in q, "
                f"or {keyword}=1 if the pattern for {index} = 0 is meant for all"
            )
    return pattern


class _Indices:
    """Calls a rule on the index arrays of one framework."""

    def __init__(self, name: str, like: Any) -> None:
        self.name = name
        self.xp: Any = sys.modules["jax.numpy" if name == "jax" else name]
        self.kind = {} if name == "jax" else {"dtype": self.xp.int64}
        if name == "torch":
            self.kind["device"] = getattr(like, "device", "cpu")
        self.is_traced = _arrays.torch_is_watched()
        self.is_mapped = name != "numpy" and not (name == "torch" and self.is_traced)
        self.has_broadcast = False  # so a reduction in the rule may have mixed the pairs

    def tells_apart(self, rule: Rule, axis: int) -> bool:
        """Whether a rule that has run on index 0 may give another pattern for another b or h."""

        def run_with(replace: "Callable[[Any], Any]") -> None:  # in quotes for older compilers
            def probe(*indices: Any) -> Any:
                return rule(*(replace(x) if at == axis else x for at, x in enumerate(indices)))

            self.call(probe, 0, 0, slice(0, 1), slice(0, 1))

        try:
            run_with(_Unread)
            return False
        except Exception:  # Dynamo cannot follow `suppress`
            pass
        try:
            if str(self.kind.get("device", "cpu")) == "cpu":  # a GPU aborts on a bad index
                run_with(lambda _: 1)
        except Exception as error:
            return not isinstance(error, IndexError)  # its table has one row, which serves all
        return True

    def alone(self, rule: Rule, *pair: int) -> bool:
        """The rule's answer for one (b, h, i, j)."""
        b, h, i, j = (self.xp.asarray(x, **self.kind) for x in pair)
        try:
            return bool(rule(b, h, i, j))
        except Exception:  # it counts on the axes
            b, h, i, j = (self.xp.asarray(x, **self.kind) for x in pair)
            return bool(rule(b, h, i[None, None], j[None, None]))

    def call(self, rule: Rule, row: int, head: int, queries: slice, keys: slice) -> Array:
        """Booleans (queries, keys)."""

        # New for each try, as a rule may say `i += offset`. PyTorch 2.6 cannot trace `tuple[...]`.
        def indices() -> "tuple[Any, ...]":
            b, h = (self.xp.full((), x, **self.kind) for x in (row, head))
            i, j = (self.xp.arange(x.start, x.stop, **self.kind) for x in (queries, keys))
            return b, h, i, j

        b, h, i, j = indices()
        shape = (i.shape[0], j.shape[0])
        if self.is_mapped:
            # FlexAttention maps a rule over scalars, so one may say `table[i][j]`, or reduce.
            with contextlib.suppress(Exception):
                return self._checked(self._mapped(rule, *indices()), shape)
            self.is_mapped = False
        if self.name == "torch" and self.is_traced:
            found = self._traced(rule, b, h, i, j)
            return self._checked(self._mapped(rule, *indices()) if found is None else found, shape)
        found = rule(b, h, i[:, None], j[None])
        if self.name == "numpy" and (name := _arrays.framework_name(found)) != "numpy":
            with contextlib.suppress(Exception):  # it has captured arrays that can be mapped
                convert = sys.modules["jax.numpy" if name == "jax" else name].asarray
                return self._checked(self._mapped(rule, *map(convert, indices())), shape)
        self.has_broadcast = True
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
        return None

    @staticmethod
    def _mapped(rule: Rule, *indices: Any) -> Any:
        name = _arrays.framework_name(indices[0])
        vmap = sys.modules[name].vmap
        mapped = vmap(vmap(rule, (None, None, None, 0)), (None, None, 0, None))
        if name == "jax":
            return mapped(*indices)
        from .._torch_internals import mapped_indexing

        with mapped_indexing():
            return mapped(*indices)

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


class TileRule:
    """A rule of FlexAttention's, mapped over some tiles as PyTorch maps it over all pairs."""

    def __init__(self, rule: Rule, broadcasts: bool) -> None:
        self._rule, self._broadcasts = rule, broadcasts
        self._indices = _Indices("torch", None)
        self._indices.is_mapped = not broadcasts

    def reads(self, axis: int) -> bool:
        """Whether it may read b, or h."""
        return self._indices.tells_apart(self._rule, axis)

    def __call__(self, *indices: np.ndarray) -> np.ndarray:
        """From each tile's b, h, queries and keys, booleans (tiles, queries, keys)."""
        torch = self._indices.xp
        b, h, i, j = (torch.tensor(x, device="cpu") for x in indices)
        if self._broadcasts:
            found = self._rule(b[:, None, None], h[:, None, None], i[:, :, None], j[:, None])
        else:
            found = torch.vmap(functools.partial(_Indices._mapped, self._rule))(b, h, i, j)
            found = found.reshape(found.shape[:3])
        if found.dtype != torch.bool:
            raise TypeError(f"mask_mod returned {found.dtype}; expected booleans")
        return _arrays.to_numpy(found.expand(*i.shape, j.shape[1]), "mask_mod's result")


def _by_pieces(rule: Rule, shape: tuple[int, int, int, int], indices: _Indices) -> Pattern:
    batch, heads, queries, keys = shape
    most = _PIECE[indices.name]
    width = min(keys, most // tiles.TILE)
    height = most // width // tiles.TILE * tiles.TILE

    def span(b: int, h: int, rows: slice, columns: slice) -> np.ndarray:
        piece = indices.call(rule, b, h, rows, columns)
        if _arrays.is_traced(piece):
            raise _TracedError
        return _arrays.to_numpy(piece, "the rule's result")

    def bands() -> Iterator[tiles.Band]:
        may_mix = indices.name != "numpy" or not pairwise.is_arithmetic(rule, batch, heads)
        answers = pairwise.Answers(shape, span, functools.partial(indices.alone, rule))
        for top in range(0, queries, height):
            rows = slice(top, min(top + height, queries))
            band = np.empty((batch, heads, rows.stop - top, keys), bool)
            for b, h, left in itertools.product(range(batch), range(heads), range(0, keys, width)):
                columns = slice(left, min(left + width, keys))
                piece = span(b, h, rows, columns)
                band[b, h, :, columns] = piece
                if may_mix and indices.has_broadcast:
                    answers.add(b, h, rows, columns, piece)
            yield tiles.lower_band(band)
        if may_mix and indices.has_broadcast:
            answers.check()

    # Under `jit`, even arithmetic on known indices would otherwise be traced.
    jax = None if indices.name == "torch" else _arrays.imported.jax
    try:
        with jax.ensure_compile_time_eval() if jax else contextlib.nullcontext():
            return tiles.from_bands(bands())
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
    has_jax = any(_arrays.framework_name(piece) == "jax" for piece in pieces)
    xp = _arrays.imported.jax.numpy if has_jax else indices.xp
    return Pattern(ahead=OPEN, dense=xp.stack(pieces).reshape(shape))
