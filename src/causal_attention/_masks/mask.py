"""`Mask`, its makers, and what the rest of the package may ask of one."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays import check_integer
from . import bounds
from .bounds import Bounds
from .pattern import (
    ARRAYS,
    FAR,
    OPEN,
    SIZES,
    Pattern,
    check_lengths,
    checked,
    is_array,
    own_lengths,
    spelled,
)

_SAMPLE_TOKENS = 12  # a notebook draws this many where the mask has no length of its own


class Mask:
    """Which keys each query sees. Build one with `causal`, `bidirectional` or `Mask.from_bounds`.

    A mask is immutable and copies the arrays it is given. Reuse it across layers: it remembers
    its bounds for the last lengths it met.
    """

    __module__ = "causal_attention"  # pickles name it so, wherever its file moves
    __slots__ = ("__weakref__", "_has_arrays", "_memo", "_pattern")

    def __init__(self, pattern: Pattern) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(
                "build a Mask with causal(...), bidirectional(...) or Mask.from_bounds(...)"
            )
        self._pattern = pattern
        self._has_arrays = not pattern.is_banded() or is_array(pattern.offset)
        self._memo: tuple[int, int, Bounds] | None = None

    @classmethod
    def from_bounds(cls, start: Any, stop: Any, expiry: Any = None) -> "Mask":
        """Query i sees key j when `start[i] <= j < stop[i]` and `i < expiry[j]`.

        Args:
            start, stop: an integer, (queries,) or (batch, queries), from 0 to the number of keys.
            expiry: (keys,) or (batch, keys); 0 marks padding.
        """
        for name, bound in (("start", start), ("stop", stop)):
            if bound is None:
                raise TypeError(f"{name} is None; expected an integer or an array of integers")
        return build_mask(Pattern(start=start, stop=stop, expiry=expiry))

    def to_dense(self, queries: int, keys: int) -> np.ndarray:
        """Booleans (batch or 1, queries, keys), True where the key is visible."""
        queries, keys = check_integer(queries, "queries", 0), check_integer(keys, "keys", 0)
        check_fit(self, None, queries, keys)
        return bounds.to_dense(lower(self, queries, keys), queries, keys)

    def __repr__(self) -> str:
        return spelled(self._pattern)

    def _repr_html_(self) -> str | None:
        from .drawing import mask_html

        queries, keys = own_lengths(self._pattern)
        keys = keys or queries or _SAMPLE_TOKENS
        return mask_html(repr(self), self.to_dense(queries or keys, keys))

    def __getstate__(self) -> dict[str, Any]:
        return self._pattern._asdict()

    def __setstate__(self, state: Any) -> None:
        is_first_release = isinstance(state, tuple)
        Mask.__init__(self, state[1]["_pattern"] if is_first_release else Pattern(**state))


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
        window=0 if window is None else min(check_integer(window, "window", 1), OPEN),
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
    if "jax" in sys.modules and not _arrays.torch_is_watched():
        _register_with_jax()
    return Mask(checked(pattern))


def check_fit(mask: Mask, batch: int | None, queries: int, keys: int) -> None:
    if mask._has_arrays:
        check_lengths(mask._pattern, batch, queries, keys)


def lower(mask: Mask, queries: int, keys: int) -> Bounds:
    """The form that kernels know. The mask must fit, and its arrays must have values by now."""
    memo = mask._memo
    if memo is None or memo[0] != queries or memo[1] != keys:
        # A framework may have handed the arrays back in another type, or with other values.
        pattern = with_values(mask._pattern) if mask._has_arrays else mask._pattern
        memo = mask._memo = (queries, keys, bounds.lower(pattern, queries, keys))
    return memo[2]


def with_values(pattern: Pattern) -> Pattern:
    arrays = {name: x for name in ARRAYS if is_array(x := getattr(pattern, name))}
    if all(
        type(x) is np.ndarray and x.ndim and x.dtype in (np.int64, bool) for x in arrays.values()
    ):
        return pattern
    if any(map(_arrays.is_traced, arrays.values())):
        raise TypeError("mask holds traced arrays; expected values, or q from their framework")
    on_host: dict[str, Any] = {name: _arrays.to_numpy(x, name) for name, x in arrays.items()}
    return checked(pattern._replace(**on_host))


def to_operands(mask: Mask) -> dict[str, Any]:
    """Its `SIZES` and `ARRAYS` by name, for crossing a tracer."""
    return dict(zip(Pattern._fields, mask._pattern, strict=True))


def from_operands(operands: Mapping[str, Any]) -> Mask:
    """From operands that now have values. Other entries are ignored."""
    return Mask(with_values(Pattern(*(operands[name] for name in Pattern._fields))))


@functools.cache
def _register_with_jax() -> None:
    """Lets a Mask be an argument of a jitted function, which may run before any call of ours."""

    def flatten(mask: Mask) -> tuple[list[Any], tuple[Any, ...]]:
        arrays = to_operands(mask)
        static: list[Any] = [(name, arrays.pop(name), None) for name in SIZES]
        for name, x in arrays.items():
            # JAX would wrap these to 32 bits.
            if isinstance(x, (int, np.ndarray)) and np.abs(x).max(initial=0) >= 2**31:
                static.append((name, tuple(np.ravel(x).tolist()), np.shape(x)))
                arrays[name] = None
        return list(arrays.values()), tuple(static)

    def unflatten(static: tuple[Any, ...], arrays: list[Any]) -> Mask:
        fields: dict[str, Any] = {
            name: x if shape is None else np.reshape(x, shape) for name, x, shape in static
        }
        leaves: dict[str, Any] = dict(zip(ARRAYS, arrays, strict=True))
        return Mask(Pattern(**leaves | fields))

    sys.modules["jax"].tree_util.register_pytree_node(Mask, flatten, unflatten)


PLAIN_CAUSAL = Mask(Pattern())
TOP_LEFT_CAUSAL = Mask(Pattern(offset=0))
EVERY_KEY = Mask(Pattern(ahead=OPEN, offset=0))
