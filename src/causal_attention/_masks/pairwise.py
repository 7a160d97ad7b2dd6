"""Checks that a rule which was broadcast says what it would say pair by pair.

NumPy cannot map a rule over scalars, and a reduction such as `table[i].max()` mixes the pairs.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Span = Callable[[int, int, slice, slice], np.ndarray]  # the rule on (b, h, queries, keys)
Pair = Callable[[int, int, int, int], bool]

_ALL_CHECKED = 2**12  # pairs; a call on one takes some microseconds


class _Elementwise(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for `i` and `j`, and allows only steps that cannot mix pairs."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **_: Any) -> Any:
        others = (x for x in inputs if x is not self)
        if method != "__call__" or ufunc.signature or any(map(np.ndim, others)):
            return NotImplemented
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("the rule needs values")

    __array__ = __bool__ = _refuse


def is_arithmetic(rule: Callable[..., Any], batch: int, heads: int) -> bool:
    """Whether the rule only computes with `i` and `j`, and so needs no check."""
    index = _Elementwise()
    try:
        return all(
            rule(np.array(b), np.array(h), index, index) is index
            for b, h in np.ndindex(batch, heads)
        )
    except Exception:
        return False


class Answers:
    """What the rule gave on pieces: a checksum for each query and key, and some single pairs."""

    def __init__(self, shape: tuple[int, int, int, int], span: Span, pair: Pair) -> None:
        self._shape, self._span, self._pair = shape, span, pair
        self._weights = np.random.default_rng(0).integers(1, 2**32, max(shape[2:]), np.uint32)
        self._by_query, self._by_key = (np.zeros((*shape[:2], x), np.uint32) for x in shape[2:])

    def add(self, b: int, h: int, queries: slice, keys: slice, piece: np.ndarray) -> None:
        self._by_query[b, h, queries] += self._checksums(piece, keys)
        self._by_key[b, h, keys] += self._checksums(piece.T, queries)
        # A reduction over both indices can give every query and key the same wrong answer.
        for i, j in self._sample(queries, keys):
            if self._pair(b, h, i, j) != piece[i - queries.start, j - keys.start]:
                raise _mixes(f"query {i} and key {j}")

    def check(self) -> None:
        """Runs the rule on each query alone, and on each key alone."""
        queries, keys = (slice(0, x) for x in self._shape[2:])
        for b, h, i in np.ndindex(self._by_query.shape):
            alone = self._span(b, h, slice(i, i + 1), keys)
            if self._checksums(alone, keys)[0] != self._by_query[b, h, i]:
                raise _mixes(f"query {i}")
        for b, h, j in np.ndindex(self._by_key.shape):
            alone = self._span(b, h, queries, slice(j, j + 1))
            if self._checksums(alone.T, queries)[0] != self._by_key[b, h, j]:
                raise _mixes(f"key {j}")

    def _checksums(self, rows: np.ndarray, columns: slice) -> Any:
        return np.einsum("ij,j->i", rows.astype(np.uint32), self._weights[columns])

    def _sample(self, rows: slice, columns: slice) -> list[tuple[int, int]]:
        """Every pair of a small mask. In a large one, each query with its own key and one other."""
        queries, keys = self._shape[2:]
        query, key = range(rows.start, rows.stop), range(columns.start, columns.stop)
        if queries * keys <= _ALL_CHECKED:
            return list(itertools.product(query, key))
        others = self._weights[rows].tolist()
        pairs = [*((i, i - queries) for i in query), *zip(query, others, strict=True)]
        return [(i, j % keys) for i, j in pairs if j % keys in key]


def _mixes(what: str) -> ValueError:
    return ValueError(
        f"rule gives one answer for {what} alone, and another among other pairs; expected it to "
        "work pair by pair on arrays. Give a reduction its axis, as in table[i].max(axis=-1), and "
        "write table[i, j] for table[i][j]"
    )
