"""What a file's name says, and how errors name the file."""

import contextlib
import os
from collections.abc import Iterator

from .messages import CommandError

STANDARD_STREAM = "-"


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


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
