"""Reads a transformers mask function as one interval of keys per query.

The library composes its masks from a few closures. Taking those apart gives exact bounds in
linear time, where probing the function could only guess. Any other function is reported as
unknown, and the caller evaluates it densely.

Every rule's interval either holds the query's own position or is empty there, so unions and
intersections of intervals are intervals.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._torch_internals import is_watched
from ._known import recognise

Rule = Callable[..., Any]
Interval = tuple[Tensor, Tensor]

_FAR = 2**40  # beyond any position


def _if_unchanged(name: str) -> Rule | None:
    function = getattr(masking_utils, name, None)
    return function if recognise(function)[0] == name else None


# Settled here, because `torch.compile` can compare functions and cannot read them.
CAUSAL = _if_unchanged("causal_mask_function")
BIDIRECTIONAL = _if_unchanged("bidirectional_mask_function")
_COUNTS_DOCUMENTS = _if_unchanged("find_packed_sequence_indices") is not None


def causal_span(rule: Rule, overlay: str) -> int:
    """The size of the one `overlay`, named by its factory, on a causal rule. Otherwise 0."""
    factory, variables = _take_apart(rule)
    if factory != "and_masks" or len(variables[0]) != 2:
        return 0
    first, second = variables[0]
    factory, variables = _take_apart(first)
    is_match = factory == overlay and second is CAUSAL
    return max(int(variables[0]), 0) if is_match else 0


def interval(rule: Rule, positions: Tensor, documents: Tensor | None = None) -> Interval | None:
    """The keys [start, stop) of queries at `positions` (batch, queries), or None if unknown.

    `documents` are the ids by which an enclosing rule keeps each query to its own.
    """
    if rule is CAUSAL:
        return positions - _FAR, positions + 1
    if rule is BIDIRECTIONAL:
        return positions - _FAR, positions + _FAR
    factory, variables = _take_apart(rule)
    if factory in ("and_masks", "or_masks"):
        return _combine(variables[0], factory == "and_masks", positions, documents)
    if factory == "sliding_window_overlay" and variables[0] > 0:
        return positions - variables[0] + 1, positions + _FAR
    if factory == "sliding_window_bidirectional_overlay" and variables[0] >= 0:
        return positions - variables[0], positions + variables[0] + 1
    if factory == "chunked_overlay" and variables[0] > 0:
        size, left_padding = variables
        start = positions - (positions - left_padding[:, None]) % size
        return start, start + size
    if factory == "packed_sequence_mask_function":
        ids = variables[0]
        # Beside a remapping, the ids are the library's own running count.
        is_count = ids is documents and is_watched() and _COUNTS_DOCUMENTS
        return _own_run(ids, positions) if is_count or _ids_are_runs(ids) else None
    if factory == "blockwise_overlay" and _ids_are_runs(variables[0], least=0):
        start, stop = _own_run(variables[0], positions)
        in_block = _at(variables[0], positions) >= 0
        return start.where(in_block, positions), stop.where(in_block, positions)
    if factory == "remap_positions_for_packed_sequence" and _count_up(variables[1], documents):
        own = _at(variables[1], positions)
        inner = interval(variables[0], own)
        return None if inner is None else (inner[0] + positions - own, inner[1] + positions - own)
    return None


def _take_apart(rule: Rule) -> tuple[str | None, list[Any]]:
    if torch.compiler.is_dynamo_compiling():
        return None, []  # it hides what closures hold
    return recognise(rule)


def _combine(
    rules: tuple[Rule, ...], intersect: bool, positions: Tensor, documents: Tensor | None
) -> Interval | None:
    if intersect and any(_remaps(rule) for rule in rules):
        for factory, variables in map(_take_apart, rules):
            if factory == "packed_sequence_mask_function":
                documents = variables[0]
    starts, stops = [], []
    for rule in rules:
        part = interval(rule, positions, documents)
        if part is None:
            return None
        starts.append(part[0])
        stops.append(part[1])
    if not rules:
        return None
    later, earlier = torch.maximum, torch.minimum
    return (
        functools.reduce(later if intersect else earlier, starts),
        functools.reduce(earlier if intersect else later, stops),
    )


def _remaps(rule: Rule) -> bool:
    factory, variables = _take_apart(rule)
    if factory == "or_masks":
        return any(_remaps(part) for part in variables[0])
    return factory == "remap_positions_for_packed_sequence"


def _count_up(position_ids: Tensor, documents: Tensor | None) -> bool:
    """Whether, within each document, position ids and key indices differ by a constant."""
    if documents is None or documents.shape != position_ids.shape:
        return False
    if is_watched():
        return _COUNTS_DOCUMENTS
    return bool(((position_ids.diff() == 1) | (documents.diff() != 0)).all())


def _at(per_token: Tensor, positions: Tensor) -> Tensor:
    return torch.take_along_dim(per_token.to(positions.device), positions, dim=1)


def _ids_are_runs(ids: Tensor, least: int = -_FAR) -> bool:
    """Whether tokens that share an id, of `least` or more, are certainly neighbours."""
    if is_watched():
        return False
    goes_on = ids[:, 1:] == ids[:, :-1]
    is_new = ids[:, 1:] > ids.cummax(1).values[:, :-1]
    return bool((goes_on | is_new | (ids[:, 1:] < least)).all())


def _own_run(ids: Tensor, positions: Tensor) -> Interval:
    """The run of equal ids around each position."""
    tokens = ids.shape[1]
    index = torch.arange(tokens, device=ids.device)
    starts = torch.where(ids != ids.roll(1, 1), index, 0).cummax(1).values
    stops = torch.where(ids != ids.roll(-1, 1), index + 1, tokens).flip(1).cummin(1).values.flip(1)
    return _at(starts, positions), _at(stops, positions)
