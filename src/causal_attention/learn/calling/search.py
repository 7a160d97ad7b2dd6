"""Finds the form in which a solution wants to be called."""

import itertools
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..checking.cases import sample
from ..checking.judge import Trial, differs, run_cases
from ..checking.report import Outcome
from ..diagnosis.solution import single_mistakes
from ..exercise import Exercise
from .caller import CallForm, Geometry, Target
from .forms import CONTAINERS, LAYOUTS, MASK_AXES, NO_MASK, Container, Layout, Value
from .geometries import geometries_of, squared
from .signature import NoFormError

_MOST_FINALISTS = 12
_TRIANGLE = re.compile(r"tri[lu]?_?|tri[lu]_indices|bias|mask|(causal|future|look_?ahead)_mask")


class Attempt(NamedTuple):
    form: CallForm
    exercise: Exercise
    outcome: Outcome

    @property
    def has_numbers(self) -> bool:
        output = self.outcome.output
        return output is not None and output.shape == self.exercise.v.shape

    @property
    def runs(self) -> bool:
        return self.has_numbers or self.outcome.is_near

    @property
    def is_right(self) -> bool:
        output = self.outcome.output if self.has_numbers else None
        return output is not None and not differs(output, self.exercise.steps().output).any()

    @property
    def bears_out_guesses(self) -> bool:
        """It is right, it crashes, or it makes a known mistake that no wrong guess would give."""
        if self.is_right or self.outcome.progress or self.outcome.is_endless:
            return True
        if self.outcome.output is None:
            return False
        ours = {"product", "average", *["visible", "hide"] * self.form.has_mask}
        mistakes = single_mistakes(self.exercise, self.outcome.output)
        return bool(mistakes) and all(ours.isdisjoint(x.changes) for x in mistakes)

    @property
    def needs_square_weights(self) -> bool:
        geometry = self.form.geometry
        if self.is_right or not geometry.features or geometry.sizes.dim:
            return False
        form = self.form._replace(geometry=squared(geometry, 1))
        exercise = sample(form.geometry.sizes, is_square=False)
        return Attempt(form, exercise, form.run(exercise)[0]).is_right


