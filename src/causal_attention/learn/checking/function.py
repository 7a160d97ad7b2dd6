"""`learn.check`: tests a function, with the kind of matrix that it was written for."""

import contextlib
import functools
import inspect
import reprlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..arrays import as_float64
from ..exercise import Exercise
from ..limits import MAX_TIME_LIMIT, TIME_LIMIT
from .guard import guarded
from .judge import Solution, Trial, run_cases, write_report
from .report import Outcome, Report

Converter = Callable[[np.ndarray], Any]


def check(function: Callable[..., Any], *, time_limit: float = TIME_LIMIT) -> Report:
    """Tests `function(q, k, v)`, which takes three (n, d) matrices and returns one.

    It may be written for lists, NumPy or PyTorch. It is right if it agrees to 4 decimals, give or
    take the last. The report is true if every case passes, and its text says which step is wrong.
    `time_limit` is in seconds for each call.
    """
    if not callable(function):
        raise TypeError(f"function is {reprlib.repr(function)}; expected a function of q, k and v")
    if not 0 < time_limit <= MAX_TIME_LIMIT:
        raise ValueError(f"time_limit is {time_limit}; expected above 0, at most {MAX_TIME_LIMIT}")
    attempts: list[tuple[Solution, list[Trial]]] = []
    for convert in _converters(function):
        solution = functools.partial(_call, function, convert, time_limit)
        trials = run_cases(solution)
        if trials[-1].outcome.is_endless or all(trial.passed for trial in trials):
            return write_report(solution, trials)
        attempts.append((solution, trials))
    return write_report(*max(attempts, key=lambda attempt: _merit(attempt[1])))


def _converters(function: Callable[..., Any]) -> Iterator[Converter]:
    """Each makes a fresh copy. The likeliest comes first, and so wins a draw."""
    libraries = _libraries_named(function)
    if "torch" in libraries:
        yield from _tensors()
    plain: list[Converter] = [np.ndarray.copy, np.ndarray.tolist]
    yield from plain if libraries else reversed(plain)
    if "torch" not in libraries:
        yield from _tensors()


def _tensors() -> Iterator[Converter]:
    """PyTorch is never imported here: a function that needs it has done that by now."""
    if torch := sys.modules.get("torch"):
        for dtype in (torch.float32, torch.float64):
            yield functools.partial(_as_tensor, torch, dtype)


def _as_tensor(torch: Any, dtype: Any, matrix: np.ndarray) -> Any:
    return torch.tensor(matrix.tolist(), dtype=dtype)


def _libraries_named(function: Callable[..., Any]) -> set[str]:
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return set()
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    modules = {value.__name__.partition(".")[0] for value in named if inspect.ismodule(value)}
    return modules & {"numpy", "torch", "jax"}


def _merit(trials: list[Trial]) -> tuple[object, ...]:
    """Given the wrong kind of matrix, code crashes on every case, and sooner than on its bug."""
    always_crashes = all(trial.outcome.progress for trial in trials)
    progress = trials[-1].outcome.progress if always_crashes else ()
    return sum(trial.passed for trial in trials), not always_crashes, progress


def _call(
    function: Callable[..., Any], convert: Converter, seconds: float, exercise: Exercise
) -> Outcome:
    matrices = convert(exercise.q), convert(exercise.k), convert(exercise.v)
    value, outcome = guarded(lambda: function(*matrices), seconds)
    if outcome.problem:
        return outcome
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        output = as_float64(value)
        if not (isinstance(value, tuple) and output.ndim == 3):  # such as (output, weights)
            return outcome._replace(output=output)
    return outcome._replace(problem=_not_a_matrix(value), shown=reprlib.repr(value))


def _not_a_matrix(value: object) -> str:
    if value is None:
        return "Wrong format: it returned None; expected a matrix. Is `return` missing?"
    if isinstance(value, tuple):
        return "Wrong format: it returned a tuple; expected one matrix, the output alone."
    return (
        f"Wrong format: the {type(value).__name__} that it returned is not a matrix; "
        "expected n rows of d numbers."
    )
