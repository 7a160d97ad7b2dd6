"""Files that appear whole or not at all, and never in place of an input."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from ..messages import CommandError
from ..paths import STANDARD_STREAM, naming


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    with naming(path):
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:  # a pipe or /dev/null must stay what it is
                yield stream
            return
        target = os.path.realpath(path)
        draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.part")
        try:
            with open(draft, "xb") as file:
                if os.path.exists(target):
                    os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)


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
