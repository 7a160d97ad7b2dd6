"""Tokens, as labels for queries and keys."""

from collections.abc import Iterable
from typing import NamedTuple

from .exercise import Exercise
from .words import counted, printable, shortened

_MAX_LENGTH = 20


class Labels(NamedTuple):
    queries: list[str]
    keys: list[str]


def token_labels(
    exercise: Exercise, tokens: str | Iterable[object] | None, name: str = "tokens"
) -> Labels | None:
    if tokens is None:
        return None
    words = tokens.split() if isinstance(tokens, str) else list(map(str, tokens))
    if len(words) != exercise.keys:
        raise ValueError(
            f"{name} has {counted(len(words), 'word')}; expected {exercise.keys:,}, one per key"
            + ", separated by spaces" * isinstance(tokens, str)
        )
    keys = [shortened(printable(word), _MAX_LENGTH) for word in words]
    # The last query stands on the last key.
    before_first_key = [""] * (exercise.queries - exercise.keys)
    return Labels(before_first_key + keys[-exercise.queries :], keys)
