"""Calls a learner's code in this process, and stops an endless loop or endless printing."""

import contextlib
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..limits import MAX_PRINTED
from .report import Outcome, too_much_output, too_slow

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class _TooSlow(BaseException):
    """Not an Exception, so that it passes through the learner's `except Exception`."""


class _TooMuchOutput(BaseException):
    pass


class _Log(io.StringIO):
    def write(self, text: str) -> int:
        written = super().write(text)
        if self.tell() > MAX_PRINTED:
            raise _TooMuchOutput
        return written


def guarded(call: Callable[[], Any], seconds: float) -> tuple[Any, Outcome]:
    """What `call` returned, and an outcome that has a `problem` if it did not return."""
    log = _Log()
    try:
        with (
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            _alarm(seconds),
        ):
            value = call()
        return value, Outcome(log=log.getvalue())
    except _TooSlow as stop:
        return None, too_slow(seconds, "It was at:\n" + "".join(_own_frames(stop).format()))
    except _TooMuchOutput:
        return None, too_much_output(log.getvalue())
    except (Exception, SystemExit) as error:
        summary = traceback.TracebackException.from_exception(error)
        summary.stack = _own_frames(error)
        steps, frame = [], error.__traceback__
        while frame is not None:
            steps.append(frame.tb_lasti)
            frame = frame.tb_next
        return None, Outcome(
            problem=f"Crash: it raised {type(error).__name__}.",
            log=log.getvalue() + "".join(summary.format()),
            progress=tuple(steps),
        )


def _own_frames(error: BaseException) -> traceback.StackSummary:
    frames = traceback.extract_tb(error.__traceback__)
    ours = (_PACKAGE_FOLDER, "<frozen ")
    return traceback.StackSummary.from_list([f for f in frames if not f.filename.startswith(ours)])


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Python runs signal handlers in the main thread only, so other threads have no limit."""
    if (
        not hasattr(signal, "setitimer")
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    modules = len(sys.modules)

    def ring(*_: object) -> None:
        nonlocal modules
        if len(sys.modules) == modules:
            raise _TooSlow
        modules = len(sys.modules)  # importing PyTorch is slow, but no endless loop

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, *timer)
