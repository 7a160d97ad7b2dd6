"""Arrays from .npy, .npz and .safetensors files. Shapes are checked before any data is read."""

import contextlib
import functools
import importlib
import io
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ...learn.exercise import Shape
from ...learn.words import counted, shortened
from ..limits import MAX_NUMBERS
from ..messages import CommandError
from ..paths import suffix
from .matrices import check_count, check_shapes, check_unused, find_names, listed, to_finite

_MAX_NPY_HEADER = 2**14  # NumPy itself refuses a header past 10,000 characters
_MAX_NPY_BYTES = 8 * MAX_NUMBERS + _MAX_NPY_HEADER
_SAFETENSORS_TYPES = {"F64", "F32", "F16", "BF16"} | {
    f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)
}


class _Stored(NamedTuple):
    """An array that has not been read yet."""

    shape: Callable[[], Shape]
    read: Callable[[], np.ndarray]


def read_matrices(path: str) -> dict[str, np.ndarray]:
    with _opened(path) as stored:
        names = find_names(stored)
        check_shapes({name: stored[key].shape() for name, key in names.items()})
        matrices = {name: to_finite(stored[key].read(), key) for name, key in names.items()}
    check_unused(stored, names)
    return matrices


def read_result(path: str) -> np.ndarray:
    """The file's only array, or the one named as `-o` names it, in its own type."""
    with _opened(path) as stored:
        named = [key for key in stored if key.lower() in ("out", "output")] or list(stored)
        if len(named) != 1:
            raise CommandError(f"holds {listed(stored)}; expected one array, or one named out")
        shape = stored[named[0]].shape()
        if 0 in shape:
            raise CommandError("the answer has no numbers; expected one row per query")
        check_count("the answer holds", shape)
        return stored[named[0]].read()


@contextlib.contextmanager
def _opened(path: str) -> Iterator[dict[str, _Stored]]:
    # Python's own `open` says best why a file cannot be read.
    with open(path, "rb") as file, _refusing_damage(suffix(path)):
        if suffix(path) == ".npy":
            reopen = functools.partial(open, path, "rb")
            yield {"out": _npy(reopen, os.path.getsize(path), "the array")}
        elif suffix(path) == ".npz":
            with zipfile.ZipFile(file) as archive:
                members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
                yield {
                    name: _npy(functools.partial(archive.open, info), info.file_size, name)
                    for name, info in members.items()
                }
        else:
            from safetensors import safe_open

            with safe_open(path, "np") as tensors:
                names = tensors.keys()
                yield {name: _tensor(tensors, name) for name in names}


@contextlib.contextmanager
def _refusing_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (CommandError, MemoryError):
        raise
    except Exception as error:  # each decompressor and header parser has types of its own
        reason = shortened(str(error), 120) or type(error).__name__
        raise CommandError(f"cannot be read as {kind}: {reason}") from None


def _npy(open_stream: Callable[[], IO[Any]], size: int, name: str) -> _Stored:
    def declared_shape() -> Shape:
        if size > _MAX_NPY_BYTES:
            raise CommandError(
                f"{name} unpacks to {size:,} bytes; expected at most {MAX_NUMBERS:,} numbers"
            )
        with open_stream() as stream:
            header = io.BytesIO(stream.read(_MAX_NPY_HEADER))
        is_first_version = npy.read_magic(header) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(header)
        if dtype.kind not in "fiu":
            found = "pickled objects" if dtype.hasobject else str(dtype)
            hint = " (.npz cannot name bfloat16: use .safetensors)" if dtype.str[1:] == "V2" else ""
            raise CommandError(f"{name} holds {found}; expected floats or integers{hint}")
        count = math.prod(shape)
        if count <= MAX_NUMBERS and count * dtype.itemsize > size - header.tell():
            raise CommandError(f"{name} is cut short; expected {counted(count, 'number')}")
        return shape

    def read() -> np.ndarray:
        with open_stream() as stream:
            return npy.read_array(stream, allow_pickle=False)

    return _Stored(declared_shape, read)


def _tensor(tensors: Any, name: str) -> _Stored:
    def declared_shape() -> Shape:
        _prepare_type(tensors.get_slice(name).get_dtype(), name)
        return tuple(tensors.get_slice(name).get_shape())

    return _Stored(declared_shape, functools.partial(tensors.get_tensor, name))


def _prepare_type(stored_type: str, name: str) -> None:
    if stored_type not in _SAFETENSORS_TYPES:
        raise CommandError(f"{name} holds {stored_type}; expected F64, F32, F16, BF16 or integers")
    if stored_type == "BF16":
        try:
            importlib.import_module("ml_dtypes")  # teaches NumPy the type
        except ImportError:
            raise CommandError(
                f"{name} holds bfloat16, which needs ml_dtypes: pip install ml_dtypes"
            ) from None
