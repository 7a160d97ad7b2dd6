"""`--test`: what SOLUTION names, and what its runs come to."""

import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys

from ...learn.checking.cases import as_input
from ...learn.checking.judge import run_cases, write_report
from ...learn.checking.report import Outcome, excerpt, too_much_output, too_slow
from ...learn.exercise import Exercise
from ...learn.words import printable, quoted
from ..messages import CommandError
from ..paths import naming, suffix
from ..reading.answer import parse_answer
from ..reading.matrices import listed
from .program import Run, supervised
from .source import functions, slow_imports

_FUNCTION_SCRIPT = os.path.join(os.path.dirname(__file__), "function_script.py")
_MOST_CALLS = 200  # of a function, in one child that limits each call itself
_EXPECTED_FORMAT = "a line per row, like [1.0000 0.0000], and nothing else"
_CLASSIC_OUTPUT = re.compile(r"(?:\[-?\d+\.\d{4}(?: -?\d+\.\d{4})*\]\s*)+")


def judge_file(solution: str, seconds: float) -> tuple[bool, str]:
    """Whether the solution passed every case, and the report."""
    path, _, name = solution.rpartition(":")
    if suffix(path) != ".py" or os.path.exists(solution):
        path, name = solution, ""
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CommandError("is not a file; expected a program, or file.py:function")
        is_python = suffix(path) == ".py"
        if not os.access(path, os.R_OK if is_python else os.X_OK):
            raise CommandError(
                "cannot be run; expected a readable .py file, or an executable "
                "(compile it first, or give a script a '#!' line and chmod +x)"
            )
        if path != solution:
            return _judge_function(path, name, seconds)
        return _judge_program(path, is_python, seconds)


def _judge_program(path: str, is_python: bool, seconds: float) -> tuple[bool, str]:
    command = [sys.executable] * is_python + [os.path.abspath(path)]
    printed = []
    with supervised(command, slow_imports(path) if is_python else [], seconds) as run:

        def solution(exercise: Exercise) -> Outcome:
            result = run(as_input(exercise))
            printed.append(result.out)
            return _failure(result, seconds) or _reading(result, exercise.v.shape[1])

        trials = run_cases(solution)
        report = write_report(solution, trials)
    note = ""
    if report and not all(map(_CLASSIC_OUTPUT.fullmatch, printed)):
        note = f"\nA judge that compares text would want {_EXPECTED_FORMAT}."
    elif is_python and not any(printed) and not trials[0].outcome.log and functions(path):
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        target = printable(join([f"{path}:{functions(path)[0]}"]))
        note = f"\n\nTo test a function, name it: --test {target}"
    return bool(report), f"{report}{note}"


def _judge_function(path: str, name: str, seconds: float) -> tuple[bool, str]:
    command = [sys.executable, _FUNCTION_SCRIPT, os.path.abspath(path), name, str(seconds)]
    with supervised(command + slow_imports(path), [], _MOST_CALLS * seconds) as run:
        result = run("")
    if re.search(r"^Timeout \(", result.err, re.MULTILINE):  # from the child's watchdog
        return False, too_slow(seconds).problem
    failure = _failure(result, _MOST_CALLS * seconds)
    last_line = result.out.rstrip("\n").rpartition("\n")[2]
    if failure or not last_line.startswith('{"is_'):
        problem = failure.problem if failure else "Crash: it ended the process."
        return False, "\n".join([problem, *excerpt("Its messages:", result.err)])
    verdict = json.loads(last_line)
    if "is_missing" in verdict:
        raise CommandError(f"has no function named {quoted(name)}; found {listed(functions(path))}")
    return verdict["is_right"], verdict["text"]


def _failure(result: Run, seconds: float) -> Outcome | None:
    if result.is_flooded:
        return too_much_output(max(result.out, result.err, key=len))
    if result.status is None:
        return too_slow(seconds, result.err)
    if result.status == 0:
        return None
    end = f"ended with exit status {result.status}"
    if result.status < 0:
        end = f"was killed by signal {-result.status} ({signal.strsignal(-result.status)})"
    return Outcome(problem=f"Crash: it {end}.", shown=result.out, log=result.err)


def _reading(result: Run, width: int) -> Outcome:
    outcome = Outcome(shown=result.out, log=result.err)
    try:
        return outcome._replace(output=parse_answer(result.out, width).numbers)
    except CommandError as error:
        cause = printable(str(error)) if result.out.strip() else "it printed nothing"
        return outcome._replace(problem=f"Wrong format: {cause}.\nPrint {_EXPECTED_FORMAT}.")
