"""`--test`: what SOLUTION names, and what its runs come to."""

import ast
import functools
import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys

from ...learn.calling.forms import INPUT_TEXTS
from ...learn.checking.cases import as_input
from ...learn.checking.judge import run_cases, write_report
from ...learn.checking.report import Outcome, Report, excerpt, too_much_output, too_slow, with_notes
from ...learn.exercise import Exercise
from ...learn.limits import MAX_IMPORT_TIME
from ...learn.words import quoted
from ..messages import CommandError
from ..paths import NOTEBOOK, PYTHON_SUFFIXES, naming, split_solution, suffix
from ..reading.answer import parse_answer
from ..reading.matrices import listed
from ..reading.printout import find_result
from .program import Run, Script, supervised
from .source import definitions, import_folders, package_of, plausible, reads_input, slow_imports

_FUNCTION_SCRIPT = os.path.join(os.path.dirname(__file__), "function_script.py")
_MOST_CALLS = 200  # of a function, in one child that limits each call itself
_EXPECTED_FORMAT = "a line per row, like [1.0000 0.0000], and nothing else"
_CLASSIC_OUTPUT = re.compile(r"(?:\[-?\d+\.\d{4}(?: -?\d+\.\d{4})*\]\s*)+")


def judge_file(solution: str, seconds: float) -> Report:
    path, expression = split_solution(solution)
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CommandError("is not a file; expected a program, or file.py:function")
        is_python = suffix(path) in PYTHON_SUFFIXES
        if not os.access(path, os.R_OK if is_python else os.X_OK):
            raise CommandError(
                "cannot be run; expected a readable .py file, or an executable "
                "(compile it first, or give a script a '#!' line and chmod +x)"
            )
        if is_python and (expression := expression or _only_plausible(path)):
            return _judge_function(path, expression, seconds)
        return _judge_program(path, is_python, seconds)


def _only_plausible(path: str) -> str:
    """Nothing, if the file is to be run as a program."""
    is_notebook = suffix(path) == NOTEBOOK
    names = plausible(path) if is_notebook or not reads_input(path) else []
    if len(names) > 1:
        raise CommandError(
            f"has several that could be attention, {listed(names)}; "
            f"name one: {_option(path, names[0])}"
        )
    if is_notebook and not names:
        raise CommandError(f"has no function of Q, K and V; found {_defined(path)}")
    return names[0] if names else ""


def _defined(path: str) -> str:
    return listed(list(dict.fromkeys([*plausible(path), *definitions(path)])))


def _option(path: str, name: str) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["--test", f"{path}:{name}"])


def _judge_program(path: str, is_python: bool, seconds: float) -> Report:
    script = None
    if is_python:
        script = Script(slow_imports(path), import_folders(path), package_of(path)[1])
    printed = []
    with supervised([os.path.abspath(path)], seconds, script) as run:

        def solution(form: str, exercise: Exercise) -> Outcome:
            result = run(INPUT_TEXTS[form](as_input(exercise)))
            printed.append(result.out)
            return _failure(result, seconds) or _reading(result, exercise.v.shape)

        form, *others = INPUT_TEXTS
        trials = run_cases(functools.partial(solution, form))
        last = trials[-1]
        if last.outcome.output is None and not last.outcome.is_endless:
            fitting = (x for x in others if solution(x, last.case.exercise).output is not None)
            if other := next(fitting, None):
                form, trials = other, run_cases(functools.partial(solution, other))
        called = f"Run as a program, with {form} on standard input."
        report = write_report(functools.partial(solution, form), trials, called)
    notes = []
    if report and not all(map(_CLASSIC_OUTPUT.fullmatch, printed[-len(trials) :])):
        notes = [f"A judge that compares text would want {_EXPECTED_FORMAT}."]
    elif is_python and all(x.output is None for x in trials) and (names := plausible(path)):
        notes = ["", f"To test a function alone, name it: {_option(path, names[0])}"]
    return with_notes(report, notes)


def _judge_function(path: str, expression: str, seconds: float) -> Report:
    try:
        ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError):
        raise CommandError(
            f"{quoted(expression)} is not Python; expected a name, or a call such as 'Head(16)'"
        ) from None
    command = [sys.executable, "-P", _FUNCTION_SCRIPT, os.path.abspath(path), expression]
    total = MAX_IMPORT_TIME + _MOST_CALLS * seconds
    with supervised([*command, str(seconds), *slow_imports(path)], total) as run:
        result = run("")
    if re.search(r"^Timeout \(", result.err, re.MULTILINE):  # from the child's watchdog
        return Report.of(0, 1, [too_slow(seconds).problem])
    if (failure := _failure(result, total)) or not result.out:
        problem = failure.problem if failure else "Crash: it ended the process."
        return Report.of(0, 1, [problem, *excerpt("Its messages:", result.err)])
    if (fields := json.loads(result.out)) is None:
        raise CommandError(f"has no function named {quoted(expression)}; found {_defined(path)}")
    return Report(**fields)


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


def _reading(result: Run, shape: tuple[int, ...]) -> Outcome:
    outcome = Outcome(shown=result.out, log=result.err)
    try:
        outcome = outcome._replace(output=parse_answer(result.out, shape[1]).numbers)
    except CommandError as error:
        cause = str(error) if result.out.strip() else "it printed nothing"
        advice = (f"Print {_EXPECTED_FORMAT}.",)
        outcome = outcome._replace(problem=f"Wrong format: {cause}.", advice=advice)
    if outcome.output is not None and outcome.output.shape == shape:
        return outcome
    found = find_result(result.out, shape)
    return outcome if found is None else Outcome(found, log=result.err)
