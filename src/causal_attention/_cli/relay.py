"""Stands between a program and whoever signals it or waits for it, and changes nothing."""

import contextlib
import ctypes
import resource
import signal
import subprocess
from collections.abc import Sequence

from .messages import CommandError

_PR_SET_PDEATHSIG = 1
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}  # these leave no core file
_RELAYED = _ENDING | {signal.SIGQUIT}
_GRACE = 0.1  # seconds; a service manager signals its processes one after another


def run_to_end(program: str, command: Sequence[str], environment: dict[str, str]) -> int:
    """Forwards the signals that are sent to us alone: llama-server takes a second one badly."""
    awaited = _RELAYED | {signal.SIGCHLD}
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # no server outlives us

    with contextlib.ExitStack() as stack:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard the status
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        try:
            bystander = stack.enter_context(_bystander())
            child = subprocess.Popen(
                command, executable=program, env=environment, close_fds=False, preexec_fn=in_child
            )
        except OSError as error:
            raise CommandError(f"cannot start {error.filename}: {error.strerror}") from None
        while (status := child.poll()) is None:
            sent = signal.sigtimedwait(awaited, 1)
            if sent and sent.si_signo in _RELAYED:
                try:
                    bystander.wait(_GRACE)
                except subprocess.TimeoutExpired:
                    child.send_signal(sent.si_signo)
            if bystander.poll() is not None:
                while signal.sigtimedwait(_RELAYED, _GRACE):  # the program has had these too
                    pass
                bystander = stack.enter_context(_bystander())
    return status


def _bystander() -> subprocess.Popen[bytes]:
    """A signal does not say who else got it. This process dies of one that is sent to all."""

    def unshield() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in _RELAYED:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _RELAYED)

    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=unshield)


def end_like(status: int) -> int:
    """A shell leaves its loop only if its own child dies of the Ctrl-C."""
    if -status in _ENDING:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
