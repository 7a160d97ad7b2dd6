"""Caches as safetensors files. docs/generation.md describes the format.

The safetensors package wants all the arrays in memory at once, so the header is handled here.
"""

import functools
import json
import math
import os
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from .._arrays import FLOAT_BITS
from .._files import written_whole
from .._shapes import MAX_DIM
from .forms import BITS, CENTRING, Form
from .history import History

VERSION = 2

FilePath: TypeAlias = str | os.PathLike[str]

_LONGEST_HEADER = 100_000_000  # bytes, as in safetensors
_TOKENS = "tokens"
_TEXTS = ("layers", "model")


class Saved(NamedTuple):
    histories: Sequence[History | None]  # None stands for a layer that holds nothing
    model: dict[str, Any] | None = None
    tokens: np.ndarray | None = None  # int64 (batch, length)


class _Arrays:
    """Reads or writes the arrays of a file, each from its start to its end, in any interleaving."""

    def __init__(self, file: BinaryIO, start: int, entries: dict[str, Any]) -> None:
        self._file = file
        self._places = {name: start + x["data_offsets"][0] for name, x in entries.items()}
        self.sums = dict.fromkeys(entries, 0)

    def write(self, name: str, array: np.ndarray) -> None:
        self._file.seek(self._places[name])
        self._file.write(array.data)
        self._advance(name, array)

    def read(self, prefix: str, name: str, array: np.ndarray) -> None:
        self._file.seek(self._places[prefix + name])
        count = self._file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        _require(count == array.nbytes, "it was cut short while it was read")
        self._advance(prefix + name, array)

    def _advance(self, name: str, array: np.ndarray) -> None:
        self._places[name] += array.nbytes
        self.sums[name] = zlib.crc32(array.data, self.sums[name])


def save_histories(path: FilePath, kind: str, saved: Saved) -> None:
    """`kind` is the class that can load them."""
    layers = [x and x.describe() for x in saved.histories]
    metadata = {"format": kind, "version": str(VERSION)}
    metadata |= {"layers": json.dumps(layers), "model": json.dumps(saved.model)}
    filled = {f"{index}.": x for index, x in enumerate(saved.histories) if x and x.store}
    shapes = {
        prefix + name: x
        for prefix, history in filled.items()
        for name, x in history.extent().shapes().items()
    }
    if saved.tokens is not None:
        shapes[_TOKENS] = saved.tokens.dtype, saved.tokens.shape
    entries, end = {}, 0
    # Wide types come first, so that each array is aligned.
    for name, (dtype, shape) in sorted(shapes.items(), key=lambda x: -x[1][0].itemsize):
        entries[name] = _entry(dtype, shape, end)
        end = entries[name]["data_offsets"][1]

    def header(sums: dict[str, int]) -> bytes:
        checksums = {"checksums": json.dumps(_checksums(metadata, sums))}
        text = json.dumps({"__metadata__": metadata | checksums, **entries}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with written_whole(path, seeks=True) as file:
        arrays = _Arrays(file, len(header(dict.fromkeys(entries, 0))), entries)
        for prefix, history in filled.items():
            for name, piece in history.extent().read(history.store):
                arrays.write(prefix + name, piece)
        if saved.tokens is not None:
            arrays.write(_TOKENS, saved.tokens)
        file.seek(0)
        file.write(header(arrays.sums))


def load_histories(path: FilePath, kind: str) -> Saved:
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            return _read(file, kind)
        except _Refusal as refusal:
            raise ValueError(f"{name} {refusal}") from None
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"{name} is a damaged cache file: {error}") from None


class _Refusal(Exception):
    """A file that may be sound, but is not for us."""


