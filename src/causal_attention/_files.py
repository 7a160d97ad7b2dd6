"""Files that appear whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def written_whole(path: "str | os.PathLike[str]", seeks: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete.

    A stream of this process, such as /dev/stdout, is continued: it may be the end of a log.
    With `seeks`, the file can seek even where `path` is a pipe.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        through = _drafted if seeks else contextlib.nullcontext
        # A pipe or /dev/null must stay what it is.
        with open(path, "wb") as stream, through(stream) as file:
            yield file
        return
    if (descriptor := _descriptor(os.fspath(path))) is not None:
        # By way of a draft, because a file that is open for appending cannot seek back.
        with open(descriptor, "wb", closefd=False) as stream, _drafted(stream) as file:
            yield file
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
    except OSError as error:
        if error.filename == draft:  # a name that the caller never gave
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


@contextlib.contextmanager
def _drafted(stream: BinaryIO) -> Iterator[BinaryIO]:
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        shutil.copyfileobj(draft, stream)


def _descriptor(path: str) -> int | None:
    """The open stream that `path` names, or standard output or error if either goes there."""
    if not os.path.exists(path):
        return None
    for number in (1, 2):
        with contextlib.suppress(OSError):  # it may be closed
            if os.path.samestat(os.stat(path), os.fstat(number)):
                return number
    while os.path.realpath(os.path.dirname(path)) != os.path.realpath("/dev/fd"):
        if not os.path.islink(path):
            return None
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return int(os.path.basename(path))
