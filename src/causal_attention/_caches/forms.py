"""What a cache holds for each token, whatever the layout.

Files and pickles hold *records*: NumPy arrays (batch, KV heads, tokens, ...) by name.

    k, v                  the elements. bfloat16 is its bits as uint16. int4 is uint8, with column
                          2i in the low half of byte i and column 2i + 1 in the high half.
    k_scales, v_scales    for integers: a bfloat16 for each token, as uint16
    k_centred             for integers: 1 as uint8 where the key's block's centre is added to it
    k_centres             for integers: bfloat16 as uint16, (batch, KV heads, *blocks* of 32, dim)

Without the last two, as in what release 0.2.0 stored, no key is centred.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT_BITS, Array, framework_name, type_name
from .._plan import BLOCK_KEYS
from .._shapes import check_no_wider

BITS = FLOAT_BITS | {"int8": 8, "int4": 4}

CENTRES = "k_centres"  # the one record that goes by block
CENTRING = (CENTRES, "k_centred")

Records = dict[str, np.ndarray]
StorageTypes = tuple[str | None, str | None]  # for K and for V; None is the input's

# From here on a number would be stored as Inf or NaN. Integers are rotated and scaled in float32.
_OVERFLOWS = {
    "float16": 65520.0,
    "bfloat16": 2.0**128 - 2.0**119,
    "float32": 2.0**128 - 2.0**103,
    "int8": 2.0**120,
    "int4": 2.0**120,
}
_RECORD_TYPES = {"bfloat16": "uint16", "int4": "uint8"}


class Side(NamedTuple):
    """K, or V."""

    element: str
    dim: int
    given: str  # the type that it came in, and is read back in

    @property
    def is_quantised(self) -> bool:
        return self.element not in FLOAT_BITS

    @property
    def record_type(self) -> np.dtype:
        return np.dtype(_RECORD_TYPES.get(self.element, self.element))

    @property
    def record_width(self) -> int:
        return -(-self.dim // 2) if self.element == "int4" else self.dim

    @property
    def token_bytes(self) -> int:
        return self.record_width * self.record_type.itemsize + 2 * self.is_quantised


class Form(NamedTuple):
    k: Side
    v: Side
    heads: int
    framework: str  # with the rank, what `read` gives back
    rank: int

    @classmethod
    def of(cls, k: Array, v: Array, types: StorageTypes, framework: str, rank: int = 4) -> "Form":
        sides = []
        for new, element in zip((k, v), types, strict=True):
            given = type_name(new)
            sides.append(Side(element or given, new.shape[3], given))
        return cls(sides[0], sides[1], k.shape[1], framework, rank)

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> "Form":
        sides: dict[str, Any] = {name: Side(**described[name]) for name in "kv"}
        return cls(**described | sides)

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"k": self.k._asdict(), "v": self.v._asdict()}

    def sides(self) -> dict[str, Side]:
        return {"k": self.k, "v": self.v}

    def record_types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Each record's type, and its shape for one token or block."""
        found: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        for name, side in self.sides().items():
            found[name] = side.record_type, (side.record_width,)
            if side.is_quantised:
                found[f"{name}_scales"] = np.dtype(np.uint16), ()
        if self.k.is_quantised:
            found[CENTRES] = np.dtype(np.uint16), (self.k.dim,)
            found["k_centred"] = np.dtype(np.uint8), ()
        return found

    def bytes_for(self, tokens: int, blocks: int) -> int:
        """Of one batch row."""
        for_centres = (tokens + 2 * self.k.dim * blocks) * self.k.is_quantised
        return self.heads * (tokens * (self.k.token_bytes + self.v.token_bytes) + for_centres)

    def check_takes(self, k: Array, v: Array, types: StorageTypes) -> None:
        for name, new, side, element in (("k", k, self.k, types[0]), ("v", v, self.v, types[1])):
            if element is None and type_name(new) != side.element:
                raise TypeError(
                    f"{name} is {framework_name(new)} {type_name(new)}; "
                    f"expected {side.element}, as the cache holds"
                )
            _, heads, _, dim = new.shape
            if heads != self.heads or dim != side.dim:
                raise ValueError(
                    f"{name} has {heads} heads of dim {dim}; "
                    f"expected {self.heads} of dim {side.dim}, as the cache holds"
                )


def check_storage_types(dtype: Any) -> StorageTypes:
    def name_of(one: Any) -> str | None:
        name = getattr(one, "__name__", None) or str(one).removeprefix("torch.")
        if one is not None and name not in BITS:
            raise TypeError(
                f"dtype is {dtype!r}; expected one of {', '.join(BITS)}, or a pair for K and V"
            )
        return None if one is None else name

    is_pair = isinstance(dtype, (tuple, list)) and len(dtype) == 2
    return name_of(dtype[0] if is_pair else dtype), name_of(dtype[1] if is_pair else dtype)


def reach_of(window: int, types: StorageTypes) -> int:
    """The window for what a cache must hold. A block's centre is made from the block before."""
    return max(window, BLOCK_KEYS + 1) if window and types[0] not in (None, *FLOAT_BITS) else window


def check_readable(types: StorageTypes, q: Array) -> None:
    for element in types:
        if element is not None and element in FLOAT_BITS:
            check_no_wider(element, "the cache's dtype", q)


def check_in_range(k: Array, v: Array, types: StorageTypes) -> None:
    """NaN and Inf may be stored, as padding often holds them. No other number may become one."""
    for name, new, element in (("k", k, types[0]), ("v", v, types[1])):
        if element is None or 0 in new.shape:
            continue
        limit = _OVERFLOWS.get(element, math.inf)
        if _OVERFLOWS.get(type_name(new), math.inf) <= limit:
            continue
        new = new.detach() if framework_name(new) == "torch" else new
        with np.errstate(invalid="ignore"):
            if -limit < float(new.min()) and float(new.max()) < limit:
                continue
            finite = abs(new[abs(new) < math.inf])
        if len(finite) and (peak := float(finite.max())) >= limit:
            raise ValueError(
                f"{name} holds a number of size {peak:.6g}, which overflows the cache's {element}; "
                f"expected less than {limit:.6g}. Give the cache a dtype with a wider range"
            )


def as_record(array: Array) -> np.ndarray:
    """A NumPy array or a tensor of floats, on the host."""
    if framework_name(array) == "torch":
        import torch

        array = array.cpu()
        return np.asarray(array.view(torch.uint16) if array.dtype is torch.bfloat16 else array)
    return np.asarray(array.view(np.uint16) if type_name(array) == "bfloat16" else array)
