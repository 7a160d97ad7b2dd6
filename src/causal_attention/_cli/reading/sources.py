"""Opens what the command reads, and picks the reader."""

import os
import sys
from typing import BinaryIO

from ..limits import MAX_TEXT_BYTES
from ..messages import CommandError, report
from ..paths import PYTHON_SUFFIXES, STANDARD_STREAM, naming, split_solution, suffix
from .matrices import Given, to_inputs
from .text_input import parse_matrices

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")
_BLOCK_BYTES = 2**16


def read_inputs(path: str) -> Given:
    with naming(path):
        if suffix(split_solution(path)[0]) in PYTHON_SUFFIXES:
            raise CommandError(
                "is code; expected Q, K and V. To test the code, put --test before it"
            )
        if suffix(path) == ".npy":
            raise CommandError("an .npy file holds one array; expected q, k and v in an .npz file")
        if suffix(path) in ARRAY_SUFFIXES:
            from .array_input import read_matrices

            return to_inputs(read_matrices(path))
        text = read_text(path)
        if "{" in text:
            from .json_input import find_json, parse_json

            if found := find_json(text):
                return to_inputs(parse_json(found))
        return to_inputs(parse_matrices(text))


def read_text(path: str) -> str:
    if path != STANDARD_STREAM:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size)
            return decode(_read_bytes(file))
    if sys.stdin is None:
        raise CommandError("standard input is closed; expected a FILE")
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        report("note", f"reading what you type, up to {end}; --help shows an example")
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
