"""The tokens of a batch that grows at its end, and may let a stretch of old ones go."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, holds_integers, to_numpy
from .._plan import BLOCK_KEYS, Placement, Source, framework_named, reads_in_place
from .blocks import BlockStore, blocks_for
from .forms import CENTRES, Form, Records, StorageTypes, check_in_range, reach_of
from .records import Extent, Reader, reader_of

ROLLBACK = 64  # tokens that a cache with a window can take back
_LEAST_SPARE = 64  # tokens
_OPTIONAL = ("padding", "uncentred")  # in a description
_new = tuple.__new__  # in a small step, constructors and `_replace` would take a fifth of the time


class History(NamedTuple):
    """A change gives a new value, so a cache takes it whole or not at all.

    Values share a store, in which only rows past the length are ever written.
    """

    types: StorageTypes
    window: int = 0
    kept: int = 0  # first keys that outlast the window, with any padding before them
    store: Any = None  # a BlockStore or a TensorStore, once there have been tokens
    length: int = 0
    dropped: int = 0  # how many keys, straight after the kept ones, have been let go
    gap: int = 0  # of those, how many have no row: whole blocks
    padding: int = 0  # of the kept keys, how many are there for rows that start with padding
    uncentred: int = 0  # so many first keys were stored by a release that had no centres

    @classmethod
    def starting_at(cls, key: int, types: StorageTypes, window: int) -> "History":
        """With all the keys before `key` evicted."""
        gap = max(key // BLOCK_KEYS - 1, 0) * BLOCK_KEYS  # storing a key may read the block before
        return cls(types, window, length=key, dropped=key, gap=gap)

    @property
    def nbytes(self) -> int:
        if self.store is None:
            return 0
        blocks = blocks_for(self.length - self._widest_gap())
        return int(self.store.slabs * self.store.form.bytes_for(self.length - self.dropped, blocks))

    def source(self, first_key: int = 0) -> Source:
        """Keys count from `first_key`, which lies past any gap and on the CPU begins a block."""
        placement = Placement(self.length - first_key) if first_key else self._placement()
        return self.store.source(placement, first_key and first_key - self.gap)  # type: ignore[no-any-return]

    def extended(
        self, k: Array, v: Array, needed_from: int = 0, framework: str = "torch", rank: int = 4
    ) -> "History":
        """With 4-D `k` and `v` appended. Keys before `needed_from` may be let go to make room."""
        found, store, (batch, _, added, _) = self, self.store, k.shape
        device = None if reads_in_place(k) else k.device
        if store is None:
            form = Form.of(k, v, self.types, framework, rank)
            found = self._replace(store=_new_store(form, batch, _with_spare(added), device))
        else:
            store.form.check_takes(k, v, self.types)
            if batch != store.slabs:
                raise ValueError(f"k has batch size {batch}; expected the cache's {store.slabs}")
            if device != store.device:
                found = self._moved_to(device)
        return found.extended_alike(k, v, needed_from)

    def extended_alike(self, k: Array, v: Array, needed_from: int) -> "History":
        """`extended`, for tokens of a shape, type and device that it has taken before."""
        found, added = self, k.shape[2]
        if self.types != (None, None):
            check_in_range(k, v, self.types)
        if self.length + added - self.gap > self.store.room or (
            needed_from > 0 and self._is_oversized(needed_from, added)
        ):
            found = self.without_keys_before(needed_from)._with_room(added)
        types, window, kept, store, length, dropped, gap, padding, uncentred = found
        fields = types, window, kept, store, length + added, dropped, gap, padding, uncentred
        found = _new(History, fields)
        found.store.write(found._placement(), k, v, self.length)
        return found

    def keeping_from(self, first_keys: np.ndarray, keys: int) -> "History":
        """Keeps each row's first real keys, of `keys` in all. A row may not have begun yet."""
        if not self.dropped:
            more = max(int(first_keys.max()) - self.padding, 0)
            return self._replace(kept=self.kept + more, padding=self.padding + more)
        if (first := first_keys[first_keys < keys].max(initial=0)) > self.padding:
            raise ValueError(
                f"mask has a row that starts at key {first}, and the window has let go of the keys "
                "that keep_first needs there; expected the padding in every call from the first"
            )
        return self

    def without_keys_before(self, key: int) -> "History":
        """Apart from the kept ones. Their memory goes once it is most of the store's."""
        key -= self._beyond_window()
        found = self._replace(dropped=max(self.dropped, key - self.kept))
        return found._with_room(0) if self._is_oversized(key, 0) else found

    def truncated(self, length: int, request: str) -> "History":
        """The memory goes too, once most of it is unused."""
        if length <= self.kept:
            padding = min(self.padding, length)
            kept = self.kept - self.padding + padding
            found = self._replace(length=length, dropped=0, gap=0, kept=kept, padding=padding)
        else:
            if length < self.length:
                more = self._beyond_window()
                if length <= self.uncentred:  # that release held no more than the window
                    more = int(self.window == 1)
                self.check_serves(length, request, more)
            found = self._replace(length=length)
        rows, store = length - found.gap, self.store
        if store is None or store.room <= 2 * _with_spare(rows + ROLLBACK):
            return found
        smaller = store.gathered(range(store.slabs), [range(rows)], _with_spare(rows))
        return found._replace(store=smaller)

    def check_serves(self, position: int, request: str, more: int = 0) -> None:
        earliest = self.kept + self.dropped + self.window - 1 + more
        if self.dropped and position < earliest:
            raise ValueError(
                f"{request}, which needs keys that the window has let go; "
                f"the earliest position that it can still serve is {earliest}"
            )

    def with_rows(self, rows: Any) -> "History":
        """Batch row i is a copy of row `rows[i]`."""
        if self.store is None:
            raise ValueError("rows cannot be reordered before the cache has been given tokens")
        index = check_rows(rows, self.store.slabs)
        spans = [range(self.length - self.gap)]
        return self._replace(store=self.store.gathered(index.tolist(), spans, self.store.room))

    def read(self, first_key: int | None = None) -> tuple[Array, Array]:
        """The keys and values held, or all from `first_key` on, which lies past any gap."""
        if self.store is None:
            raise ValueError("the cache has never been given tokens, so it has no shape to read")
        spans = (
            self._held_rows()
            if first_key is None
            else [range(first_key - self.gap, self.length - self.gap)]
        )
        name = self.store.form.framework
        parts = [self.store.read(span, "numpy" if name == "jax" else name) for span in spans]
        xp = framework_named(name).xp
        k, v = (
            xp.concatenate(x, 2) if len(x) > 1 else xp.asarray(x[0]) if name == "jax" else x[0]
            for x in zip(*parts, strict=True)
        )
        return k, v

    def describe(self) -> dict[str, Any]:
        """For JSON. With the records, it is all that a history holds, in no layout."""
        described = {
            name: getattr(self, name) for name in ("types", "window", "kept", "length", "dropped")
        }
        described |= {name: x for name in _OPTIONAL if (x := getattr(self, name))}
        return described | {"form": self.store and self.store.form.describe()}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> "History":
        """Still without a store: see `filled`."""
        fields = {name: described[name] for name in ("window", "kept", "length", "dropped")}
        fields |= {name: described.get(name, 0) for name in _OPTIONAL}
        found = cls((described["types"][0], described["types"][1]), **fields)
        return found._replace(gap=found._widest_gap())

    def extent(self, form: Form | None = None, batch: int = 0) -> Extent:
        """Of its own store, or of one with that form and batch size."""
        if form is None:
            form, batch = self.store.form, self.store.slabs
        kept, end = blocks_for(self.kept), blocks_for(self.length - self.gap)
        recent = range(kept + blocks_for(self._widest_gap() - self.gap), end)
        blocks = [range(kept), recent] if self.dropped else [range(end)]
        return Extent(form, batch, self._held_rows(), blocks)

    def filled(
        self, extent: Extent, reader: Reader, names: list[str], device: Any = None
    ) -> "History":
        store = _new_store(extent.form, extent.batch, _with_spare(self.length - self.gap), device)
        extent.fill(store, reader, names)
        is_uncentred = self.dropped and extent.form.k.is_quantised and CENTRES not in names
        return self._replace(store=store, uncentred=self.length if is_uncentred else self.uncentred)

    def contents(self) -> tuple[dict[str, Any], Records]:
        return self.describe(), self.extent().read_whole(self.store) if self.store else {}

    @classmethod
    def from_contents(
        cls, described: dict[str, Any], records: Records, device: Any = None
    ) -> "History":
        found = cls.from_description(described)
        if described["form"] is None:
            return found
        extent = found.extent(Form.from_description(described["form"]), len(records["k"]))
        return found.filled(extent, reader_of(records), list(records), device)

    def __deepcopy__(self, memo: object) -> "History":
        return self if self.store is None else self.with_rows(np.arange(self.store.slabs))

    def _kept_rows(self) -> int:
        return blocks_for(self.kept) * BLOCK_KEYS

    def _placement(self) -> Placement:
        kept_rows = self.kept and self._kept_rows()
        return _new(Placement, (self.length, kept_rows, self.gap, None, None, None))

    def _widest_gap(self) -> int:
        first = min(self.kept + self.dropped, self.length - 1)  # the next key may read the last
        return max(self.gap, first // BLOCK_KEYS * BLOCK_KEYS - self._kept_rows())

    def _held_rows(self) -> list[range]:
        recent = range(self.kept + self.dropped - self.gap, self.length - self.gap)
        return [range(self.kept), recent] if self.dropped else [range(self.length)]

    def _beyond_window(self) -> int:
        return reach_of(self.window, self.types) - self.window

    def _is_oversized(self, needed_from: int, added: int) -> bool:
        """As after a prompt much longer than the window."""
        needed = self.kept + self.length - needed_from + added + 2 * BLOCK_KEYS
        return needed_from > self.kept and bool(self.store.room > 2 * _with_spare(needed))

    def _with_room(self, added: int) -> "History":
        gap, used = self._widest_gap(), self.length - self.gap
        room = _with_spare(self.length + added - gap)
        if gap == self.gap:
            return (
                self
                if used + added <= self.store.room
                else self._replace(store=self.store.grow(room, used))
            )
        spans = [range(self._kept_rows()), range(self._kept_rows() + gap - self.gap, used)]
        return self._replace(
            store=self.store.gathered(range(self.store.slabs), spans, room), gap=gap
        )

    def _moved_to(self, device: Any) -> "History":
        if self.store.device is not None:
            raise TypeError(
                f"k is on {device or 'the CPU'}; expected {self.store.device}, as the cache is"
            )
        return self.from_contents(*self.contents(), device)  # it was loaded onto the CPU


def check_rows(rows: Any, batch: int) -> np.ndarray:
    index = to_numpy(rows, "rows")
    if index.ndim != 1 or (index.size and not holds_integers(index)):
        raise TypeError(f"rows is {rows!r}; expected a list of batch rows")
    if index.size and not 0 <= index.min() <= index.max() < batch:
        raise ValueError(f"rows is {index.tolist()}; expected 0 to {batch - 1}")
    return index


def _with_spare(tokens: int) -> int:
    """Room that makes appending amortised O(1), and stays well within 1.5 times the tokens."""
    return tokens + max(tokens // 4, _LEAST_SPARE)


def _new_store(form: Form, slabs: int, room: int, device: Any) -> Any:
    if device is None:
        return BlockStore(form, slabs, room)
    from .tensors import TensorStore

    return TensorStore(form._replace(framework="torch"), slabs, room, device)