class Search:
    def __init__(self, target: Target, libraries: set[str], axes: set[int], seconds: float) -> None:
        """`libraries` and `axes` are those that the solution's source names."""
        self._target, self._libraries, self._axes, self._seconds = target, libraries, axes, seconds
        self._trials: dict[int, list[Trial]] = {}
        self.attempts: list[Attempt] = []

    def best(self) -> tuple[Attempt, list[Trial]]:
        """There are no trials if no form fits. The attempt is then the one that got furthest."""
        geometries = list(geometries_of(self._target))
        if self._target.anatomy.masks:
            geometries += [x._replace(cuts_mask=True, is_last_resort=True) for x in geometries]
        shapes = [(x, layout) for x in geometries for layout in self._layouts()]
        if not shapes:
            raise NoFormError("The sizes of its projections do not fit one another.")
        # Code that is meant for a batch may be right by luck without one, and code that scales by
        # the width of X is right with square weights. So a form must run to be passed over.
        for _, tier in itertools.groupby(sorted(shapes, key=self._rank), key=self._rank):
            start = len(self.attempts)
            if winner := self._screen(list(tier)):
                return winner, self._run_cases(winner)
            if running := [x for x in self.attempts[start:] if x.runs and _takes_a_batch(x)]:
                return self._choose(running)
        if running := [x for x in self.attempts if x.runs] or self._running_on_a_square():
            return self._choose(running)
        furthest = max(self.attempts, key=lambda x: (not x.outcome.progress, x.outcome.progress))
        return furthest, [] if furthest.outcome.may_be_misfit else self._run_cases(furthest)

    def _rank(self, shape: tuple[Geometry, Layout]) -> tuple[bool, bool]:
        geometry, layout = shape
        axes = {3} if self._target.anatomy.projections else self._axes
        return geometry.is_last_resort, len(layout.axes) not in axes

    def _layouts(self) -> list[Layout]:
        target = self._target
        has_inputs = target.takes("x", "wq") or bool(target.anatomy.projections)
        is_told_sizes = target.takes("tokens") and target.takes("dim", "size", "width")
        return [
            layout
            for layout in LAYOUTS
            if not (has_inputs and (layout.is_flat or "heads" in layout.axes))
            and (is_told_sizes or not layout.is_flat)
        ]

    def _containers(self) -> Iterator[Container]:
        """The likeliest comes first, and so wins a draw."""
        anatomy = self._target.anatomy
        libraries = self._libraries
        if anatomy.projections:
            is_numpy = isinstance(anatomy.projections[0].part, np.ndarray)
            libraries = {"numpy" if is_numpy else "torch"}
        liked = "torch" if "torch" in libraries else "numpy" if libraries else "math"
        for container in sorted(
            CONTAINERS, key=lambda x: (x.library != liked, x.library != "numpy")
        ):
            is_ruled_out = anatomy.projections and container.library != liked
            if sys.modules.get(container.library) and not is_ruled_out:
                yield container

    def _forms(self, shapes: list[tuple[Geometry, Layout]]) -> Iterator[CallForm]:
        choices: list[list[Value | None]] = [
            [None if value is NO_MASK and not x.is_required else value for value in x.role.values]
            if x.role
            else [None]
            for x in self._target.parameters
        ]
        for container in self._containers():
            for geometry, layout in shapes:
                if "heads" in layout.axes:
                    geometry = geometry._replace(heads=3, kv_heads=3)
                for mask_axes in MASK_AXES if "batch" in layout.axes else [()]:
                    for values in itertools.product(*choices):
                        form = CallForm(
                            self._target, container, layout, geometry, values, mask_axes
                        )
                        if form.has_mask or not mask_axes:
                            yield form

    def _screen(self, shapes: list[tuple[Geometry, Layout]]) -> Attempt | None:
        """Tries each form on one input, and stops at one that settles the verdict."""
        deadline, runs = time.monotonic() + self._seconds, False
        seen: set[object] = set()
        for form in self._forms(shapes):
            for attempt in self._attempt(form, sample(form.geometry.sizes, is_square=False)):
                runs |= attempt.runs
                if attempt.outcome.is_endless:
                    return attempt
                if attempt.is_right and (kind := _kind(attempt)) not in seen:
                    seen.add(kind)
                    trials = self._run_cases(attempt)
                    if trials[-1].outcome.is_endless:
                        return attempt
                    if all(trial.passed for trial in trials):
                        return self._with_own_mask(attempt) or attempt
            if runs and time.monotonic() > deadline:
                break
        return None

    def _attempt(self, form: CallForm, exercise: Exercise) -> list[Attempt]:
        """One for each part of what it returns that could be the output."""
        outcome, parts = form.run(exercise)
        forms = [form._replace(part=part) for part in parts]
        attempts = [Attempt(x, exercise, x.run(exercise)[0]) for x in forms]
        attempts = attempts or [Attempt(form, exercise, outcome)]
        self.attempts += attempts
        return attempts

    def _running_on_a_square(self) -> list[Attempt]:
        """Code that mixes up tokens and features runs only where there are as many of each."""
        tried = [x.form for x in self.attempts if x.form.geometry.sizes.dim is None]
        deadline = time.monotonic() + self._seconds
        found = []
        for form in tried:
            exercise = sample(form.geometry.sizes, is_square=True)
            found += self._attempt(form._replace(part=None), exercise)
            if found[-1].outcome.is_endless:
                return found[-1:]
            if time.monotonic() > deadline:
                break
        return [x for x in found if x.runs and _takes_a_batch(x)]

    def _with_own_mask(self, attempt: Attempt) -> Attempt | None:
        """Our mask would cover up a fault in one that the solution makes when it is given none."""
        bare = attempt._replace(form=attempt.form.without_mask())
        has_own = attempt.form.has_mask and (_heeds_order(bare) or _tries_to_mask(bare))
        return bare if has_own else None

    def _choose(self, running: list[Attempt]) -> tuple[Attempt, list[Trial]]:
        """A wrong form adds faults of its own, so the one with the fewest is taken."""
        if any(x.form.has_mask for x in running):
            running = [x for x in running if x.form.has_mask or _heeds_order(x)]
        distinct: dict[object, Attempt] = {}
        for attempt in running:
            distinct.setdefault(_kind(attempt), attempt)
        ranked = [(_plainness(x), x) for x in _with_likeliest_heads(list(distinct.values()))]
        best = max(plainness for plainness, _ in ranked)
        finalists = [x for plainness, x in ranked if plainness == best][:_MOST_FINALISTS]
        results = []
        for attempt in finalists:
            trials = self._run_cases(attempt)
            if trials[-1].outcome.is_endless:
                return attempt, trials
            merit = sum(trial.passed for trial in trials), _causality(attempt)
            results.append((merit, attempt))
        chosen = max(results, key=lambda result: result[0])[1]
        return chosen, self._run_cases(chosen)

    def _run_cases(self, attempt: Attempt) -> list[Trial]:
        form = attempt.form
        if id(form) not in self._trials:
            self._trials[id(form)] = run_cases(form.solve, form.geometry.sizes)
        return self._trials[id(form)]


