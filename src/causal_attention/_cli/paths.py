"""What a file's name says, and how errors name the file."""

import contextlib
import os
import re
from collections.abc import Iterator

from .messages import CommandError

STANDARD_STREAM = "-"
NOTEBOOK = ".ipynb"
PYTHON_SUFFIXES = (".py", NOTEBOOK)


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def split_solution(solution: str) -> tuple[str, str]:
    """The file and the expression of `file.py:Head(16)`. Either may hold a colon itself."""
    splits = [
        (solution[: x.start()], solution[x.end() :].strip()) for x in re.finditer(":", solution)
    ]
    named = (split for split in splits if suffix(split[0]) in PYTHON_SUFFIXES)
    return (solution, "") if os.path.exists(solution) else next(named, (solution, ""))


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
