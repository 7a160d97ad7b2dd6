"""A script that runs one program many times, each time in a new process and within limits.

Its argument is a job in JSON. For each line of standard input, a JSON string, it runs the program
on that text and answers with a line of JSON. On Linux a Python program is forked from here, with
its large libraries already imported: starting afresh takes seconds for each case of a PyTorch
solution. Since the limits are kept here, they hold even if the command itself is killed.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import types
from typing import IO, Any

_POLL_SECONDS = 0.002


class _Fork:
    """As much of `subprocess.Popen` as is needed here."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def serve(job: dict[str, Any]) -> bool:
    """Returns True in a forked child, which is then to become the program."""
    preload = job["script"]["preload"] if job["script"] else []
    if preload and not job["fork"]:
        job["seconds"] += 2 * _seconds_to_import(preload)
    for name in preload if job["fork"] else ():
        with contextlib.suppress(Exception):  # the program will meet the error itself
            importlib.import_module(name)
    gc.freeze()  # or each child would copy every page as it collects garbage at its exit
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for request in sys.stdin:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)]
            files[0].write(json.loads(request).encode())
            files[0].seek(0)
            try:
                child = _start(job, files)
            except OSError as error:
                print(json.dumps({"refusal": error.strerror}), flush=True)
                continue
            if child is None:
                return True
            reply = _watch(child, job, files[1:])
        print(json.dumps(reply), flush=True)
    return False


def _seconds_to_import(names: list[str]) -> float:
    """Each case of a program that is not forked pays this, through no fault of its own."""
    start = time.monotonic()
    command = [sys.executable, "-P", "-c", f"import {', '.join(names)}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return time.monotonic() - start


def _start(job: dict[str, Any], files: list[Any]) -> "subprocess.Popen[bytes] | _Fork | None":
    if not job["fork"]:
        stdin, stdout, stderr = files
        again = [sys.executable, "-P", __file__, json.dumps(job | {"is_child": True})]
        return subprocess.Popen(
            again if job["script"] else job["command"],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        )
    if pid := os.fork():
        return _Fork(pid)
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number, file in enumerate(files):
        os.dup2(file.fileno(), number)
    return None


def _watch(
    child: "subprocess.Popen[bytes] | _Fork", job: dict[str, Any], outputs: list[Any]
) -> dict[str, Any]:
    def is_flooded() -> bool:
        return bool(sum(os.fstat(file.fileno()).st_size for file in outputs) > job["most_bytes"])

    deadline = time.monotonic() + job["seconds"]
    try:
        while (status := child.poll()) is None and time.monotonic() < deadline and not is_flooded():
            time.sleep(_POLL_SECONDS)
    finally:
        if hasattr(os, "killpg"):  # with whatever the program has started
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        child.kill()
    out, err = (_text(file, job["most_bytes"]) for file in outputs)
    return {"status": status, "out": out, "err": err, "is_flooded": is_flooded()}


def _text(file: IO[bytes], most_bytes: int) -> str:
    file.seek(0)
    return file.read(most_bytes).decode("utf-8-sig", "replace").replace("\r\n", "\n")


def become(path: str, folders: list[str], package: str) -> None:
    """Does what `python program.py` does, down to the traceback, and finds its package too."""
    sys.argv, sys.path = [path], [folders[0], *sys.path, *folders[1:]]
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    program.__file__, program.__package__ = path, package
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec")
        exec(code, vars(program))
    except Exception as error:
        assert error.__traceback__ is not None
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    _job = json.loads(sys.argv[1])
    if "is_child" in _job or serve(_job):
        become(_job["command"][0], _job["script"]["folders"], _job["script"]["package"])
