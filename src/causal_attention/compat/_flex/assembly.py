"""From a lowered score function to the code and the tables that the kernel takes."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._library import kernel
from ..._plan import ScoreProgram
from .derivatives import differentiate
from .lowering import OUTCOME, SCORES, WEIGHTS, Lowered
from .values import Term

_OPERATIONS = {name: number for number, name in enumerate(kernel.score_operations())}
_MOST_REGISTERS = 1024


def assemble(lowered: Lowered, sums: torch.dtype, backward: bool) -> tuple[ScoreProgram, list[Any]]:
    """Also returns, for each captured thing, None or the tensor that its gradient will be in."""
    graph, floats = lowered.graph, np.dtype(f"f{sums.itemsize}")
    results = {SCORES: lowered.result}
    if graph.failures and not backward:
        results = {
            OUTCOME: functools.reduce(operator.or_, (x for x, _ in graph.failures))
        } | results
    codes = [_code(results, [], floats), None]
    if backward:
        grad_score, additions = differentiate(lowered)
        codes[1] = _code({OUTCOME: grad_score}, additions, floats)

    read = {x.detail for x in graph.values.values() if x.operation == "load"}
    integers = getattr(torch, f"int{8 * sums.itemsize}")
    tables, gradients = [], []
    for place, found in enumerate(lowered.captured):
        table = np.zeros(1, floats)
        if place in read and found.numel():
            kind = sums if found.is_floating_point() else integers
            table = _flat(found.detach().to(kind))
        tables.append(table)
        gradients.append(np.zeros(table.size) if backward and lowered.learned[place] else None)
    return ScoreProgram(codes[0], codes[1], tuple(tables), tuple(gradients)), gradients


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.resolve_neg().contiguous().view(-1).numpy()


def _code(results: dict[int, Term], additions: list[Term], floats: np.dtype) -> np.ndarray:
    """Rows of csrc/score_program.hpp's Instruction, which leave each result in its tile."""
    graph = next(iter(results.values())).graph
    last_use = {x: float("inf") for x in results.values()} | dict.fromkeys(additions, 0)
    for value in reversed(graph.values.values()):
        if value in last_use:
            for operand in value.operands:
                last_use.setdefault(operand, value.number)

    rows: list[list[Any]] = []
    registers: dict[Term, int] = {}
    free: list[int] = []
    count = WEIGHTS + 1
    for value in sorted(last_use, key=lambda x: x.number):
        if value.operation == "tile":
            registers[value] = value.detail
            continue
        operands = [registers[x] for x in value.operands]
        if value.operation in ("load", "add_to"):
            operands.insert(1, value.detail)
        elif value.operation == "constant":
            operands = [_bits(value.detail, floats)]
        free += {
            registers[x]
            for x in value.operands
            if last_use[x] == value.number and x.varies_by_key and x.operation != "tile"
        }
        if value.varies_by_key and free:
            registers[value] = free.pop()
        else:
            registers[value], count = count, count + 1
        rows.append([value.operation, registers[value], *[*operands, 0, 0, 0][:3], value])

    for tile, value in results.items():
        if len(results) == 1 and rows and rows[-1][-1] is value and value.varies_by_key:
            rows[-1][1] = tile
        elif registers[value] != tile:
            rows.append(["copy", tile, registers[value], 0, 0, graph.make("tile", detail=SCORES)])
    if count > _MOST_REGISTERS:
        raise NotImplementedError(
            f"score_mod needs {count:,} values at once; flex_attention fuses {_MOST_REGISTERS:,}"
        )
    code = [(_OPERATIONS[name], *rest, value.varies_by_key) for name, *rest, value in rows]
    return np.array(code, np.int64).reshape(-1, 6)


def _bits(number: float, floats: np.dtype) -> int:
    if isinstance(number, int):
        return number
    with np.errstate(over="ignore"):
        return int(floats.type(number).view(f"i{floats.itemsize}"))
