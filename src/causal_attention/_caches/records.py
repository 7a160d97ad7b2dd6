"""Moves records (see forms.py) out of a store and into one, a megabyte at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._plan import BLOCK_KEYS
from .blocks import blocks_for
from .forms import CENTRES, Form, Records

_PIECE_BYTES = 1 << 20

# Given a record's name and an array, fills the array with that record's next elements.
Reader = Callable[[str, np.ndarray], None]


class Extent(NamedTuple):
    """The parts of a store that its records hold."""

    form: Form
    batch: int
    rows: list[range]
    blocks: list[range]

    def shapes(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Each record's type and shape."""
        return {
            name: (dtype, (self.batch, self.form.heads, sum(map(len, self._spans(name))), *width))
            for name, (dtype, width) in self.form.record_types().items()
        }

    def read(self, store: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Contiguous arrays that, end to end, make up each record."""
        for place, rows in self._pieces():
            for name, found in store.part(*place, rows).records(len(rows)).items():
                parts = [found[:, :, span] for span in self._within(name, rows)]
                yield name, np.ascontiguousarray(np.concatenate(parts, 2))

    def read_whole(self, store: Any) -> Records:
        records = {name: np.empty(shape, dtype) for name, (dtype, shape) in self.shapes().items()}
        rest = {name: x.reshape(-1) for name, x in records.items()}
        for name, piece in self.read(store):
            rest[name][: piece.size], rest[name] = piece.reshape(-1), rest[name][piece.size :]
        return records

    def fill(self, store: Any, reader: Reader, names: list[str]) -> None:
        types = self.form.record_types()
        for place, rows in self._pieces():
            records, outer = {}, (1, place[1].stop - place[1].start)
            for name in names:
                (dtype, width), spans = types[name], self._within(name, rows)
                held = np.concatenate([np.arange(x.start, x.stop) for x in spans])
                reader(name, given := np.empty((*outer, len(held), *width), dtype))
                records[name] = given
                if len(held) < (count := len(_units(name, rows))):
                    records[name] = np.zeros((*outer, count, *width), dtype)
                    records[name][:, :, held] = given
            store.part(*place, rows).restore(records)

    def _spans(self, name: str) -> list[range]:
        return self.blocks if name == CENTRES else self.rows

    def _within(self, name: str, rows: range) -> list[slice]:
        piece = _units(name, rows)
        ends = np.clip([(x.start, x.stop) for x in self._spans(name)], piece.start, piece.stop)
        return [slice(*x) for x in (ends - piece.start).tolist()]

    def _pieces(self) -> Iterator[tuple[tuple[slice, slice], range]]:
        """Several whole heads, or some blocks of one."""
        end, heads = self.rows[-1].stop, self.form.heads
        fit = math.ceil(_PIECE_BYTES / (self.form.k.token_bytes + self.form.v.token_bytes))
        rows, group = blocks_for(fit) * BLOCK_KEYS, max(fit // max(end, 1), 1)
        for slab in range(self.batch if end else 0):
            for head in range(0, heads, group):
                place = slice(slab, slab + 1), slice(head, min(head + group, heads))
                for first in range(0, end, rows):
                    yield place, range(first, min(first + rows, end))


def reader_of(records: Records) -> Reader:
    rest = {name: x.reshape(-1) for name, x in records.items()}

    def read(name: str, piece: np.ndarray) -> None:
        piece.reshape(-1)[:], rest[name] = rest[name][: piece.size], rest[name][piece.size :]

    return read


def _units(name: str, rows: range) -> range:
    """Those rows, which begin a block, as that record counts them."""
    if name != CENTRES:
        return rows
    return range(rows.start // BLOCK_KEYS, blocks_for(rows.stop))
