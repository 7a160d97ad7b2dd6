"""What a `Mask` was asked for, and the checks on it."""

from typing import Any, NamedTuple

import numpy as np

from .. import _arrays
from .._arrays import Array
from .namespace import FAR, NUMPY, Namespace

OPEN = 2 * FAR  # a side of a window that no offset can close


@_arrays.traceable
class Pattern(NamedTuple):
    """A size of 0 and an array of None mean "not given". Old pickles go by position."""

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
    tiles: Any = None  # with bits, see tiles.py; start and stop enclose them
    bits: Any = None
    dense: Any = None  # 4-D booleans that become tiles once they have values and whole lengths
    key_count: int = 0  # what a dense mask or a rule was made for
    head_count: int = 0  # negated if it was the first of three axes, which may have meant a batch
    others: tuple[Any, ...] = ()  # patterns joined by `&`, none with others of its own
    # `others` stays last, which is safe: only the first release pickled by position.

    def is_banded(self) -> bool:
        """Whether it is the same for every query, but for a shift."""
        if self.chunk or len(self.others):  # Dynamo cannot take the truth of this tuple
            return False
        return not [x for x in _UNBANDED if self[x] is not None]

    def parts(self) -> list["Pattern"]:
        return [self._replace(others=()), *self.others] if self.others else [self]


SIZES = ("window", "keep_first", "chunk", "ahead", "aligned", "key_count", "head_count")
OWN_ARRAYS = tuple(name for name in Pattern._fields[:-1] if name not in SIZES)
_UNBANDED = tuple(Pattern._fields.index(name) for name in OWN_ARRAYS if name != "offset")
BYTES = ("bits", "dense")

_PER_ROW = ("offset", "prefix")
_PER_KEY = ("documents", "valid", "expiry")
_SIGNED = ("offset", "positions")
_EDGES = ("query_edges", "key_edges")
_AXES = ("batch rows", "heads", "queries", "keys")
_PAIRS = "the pattern"  # what messages call a dense mask or a rule
_BY_PAIR = ("tiles", *BYTES)


def is_array(value: Any) -> bool:
    return value is not None and not _arrays.is_integer(value)


def checked(pattern: Pattern) -> Pattern:
    """With its arrays checked and copied. Traced ones are checked again once they have values."""
    values: list[Any] = [
        value if value is None or name not in OWN_ARRAYS else _snapshot(value, name)
        for name, value in zip(Pattern._fields, pattern, strict=True)
    ]
    pattern = Pattern(*values)
    check_agreement(pattern)
    return pattern


def check_agreement(pattern: Pattern) -> None:
    """That its arrays, in all its parts, could fit one call."""
    known: dict[str, tuple[str, int]] = {}
    for part in pattern.parts():
        for name, unit, count in _counts(part):
            if unit == "batch rows" or pattern.others:
                first, expected = known.setdefault(unit, (name, count))
                if count != expected:
                    raise ValueError(f"{name} has {count} {unit}; expected {expected} as {first}")


def check_lengths(
    pattern: Pattern, batch: int | None, queries: int, keys: int, heads: int | None
) -> None:
    wanted = dict(zip(_AXES, (batch, heads, queries, keys), strict=True))
    for part in pattern.parts():
        # A symbolic batch is checked when its program runs.
        if part.head_count < 0 and type(batch) is int and batch == -part.head_count:
            raise ValueError(
                f"mask: from_dense was given three axes, ambiguous for a batch of {batch}. "
                "Pass visible[:, None] for (batch, queries, keys), as to_dense gives, or "
                "visible[None] for (heads, queries, keys)"
            )
        for name, unit, count in _counts(part):
            expected = wanted[unit]
            if expected is None or count == expected:
                continue
            if name == _PAIRS or unit == "batch rows":
                owner = "k" if unit == "keys" else "q"
                raise ValueError(f"mask: {name} has {count} {unit}; expected {owner}'s {expected}")
            each = "key" if unit == "keys" else "query"
            raise ValueError(
                f"mask: {name} has length {count}; expected {expected}, one per {each}"
            )


def own_length(pattern: Pattern, unit: str) -> int | None:
    """The number of "queries", "keys" or "heads", where its arrays fix it."""
    counts = [count for part in pattern.parts() for _, x, count in _counts(part) if x == unit]
    return counts[0] if counts else None


def spelled(pattern: Pattern) -> str:
    """As the call that would make it."""
    return " & ".join(map(_spelled_alone, pattern.parts()))


