"""Solves a mask rule for the key: one interval of keys per query, in linear time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import assert_in_graph, is_recording
from ._documents import own_run
from ._expressions import COMPARISONS, KEY, Expression, Rule, UnreadableError, record

FAR = 2**40  # beyond any position
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Span(NamedTuple):
    """The keys with `first <= key - query < end`. Each is an integer or (batch, queries)."""

    first: Any = -FAR
    end: Any = FAR
    exact: Any = True  # false for a query whose keys are no interval


class _Linear(NamedTuple):
    """`key` times the key, plus `query` times the query, plus `rest`."""

    key: int
    query: int
    rest: Any

    def plus(self, other: "_Linear", times: int = 1) -> "_Linear":
        return _Linear._make(x + y * times for x, y in zip(self, other, strict=True))


_EVERY_KEY, _NO_KEY, _ZERO = Span(), Span(0, 0), _Linear(0, 0, 0)


def solve(rule: Rule, locate_queries: Callable[[], Tensor], origins: Tensor | None = None) -> Span:
    """Raises `UnreadableError` unless every query's keys are certainly one interval.

    Args:
        locate_queries: gives their indices, (batch, queries). A band never asks.
        origins: the first token of each query's document, where chunks start again.
    """
    try:
        expression = record(rule)
    except UnreadableError:
        raise
    except Exception as error:  # any fault of its own comes again when it is given tensors
        raise UnreadableError("it needs real tensors") from error
    span = _Solver(locate_queries, origins).span(expression)
    if span.exact is not True and (is_recording() or not span.exact.all()):
        raise UnreadableError("a query's keys may not be neighbours")
    return span


def band_of(rule: Rule | None) -> Span | None:
    """Its span, if that is the same for every query."""

    def refuse() -> Tensor:
        raise UnreadableError("it is no band")

    with contextlib.suppress(UnreadableError):
        return solve(rule, refuse) if rule else None
    return None


class _Solver:
    def __init__(self, locate_queries: Callable[[], Tensor], origins: Tensor | None) -> None:
        self._locate_queries, self._origins = locate_queries, origins
        self._queries: Tensor | None = None

    @property
    def queries(self) -> Tensor:
        if self._queries is None:  # `torch.compile` cannot trace a `cached_property`
            self._queries = self._locate_queries()
        return self._queries

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.queries.shape[0], device=self.queries.device)[:, None]

    def span(self, x: Expression, holds: bool = True, ids: Tensor | None = None) -> Span:
        """Where `x` is `holds`. An enclosing condition keeps each query to its run of `ids`."""
        if not x.is_boolean:
            raise UnreadableError("it does not give booleans")
        if x.name == "invert":
            return self.span(x.operands[0], not holds, ids)
        if x.name == "and" and holds:
            return self._conjunction(_conditions(x), ids)
        if x.name in ("and", "or"):
            join = _intersection if x.name == "or" and not holds else _union
            return join(*(self.span(part, holds, ids) for part in x.operands))
        if x.name in COMPARISONS:
            left, right = x.operands
            return self._comparison(x.name if holds else _OPPOSITE[x.name], left, right, ids)
        if x.reads_key:
            raise UnreadableError("it picks keys from a table")
        return _all_or_none(self._value(x) == holds)

    def _conjunction(self, conditions: list[Expression], ids: Tensor | None) -> Span:
        spans, in_run = [], True
        for x in conditions:
            if x.name == "eq" and (table := self._compared_ids(x.operands, ids)) is not None:
                tables = [y for part in conditions for y in _key_tables(part)]
                # transformers numbers packed documents so, beside a table of their positions.
                is_count = any(y is not tables[0] for y in tables)
                ids, conditions = table, [y for y in conditions if y is not x]
                spans.append(self._same_id(table, is_count))
                in_run = in_run & spans[-1].exact
        for x in conditions:
            span = self.span(x, True, ids)
            spans.append(span._replace(exact=span.exact & in_run) if x.reads_key else span)
        return functools.reduce(_intersection, spans)

    def _comparison(self, name: str, left: Any, right: Any, ids: Tensor | None) -> Span:
        if right.reads_key and not left.reads_key:
            name, left, right = _MIRRORED[name], right, left
        if name == "eq" and (table := self._compared_ids((left, right), ids)) is not None:
            return self._same_id(table)
        if left.name == "abs" and name in ("lt", "le", "gt", "ge"):
            sides = (left.operands[0], -left.operands[0])
            join = _intersection if name in ("lt", "le") else _union
            return join(*(self._comparison(name, x, right, ids) for x in sides))

        # The two sides are equal where `0 <= difference < size`.
        if left.name == "floordiv" and left.reads_key:
            size, difference = self._from_chunk_start(left, right, ids)
        else:
            size, difference = 1, self._linear(left, ids).plus(self._linear(right, ids), -1)

        def below(limit: int) -> Span:
            return self._at_most_zero(difference.plus(_Linear(0, 0, 1 - limit)))

        def at_least(limit: int) -> Span:
            return self._at_most_zero(_Linear(0, 0, limit).plus(difference, -1))

        if name == "eq":
            return _intersection(at_least(0), below(size))
        if name == "ne":
            return _union(below(0), at_least(size))
        return (below if name in ("lt", "le") else at_least)(size if name in ("le", "gt") else 0)

    def _from_chunk_start(self, left: Any, right: Any, ids: Tensor | None) -> tuple[int, _Linear]:
        """For `index // size` against a chunk's number: the size, and the index in that chunk."""
        size = _integer(left.operands[1])
        if size is None or size <= 0 or right.reads_key:
            raise UnreadableError("it divides the key by more than a size")
        index = self._linear(left.operands[0], ids)
        if self._origins is not None and index[:2] == (1, 0) and right.name == "floordiv":
            number, own = self._value(right), self.queries + index.rest
            start = own - (self.queries - self._origins) % size + (number - own // size) * size
            start = start.where(self._origins > 0, number * size)
            return size, index.plus(_Linear(0, 0, start), -1)
        return size, index.plus(self._linear(right, ids), -size)

    def _at_most_zero(self, x: _Linear) -> Span:
        if not x.key and x.query < 0 and type(x.rest) is int and x.rest <= 0:
            return _EVERY_KEY  # no index is negative
        limit = -x.rest - (x.key + x.query) * self.queries if x.key + x.query else -x.rest
        if not x.key:
            return _all_or_none(limit >= 0)
        return Span(end=limit // x.key + 1) if x.key > 0 else Span(first=-(limit // -x.key))

    def _linear(self, x: Expression, ids: Tensor | None) -> _Linear:
        if x.name in ("key", "query"):
            return _Linear(int(x is KEY), int(x is not KEY), 0)
        if x.name in ("add", "sub"):
            left, right = (self._linear(part, ids) for part in x.operands)
            return left.plus(right, 1 if x.name == "add" else -1)
        if x.name == "neg":
            return _ZERO.plus(self._linear(x.operands[0], ids), -1)
        for term, factor in (x.operands, x.operands[::-1]) if x.name == "mul" else ():
            if (times := _integer(factor)) is not None:
                return _ZERO.plus(self._linear(term, ids), times)
        if not x.reads_key:
            return _Linear(0, 0, self._value(x))
        table = self._table(x, "key")
        if table is not None and ids is not None and table.shape == ids.shape:
            steps, is_edge = table.diff(), ids.diff() != 0
            for slope in (1, 0):
                if _is_true(((steps == slope) | is_edge).all(), expected=True):
                    return _Linear(slope, -slope, table.gather(1, self.queries))
        raise UnreadableError(f"it passes the key through {x.name}")

    def _value(self, x: Expression) -> Any:
        return x.operands[0] if x.name == "constant" else x.evaluate(self.rows, self.queries)

    def _table(self, x: Expression, index: str) -> Tensor | None:
        """As (batch, tokens), if `x` is `table[row, index]` or `table[index]`, nested or not."""
        if x.name != "lookup" or [y.name for y in x.operands[1:-1]] not in ([], ["row"]):
            return None
        table: Tensor = x.operands[0].to(self.queries.device).long()
        table = table[self.rows[:, 0]] if table.ndim == 2 else table.expand(self.rows.shape[0], -1)
        if x.operands[-1].name == index:
            return table
        inner = self._table(x.operands[-1], index)
        return None if inner is None else table[self.rows, inner]

    def _compared_ids(self, sides: tuple[Any, ...], outer: Tensor | None) -> Tensor | None:
        """The table, if one side is the key's entry in it and the other is the query's."""
        by_key, by_query = sides if sides[0].reads_key else sides[::-1]
        ids = self._table(by_key, "key")
        if ids is None or self._table(by_query, "query") is None or not _same_tables(*sides):
            return None
        is_nested = outer is not None and outer.shape == ids.shape
        return own_run(outer)[0] * FAR + ids if is_nested else ids  # type: ignore[arg-type]

    def _same_id(self, ids: Tensor, is_count: bool = False) -> Span:
        start, stop = (x.gather(1, self.queries) for x in own_run(ids))
        span = Span(start - self.queries, stop - self.queries)
        if _is_true((ids.diff() >= 0).all(), expected=is_count):
            return span
        ordered, own = ids.sort(1).values.contiguous(), ids.gather(1, self.queries).contiguous()
        count = torch.searchsorted(ordered, own, right=True) - torch.searchsorted(ordered, own)
        return span._replace(exact=count == stop - start)


def _is_true(condition: Tensor, expected: bool) -> bool:
    """A graph has no values yet, so it checks what was expected each time that it runs."""
    if not is_recording():
        return bool(condition)
    if expected:
        assert_in_graph(
            condition,
            "causal_attention expected this mask rule's tables to number packed documents and "
            "their positions. Pass the mask as a 4-D attention_mask",
        )
    return expected


def _conditions(x: Expression) -> list[Expression]:
    return [y for part in x.operands for y in _conditions(part)] if x.name == "and" else [x]


def _key_tables(x: Any) -> list[Tensor]:
    if type(x) is not Expression or not x.reads_key:
        return []
    return [x.operands[0]] if x.name == "lookup" else sum(map(_key_tables, x.operands), [])  # noqa: RUF017


def _same_tables(x: Expression, y: Expression) -> bool:
    if x.name != "lookup" or y.name != "lookup":
        return "lookup" not in (x.name, y.name)
    return x.operands[0] is y.operands[0] and _same_tables(x.operands[-1], y.operands[-1])


def _integer(x: Expression) -> int | None:
    return x.operands[0] if x.name == "constant" and type(x.operands[0]) is int else None


def _all_or_none(sees: Any) -> Span:
    if type(sees) is bool:
        return _EVERY_KEY if sees else _NO_KEY
    return Span(sees * -FAR, sees * FAR)


def _later(x: Any, y: Any) -> Any:
    if isinstance(x, Tensor):
        return x.clamp(min=y)
    return y.clamp(min=x) if isinstance(y, Tensor) else max(x, y)


def _intersection(a: Span, b: Span) -> Span:
    exact = a.exact & b.exact
    for x in (a, b) if exact is not True else ():
        exact = exact | (x.exact & (x.first >= x.end))
    return Span(_later(a.first, b.first), -_later(-a.end, -b.end), exact)


def _union(a: Span, b: Span) -> Span:
    if a is _NO_KEY or b is _NO_KEY:
        return b if a is _NO_KEY else a
    no_a, no_b = a.first >= a.end, b.first >= b.end
    exact = a.exact & b.exact & (no_a | no_b | ((a.first <= b.end) & (b.first <= a.end)))
    if exact is False:
        raise UnreadableError("a query's keys are not neighbours")
    # An empty side is moved out of the way, where it widens nothing.
    first = -_later(-a.first - no_a * 4 * FAR, -b.first - no_b * 4 * FAR)
    return Span(first, _later(a.end - no_a * 4 * FAR, b.end - no_b * 4 * FAR), exact)
