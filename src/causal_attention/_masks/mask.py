"""`Mask`, its makers, and what the rest of the package may ask of one."""

from typing import Any

import numpy as np

from .. import _arrays
from .._arrays import check_integer
from . import bounds, pytree, rules, tiles
from .bounds import Bounds
from .namespace import FAR, Namespace
from .pattern import (
    OPEN,
    OWN_ARRAYS,
    Pattern,
    check_agreement,
    check_lengths,
    checked,
    in_namespace,
    is_array,
    own_length,
    spelled,
)

_SAMPLE_TOKENS = 12  # a notebook draws this many where the mask has no length of its own


class Mask:
    """Which keys each query sees. Build one with `causal`, `bidirectional` or a `from_` method.

    A mask is immutable and copies the arrays it is given. Reuse it across layers: it remembers
    its bounds for the last lengths it met.

    `a & b` shows the pairs that both show, each as it would alone. ALiBi and dropout then take
    positions from the first mask that names an `offset`. Without one, as with the `from_` methods,
    query i stands at `i + keys - queries`.
    """

    __module__ = "causal_attention"  # pickles name it so, wherever its file moves
    __slots__ = ("__weakref__", "_has_arrays", "_memo", "_pattern")

    def __init__(self, pattern: Pattern) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(
                "build a Mask with causal(...), bidirectional(...) or a Mask.from_ method"
            )
        self._pattern = pattern
        self._has_arrays = not pattern.is_banded() or is_array(pattern.offset)
        self._memo: tuple[int, int, Bounds] | None = None

    @classmethod
    def from_bounds(cls, start: Any, stop: Any, expiry: Any = None) -> "Mask":
        """Query i sees key j when `start[i] <= j < stop[i]` and `i < expiry[j]`.

        Args:
            start, stop: an integer, (queries,) or (batch, queries), from 0 to the number of keys.
            expiry: the first query that no longer sees each key, (keys,) or (batch, keys). 0 marks
                padding.
        """
        for name, bound in (("start", start), ("stop", stop)):
            if bound is None:
                raise TypeError(f"{name} is None; expected an integer or an array of integers")
        return build_mask(Pattern(start=start, stop=stop, expiry=expiry))

    @classmethod
    def from_dense(cls, visible: Any) -> "Mask":
        """Any pattern, from booleans that broadcast to (batch, heads, queries, keys).

        True is visible, and no causality is added. Hidden tiles cost nothing. Three axes are
        (heads, queries, keys), and a call whose batch they could also mean refuses them.

        Pass `visible[None]` for heads, or `visible[:, None]` for batch rows.
        """
        if callable(visible):
            raise TypeError("visible is a function; expected booleans. Use Mask.from_function")
        visible = _arrays.as_compiled(visible)
        if not (is_unread := _arrays.is_operand(visible)):
            visible = _arrays.to_numpy(visible, "visible")
        if _arrays.type_name(visible) != "bool":
            raise TypeError(
                f"visible holds {_arrays.type_name(visible)}; expected booleans. "
                "Numbers to add to the scores are a bias"
            )
        if visible.ndim > 4:
            raise ValueError(
                f"visible has shape {tuple(visible.shape)}; expected one that broadcasts to "
                "(batch, heads, queries, keys)"
            )
        may_be_batch = visible.ndim == 3 and visible.shape[0] > 1
        visible = _arrays.with_four_axes(visible)
        _, heads, queries, keys = visible.shape
        if is_unread or min(queries, keys) == 1 or not visible.size:
            mask = build_mask(Pattern(ahead=OPEN, dense=visible))
        else:
            mask = _of_pairs(tiles.from_visible(visible, queries, keys), heads, keys)
        return Mask(mask._pattern._replace(head_count=-heads)) if may_be_batch else mask

    @classmethod
    def from_function(
        cls,
        rule: rules.Rule,
        queries: int,
        keys: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        like: Any = None,
    ) -> "Mask":
        """Any pattern, from FlexAttention's `mask_mod`, with no `queries x keys` array held.

        Args:
            rule: `rule(b, h, i, j)` says whether query i sees key j in batch row b and head h. It
                is called on integer arrays that broadcast, a piece at a time.
            batch, heads: how many the rule tells apart; needed if it reads `b` or `h`. With 1,
                the first row's or head's pattern serves them all.
            like: an array of the framework and device that the rule wants. By default, NumPy.

        A rule that uses tensors or JAX arrays is mapped over scalars, as in FlexAttention. NumPy
        has no such mapping, so there a reduction such as `max` needs its axis. A NumPy rule that
        does more than arithmetic on `i` and `j` is also run on each query alone, on each key alone
        and on a sample of single pairs, and is refused if any answer differs. That takes several
        times as long.

        Under a PyTorch tracer, or where a JAX rule captures a traced array, the rule is evaluated
        whole and the graph holds the dense booleans. A mask made outside the traced function stays
        compact.
        """
        batch = None if batch is None else check_integer(batch, "batch", 1)
        heads = None if heads is None else check_integer(heads, "heads", 1)
        queries, keys = check_integer(queries, "queries", 0), check_integer(keys, "keys", 0)
        return _of_pairs(rules.evaluate(rule, batch, heads, queries, keys, like), heads or 1, keys)

    def __and__(self, other: "Mask") -> "Mask":
        """`a & b` shows the pairs that both show, each as it would alone. Any two masks combine."""
        if not isinstance(other, Mask):
            raise TypeError(
                f"the other side of & is a {type(other).__name__}; expected a Mask. "
                "Mask.from_dense makes one of booleans, and Mask.from_function of a rule"
            )
        # The first part says where queries stand, and is the one that a cache narrows.
        parts = self._pattern.parts() + other._pattern.parts()
        ranks = [0 if part.offset is not None else 1 if part.start is None else 2 for part in parts]
        first = parts.pop(ranks.index(min(ranks)))
        pattern = first._replace(others=tuple(parts))
        check_agreement(pattern)
        return _registered(pattern)

    def to_dense(self, queries: int, keys: int) -> np.ndarray:
        """Booleans (batch or 1, queries, keys), True where the key is visible.

        A mask that was made for several heads gives (batch or 1, heads, queries, keys).
        """
        queries, keys = check_integer(queries, "queries", 0), check_integer(keys, "keys", 0)
        check_fit(self, None, queries, keys)
        visible = bounds.visible_within(
            lower(self, queries, keys), slice(0, queries), slice(0, keys)
        )
        heads = own_length(self._pattern, "heads")
        return visible.repeat(heads // visible.shape[1], 1) if heads else visible[:, 0]

    def __repr__(self) -> str:
        return spelled(self._pattern)

    def _repr_html_(self) -> str | None:
        from .drawing import mask_html

        queries, keys = (own_length(self._pattern, unit) for unit in ("queries", "keys"))
        keys = keys or queries or _SAMPLE_TOKENS
        return mask_html(repr(self), self.to_dense(queries or keys, keys))

    def __getstate__(self) -> dict[str, Any]:
        others = tuple(other._asdict() for other in self._pattern.others)
        return self._pattern._asdict() | {"others": others}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # the first release's
            pattern = state[1]["_pattern"]
        else:
            others = tuple(Pattern(**other) for other in state.get("others", ()))
            pattern = Pattern(**state | {"others": others})
        Mask.__init__(self, _registered(pattern)._pattern)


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

    `keep_first`, `chunk` and `prefix` count from the first valid key of the row or document.

    Args:
        offset: an integer or one per batch row. Defaults to `keys - queries`.
        window: only keys `p - window < j`; the query counts itself.
        keep_first: this many first keys stay visible past the window.
        chunk: only keys in the query's block of positions.
        prefix: every query also sees this many first keys. An integer or one per batch row.
        documents: an id per key, (keys,) or (batch, keys). Only the query's own run of equal ids.
        valid: a boolean per key, same shapes. False keys are padding.

    A key is visible when it is valid, and either lies in the prefix or passes every other rule.
    `keep_first` has no effect without a window. Three pairs are ambiguous and refused: `chunk` with
    `keep_first` or `prefix`, and `prefix` with `documents`. With `documents`, `offset` may not put
    a query past the last key.
    """
    pattern = Pattern(
        window=0 if window is None else min(check_integer(window, "window", 1), OPEN),
        keep_first=min(check_integer(keep_first, "keep_first", 0), FAR),
        chunk=0 if chunk is None else min(check_integer(chunk, "chunk", 1), FAR),
        offset=offset,
        prefix=prefix,
        documents=documents,
        valid=valid,
    )
    if chunk is not None and (pattern.keep_first or prefix is not None):
        raise ValueError(
            f"{'keep_first' if pattern.keep_first else 'prefix'} with chunk is undefined: the "
            "first keys could be the row's or each chunk's. Say which with Mask.from_bounds"
        )
    if prefix is not None and documents is not None:
        raise ValueError(
            "prefix with documents is undefined: it is one length for a row, and each document "
            "has its own. Give those with Mask.from_bounds"
        )
    return build_mask(pattern)


def bidirectional(
    *, offset: Any = None, window: Any = None, documents: Any = None, valid: Any = None
) -> Mask:
    """A mask in which query i, at position `p = i + offset`, sees later keys as well as earlier.

    Args:
        window: `w` keeps the keys `abs(p - j) < w`. `(left, right)` keeps
            `p - left <= j <= p + right`, and None leaves a side open.
        offset, documents, valid: as in `causal`.
    """
    if not isinstance(window, (tuple, list)):
        window = (None if window is None else check_integer(window, "window", 1) - 1,) * 2
    if len(window) != 2:
        raise ValueError(f"window is {window!r}; expected an integer or a pair (left, right)")
    left, right = (
        OPEN if side is None else min(check_integer(side, "a side of window", 0), OPEN)
        for side in window
    )
    behind = 0 if left == OPEN else left + 1
    return build_mask(Pattern(behind, ahead=right, offset=offset, documents=documents, valid=valid))


def build_mask(pattern: Pattern) -> Mask:
    return _registered(checked(pattern))


def _of_pairs(pattern: Pattern, heads: int, keys: int) -> Mask:
    """Bounds alone would fit calls of other sizes than the pattern's."""
    if pattern.dense is None:
        pattern = pattern._replace(key_count=keys, head_count=heads if heads > 1 else 0)
    return _registered(pattern)


def _registered(pattern: Pattern) -> Mask:
    if _arrays.imported.jax is not None and not _arrays.torch_is_watched():
        pytree.register(Mask)
    return Mask(pattern)


def check_is_mask(mask: Any) -> None:
    if isinstance(mask, Mask):
        return
    remedy = "Pass booleans through Mask.from_dense(), and numbers as bias"
    if mask is causal or mask is bidirectional:
        remedy = f"Call it: mask={mask.__name__}()"
    elif callable(mask):
        remedy = "Pass a function of (b, h, i, j) as Mask.from_function(rule, queries, keys)"
    elif hasattr(mask, "mask_mod"):
        remedy = "Here, pass a BlockMask as Mask.from_function(mask.mask_mod, queries, keys)"
    raise TypeError(
        f"mask is a {type(mask).__name__}; expected a Mask from causal(), bidirectional() or "
        f"Mask.from_bounds(). {remedy}"
    )


def check_fit(
    mask: Mask, batch: int | None, queries: int, keys: int, heads: int | None = None
) -> None:
    if mask._has_arrays:
        check_lengths(mask._pattern, batch, queries, keys, heads)


def lower(mask: Mask, queries: int, keys: int) -> Bounds:
    """The form that kernels know. The mask must fit, and its arrays must have values by now."""
    memo = mask._memo
    if memo is None or memo[0] != queries or memo[1] != keys:
        # A framework may have handed the arrays back in another type, or with other values.
        pattern = with_values(mask._pattern) if mask._has_arrays else mask._pattern
        memo = mask._memo = (queries, keys, bounds.lower(pattern, queries, keys))
    return memo[2]


def lower_traced(mask: Mask, queries: Any, keys: Any, graph: Namespace) -> tuple[Bounds, list[Any]]:
    """For a mask or lengths that may be traced: bounds, and any dense masks that narrow them.

    Bounds that depend on nothing traced are lowered now, in NumPy.
    """
    parts = mask._pattern.parts()
    is_sized = isinstance(queries, int) and isinstance(keys, int)
    has_traced = [_arrays.is_traced(x) for part in parts for x in part if x is not part.dense]
    if is_sized and not any(has_traced) and not any(_arrays.is_traced(x.dense) for x in parts):
        return lower(mask, queries, keys), []
    dense = [graph.asarray(part.dense) for part in parts if part.dense is not None]
    first, *rest = (part._replace(dense=None) for part in parts)
    if is_sized and not any(has_traced):
        return lower(Mask(first._replace(others=tuple(rest))), queries, keys), dense
    first, *rest = (in_namespace(part, graph) for part in (first, *rest))
    return bounds.lower(first._replace(others=tuple(rest)), queries, keys, graph), dense


def with_values(pattern: Pattern) -> Pattern:
    if pattern.others:
        pattern = pattern._replace(others=tuple(map(with_values, pattern.others)))
    arrays = {name: x for name in OWN_ARRAYS if is_array(x := getattr(pattern, name))}
    if all(
        type(x) is np.ndarray and x.ndim and (x.dtype in (np.int64, bool) or name == "bits")
        for name, x in arrays.items()
    ):
        return pattern
    if any(map(_arrays.is_traced, arrays.values())):
        raise TypeError("mask holds traced arrays; expected values, or q from their framework")
    on_host: dict[str, Any] = {name: _arrays.to_numpy(x, name) for name, x in arrays.items()}
    return checked(pattern._replace(**on_host))


PLAIN_CAUSAL = Mask(Pattern())
TOP_LEFT_CAUSAL = Mask(Pattern(offset=0))
EVERY_KEY = Mask(Pattern(ahead=OPEN, offset=0))
