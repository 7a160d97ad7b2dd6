"""A script that runs `learn.check` on something in a file, and prints the verdict as JSON.

Its arguments are the file, the expression that gives the solution, the time limit, and the
libraries to import first.
"""

import ast
import contextlib
import dataclasses
import faulthandler
import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from causal_attention._cli.running.loading import LoadError, load
from causal_attention.learn.checking.function import examine, is_testable
from causal_attention.learn.checking.guard import guarded
from causal_attention.learn.checking.report import Outcome, Report, excerpt
from causal_attention.learn.limits import MAX_IMPORT_TIME


def verdict(path: str, expression: str, seconds: float) -> Report | None:
    """None if the file has nothing of that name."""

    def run(call: Callable[[], Any], is_import: bool = False) -> tuple[Any, Outcome]:
        """Ends the process if it outlives the alarm, as in native code or under a bare `except`."""
        limit = max(seconds, MAX_IMPORT_TIME * is_import)
        faulthandler.dump_traceback_later(limit + 1, exit=True, file=2)
        return guarded(call, limit)

    try:
        names = load(path, expression, run)
    except LoadError as error:
        return _not_loaded(error)
    if expression.isidentifier() and not is_testable(names.get(expression)):
        return None
    solution, outcome = run(lambda: eval(expression, names))
    if outcome.problem or not is_testable(solution):
        problem = outcome.problem or "It is neither a function nor a module."
        lines = [f"No verdict: {expression} gives nothing to test. {problem}"]
        return Report.of(0, 0, lines + excerpt("Its messages:", outcome.log))
    return examine(solution, run, seconds)


def _not_loaded(error: LoadError) -> Report:
    outcome = error.outcome
    lines = [
        f"No case was run, because the file did not load. {outcome.problem}",
        *excerpt("Its messages:", outcome.shown + outcome.log),
    ]
    if error.statement and any(x in ast.unparse(error.statement) for x in ("input(", "stdin")):
        lines.append('Code that reads the input belongs under `if __name__ == "__main__":`.')
    return Report.of(0, 1, lines)


if __name__ == "__main__":
    os.environ["MPLBACKEND"] = "Agg"  # or a lesson's `plt.show()` would wait for its window
    for library in sys.argv[4:]:
        with contextlib.suppress(Exception):  # the file will meet the error itself
            importlib.import_module(library)
    sys.setswitchinterval(1e-4)  # busy threads that it leaves behind then cost little
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # nor can their prints mix with the verdict
    report = verdict(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    print(json.dumps(report, default=dataclasses.asdict), file=replies, flush=True)
    os._exit(0)  # Python would wait for those threads
