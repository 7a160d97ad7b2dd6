"""A program that can be run on one text after another, through the supervisor."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...learn.limits import MAX_PRINTED
from ..messages import CommandError

_SUPERVISOR = os.path.join(os.path.dirname(__file__), "supervisor.py")
_CAN_FORK = sys.platform == "linux"  # on macOS, system libraries crash in a forked child


class Script(NamedTuple):
    preload: list[str]  # libraries that are slow to import
    folders: list[str]  # in which its own imports lie, its own folder first
    package: str


class Run(NamedTuple):
    status: int | None  # None if it had to be stopped; below 0 for a signal
    out: str
    err: str
    is_flooded: bool


@contextlib.contextmanager
def supervised(
    command: list[str], seconds: float, script: Script | None = None
) -> Iterator[Callable[[str], Run]]:
    """With `script`, the command is a Python file."""
    job = {
        "command": command,
        "fork": _CAN_FORK and script is not None,
        "script": script and script._asdict(),
        "seconds": seconds,
        "most_bytes": MAX_PRINTED,
    }
    with subprocess.Popen(
        [sys.executable, "-P", _SUPERVISOR, json.dumps(job)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # Ctrl-C reaches the supervisor too
        bufsize=0,
    ) as supervisor:
        assert supervisor.stdin is not None and supervisor.stdout is not None
        requests, replies = supervisor.stdin, open(supervisor.stdout.fileno(), closefd=False)  # noqa: SIM115

        def run(text: str) -> Run:
            try:
                requests.write(json.dumps(text).encode() + b"\n")
                reply = json.loads(replies.readline())
            except (BrokenPipeError, ValueError):
                raise CommandError("the process that runs it has ended unexpectedly") from None
            if "refusal" in reply:
                raise CommandError(
                    f"cannot be started: {reply['refusal']}; expected a .py file, a compiled "
                    "program, or a script whose first line is '#!' and an installed interpreter"
                )
            return Run(**reply)

        try:
            yield run
        finally:
            supervisor.terminate()
