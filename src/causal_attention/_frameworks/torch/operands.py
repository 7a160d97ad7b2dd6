"""Operators take only tensors and numbers, so a plan crosses as a flat list of those."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _masks
from ..._arrays import check_finite, is_integer
from ..._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Options, Plan, Source

_KINDS = {
    **dict.fromkeys(("q", "k", "v"), "Tensor"),
    **dict.fromkeys((*ARRAY_OPTIONS, "seed", *_masks.ARRAYS, "traced_scale"), "Tensor?"),
    **dict.fromkeys(_masks.SIZES, "SymInt"),
    **dict.fromkeys(NUMBER_OPTIONS, "float"),
    "scale": "float?",
    "weights_only": "bool",
}
# Saved programs hold these, in this order. Any other operand follows them, and has a default.
_FIRST = [
    "q",
    "k",
    "v",
    "sinks",
    "alibi",
    "bias",
    "seed",
    "offset",
    "prefix",
    "documents",
    "valid",
    "expiry",
    "start",
    "stop",
    "positions",
    "window",
    "keep_first",
    "chunk",
    "scale",
    "softcap",
    "dropout",
    "weights_only",
]
_DEFAULTS = {x: None if kind[-1] == "?" else 0 for x, kind in _KINDS.items() if x not in _FIRST}
NAMES = (*_FIRST, *_DEFAULTS)
SCHEMA = ", ".join(
    f"{_KINDS[name]} {name}" + (f"={_DEFAULTS[name]}" if name in _DEFAULTS else "")
    for name in NAMES
)
_INTEGER_ARRAYS = ("seed", *_masks.ARRAYS)


def flatten(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    options = plan.options
    named = {"q": q, "k": k, "v": v, "weights_only": plan.weights_only, "traced_scale": None}
    named.update(zip(Options._fields, options, strict=True))
    named.update(_masks.to_operands(options.mask, _join))
    if isinstance(options.scale, Tensor):
        named.update(scale=None, traced_scale=options.scale)
    if is_integer(options.seed) and options.seed >= 2**63:
        named["seed"] = options.seed - 2**64
    return tuple(_as_tensor(named[x]) if x in _INTEGER_ARRAYS else named[x] for x in NAMES)


def _as_tensor(value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if is_integer(value):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    return torch.tensor(value, device="cpu")


def _join(pieces: list[Any], in_bytes: bool) -> Tensor:
    dtype = torch.uint8 if in_bytes else torch.int64
    flat: list[Any] = []
    for piece in pieces:
        if type(piece) is not int:
            flat.append(_as_tensor(piece))
        elif flat and isinstance(flat[-1], list):  # a run of numbers is one node of a graph
            flat[-1].append(piece)
        else:
            flat.append([piece])
    return torch.cat([torch.as_tensor(x).reshape(-1).to("cpu", dtype) for x in flat])


def by_name(operands: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher leaves out trailing defaults."""
    return _DEFAULTS | dict(zip(NAMES, operands, strict=False))


def unflatten(operands: Sequence[Any]) -> tuple[Plan, Tensor, Source]:
    named = by_name(operands)
    q, k, v = operands[:3]
    mask = named["mask"] = _masks.from_operands(named)
    _masks.check_fit(mask, q.shape[0], q.shape[2], k.shape[2], q.shape[1])
    if named["traced_scale"] is not None:
        named["scale"] = check_finite(named["traced_scale"], "scale")
    elif named["scale"] is None:
        named["scale"] = 1 / math.sqrt(q.shape[3])
    options = Options(*(named[name] for name in Options._fields))
    return Plan(options, q.shape[2], k.shape[2], 4, named["weights_only"]), q, Source(k, v)


def mapped_one_by_one(op: Any) -> Callable[..., Any]:
    """Any operand may be mapped, masks and seeds too, and each slice equals its own call."""

    def rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        def sliced(x: Any, axis: int | None, index: int) -> Any:
            if axis is None:
                return x
            return x.select(axis, index) if info.batch_size else x.sum(axis, dtype=x.dtype)

        slices = [
            op(*(sliced(x, axis, index) for x, axis in zip(arguments, axes, strict=True)))
            for index in range(info.batch_size or 1)
        ]
        results = tuple(torch.stack(x)[: info.batch_size] for x in zip(*slices, strict=True))
        return results, (0,) * len(results)

    return rule