def _read(file: BinaryIO, kind: str) -> Saved:
    metadata, entries = _read_header(file)
    if (found := metadata.get("format")) != kind:
        what = f"a {found!r}" if str(found).startswith("causal_attention") else "no cache"
        raise _Refusal(f"holds {what}; expected a file that {kind} saved")
    if (version := int(metadata["version"])) > VERSION:
        raise _Refusal(
            f"has format version {version}, from a newer release; "
            f"expected at most {VERSION}. Upgrade causal-attention"
        )
    is_first = "checksums" not in metadata
    _require(version == (1 if is_first else 2), f"its parts are not those of version {version}")
    if not is_first:
        _check_sums(metadata, {})
    arrays, histories = _Arrays(file, file.tell(), entries), []
    for index, described in enumerate(json.loads(metadata["layers"])):
        history = None if described is None else _checked(described)
        if history is not None and described["form"] is not None:
            prefix, form = f"{index}.", Form.from_description(described["form"])
            extent = history.extent(form, entries[f"{prefix}k"]["shape"][0])
            shapes = {n: x for n, x in extent.shapes().items() if not is_first or n not in CENTRING}
            for name, (dtype, shape) in shapes.items():
                entry = entries[prefix + name]
                fits = entry == _entry(dtype, shape, entry["data_offsets"][0])
                _require(fits, f"{prefix}{name} does not fit its header")
            history = history.filled(extent, functools.partial(arrays.read, prefix), list(shapes))
        histories.append(history)
    if is_first:
        return Saved(histories)
    tokens = None
    if entry := entries.get(_TOKENS):
        batch, length = shape = tuple(entry["shape"])
        fits = entry == _entry(np.dtype(np.int64), shape, entry["data_offsets"][0])
        _require(fits, "its tokens do not fit their header")
        tokens = np.empty((batch, length), np.int64)
        arrays.read("", _TOKENS, tokens)
    _check_sums(metadata, arrays.sums)
    return Saved(histories, json.loads(metadata["model"]), tokens)


def _read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, Any]]:
    """Its arrays then lie within the file, so their sizes are safe to allocate."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    try:
        _require(length <= min(size - 8, _LONGEST_HEADER), "its header ends past its own end")
        entries = json.loads(file.read(length))
        metadata, end = entries.pop("__metadata__", None) or {}, 0
        for first, last in sorted(x["data_offsets"] for x in entries.values()):
            _require(first == end <= last, "its arrays overlap or leave gaps")
            end = last
        _require(8 + length + end == size, f"it has {size:,} of {8 + length + end:,} bytes")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _Refusal(f"is cut short, damaged or no safetensors file: {error}") from None
    return metadata, entries


def _checked(described: dict[str, Any]) -> History:
    window, kept, length, dropped = counts = [
        described[x] for x in ("window", "kept", "length", "dropped")
    ]
    _require(all(type(x) is int and 0 <= x < 2**62 for x in counts), "a count is no whole number")
    _require(not dropped or (window and kept + dropped <= length), "it drops keys that it lacks")
    padding = described.get("padding", 0)
    _require(type(padding) is int and 0 <= padding <= kept, "its padding is not among its keys")
    _require(all(x is None or x in BITS for x in described["types"]), "a type is unknown")
    if described["form"] is None:
        _require(not length, "it has a length but no arrays")
    else:
        form = Form.from_description(described["form"])
        _require(form.framework in ("numpy", "torch", "jax"), "the framework is unknown")
        _require(form.rank in (2, 3, 4), "the number of axes is unknown")
        for name, side in form.sides().items():
            is_known = side.element in BITS and side.given in FLOAT_BITS
            _require(is_known, f"the type of {name} is unknown")
            _require(1 <= side.dim <= MAX_DIM and form.heads > 0, f"{name} has no possible size")
    return History.from_description(described)


def _entry(dtype: np.dtype, shape: tuple[int, ...], first: int) -> dict[str, Any]:
    offsets = [first, first + math.prod(shape) * dtype.itemsize]
    return {
        "dtype": f"{dtype.kind.upper()}{8 * dtype.itemsize}",
        "shape": list(shape),
        "data_offsets": offsets,
    }


def _checksums(metadata: dict[str, str], sums: dict[str, int]) -> dict[str, str]:
    """Of one width, so that the header's length is known before they are."""
    texts = {name: zlib.crc32(metadata[name].encode()) for name in _TEXTS}
    return {name: f"{x:08x}" for name, x in (texts | sums).items()}


def _check_sums(metadata: dict[str, str], sums: dict[str, int]) -> None:
    stated = json.loads(metadata["checksums"])
    for name, checksum in _checksums(metadata, sums).items():
        _require(stated.get(name) == checksum, f"{name!r} does not match its checksum")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
