"""Runs a solution on every case and reports as a judge does, whatever kind of solution it is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..diagnosis.solution import diagnose
from ..exercise import CLASSIC_DECIMALS, TOLERANCE, Exercise
from ..words import counted, size
from .cases import ANY_SIZE, LARGE, Case, Sizes, all_cases, as_input
from .report import Outcome, Report, excerpt

Solution = Callable[[Exercise], Outcome]


class Trial(NamedTuple):
    case: Case
    expected: np.ndarray
    outcome: Outcome

    @property
    def output(self) -> np.ndarray | None:
        return _well_shaped(self.outcome, self.case.exercise)

    @property
    def passed(self) -> bool:
        return self.output is not None and not differs(self.output, self.expected).any()


def run_cases(solution: Solution, sizes: Sizes = ANY_SIZE) -> list[Trial]:
    trials, outcome = [], Outcome()
    for case in all_cases(sizes):
        if not outcome.is_endless:
            outcome = solution(case.exercise)
        trials.append(Trial(case, case.exercise.steps().output, outcome))
    return trials


def write_report(
    solution: Solution, trials: list[Trial], called: str, sizes: Sizes = ANY_SIZE
) -> Report:
    failures = [trial for trial in trials if not trial.passed]
    passed = len(trials) - len(failures)
    lines = [f"Passed {passed} of {len(trials)} cases.", called]
    if failures:
        is_cut_short = failures[-1].outcome.is_endless
        if is_cut_short:
            lines[0] += " The test stopped at a case that did not end."
        lines += ["", *_failure(failures[0])]
        if not is_cut_short:
            advice = _rounding(trials) or _diagnosis(solution, trials, sizes)
            if not advice or any(trial.output is None for trial in failures):
                advice += _in_common(failures, len(trials))
            lines += ["", *advice] if advice else []
        elif not failures[0].outcome.is_endless:
            lines += ["", f"On a larger case: {failures[-1].outcome.problem}"]
    return Report.of(passed, len(trials), lines)


def _well_shaped(outcome: Outcome, exercise: Exercise) -> np.ndarray | None:
    fits = outcome.output is not None and outcome.output.shape == exercise.v.shape
    return outcome.output if fits else None


def differs(output: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
    return np.asarray(~(np.abs(output - expected) <= tolerance))


def _failure(trial: Trial) -> list[str]:
    case, expected, outcome = trial
    n, d = case.exercise.q.shape
    got = outcome.shown or ("" if outcome.output is None else _rows(outcome.output))
    return [
        f"The smallest case that fails has n = {n}, d = {d}{case.theme and ' and ' + case.theme}.",
        outcome.problem or _difference(outcome.output, expected),
        *outcome.advice,
        *excerpt("Input (n d, then the rows of Q, K and V):", as_input(case.exercise)),
        *excerpt("Expected:", _rows(expected)),
        *excerpt("Got:", got),
        *excerpt("Its messages:", outcome.log),
    ]


def _difference(output: np.ndarray | None, expected: np.ndarray) -> str:
    assert output is not None
    if output.shape != expected.shape:
        found = size(*output.shape) if output.ndim == 2 else f"shape {output.shape}"
        return f"Wrong shape: the output has {found}; expected {size(*expected.shape)}."
    row, column = np.argwhere(differs(output, expected))[0]
    return (
        f"Wrong numbers: row {row + 1}, column {column + 1} is {output[row, column]:z.4f}; "
        f"expected {expected[row, column]:z.4f}."
    )


def _rows(matrix: np.ndarray) -> str:
    if matrix.ndim != 2:
        return np.array2string(matrix, precision=CLASSIC_DECIMALS)
    return "\n".join(f"[{' '.join(f'{x:z.4f}' for x in row[:20])}]" for row in matrix[:100])


def _rounding(trials: list[Trial]) -> list[str]:
    """Too few decimals would otherwise look like a fault in every step."""

    def is_rounded(trial: Trial, decimals: int) -> bool:
        return (
            trial.output is not None
            and np.allclose(trial.output, trial.output.round(decimals), rtol=0, atol=1e-6)
            and not differs(trial.output, trial.expected, 0.5 / 10**decimals + TOLERANCE).any()
        )

    for decimals in range(CLASSIC_DECIMALS):
        if all(is_rounded(trial, decimals) for trial in trials):
            return [
                f"Wrong format: the numbers are right, but rounded to "
                f"{counted(decimals, 'decimal')}; expected {CLASSIC_DECIMALS}."
            ]
    return []


def _diagnosis(solution: Solution, trials: list[Trial], sizes: Sizes) -> list[str]:
    if all(trial.passed or trial.outcome.is_near for trial in trials):
        return []
    evidence = [
        (trial.case.exercise, trial.output)
        for trial in trials
        if trial.output is not None and trial.case.theme != LARGE
    ]
    outcome = Outcome()

    def run(exercise: Exercise) -> np.ndarray | None:
        nonlocal outcome
        if not outcome.is_endless:
            outcome = solution(exercise)
        return _well_shaped(outcome, exercise)

    failing = [x.expected.shape[1] for x in trials if x.output is not None and not x.passed]
    # At n = d = 4, sqrt(n), d / 2 and 2 all pass for sqrt(d).
    dims = [sizes.dim] if sizes.dim else list(dict.fromkeys([4, 9, *failing[::-1]]))
    return diagnose(run, evidence, dims, sizes.value_dim) if evidence else []


def _in_common(failures: list[Trial], total: int) -> list[str]:
    """What the failing cases have in common, where nothing better is known."""
    if len(failures) == total or any(trial.outcome.is_near for trial in failures):
        return []
    themes = {trial.case.theme for trial in failures}
    if len(themes) == 1 and (theme := themes.pop()):
        return [f"Only cases with {theme} fail."]
    sizes = [trial.expected.shape for trial in failures]
    if all(1 in shape for shape in sizes):
        return ["Only cases with n = 1 or d = 1 fail: is an axis of length 1 lost somewhere?"]
    if all(n != d for n, d in sizes) and len({d for _, d in sizes}) > 1:
        return ["Every case with n = d passes: are n and d mixed up somewhere?"]
    return []
