"""Forward mode and derivatives of any order, as sums over blocks of queries.

A `Stage` is a function of one block. Its derivative in either mode is another stage, so one
autograd function serves them all, and no graph outlives its block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._call import Plan
from ..._masks import ARRAYS
from ..._torch_internals import is_recording, outside_graph
from ..by_blocks import Terms, attend_block, find_terms, rows_per_block, within_range
from .devices import sum_type
from .operands import by_name, mapped_one_by_one, unflatten

Tensors = Sequence[Tensor]
_INPUTS = ("q", "k", "v", "sinks", "alibi", "bias", "traced_scale")


@dataclass(frozen=True)
class Stage:
    function: Callable[[Terms, Tensors], Tensors]
    # For each input and output, whether it has a row per query. Otherwise all blocks share it.
    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]

    def reverse(self) -> "Stage":
        """From its inputs and its outputs' gradients, to its inputs' gradients."""
        count = len(self.inputs)

        def function(terms: Terms, given: Tensors) -> Tensors:
            inputs = _tracked(given[:count])
            return _pull_back(self.function(terms, inputs), inputs, given[count:])

        return Stage(function, self.inputs + self.outputs, self.inputs)

    def forward(self) -> "Stage":
        """From its inputs and their tangents, to its outputs' tangents."""
        count = len(self.inputs)

        def function(terms: Terms, given: Tensors) -> Tensors:
            # Forward mode does not nest, but it is the transpose of reverse mode.
            inputs = _tracked(given[:count])
            outputs = self.function(terms, inputs)
            probes = _tracked([torch.ones_like(x) for x in outputs])
            return _pull_back(_pull_back(outputs, inputs, probes), probes, given[count:])

        return Stage(function, self.inputs * 2, self.outputs)

    def __call__(self, tensors: Tensors, operands: Sequence[Any]) -> Tensors:
        return _OverBlocks.apply(self, *tensors, *operands)  # type: ignore[no-any-return]


def inputs_of(operands: Sequence[Any]) -> dict[str, Tensor]:
    """The operands that attention has derivatives for."""
    named = by_name(operands)
    return {name: named[name] for name in _INPUTS if named[name] is not None}


def attention_stage(operands: Sequence[Any]) -> Stage:
    """From `inputs_of(operands)` to out and lse."""
    attend, by_row = _on_a_block(operands)
    return Stage(attend, by_row, (True, True))


def gradients_stage(operands: Sequence[Any]) -> Stage:
    """`attention_stage(operands).reverse()`, which also knows the rows that are padding."""
    attend, by_row = _on_a_block(operands)

    def function(terms: Terms, given: Tensors) -> Tensors:
        inputs, incoming = _tracked(given[:-2]), given[-2:]
        return _pull_back(attend(terms, inputs, tuple(incoming)), inputs, incoming)

    return Stage(function, (*by_row, True, True), by_row)


def _on_a_block(operands: Sequence[Any]) -> tuple[Callable[..., Tensors], tuple[bool, ...]]:
    inputs, weights_only = inputs_of(operands), by_name(operands)["weights_only"]
    names = list(inputs)

    def attend(terms: Terms, given: Tensors, incoming: Any = None) -> Tensors:
        q, wide = given[0], sum_type(given[0])
        arrays = {
            name: within_range(torch, x, wide).to(q.device, wide)
            for name, x in zip(names, given, strict=True)
        }
        if incoming is not None and "bias" in arrays:  # padding may hold NaN there too
            is_padding = ((incoming[0] == 0).all(-1) & (incoming[1] == 0))[..., None]
            arrays["bias"] = torch.where(
                is_padding & ~(arrays["bias"] < torch.inf), 0, arrays["bias"]
            )
        terms = terms._replace(scale=arrays.get("traced_scale", terms.scale))
        out, lse = attend_block(torch, Tensor.detach, terms, arrays, weights_only, incoming)
        return out.to(q.dtype), lse

    return attend, tuple(x == "q" or (x == "bias" and inputs[x].shape[2] > 1) for x in names)


def _cut(tensor: Tensor, rows: slice) -> Tensor:
    return tensor.narrow(2, rows.start, rows.stop - rows.start)


def _tracked(tensors: Tensors) -> Tensors:
    return [x if x.requires_grad else x.detach().requires_grad_() for x in tensors]


def _pull_back(outputs: Tensors, inputs: Tensors, incoming: Tensors) -> Tensors:
    reached = [(x, grad) for x, grad in zip(outputs, incoming, strict=True) if x.requires_grad]
    outputs, incoming = zip(*reached, strict=True)
    return torch.autograd.grad(outputs, inputs, incoming, create_graph=True, materialize_grads=True)


def _check_readable(operands: Sequence[Any]) -> None:
    named = by_name(operands)
    if is_recording() and any(named[name] is not None for name in ("seed", *ARRAYS)):
        raise TypeError(
            "a second or forward-mode derivative of attention is being traced, and would freeze "
            "dropout's seed or the mask's arrays; expected it outside torch.compile and tracers"
        )


def _terms_on(plan: Plan, q: Tensor, rows: slice) -> Terms:
    visible, *rest = find_terms(plan, q.shape[0], q.shape[1], rows, plan.options.alibi is not None)
    return Terms(
        torch.tensor(visible, device=q.device),
        *(x if x is None else torch.tensor(x, dtype=sum_type(q), device=q.device) for x in rest),
    )


def save(ctx: Any, inputs: Sequence[Any]) -> None:
    """Tensors and other values alike, for either mode."""
    tensors = [x if isinstance(x, Tensor) else None for x in inputs]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]


def saved(ctx: Any) -> list[Any]:
    return [n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]


class _OverBlocks(torch.autograd.Function):
    """Takes a stage, its inputs, and the operands of the call, which only describe it."""

    @staticmethod
    @outside_graph
    def forward(stage: Stage, *arguments: Any) -> tuple[Tensor, ...]:
        tensors = [x.detach() if x.requires_grad else x for x in arguments[: len(stage.inputs)]]
        _check_readable(arguments[len(tensors) :])
        plan, q, _ = unflatten(arguments[len(tensors) :])
        step = rows_per_block(q.shape[0], q.shape[1], plan.queries, plan.keys)
        totals: list[Any] = []
        for first in range(0, max(plan.queries, 1), step):
            rows = slice(first, min(first + step, plan.queries))
            given = [
                _cut(x, rows) if cut else x for x, cut in zip(tensors, stage.inputs, strict=True)
            ]
            with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                found = stage.function(_terms_on(plan, q, rows), given)
            if not first:
                totals = [
                    x.new_empty((*x.shape[:2], plan.queries, *x.shape[3:])) if cut
                    else torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
                    for x, cut in zip(found, stage.outputs, strict=True)
                ]  # fmt: skip
            for total, x, cut in zip(totals, found, stage.outputs, strict=True):
                if cut:
                    _cut(total, rows).copy_(x)
                else:
                    total.add_(x)
        return tuple(total.to(x.dtype) for total, x in zip(totals, found, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        stage, *arguments = saved(ctx)
        tensors, operands = arguments[: len(stage.inputs)], arguments[len(stage.inputs) :]
        return None, *stage.reverse()([*tensors, *incoming], operands), *[None] * len(operands)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Any:
        stage, *arguments = saved(ctx)
        count = len(stage.inputs)
        return stage.forward()([*arguments[:count], *tangents[:count]], arguments[count:])

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return mapped_one_by_one(_OverBlocks.apply)(info, axes, *arguments)
