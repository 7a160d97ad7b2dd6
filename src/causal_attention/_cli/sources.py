"""Opens the files that the command reads, and names them in errors."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from .exercise import Matrices
from .limits import MAX_TEXT_BYTES
from .messages import CommandError, report
from .text_input import parse_matrices

STANDARD_STREAM = "-"
_BLOCK_BYTES = 2**16


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def read_matrices(path: str) -> Matrices:
    with naming(path):
        if suffix(path) == ".npy":
            raise CommandError("an .npy file holds one array; expected q, k and v in an .npz file")
        if suffix(path) in (".npz", ".safetensors"):
            from .array_input import read_npz, read_safetensors

            return read_npz(path) if suffix(path) == ".npz" else read_safetensors(path)
        return parse_matrices(read_text(path))


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the file's name in front of whatever goes wrong with it."""
    prefix = "" if path == STANDARD_STREAM else f"{path}: "
    try:
        yield
    except BrokenPipeError:
        raise  # as quiet behind -o as on standard output
    except OSError as error:
        raise CommandError(f"{prefix or 'standard input: '}{error.strerror or error}") from None
    except CommandError as error:
        raise CommandError(f"{prefix}{error}") from None


def read_text(path: str) -> str:
    if path != STANDARD_STREAM:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size)
            return decode(_read_bytes(file))
    if sys.stdin is None:
        raise CommandError("standard input is closed; expected a FILE")
    if sys.stdin.isatty():
        report("note", "reading what you type, up to Ctrl-D; --help shows an example")
    return decode(_read_bytes(sys.stdin.buffer))


def decode(data: bytes | bytearray) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"line {line}: the text is not UTF-8 (byte 0x{error.object[error.start]:02x}); "
            "save it as UTF-8"
        ) from None


def _read_bytes(file: BinaryIO) -> bytearray:
    """In blocks, because one read of the limit's size would allocate that much."""
    data = bytearray()
    while True:
        block = file.read(_BLOCK_BYTES)
        data += block
        _check_size(len(data))
        if len(block) < _BLOCK_BYTES:  # asking again would take a second Ctrl-D
            return data


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise CommandError(
            f"the text is too long; expected at most {MAX_TEXT_BYTES:,} bytes. "
            "An .npz or .safetensors file can hold more"
        )
