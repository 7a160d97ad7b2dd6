"""`learn.check`: tests a function or a module, called in the way that it was written for."""

import contextlib
import functools
import inspect
import reprlib
import sys
from collections.abc import Iterator
from typing import Any

from ..calling.building import constructor_arguments
from ..calling.caller import Target
from ..calling.forms import WIDTHS, role_of
from ..calling.layers import dissect
from ..calling.search import Attempt, Search
from ..calling.signature import (
    NoFormError,
    entry_of,
    libraries_named,
    parameters_of,
    stated_axes,
)
from ..limits import MAX_TIME_LIMIT, TIME_LIMIT
from .guard import Guard, guarded
from .judge import write_report
from .report import Report, excerpt, with_notes

_ONLY_SQUARE = "It is right with square weight matrices: does it take d from X, and not from K?"


def check(function: Any, *, time_limit: float = TIME_LIMIT) -> Report:
    """Tests a function, a module or a module's class, and finds out how it wants to be called.

    It may be written for lists, NumPy or PyTorch, with a batch and heads or without, and may take
    a mask, sizes or weight matrices. It is right if it agrees to 4 decimals, give or take the last.
    The report is true if every case passes, and its text says which step is wrong.
    `time_limit` is in seconds for each call, and 5 by default.
    """
    if not is_testable(function):
        raise TypeError(
            f"function is {reprlib.repr(function)}; expected a function of q, k and v, or a module"
        )
    if not 0 < time_limit <= MAX_TIME_LIMIT:
        raise ValueError(f"time_limit is {time_limit}; expected above 0, at most {MAX_TIME_LIMIT}")
    return examine(function, functools.partial(guarded, seconds=time_limit), time_limit)


def is_testable(solution: Any) -> bool:
    return inspect.isclass(solution) or entry_of(solution) is not None


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy machine, PyTorch's threads take milliseconds to meet for each tiny product."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@_on_one_thread()
def examine(solution: Any, guard: Guard, seconds: float) -> Report:
    """Every call of the learner's code goes through `guard`."""
    report = _examine(solution, guard, seconds, WIDTHS)
    if not report.total and inspect.isclass(solution):  # it may need equal widths
        return _examine(solution, guard, seconds, WIDTHS[:1])
    return report


def _examine(solution: Any, guard: Guard, seconds: float, widths: tuple[int, ...]) -> Report:
    name = getattr(solution, "__name__", type(solution).__name__)
    built: dict[str, object] = {}
    try:
        if inspect.isclass(solution):
            built = constructor_arguments(solution, widths)
            name += f"({', '.join(f'{key}={value!r}' for key, value in built.items())})"
            instance, outcome = guard(functools.partial(solution, **built))
            if outcome.problem:
                reason = [f"It could not be built as {name}. {outcome.problem}"]
                raise NoFormError(*reason, *excerpt("Its messages:", outcome.log))
            solution = instance
        search = _search(solution, name, built, guard, seconds)
        attempt, trials = search.best()
    except NoFormError as error:
        advice = ["Name it with its arguments, as in --test 'file.py:Head(16)'."]
        return _no_verdict(name, [*error.args, *advice * inspect.isclass(solution)])
    if not trials:
        return _no_verdict(name, _tried(search.attempts, attempt))
    form = attempt.form
    if form.target.doubt and not attempt.bears_out_guesses:
        return _no_verdict(name, [form.target.doubt, f"It fails as {form.describe()}."])
    report = write_report(form.solve, trials, f"Called as {form.describe()}.", form.geometry.sizes)
    return with_notes(report, [_ONLY_SQUARE] if attempt.needs_square_weights else [])


def _search(
    solution: Any, name: str, built: dict[str, object], guard: Guard, seconds: float
) -> Search:
    if (entry := entry_of(solution)) is None:
        raise NoFormError("It has no method `forward`, and no other that takes Q, K and V.")
    call, function = entry
    anatomy = dissect(getattr(function, "__self__", None), function)
    for key, value in built.items():
        if (role := role_of(key)) and type(value) is int:
            anatomy.sizes.setdefault(role.name, value)
    parameters = parameters_of(function, bool(anatomy.projections))
    target = Target(name, call, parameters, anatomy, guard)
    return Search(target, libraries_named(function), stated_axes(function), seconds)


def _tried(attempts: list[Attempt], furthest: Attempt) -> list[str]:
    forms = [attempt.form for attempt in attempts]
    containers = dict.fromkeys(form.container.words for form in forms)
    layouts = dict.fromkeys(f"({', '.join(form.layout.axes)})" for form in forms)
    lines = [f"Tried: {', '.join(containers)}; each as {', '.join(layouts)}."]
    for index, parameter in enumerate(furthest.form.target.parameters):
        values = dict.fromkeys(x.words for form in forms if (x := form.values[index]) and x.words)
        lines += [f"Tried as {parameter.name}: {', '.join(values)}."] if values else []
    outcome = furthest.outcome
    fault = outcome.log if outcome.progress else "The output has the wrong shape."
    return [
        *lines,
        f"It got furthest as {furthest.form.describe()}.",
        *excerpt("If that is how to call it, then this is a fault:", fault),
    ]


def _no_verdict(name: str, reasons: list[str]) -> Report:
    called = name.partition("(")[0]
    lines = [
        f"No verdict: no way was found to call {called}.",
        *reasons,
        "",
        "Fill in this adapter, and test it instead:",
        "  def adapter(q, k, v):  # each is (tokens, dim)",
        f"      output = {called if called.isidentifier() else 'solution'}(...)",
        "      return output  # (tokens, dim)",
    ]
    return Report.of(0, 0, lines)