def _kind(attempt: Attempt) -> object:
    """Forms of one kind would get the same verdict."""
    form, outcome = attempt.form, attempt.outcome
    result = outcome.problem if outcome.output is None else outcome.output.round(4).tobytes()
    return form.container, form.layout, form.geometry, form.mask_axes, result


def _takes_a_batch(attempt: Attempt) -> bool:
    """Broadcasting lets much code run on a batch of one that was never meant for a batch."""
    form = attempt.form
    return not form.has_batch or not form.run(attempt.exercise, is_varied=True)[0].progress


def _with_likeliest_heads(attempts: list[Attempt]) -> list[Attempt]:
    """Where a solution does not say how many heads it has: the most that it keeps apart."""

    def is_apart(x: Attempt) -> bool:
        alone, among = x.outcome.output, x.form.run(x.exercise, is_varied=True)[0].output
        return alone is not None and among is not None and not differs(among, alone).any()

    if not attempts[0].form.geometry.features:
        return attempts
    for heads in sorted({x.form.geometry.heads for x in attempts}, reverse=True)[:-1]:
        alike = [x for x in attempts if x.form.geometry.heads == heads]
        if any(map(is_apart, alike)):
            return alike
        attempts = [x for x in attempts if x.form.geometry.heads < heads]
    return attempts


def _heeds_order(attempt: Attempt) -> bool:
    """Without any mask, the order of the keys does not matter."""
    x = attempt.exercise
    one, other = (attempt.form.run(y)[0].output for y in (x, x._replace(k=x.k[::-1], v=x.v[::-1])))
    if one is None or other is None or one.shape != other.shape:
        return False
    return not np.allclose(one, other, rtol=1e-3, atol=1e-3, equal_nan=True)


def _tries_to_mask(attempt: Attempt) -> bool:
    """Whether, with its optional mask left out, it holds or makes one, or gives NaN."""
    target = attempt.form.target
    if any(x.is_required and x.role and x.role.name == "mask" for x in target.parameters):
        return False
    names = {name for _, name in target.anatomy.masks}

    def note(frame: FrameType, event: str, called: Any) -> None:
        names.add(called.__name__ if event == "c_call" else frame.f_code.co_name)

    def call(*arguments: Any, **named: Any) -> Any:
        before = sys.getprofile()
        sys.setprofile(note)
        try:
            return target.call(*arguments, **named)
        finally:
            sys.setprofile(before if callable(before) else None)

    output = (
        attempt.form._replace(target=target._replace(call=call)).run(attempt.exercise)[0].output
    )
    is_nan = output is not None and bool(np.isnan(output).any())
    return is_nan or any(map(_TRIANGLE.fullmatch, names))


def _plainness(attempt: Attempt) -> int:
    """3 if it is right, 2 if one known mistake explains it, 1 if it gave numbers at all."""
    if attempt.is_right:
        return 3
    if attempt.outcome.output is None:
        return 0
    # Given a mask of the wrong kind, right code seems to lack a mask or to invert it.
    mistakes = single_mistakes(attempt.exercise, attempt.outcome.output)
    return 1 + any(not (attempt.form.has_mask and "visible" in x.changes) for x in mistakes)


def _causality(attempt: Attempt) -> int:
    """How many tokens' outputs move with their own value, and not with later values."""
    x = attempt.exercise._replace(q=0 * attempt.exercise.q)
    before, agreements = attempt.form.run(x)[0].output, 0
    for key in range(x.keys):
        after = attempt.form.run(x._replace(v=x.v + 9 * np.eye(x.keys)[key, :, None]))[0].output
        if before is not None and after is not None and before.shape == after.shape == x.v.shape:
            with np.errstate(all="ignore"):
                moved = np.abs(after - before).max(axis=1) > 0.02
            agreements += int((moved == (np.arange(x.keys) >= key)).sum())
    return agreements
