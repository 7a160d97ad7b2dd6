"""Errors and warnings: one line each on standard error."""

import os
import sys
from typing import TextIO

from ..learn.words import printable

PROGRAM = "causal-attention"


class CommandError(Exception):
    """Something the user can put right. It ends the run with status 2."""


def report(kind: str, message: str) -> None:
    print_aside(f"{PROGRAM}: {kind}: {printable(message)}")


def print_aside(text: str) -> None:
    """A message that cannot be written is lost, and changes neither the result nor the status."""
    if sys.stderr is not None:
        try:
            print(text, file=sys.stderr, flush=True)
        except ValueError:  # a script has closed it
            pass
        except OSError:
            discard_unwritten(sys.stderr)


def discard_unwritten(stream: TextIO) -> None:
    """Otherwise Python tries again at exit, and ends with a traceback and a status of its own."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
