"""The command as a process: every failure and warning becomes one line, and an exit status."""

import contextlib
import errno
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence

from .messages import CommandError, discard_unwritten, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .script import UsersScript

_BAD_INPUT = 2
_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
_IS_WINDOWS = sys.platform == "win32"


def run_to_status(argv: Sequence[str] | None) -> int:
    found = _answered(sys.argv[1:] if argv is None else argv)
    return found if isinstance(found, int) else found.run()  # a script's failures are its own


def _answered(argv: Sequence[str]) -> "int | UsersScript":
    try:
        if "--run" in argv:  # before NumPy starts threads, which would take the program's signals
            with _loading():
                from .launch import launch
            return launch(argv)
        if sys.stdout is None:
            raise CommandError("standard output is closed")
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Redirected, Windows would write a legacy code page, which the command cannot read.
            encoding = "utf-8" if _IS_WINDOWS and "PYTHONIOENCODING" not in os.environ else None
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except CommandError as error:
        report("error", str(error))
    except MemoryError:
        report("error", "not enough memory for this input")
    except OSError as error:  # files report their own, so this one is about standard output
        discard_unwritten(sys.stdout)
        if isinstance(error, BrokenPipeError) or (_IS_WINDOWS and error.errno == errno.EINVAL):
            return _CLOSED_PIPE
        report("error", f"cannot write the output: {error.strerror or error}")
    return _BAD_INPUT


def _run(argv: Sequence[str]) -> int:
    with _loading():
        from .arguments import parse_arguments
        from .command import run

    arguments = parse_arguments(argv)
    if arguments.needs_kernel():
        with _loading():
            importlib.import_module(".._backends.cpu", __package__)
    return run(arguments)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """Around imports, which may refuse a setting or warn of a lesser build.

    Ctrl-C waits for their end: an extension module would turn it into an ImportError.
    """
    with contextlib.ExitStack() as stack:
        pressed: list[int] = []
        stack.callback(lambda: signal.raise_signal(signal.SIGINT) if pressed else None)
        with contextlib.suppress(ValueError):  # only the main thread hears of signals
            handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
            stack.callback(signal.signal, signal.SIGINT, handler or signal.SIG_DFL)
        showing, warnings.showwarning = warnings.showwarning, _show_warning
        stack.callback(setattr, warnings, "showwarning", showing)
        try:
            yield
        except (ImportError, ValueError, Warning) as error:
            raise CommandError(" ".join(str(error).split())) from None


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    report("warning", str(message))
