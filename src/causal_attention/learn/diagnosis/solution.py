"""Diagnosis with the code in hand: what probes show, then the mistakes that fit every output."""

import numpy as np

from ..exercise import TOLERANCE, Exercise
from .mistakes import MISTAKES, OVERFLOW
from .probes import Run, observe, observe_overflow
from .recipe import Array, Recipe
from .search import Cause, describe, find_causes, hints


def diagnose(run: Run, evidence: list[tuple[Exercise, Array]]) -> list[str]:
    """`evidence` is what the solution gave for inputs with small scores."""
    evidence = list(evidence)

    def recording(exercise: Exercise) -> Array | None:
        if (output := run(exercise)) is not None:
            evidence.append((exercise, output))
        return output

    findings = observe(recording)
    # Most recipes then fail on the first input that they are tried on.
    evidence.sort(key=lambda pair: -min(pair[0].queries, 4))

    def fits(recipe: Recipe) -> bool:
        return all(_agrees(recipe.output(x), output, x) for x, output in evidence)

    causes = [] if fits(Recipe()) else find_causes(fits)
    if (overflow := observe_overflow(run)) and not any(map(_overflows_anyway, causes)):
        findings.append(overflow)
    # A cause that gives every output is surer of the step than a probe is.
    suspects = [{mistake.step for mistake in cause} for cause in causes]
    suspects = suspects or [{finding.step for finding in findings if finding.step}]
    if overflow in findings:
        suspects = [steps | {OVERFLOW.step} for steps in suspects]
        causes = [(*cause, OVERFLOW) for cause in causes or [()]]

    places = dict.fromkeys(" and step ".join(sorted(steps)) for steps in suspects if steps)
    lines = [f"The fault is in step {', or else in step '.join(places)}."] if places else []
    if findings:
        lines += ["Seen on inputs chosen to show it:", *(f"- {seen}" for _, seen in findings)]
    return lines + (describe(hints(causes)) if causes else [])


def _overflows_anyway(cause: Cause) -> bool:
    """Some mistakes fail on large scores even where the largest is subtracted."""
    plainest = (next(m for m in MISTAKES if m.hint == mistake.hint) for mistake in cause)
    return any(observe_overflow(Recipe(**mistake.changes).output) for mistake in plainest)


def _agrees(predicted: Array | None, output: Array, exercise: Exercise) -> bool:
    if predicted is None or predicted.shape != output.shape:
        return False
    is_finite = np.isfinite(predicted)
    if not np.array_equal(is_finite, np.isfinite(output)):
        return False
    size = max(np.abs(predicted[is_finite]).max(initial=0), np.abs(exercise.v).max())
    error = np.abs(predicted[is_finite] - output[is_finite])
    return bool((error <= TOLERANCE + 1e-4 * size).all())  # wrong scales strain float32
