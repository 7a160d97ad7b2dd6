"""Writes the result: as rows of text, or to a file that appears whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np

from .exercise import head_name
from .messages import CommandError
from .sources import STANDARD_STREAM, naming, suffix


def text_lines(output: np.ndarray, decimals: int) -> Iterator[str]:
    """`[1.0000 0.0000]` per row, under a `# head 0` comment if there are several heads."""
    template = f"[{_row_template(output, decimals, ' ')}]\n"
    for index in np.ndindex(output.shape[:-2]):
        if output.size > output[index].size:
            yield f"# {head_name(index)}\n"
        for row in output[index]:
            yield template.format(*row.tolist())


def _csv_lines(output: np.ndarray, decimals: int) -> Iterator[str]:
    template = _row_template(output, decimals, ",") + "\n"
    for row in output.reshape(-1, output.shape[-1]):
        yield template.format(*row.tolist())


def _row_template(output: np.ndarray, decimals: int, separator: str) -> str:
    return separator.join([f"{{:z.{decimals}f}}"] * output.shape[-1])  # z: never -0.0000


def write_output(path: str, output: np.ndarray, decimals: int) -> None:
    kind = suffix(path)
    with replacing(path) as file:
        if kind == ".npy":
            np.save(file, output)
        elif kind == ".npz":
            np.savez(file, out=output)
        elif kind == ".safetensors":
            from safetensors.numpy import save

            file.write(save({"out": np.ascontiguousarray(output)}))
        else:
            lines = (_csv_lines if kind == ".csv" else text_lines)(output, decimals)
            file.writelines(map(str.encode, lines))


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
