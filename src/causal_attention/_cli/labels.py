"""The words of `--tokens`, as labels for queries and keys."""

from typing import NamedTuple

from .exercise import Exercise
from .messages import CommandError, counted, printable, shortened

_MAX_LENGTH = 20


class Labels(NamedTuple):
    queries: list[str]
    keys: list[str]


def token_labels(exercise: Exercise, tokens: list[str] | None) -> Labels | None:
    if tokens is None:
        return None
    if len(tokens) != exercise.keys:
        raise CommandError(
            f"--tokens has {counted(len(tokens), 'word')}; "
            f"expected {exercise.keys:,}, one per key, separated by spaces"
        )
    keys = [shortened(printable(token), _MAX_LENGTH) for token in tokens]
    # The last query stands on the last key.
    before_first_key = [""] * (exercise.queries - exercise.keys)
    return Labels(before_first_key + keys[-exercise.queries :], keys)
