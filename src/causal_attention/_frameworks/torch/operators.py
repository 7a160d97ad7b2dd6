"""Attention as PyTorch operators, for every tracer, transform and dispatch mode.

Operators take only tensors and numbers, so a plan crosses as a flat list of those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _masks
from ..._arrays import check_finite, is_integer
from ..._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Gradients, Options, Plan, Source
from ..._torch_internals import exports_to_onnx, is_transforming
from . import devices, onnx
from .devices import empty_like_q, sum_type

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
_NAMES = (*_FIRST, *_DEFAULTS)
_SCHEMA = ", ".join(
    f"{_KINDS[name]} {name}" + (f"={_DEFAULTS[name]}" if name in _DEFAULTS else "")
    for name in _NAMES
)
_INTEGER_ARRAYS = ("seed", *_masks.ARRAYS)
_TAGS = (torch.Tag.cudagraph_unsafe,)  # masks and seeds are read on the host


def flatten(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    options = plan.options
    named = {"q": q, "k": k, "v": v, "weights_only": plan.weights_only, "traced_scale": None}
    named.update(zip(Options._fields, options, strict=True))
    named.update(_masks.to_operands(options.mask, _join))
    if isinstance(options.scale, Tensor):
        named.update(scale=None, traced_scale=options.scale)
    if is_integer(options.seed) and options.seed >= 2**63:
        named["seed"] = options.seed - 2**64
    return tuple(_as_tensor(named[x]) if x in _INTEGER_ARRAYS else named[x] for x in _NAMES)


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


def _by_name(operands: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher leaves out trailing defaults."""
    return _DEFAULTS | dict(zip(_NAMES, operands, strict=False))


def _unflatten(operands: Sequence[Any]) -> tuple[Plan, Tensor, Source]:
    named = _by_name(operands)
    q, k, v = operands[:3]
    mask = named["mask"] = _masks.from_operands(named)
    _masks.check_fit(mask, q.shape[0], q.shape[2], k.shape[2], q.shape[1])
    if named["traced_scale"] is not None:
        named["scale"] = check_finite(named["traced_scale"], "scale")
    elif named["scale"] is None:
        named["scale"] = 1 / math.sqrt(q.shape[3])
    options = Options(*(named[name] for name in Options._fields))
    return Plan(options, q.shape[2], k.shape[2], 4, named["weights_only"]), q, Source(k, v)


def _mapped_one_by_one(op: Any) -> Callable[..., Any]:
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


@torch.library.custom_op(
    "causal_attention::forward",
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def forward_op(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    return devices.forward(*_unflatten(operands), True, True)


@forward_op.register_fake
def _(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = operands[:3]
    out = empty_like_q(q, k.shape[2] if _by_name(operands)["weights_only"] else v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=sum_type(q))
    return out, lse, lse.new_empty((*lse.shape, 2))


forward_op.register_vmap(_mapped_one_by_one(forward_op))


def _define_backward(name: str, learns_bias: bool) -> Any:
    """An operator for the gradients of q, k, v, sinks (or an empty tensor) and perhaps bias."""
    wanted = Gradients._fields[: 4 + learns_bias]

    def real(*arguments: Any) -> tuple[Tensor, ...]:
        plan, q, source = _unflatten(arguments[4:])
        found = devices.backward(plan, q, source, arguments[:2], arguments[2:4], learns_bias)
        found = devices.in_own_types(found, plan, source)
        return tuple(q.new_empty(0) if x is None else x for x in found[: len(wanted)])

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        q, *others = map(_by_name(arguments[4:]).get, wanted)
        assert q is not None
        rest = (q.new_empty(0) if x is None else x.new_empty(x.shape) for x in others)
        return empty_like_q(q, q.shape[3]), *rest

    schema = f"(Tensor out, Tensor stats, Tensor grad_out, Tensor grad_lse, {_SCHEMA})"
    schema += f" -> ({', '.join(['Tensor'] * len(wanted))})"
    op = torch.library.custom_op(name, real, mutates_args=(), schema=schema, tags=_TAGS)
    op.register_fake(fake)
    op.register_vmap(_mapped_one_by_one(op))
    return op


backward_op = _define_backward("causal_attention::backward", False)
backward_with_bias_op = _define_backward("causal_attention::backward_with_bias", True)


class _Backward(torch.autograd.Function):
    """Stays in the graph, so that a second derivative raises instead of coming out as zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(learns_bias: bool, *arguments: Any) -> Any:
        return (backward_with_bias_op if learns_bias else backward_op)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        raise NotImplementedError("attention has no second derivative")


class _Forward(torch.autograd.Function):
    """torch.func needs this around the operator, which alone gives zeros in forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> Any:
        return forward_op(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        out, _, stats = output
        ctx.mark_non_differentiable(stats)
        ctx.save_for_backward(out, stats, *(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> Any:
        needs = dict(zip(_NAMES, ctx.needs_input_grad, strict=False))
        for name in ("alibi", "traced_scale"):
            if needs.get(name):
                raise ValueError(f"{name} needs a gradient, which it cannot take; detach it")
        out, stats, *tensors = ctx.saved_tensors
        operands = [n if x is None else x for x, n in zip(tensors, ctx.numbers, strict=True)]
        found = differentiate((out, stats), (grad_out, grad_lse), operands, needs["bias"])
        return tuple(getattr(found, name, None) for name in needs)


forward_op.register_autograd(_Forward.backward, setup_context=_Forward.setup_context)


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if exports_to_onnx():
        return onnx.attend(plan, q, k, v)
    call = _Forward.apply if not torch.compiler.is_compiling() and is_transforming() else forward_op
    out, lse, _ = call(*flatten(plan, q, k, v))
    return out, lse


def differentiate(
    saved: Sequence[Tensor], incoming: Sequence[Tensor], operands: Sequence[Any], learns_bias: bool
) -> Gradients:
    found = Gradients(*_Backward.apply(learns_bias, *saved, *incoming, *operands))
    return found._replace(sinks=None) if _by_name(operands)["sinks"] is None else found
