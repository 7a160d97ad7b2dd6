"""Keys and values on the CPU, in the blocks that the kernel reads best."""

import contextlib
import copy
import math
import mmap
from typing import Any, TypeVar

import numpy as np

from .._arrays import FLOAT_BITS, Array
from .._plan import (
    BLOCK_KEYS,
    Blocks,
    Placement,
    Source,
    fetch_tokens,
    framework_named,
    framework_of,
    store_tokens,
)
from .forms import BITS, CENTRES, Form, Records, Side

_Count = TypeVar("_Count", int, np.ndarray)
_LINE = 64
_MAPPED_BYTES = 1 << 20  # from here on memory comes from the system, and goes straight back
_MOVED_BYTES = 1 << 18  # how much of a growing store is held twice


def blocks_for(tokens: _Count) -> _Count:
    blocks: _Count = -(-tokens // BLOCK_KEYS)
    return blocks


class BlockStore:
    """Room for some tokens in each of some slabs: batch rows, or the pages of a pool."""

    device = None

    def __init__(self, form: Form, slabs: int, room: int, is_pool: bool = False) -> None:
        self.form, self.slabs = form, slabs
        self._moving: tuple[list[tuple[np.ndarray, np.ndarray]], int] | None = None
        k, v = (_allocate(form, name, slabs, room, is_pool) for name in "kv")
        self._blocks = k, v

    @property
    def room(self) -> int:
        return self._blocks[0].data.shape[2] * BLOCK_KEYS  # type: ignore[no-any-return]

    def source(self, placement: Placement, first_row: int = 0) -> Source:
        """`first_row` begins a block."""
        k, v = self._settled()
        if first_row:
            k, v = (x._replace(data=x.data[:, :, first_row // BLOCK_KEYS :]) for x in (k, v))
        return Source(k, v, placement)

    def write(self, placement: Placement, k: Array, v: Array, first_keys: Any) -> None:
        framework, form = framework_of(k, k, k), self.form
        if form.k.element in FLOAT_BITS:
            k = framework.cast(k, form.k.element)
        if form.v.element in FLOAT_BITS:
            v = framework.cast(v, form.v.element)
        store_tokens(self.source(placement), k, v, first_keys)

    def read(self, rows: range, framework_name: str) -> tuple[Array, Array]:
        framework = framework_named(framework_name)
        k, v = (
            framework.empty(
                (self.slabs, self.form.heads, len(rows), x.dim),
                "float32" if x.is_quantised else x.element,
            )
            for x in self.form.sides().values()
        )
        fetch_tokens(self.source(Placement(rows.stop)), k, v, rows.start)
        return framework.cast(k, self.form.k.given), framework.cast(v, self.form.v.given)

    def grow(self, room: int, used: int) -> "BlockStore":
        """In place, and a piece at a time, so that the tokens are never held twice."""
        old = self._settled()
        k, v = (_allocate(self.form, name, self.slabs, room) for name in "kv")
        pieces = []
        for before, after in zip(old, (k, v), strict=True):
            step = max(1, _MOVED_BYTES // before.data.shape[3])
            for head in np.ndindex(before.data.shape[:2]):
                for first in range(0, blocks_for(used), step):
                    place = (*head, slice(first, min(first + step, blocks_for(used))))
                    pieces.append((before.data[place], after.data[place]))
        # Ctrl-C may come at any line. From this one on, the next use finishes the move.
        self._moving, self._blocks = (pieces, 0), (k, v)
        self._settled()
        return self

    def gathered(self, slabs: Any, spans: list[range], room: int) -> "BlockStore":
        """A new store of those slabs, with those rows end to end. Each span begins a block."""
        found = BlockStore(self.form, len(slabs), room)
        for old, new in zip(self._settled(), found._blocks, strict=True):
            end = 0
            for span in spans:
                first, count = span.start // BLOCK_KEYS, blocks_for(len(span))
                for target, slab in enumerate(slabs):
                    new.data[target, :, end : end + count] = old.data[
                        slab, :, first : first + count
                    ]
                end += count
        return found

    def copy_slab(self, slab: int, target: int) -> None:
        for blocks in self._settled():
            blocks.data[target] = blocks.data[slab]

    def part(self, slabs: slice, heads: slice, rows: range) -> "BlockStore":
        """A view, for `records` and `restore`. `rows` begins a block."""
        place = slabs, heads, slice(rows.start // BLOCK_KEYS, blocks_for(rows.stop))
        k, v = (x._replace(data=x.data[place]) for x in self._settled())
        found = copy.copy(self)
        found._blocks = k, v
        return found

    def records(self, rows: int, slabs: Any = slice(None)) -> Records:
        found = {}
        for (name, side), blocks in zip(self.form.sides().items(), self._settled(), strict=True):
            elements, extras = _split(blocks.data[slabs, :, : blocks_for(rows)], name, side)
            if side.element == "int4":
                elements = np.concatenate([elements & 15, elements >> 4], -1)
            elements = _by_token(elements.swapaxes(3, 4) if name == "k" else elements)[:, :, :rows]
            if side.element == "int4":
                elements = _padded(elements[..., : side.dim], 3, 2)
                elements = elements[..., ::2] | elements[..., 1::2] << 4
            found[name] = elements
            for key, x in extras.items():
                found[key] = x if key == CENTRES else _by_token(x)[:, :, :rows]
        return found

    def restore(self, records: Records, slabs: Any = slice(None)) -> None:
        def by_block(array: np.ndarray) -> np.ndarray:
            shape = (*array.shape[:2], blocks_for(array.shape[2]), BLOCK_KEYS, *array.shape[3:])
            return _padded(array, 2, BLOCK_KEYS).reshape(shape)

        for (name, side), blocks in zip(self.form.sides().items(), self._settled(), strict=True):
            elements, extras = _split(
                blocks.data[:, :, : blocks_for(records[name].shape[2])], name, side
            )
            given = records[name]
            if side.element == "int4":
                given = np.stack([given & 15, given >> 4], -1)
                given = given.reshape(*given.shape[:3], 2 * side.record_width)[..., : side.dim]
            given = by_block(given).swapaxes(3, 4) if name == "k" else by_block(given)
            if side.element == "int4":
                low, high = np.split(_padded(given, 4, 2), 2, -1)
                given = low | high << 4
            elements[slabs] = given
            for key in extras.keys() & records.keys():
                extras[key][slabs] = records[key] if key == CENTRES else by_block(records[key])

    def _settled(self) -> tuple[Blocks, Blocks]:
        while self._moving is not None:
            pieces, done = self._moving
            if done < len(pieces):
                pieces[done][1][...] = pieces[done][0]
            self._moving = (pieces, done + 1) if done + 1 < len(pieces) else None
            if self._moving is not None:
                _give_back(pieces[done][0])
        return self._blocks


def _matrix(name: str, side: Side) -> tuple[int, int]:
    """A block's rows, and the bytes of each."""
    rows, columns = (side.dim, BLOCK_KEYS) if name == "k" else (BLOCK_KEYS, side.dim)
    return rows, -(-columns * BITS[side.element] // 8)


def _extras(name: str, side: Side) -> dict[str, np.dtype]:
    """What follows a block's matrix."""
    found = {f"{name}_scales": np.dtype((np.uint16, BLOCK_KEYS))}
    if name == "k":
        found[CENTRES] = np.dtype((np.uint16, (side.dim,)))
        found["k_centred"] = np.dtype((np.uint8, BLOCK_KEYS))
    return found if side.is_quantised else {}


def _split(data: np.ndarray, name: str, side: Side) -> tuple[np.ndarray, Records]:
    """Views of each block's matrix and of what follows it."""
    rows, row_bytes = _matrix(name, side)
    extras, end = {}, rows * row_bytes
    elements = data[..., :end].reshape(*data.shape[:3], rows, row_bytes)
    for key, dtype in _extras(name, side).items():
        extras[key] = data[..., end : end + dtype.itemsize].view(dtype.base)
        end += dtype.itemsize
    return elements.view(side.record_type), extras


def _by_token(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:2], array.shape[2] * BLOCK_KEYS, *array.shape[4:])


def _padded(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    spare = [(0, -length % multiple * (index == axis)) for index, length in enumerate(array.shape)]
    return np.pad(array, spare) if spare[axis][1] else array


def _allocate(form: Form, name: str, slabs: int, room: int, is_pool: bool = False) -> Blocks:
    side = form.sides()[name]
    # A pool keeps each head's pages together, so that neighbouring pages are read as one stream.
    outer = (form.heads, slabs) if is_pool else (slabs, form.heads)
    shape = (
        *outer,
        blocks_for(room),
        math.prod(_matrix(name, side)) + sum(x.itemsize for x in _extras(name, side).values()),
    )
    size = math.prod(shape)
    if size < _MAPPED_BYTES:
        memory = np.zeros(size + _LINE, np.uint8)
        data = memory[-memory.ctypes.data % _LINE :][:size].reshape(shape)
    else:
        try:
            mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError):
            raise MemoryError(f"no memory for a cache of {size:,} bytes") from None
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # a system may have none
                mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.ndarray(shape, np.uint8, mapping)
    return Blocks(data.swapaxes(0, 1) if is_pool else data, side.element, side.dim)


def _give_back(piece: np.ndarray) -> None:
    """Lets the system have the memory of a piece that has moved, and of all before it."""
    whole: Any = piece.base
    if isinstance(whole.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        end = piece.ctypes.data + piece.size - whole.ctypes.data
        whole.base.madvise(mmap.MADV_DONTNEED, 0, end - end % mmap.PAGESIZE)
