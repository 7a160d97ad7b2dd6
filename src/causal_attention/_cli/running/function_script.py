"""A script that runs `learn.check` on a function in a file, and prints the verdict as JSON.

Its arguments are the file, the function's name, the time limit, and the libraries to import first.
"""

import contextlib
import faulthandler
import functools
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from causal_attention.learn.checking.function import check
from causal_attention.learn.checking.guard import guarded
from causal_attention.learn.checking.report import excerpt


def watched(function: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    """Ends the process if a call outlives its alarm, as in native code or under a bare `except`."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        faulthandler.dump_traceback_later(seconds + 1, exit=True, file=2)
        try:
            return function(*arguments)
        finally:
            faulthandler.cancel_dump_traceback_later()

    return call


def verdict(path: str, name: str, seconds: float) -> dict[str, object]:
    sys.argv = [path]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    members, loading = guarded(watched(lambda: runpy.run_path(path), seconds), seconds)
    if loading.problem:
        lines = [
            f"No case was run, because the file did not load. {loading.problem}",
            *excerpt("Its messages:", loading.shown + loading.log),
            'Code that reads the input belongs under `if __name__ == "__main__":`.',
        ]
        reads_input = "SyntaxError" not in loading.problem and "Module" not in loading.problem
        return {"is_right": False, "text": "\n".join(lines if reads_input else lines[:-1])}
    if not callable(members.get(name)):
        return {"is_missing": True}
    report = check(watched(members[name], seconds), time_limit=seconds)
    return {"is_right": bool(report), "text": str(report)}


if __name__ == "__main__":
    for library in sys.argv[4:]:
        with contextlib.suppress(Exception):  # the file will meet the error itself
            importlib.import_module(library)
    print("\n" + json.dumps(verdict(sys.argv[1], sys.argv[2], float(sys.argv[3]))))
