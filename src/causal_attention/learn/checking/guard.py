"""Calls a learner's code in this process, and stops an endless loop or endless printing."""

import contextlib
import ctypes
import inspect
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

Guard = Callable[[Callable[[], Any]], tuple[Any, Outcome]]

_MISFITS = TypeError, ValueError, LookupError, AttributeError, RuntimeError, AssertionError
_DISPATCHER = os.path.join("torch", "nn", "modules", "module.py")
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
        frames = _own(traceback.extract_tb(stop.__traceback__))
        return None, too_slow(seconds, "It was at:\n" + "".join(frames.format()))
    except _TooMuchOutput:
        return None, too_much_output(log.getvalue())
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        summary = traceback.TracebackException.from_exception(error)
        summary.stack = _own(summary.stack)
        steps, frame = [], error.__traceback__
        while frame is not None:
            steps.append(frame.tb_lasti)
            frame = frame.tb_next
        return None, Outcome(
            problem=f"Crash: it raised {type(error).__name__}.",
            log=log.getvalue() + "".join(summary.format()),
            progress=tuple(steps),
            may_be_misfit=_may_be_misfit(error),
        )


def _may_be_misfit(error: BaseException) -> bool:
    """No input makes a library lack a function, or a function lack a body."""
    is_typo = isinstance(error, AttributeError) and inspect.ismodule(error.obj)
    is_unfinished = isinstance(error, NotImplementedError | RecursionError)
    return isinstance(error, _MISFITS) and not is_typo and not is_unfinished


def _own(frames: traceback.StackSummary) -> traceback.StackSummary:
    ours = (_PACKAGE_FOLDER, "<frozen ")
    return traceback.StackSummary.from_list(
        [x for x in frames if not (x.filename.startswith(ours) or x.filename.endswith(_DISPATCHER))]
    )


def _alarm(seconds: float) -> contextlib.AbstractContextManager[None]:
    modules = len(sys.modules)

    def is_due() -> bool:
        """Importing PyTorch is slow, but no endless loop."""
        nonlocal modules
        before, modules = modules, len(sys.modules)
        return before == modules

    has_signals = hasattr(signal, "setitimer")
    is_main = threading.current_thread() is threading.main_thread()
    return (_signal_alarm if has_signals and is_main else _thread_alarm)(seconds, is_due)


@contextlib.contextmanager
def _signal_alarm(seconds: float, is_due: Callable[[], bool]) -> Iterator[None]:
    """Unlike a thread, a signal also ends a sleep or a wait."""

    def ring(*_: object) -> None:
        if is_due():
            raise _TooSlow

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, *timer)


@contextlib.contextmanager
def _thread_alarm(seconds: float, is_due: Callable[[], bool]) -> Iterator[None]:
    caller, ended, lock = ctypes.c_ulong(threading.get_ident()), threading.Event(), threading.Lock()

    def watch() -> None:
        while not ended.wait(seconds):
            with lock:
                if not ended.is_set() and is_due():
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(caller, ctypes.py_object(_TooSlow))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            ended.set()
