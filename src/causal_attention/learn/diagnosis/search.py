"""Finds the fewest known mistakes that would give what was seen, and words the result."""

import itertools
from collections.abc import Callable, Iterator

from .mistakes import MISTAKES, Mistake
from .recipe import Recipe

Cause = tuple[Mistake, ...]  # mistakes made together

_MOST_PAIRS_NAMED = 3  # more than this fit only by chance


def recipes(count: int) -> Iterator[tuple[Cause, Recipe]]:
    """Every way to make `count` mistakes in different places."""
    for cause in itertools.combinations(MISTAKES, count):
        changes = {field: part for mistake in cause for field, part in mistake.changes.items()}
        if len(changes) == sum(len(mistake.changes) for mistake in cause):
            yield cause, Recipe(**changes)


def find_causes(fits: Callable[[Recipe], bool], most: int = 2) -> list[Cause]:
    """The alternatives, each of which explains everything alone."""
    for count in range(1, most + 1):
        found = {_hints(cause): cause for cause, recipe in recipes(count) if fits(recipe)}
        if found:
            return list(found.values()) if count == 1 or len(found) <= _MOST_PAIRS_NAMED else []
    return []


def describe(alternatives: list[tuple[str, ...]]) -> list[str]:
    """Lines for alternatives that each consist of hints."""
    if len(alternatives) == 1:
        heading = "Likely mistake:" if len(alternatives[0]) == 1 else "Likely mistakes, together:"
        return [heading, *(f"- {hint}" for hint in alternatives[0])]
    items = ["- " + "\n  And: ".join(hints) for hints in alternatives]
    return ["Each of these mistakes gives this answer:", *items]


def hints(causes: list[Cause]) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(map(_hints, causes)))


def _hints(cause: Cause) -> tuple[str, ...]:
    return tuple(mistake.hint for mistake in cause)
