"""Deals a whole tensor's tokens to the ranks, and gathers them again."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import is_integer, is_traced, type_name
from .._plan import framework_of
from .._torch_internals import refuse_second_derivative
from ._agreement import Claims, agree
from ._ranks import Ring
from ._zigzag import Zigzag


def shard(x: Any, ring: Ring, axis: Any) -> Tensor:
    axis = _check(x, axis)
    pieces = Zigzag(x.shape[axis], ring.ranks).pieces(ring.rank)
    return torch.cat([x.narrow(axis, piece.first, piece.length) for piece in pieces], axis)


def unshard(x: Any, ring: Ring, axis: Any) -> Tensor:
    def check() -> tuple[tuple[int, dict[str, str]], Claims]:
        index = _check(x, axis)
        check_untraced(x, "x")
        ring.check_carries(x, "x")
        facts = {
            "axis": str(index),
            "x": describe_shard(x, index),
            "the need for a gradient": str(framework_of(x, x, x).needs_gradient(x)),
        }
        return (index, facts), Claims(facts, {"x": x.shape[index]})

    (index, facts), tokens, name = agree(ring, "unshard", x, check)
    layout = Zigzag.of_shards(tokens["x"], "x")
    whole: Tensor = _Unshard.apply(x, ring, layout, index, facts | {"the forward call": name})
    return whole


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a PyTorch tensor")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} is sparse, nested or quantized; expected a dense tensor")


def check_untraced(tensor: Tensor, name: str) -> None:
    if is_traced(tensor):
        raise TypeError(
            f"{name} is under a tracer or torch.func; expected plain tensors and autograd"
        )


def describe_shard(x: Tensor, axis: int) -> str:
    """All that the ranks' shards of one tensor have in common."""
    lengths = [str(length) for length in x.shape]
    lengths[axis] = "tokens"
    return f"{x.device.type} {type_name(x)} ({', '.join(lengths)})"


def _check(x: Any, axis: Any) -> int:
    """Returns the axis, counted from the front."""
    check_tensor(x, "x")
    if not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; expected an integer")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"axis is {axis}; expected the axis of the tokens in x, of shape {tuple(x.shape)}"
        )
    return int(axis % x.ndim)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ring: Ring, layout: Zigzag, axis: int, facts: dict[str, str]
    ) -> Tensor:
        ctx.ring, ctx.axis, ctx.facts = ring, axis, facts | {"the length": str(layout.tokens)}

        def with_tokens(tokens: int) -> Tensor:
            return x.new_zeros((*x.shape[:axis], tokens, *x.shape[axis + 1 :]))

        # A collective takes equal sizes only.
        padded = with_tokens(max(map(layout.length, range(ring.ranks))))
        padded.narrow(axis, 0, x.shape[axis]).copy_(x)
        whole = with_tokens(layout.tokens)
        for rank, theirs in enumerate(ring.gather(padded)):
            for first, first_in_shard, length in layout.pieces(rank):
                whole.narrow(axis, first, length).copy_(theirs.narrow(axis, first_in_shard, length))
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def check() -> tuple[None, Claims]:
            refuse_second_derivative("unshard")
            return None, Claims(ctx.facts, {})

        agree(ctx.ring, "the backward pass of unshard", grad, check)
        wide = torch.promote_types(grad.dtype, torch.float32)
        total = grad.new_empty(grad.shape, dtype=wide).copy_(grad)
        ctx.ring.sum_in_place(total)
        return shard(total, ctx.ring, ctx.axis).to(grad.dtype), None, None, None, None
