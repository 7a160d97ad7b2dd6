"""Matrices from a JSON object of nested lists."""

import json
import re
from typing import Any

import numpy as np

from ...learn.words import quoted, shortened
from ..messages import CommandError
from .matrices import check_unused, find_names, to_finite
from .settings import objections_in


def find_json(text: str) -> str | None:
    """The object alone, on its own line numbers: titles and Markdown fences may surround it."""
    start = re.search(r"""^[ \t]*\{\s*["'}]""", text, re.MULTILINE)
    if start is None:
        return None
    body = text[start.start() :].rstrip().rstrip("`\r\n")
    if not body.endswith("}") and not re.search(r'(?i)"[qx]"\s*:', body):
        return None  # a title above plain rows
    for number, title in enumerate(text[: start.start()].splitlines(), 1):
        for message in objections_in(title.partition("#")[0]):
            raise CommandError(f"line {number}: {message}")
    return "\n" * text.count("\n", 0, start.start()) + body


def parse_json(text: str) -> dict[str, np.ndarray]:
    try:
        stored = json.loads(text, object_pairs_hook=_without_repeats, parse_int=float)
    except json.JSONDecodeError as error:
        raise CommandError(
            f"line {error.lineno}, column {error.colno}: the JSON is not valid: {error.msg}"
        ) from None
    except RecursionError:
        raise CommandError("the JSON is nested too deeply; expected lists of rows") from None
    names = find_names(stored)
    matrices = {name: _to_array(stored[key], key) for name, key in names.items()}
    check_unused(stored, names)
    return matrices


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise CommandError(f"{quoted(key)} appears twice; expected each matrix once")
        members[key] = value
    return members


def _to_array(value: Any, name: str) -> np.ndarray:
    cells = np.array(value, object)  # as floats, `true` and "1" would pass for numbers
    for cell in cells.reshape(-1):
        if isinstance(cell, list):
            raise CommandError(f"{name} is uneven; expected rows of equal length")
        if not isinstance(cell, float):
            raise CommandError(f"{name} holds {shortened(json.dumps(cell), 40)}; expected numbers")
    return to_finite(cells, name)
