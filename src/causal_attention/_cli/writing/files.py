"""Files that appear whole or not at all, and never in place of an input."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from ..._files import written_whole
from ..messages import CommandError
from ..paths import STANDARD_STREAM, naming


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """`written_whole`, with the file named in any error."""
    with naming(path), written_whole(path) as file:
        yield file


def write_text(path: str | None, text: str) -> None:
    """To standard output if there is no path."""
    if path is None:
        sys.stdout.write(text)
        return
    with replacing(path) as file:
        file.write(text.encode())


def check_destinations(
    destinations: Mapping[str, str | None], sources: Mapping[str, str | None]
) -> None:
    """Refuses before the work what could not, or must not, be written after it.

    Both mappings go from a file's role, as messages name it, to its path.
    """
    taken = {role: path for role, path in sources.items() if path is not None}
    for option, path in destinations.items():
        if path is None:
            continue
        for role, other in taken.items():
            if _is_same_file(path, other):
                raise CommandError(f"{option} {path} would overwrite {role}; choose another name")
        folder = os.path.dirname(os.path.realpath(path))
        if os.path.isdir(path) or not os.path.basename(path):
            raise CommandError(f"{option} '{path}' names a folder; expected a file")
        if not os.path.exists(path) and not os.path.isdir(folder):
            raise CommandError(f"{option} {path}: the folder {folder} does not exist")
        if not os.access(path if os.path.exists(path) else folder, os.W_OK):
            raise CommandError(f"{option} {path}: no permission to write there")
        taken[f"the file of {option}"] = path


def _is_same_file(path: str, other: str) -> bool:
    try:
        status = os.stat(0 if other == STANDARD_STREAM else other)
        return stat.S_ISREG(status.st_mode) and os.path.samestat(os.stat(path), status)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)