def _spelled_alone(pattern: Pattern) -> str:
    if pattern.key_count or pattern.dense is not None:
        counts = {unit: count for _, unit, count in _counts(pattern)}
        sizes = ", ".join(f"{counts[unit]} {unit}" for unit in _AXES if unit in counts)
        return f"Mask.from_dense(<{sizes}>)"
    given = {
        name: _describe(name, value)
        for name, value in pattern._asdict().items()
        if (value is not None if name in OWN_ARRAYS else value)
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
    value = _arrays.as_compiled(value)
    if _arrays.is_operand(value):
        _check_form(value, name)
        return _arrays.own_copy(value)

    array = _arrays.to_numpy(value, name)
    if not array.size and name not in BYTES:
        array = array.astype(np.int64)  # an empty list reads as floats
    _check_form(array, name)
    if name in BYTES:
        return array.copy() if name == "dense" else array  # no caller holds the bits
    if name == "valid":
        return _as_booleans(array, NUMPY)
    if name == "documents":
        # Numbering the runs keeps 64-bit ids apart in frameworks that hold 32 bits.
        return np.cumsum(array != np.roll(array, 1, axis=-1), axis=-1)
    if name == "expiry":
        array = np.minimum(array.astype(np.float64), np.iinfo(np.int32).max)  # that is "never"
    if array.size:
        _check_range(int(array.min()), int(array.max()), name)
    return array.astype(np.int64) if array.ndim else int(array)


def in_namespace(pattern: Pattern, ns: Namespace) -> Pattern:
    """One part, for a graph: with its values checked, and brought within the graph's integers."""
    fields: dict[str, Any] = {x: min(getattr(pattern, x), 2 * ns.far) for x in SIZES}
    for name in OWN_ARRAYS:
        if (value := getattr(pattern, name)) is None:
            continue
        if name == "valid":
            value = _as_booleans(ns.asarray(value), ns)
        elif name != "documents" and name not in _BY_PAIR:
            value = _within_reach(value, name, ns)
        fields[name] = ns.asarray(value)
    return Pattern(**fields)


def _within_reach(value: Any, name: str, ns: Namespace) -> Array:
    array = ns.asarray(value) if _arrays.is_traced(value) else np.asarray(value)
    limits, is_place = np.iinfo(array.dtype), name in _SIGNED
    least, most = max(limits.min, -ns.far - 1), min(limits.max, ns.far + is_place)
    array = array.clip(least, most).astype(ns.integer)
    if array.size:
        _check_sign(array.min(), name, ns)
    if array.size and is_place:
        message = f"{name} is too large; expected magnitudes up to {ns.far:,}"
        remedy = "" if ns.far == FAR else " in a mask with traced arrays. Enable 64-bit integers"
        ns.require(abs(array).max() <= ns.far, message + remedy)
    return array


def _as_booleans(valid: Array, ns: Namespace) -> Array:
    if valid.dtype != bool:
        message = "valid holds integers other than 0 and 1; expected a boolean per key"
        ns.require(((valid == 0) | (valid == 1)).all(), message)
    return valid.astype(bool)


def _check_sign(least: Any, name: str, ns: Namespace) -> None:
    if name not in _SIGNED:
        ns.require(least >= 0, name + " holds {}; expected at least 0", least)


def _check_form(array: Array, name: str) -> None:
    if name in _BY_PAIR:
        return  # their makers have checked them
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
    _check_sign(least, name, NUMPY)
    if least < -FAR or most > FAR:
        raise ValueError(f"{name} spans {least} to {most}; expected magnitudes up to 2**60")


def _counts(pattern: Pattern) -> list[tuple[str, str, int]]:
    """(name, unit, count) for each length that it fixes. One batch row or head serves all."""
    found = [(_PAIRS, "keys", pattern.key_count)] if pattern.key_count else []
    found += [(_PAIRS, "heads", abs(pattern.head_count))] if pattern.head_count else []
    for name in OWN_ARRAYS:
        value = getattr(pattern, name)
        if not is_array(value) or name in (*_EDGES, "tiles", "bits") or not value.ndim:
            continue
        if name == "dense":
            units = zip(_AXES, value.shape, strict=True)
            found += [(_PAIRS, unit, count) for unit, count in units if count != 1]
            continue
        shown = _PAIRS if pattern.key_count else name
        if name not in _PER_ROW:
            found.append((shown, "keys" if name in _PER_KEY else "queries", value.shape[-1]))
        if (name in _PER_ROW or value.ndim == 2) and value.shape[0] != 1:
            found.append((shown, "batch rows", value.shape[0]))
    return found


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
