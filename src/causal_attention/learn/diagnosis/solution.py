"""Diagnosis with the code in hand: what probes show, then the mistakes that fit every output."""

import numpy as np

from ..exercise import TOLERANCE, Exercise
from .mistakes import MISTAKES, OVERFLOW, Mistake
from .probes import Probes, Run
from .recipe import Array, Recipe, row_max
from .search import Cause, describe, find_causes, hints


def diagnose(
    run: Run, evidence: list[tuple[Exercise, Array]], dims: list[int], value_dim: int | None
) -> list[str]:
    """`evidence` is what the solution gave for inputs with small scores. It is probed at each of
    `dims` until something shows."""
    exercise, output = evidence[-1]
    if not _agrees(run(exercise), output, exercise):
        return [
            "The same input gives different outputs: is dropout on, "
            "or is something kept between calls?"
        ]
    evidence = list(evidence)

    def recording(exercise: Exercise) -> Array | None:
        if (output := run(exercise)) is not None:
            evidence.append((exercise, output))
        return output

    every = (Probes(recording, dim, value_dim or dim).observe() for dim in dims)
    findings = next(filter(None, every), [])
    # Most recipes then fail on the first input that they are tried on.
    evidence.sort(key=lambda pair: -min(pair[0].queries, 4))

    def fits(recipe: Recipe) -> bool:
        return all(_agrees(recipe.output(x), output, x) for x, output in evidence)

    causes = [] if fits(Recipe()) else find_causes(fits)
    # A cause that gives every output is surer of the step than a probe is.
    suspects = [{mistake.step for mistake in cause} for cause in causes]
    if suspects:
        findings = [x for x in findings if x.step is None or x.step in set().union(*suspects)]
    overflow = Probes(run, dims[0], value_dim or dims[0]).overflow()
    if overflow and not any(map(_overflows_anyway, causes)):
        findings.append(overflow)
    suspects = suspects or [{finding.step for finding in findings if finding.step}]
    if overflow in findings:
        suspects = [steps | {OVERFLOW.step} for steps in suspects]
        causes = [(*cause, OVERFLOW) for cause in causes or [()]]

    places = dict.fromkeys(" and step ".join(sorted(steps)) for steps in suspects if steps)
    lines = [f"The fault is in step {', or else in step '.join(places)}."] if places else []
    if findings:
        lines += ["Seen on inputs chosen to show it:", *(f"- {seen}" for _, seen in findings)]
    return lines + (describe(hints(causes)) if causes else [])


def single_mistakes(exercise: Exercise, output: Array) -> list[Mistake]:
    """Those that give this output, each on its own."""
    return [x for x in MISTAKES if _agrees(Recipe(**x.changes).output(exercise), output, exercise)]


def _overflows_anyway(cause: Cause) -> bool:
    """Some mistakes fail on large scores even where the largest is subtracted."""
    plainest = (next(m for m in MISTAKES if m.hint == mistake.hint) for mistake in cause)
    changes = {field: part for mistake in plainest for field, part in mistake.changes.items()}
    return Probes(Recipe(**changes).output, 4, 4).overflow() is not None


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
