"""Q, K and V from .npz and .safetensors files. Shapes are checked before any data is read."""

import contextlib
import importlib
import io
import math
import zipfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib import format as npy

from .exercise import Matrices, Shape, check_shapes
from .limits import MAX_NUMBERS
from .messages import CommandError, counted, quoted, report, shortened

_MAX_NPY_HEADER = 2**14  # NumPy itself refuses a header past 10,000 characters
_MAX_MEMBER_BYTES = 8 * MAX_NUMBERS + _MAX_NPY_HEADER
_SAFETENSORS_TYPES = {"F64", "F32", "F16", "BF16"} | {
    f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)
}


def read_npz(path: str) -> Matrices:
    with open(path, "rb") as file, _refusing_damage(".npz"), zipfile.ZipFile(file) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        names = _find_names(members)
        check_shapes(*(_declared_shape(archive, members[name], name) for name in names))
        arrays = []
        for name in names:
            with archive.open(members[name]) as member:
                arrays.append(_as_float64(npy.read_array(member, allow_pickle=False), name))
    _mention_unused(members, names)
    return arrays[0], arrays[1], arrays[2]


def read_safetensors(path: str) -> Matrices:
    from safetensors import safe_open

    # Python's own `open` says best why a file cannot be read.
    with open(path, "rb"), _refusing_damage(".safetensors"), safe_open(path, "np") as file:
        stored = file.keys()
        names = _find_names(stored)
        check_shapes(*(tuple(file.get_slice(name).get_shape()) for name in names))
        for name in names:
            _prepare_type(file.get_slice(name).get_dtype(), name)
        q, k, v = (_as_float64(file.get_tensor(name), name) for name in names)
    _mention_unused(stored, names)
    return q, k, v


@contextlib.contextmanager
def _refusing_damage(suffix: str) -> Iterator[None]:
    try:
        yield
    except (CommandError, MemoryError):
        raise
    except Exception as error:  # each decompressor and header parser has types of its own
        reason = shortened(str(error), 120) or type(error).__name__
        raise CommandError(f"cannot be read as {suffix}: {reason}") from None


def _find_names(stored: Iterable[str]) -> list[str]:
    names = []
    for wanted in "qkv":
        matches = [name for name in stored if name.lower() == wanted]
        if len(matches) > 1:
            raise CommandError(f"holds both {wanted} and {wanted.upper()}; expected one of them")
        if not matches:
            raise CommandError(
                f"has no array named {wanted}; expected q, k and v, found {_listed(list(stored))}"
            )
        names += matches
    return names


def _mention_unused(stored: Iterable[str], used: list[str]) -> None:
    """A stored `scale` or `mask` might be thought to apply."""
    if unused := [name for name in stored if name not in used]:
        report("warning", f"only q, k and v are read; ignored {_listed(unused)}")


def _listed(names: list[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(quoted, names[:shown])) + rest or "none"


def _declared_shape(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> Shape:
    if info.file_size > _MAX_MEMBER_BYTES:
        raise CommandError(
            f"{name} unpacks to {info.file_size:,} bytes; expected at most {MAX_NUMBERS:,} numbers"
        )
    with archive.open(info) as member:
        header = io.BytesIO(member.read(_MAX_NPY_HEADER))
    is_first_version = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(header)
    if dtype.kind not in "fiu":
        found = "pickled objects" if dtype.hasobject else str(dtype)
        hint = " (.npz cannot name bfloat16: use .safetensors)" if dtype.str[1:] == "V2" else ""
        raise CommandError(f"{name} holds {found}; expected floats or integers{hint}")
    count = math.prod(shape)
    if count <= MAX_NUMBERS and count * dtype.itemsize > info.file_size - header.tell():
        raise CommandError(f"{name} is cut short; expected {counted(count, 'number')}")
    return shape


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


def _as_float64(array: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        array = array.astype(np.float64, copy=False)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        index = np.unravel_index(is_finite.argmin(), array.shape)
        where = ", ".join(map(str, index))
        raise CommandError(f"{name}[{where}] is {array[index]}; expected a finite number")
    return array
