"""Operators take only tensors and numbers, so a plan crosses as a flat list of those."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _masks
from ..._arrays import check_finite, is_integer
from ..._call import Options, Plan, Source

# Saved programs hold the operands by position. A new one goes last, and has a default.
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi, Tensor? bias, Tensor? seed, "
    "Tensor? offset, Tensor? prefix, Tensor? documents, Tensor? valid, Tensor? expiry, "
    "Tensor? start, Tensor? stop, Tensor? positions, SymInt window, SymInt keep_first, "
    "SymInt chunk, float? scale, float softcap, float dropout, bool weights_only, "
    "Tensor? query_edges=None, Tensor? key_edges=None, Tensor? tiles=None, Tensor? bits=None, "
    "Tensor? dense=None, Tensor? other_integers=None, Tensor? other_bytes=None, "
    "Tensor? traced_scale=None, SymInt ahead=0, SymInt aligned=0, SymInt key_count=0, "
    "SymInt head_count=0, float precision=0, bool inference=False"
)
_DECLARED = [operand.split()[1].partition("=") for operand in SCHEMA.split(", ")]
NAMES = tuple(name for name, _, _ in _DECLARED)
_DEFAULTS = {name: ast.literal_eval(default) for name, _, default in _DECLARED if default}
_INTEGER_ARRAYS = ("seed", *_masks.ARRAYS)


def flatten(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, inference: bool = False
) -> tuple[Any, ...]:
    """With `inference`, no gradient is expected, so the forward pass keeps nothing for one."""
    options = plan.options
    named = {"q": q, "k": k, "v": v, "weights_only": plan.weights_only, "traced_scale": None}
    named["inference"] = inference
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
    if torch.compiler.is_dynamo_compiling():  # to which an array is a tensor already
        return torch.as_tensor(value, device="cpu")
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
