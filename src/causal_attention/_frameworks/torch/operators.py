"""Attention as PyTorch operators, for every tracer, transform and dispatch mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._call import Gradients, Plan
from ..._older_torch import ON_HOST
from ..._torch_internals import exports_to_onnx, has_tangents, outside_graph
from . import devices, onnx
from .derivatives import attention_stage, gradients_stage, inputs_of, save, saved
from .devices import empty_like_q, sum_type
from .operands import NAMES, SCHEMA, by_name, flatten, mapped_one_by_one, unflatten

_USE_JVP = "a traced attention operator takes no dual tensors; expected torch.func.jvp"


@torch.library.custom_op(
    "causal_attention::forward",
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    **ON_HOST,  # masks and seeds are read there
)
def forward_op(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    if has_tangents(*operands):  # PyTorch would drop them in silence
        raise NotImplementedError(_USE_JVP)
    out, lse, stats = devices.forward(
        *unflatten(operands), True, not by_name(operands)["inference"]
    )
    return out, lse, lse.new_zeros((*lse.shape, 2)) if stats is None else stats


@forward_op.register_fake
def _(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = operands[:3]
    out = empty_like_q(q, k.shape[2] if by_name(operands)["weights_only"] else v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=sum_type(q))
    return out, lse, lse.new_empty((*lse.shape, 2))


def _define_backward(name: str, learns_bias: bool) -> Any:
    """An operator for the gradients of q, k, v, sinks (or an empty tensor) and perhaps bias."""
    wanted = Gradients._fields[: 4 + learns_bias]

    def real(*arguments: Any) -> tuple[Tensor, ...]:
        if has_tangents(*arguments):
            raise NotImplementedError(_USE_JVP)
        plan, q, source = unflatten(arguments[4:])
        results = arguments[:2]
        if by_name(arguments[4:])["inference"]:  # a program that was traced without gradients
            results = devices.forward(plan, q, source, False, True)[::2]
        found = devices.backward(plan, q, source, results, arguments[2:4], learns_bias)
        found = devices.in_own_types(found, plan, source)
        return tuple(q.new_empty(0) if x is None else x for x in found[: len(wanted)])

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        q, *others = map(by_name(arguments[4:]).get, wanted)
        assert q is not None
        rest = (q.new_empty(0) if x is None else x.new_empty(x.shape) for x in others)
        return empty_like_q(q, q.shape[3]), *rest

    schema = f"(Tensor out, Tensor stats, Tensor grad_out, Tensor grad_lse, {SCHEMA})"
    schema += f" -> ({', '.join(['Tensor'] * len(wanted))})"
    op = torch.library.custom_op(name, real, mutates_args=(), schema=schema, **ON_HOST)
    op.register_fake(fake)
    return op


backward_op = _define_backward("causal_attention::backward", False)
backward_with_bias_op = _define_backward("causal_attention::backward_with_bias", True)


class _Backward(torch.autograd.Function):
    """The kernel's gradients. Out and stats follow from the operands, so they get no derivative."""

    @staticmethod
    def forward(learns_bias: bool, *arguments: Any) -> Any:
        return (backward_with_bias_op if learns_bias else backward_op)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save(ctx, inputs)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return mapped_one_by_one(_Backward.apply)(info, axes, *arguments)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        _, _, _, grad_out, grad_lse, *operands = saved(ctx)
        inputs, given = inputs_of(operands), dict(zip(Gradients._fields, incoming, strict=False))
        weights = [
            given[name] if name in given else torch.zeros_like(x) for name, x in inputs.items()
        ]
        stage = gradients_stage(operands).reverse()
        *found, for_out, for_lse = stage([*inputs.values(), grad_out, grad_lse, *weights], operands)
        named = dict(zip(inputs, found, strict=True))
        return None, None, None, for_out, for_lse, *map(named.get, NAMES[: len(operands)])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        learns_bias, _, _, grad_out, grad_lse, *operands = saved(ctx)
        inputs, given = inputs_of(operands), by_name(tangents[5:])
        tensors = [
            *inputs.values(),
            grad_out,
            grad_lse,
            *(given[x] for x in inputs),
            *tangents[3:5],
        ]
        found = dict(
            zip(inputs, gradients_stage(operands).forward()(tensors, operands), strict=True)
        )
        found.setdefault("sinks", operands[0].new_empty(0))
        return tuple(found[name] for name in Gradients._fields[: 4 + learns_bias])


class _Forward(torch.autograd.Function):
    """torch.func needs this around the operator, which alone gives zeros in forward mode."""

    @staticmethod
    def forward(*operands: Any) -> Any:
        return forward_op(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        out, _, stats = output
        ctx.mark_non_differentiable(stats)
        save(ctx, (out, stats, *inputs))

    @staticmethod
    def vmap(info: Any, axes: Any, *operands: Any) -> Any:
        return mapped_one_by_one(_Forward.apply)(info, axes, *operands)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        operands, given = saved(ctx)[2:], by_name(tangents)
        inputs = inputs_of(operands)
        tensors = [*inputs.values(), *(given[name] for name in inputs)]
        return *attention_stage(operands).forward()(tensors, operands), None

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> Any:
        needs = dict(zip(NAMES, ctx.needs_input_grad, strict=False))
        for name in ("alibi", "traced_scale"):
            if needs.get(name):
                raise ValueError(f"{name} needs a gradient, which it cannot take; detach it")
        out, stats, *operands = saved(ctx)
        found = differentiate((out, stats), (grad_out, grad_lse), operands, needs["bias"])
        return tuple(getattr(found, name, None) for name in needs)


forward_op.register_autograd(_Forward.backward, setup_context=_Forward.setup_context)

# torch.func cannot differentiate a `custom_op`. Registered at its own dispatch key, the functions
# above serve it wherever the operators are called from: compiled and exported graphs too.
_library = torch.library.Library("causal_attention", "IMPL")
for _name, _function in (
    ("forward", _Forward.apply),
    ("backward", partial(_Backward.apply, False)),
    ("backward_with_bias", partial(_Backward.apply, True)),
):
    _library.impl(_name, _function, "FuncTorchDynamicLayerFrontMode")


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor, inference: bool) -> tuple[Tensor, Tensor]:
    if exports_to_onnx():
        return onnx.attend(plan, q, k, v)
    out, lse, _ = forward_op(*flatten(plan, q, k, v, inference))
    return out, lse


@outside_graph
def attend_with_tangents(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse, _ = _Forward.apply(*flatten(plan, q, k, v))
    return out, lse


def differentiate(
    results: Sequence[Tensor],
    incoming: Sequence[Tensor],
    operands: Sequence[Any],
    learns_bias: bool,
) -> Gradients:
    found = Gradients(*_Backward.apply(learns_bias, *results, *incoming, *operands))
    return found._replace(sinks=None) if by_name(operands)["sinks"] is None else found
