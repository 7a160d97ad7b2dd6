"""Diagnosis with the code in hand: what probes show, then the mistakes that fit every output."""

import numpy as np

from ..exercise import TOLERANCE, Exercise
from .mistakes import MISTAKES, OVERFLOW
from .probes import Run, observe, observe_overflow
from .recipe import Array, Recipe, row_max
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
    changes = {field: part for mistake in plainest for field, part in mistake.changes.items()}
    return observe_overflow(Recipe(**changes).output) is not None


def _agrees(predicted: Array | None, output: Array, exercise: Exercise) -> bool:
    if predicted is None or predicted.shape != output.shape:
        return False
    is_finite = np.isfinite(predicted)
    if not np.array_equal(is_finite, np.isfinite(output)):
        return False
    predicted, output = np.where(is_finite, predicted, 0), np.where(is_finite, output, 0)
    size = np.maximum(row_max(np.abs(predicted)), np.abs(exercise.v).max())
    error = np.abs(predicted - output)
    return bool((error <= TOLERANCE + 1e-4 * size).all())  # wrong scales strain float32
