"""The forward and the backward pass, on tensors that have values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._masks import Mask
from ..._plan import Options, Source, differentiate_part, make_plan, run_part
from ..._torch_internals import refuse_second_derivative
from .assembly import assemble
from .lowering import Lowered
from .tracing import Trace


class Job(NamedTuple):
    """All of a call but q, k and v."""

    mask: Mask
    scale: float | None
    score_mod: Trace | None


def sum_type(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _prepare(job: Job, q: Tensor, k: Tensor, v: Tensor, learned: list[bool] | None) -> Any:
    """(plan, q, the lowered function, gradients). A function of 64 bits needs a q of float64."""
    plan = make_plan(q, k, v, Options(job.mask, job.scale))
    if job.score_mod is None:
        return plan, q, None, []
    flags = learned or [False] * len(job.score_mod.captured)
    lowered = Lowered(job.score_mod, (*q.shape[:3], k.shape[2]), flags)
    q = q.double() if lowered.is_wide else q
    program, gradients = assemble(lowered, sum_type(q), learned is not None)
    return plan._replace(score_program=program), q, lowered, gradients


def forward(job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, stats)."""
    plan, given, lowered, _ = _prepare(job, q, k, v, None)
    try:
        out, stats = run_part(plan, given, Source(k, v))
    except IndexError:
        causes = ", or ".join(dict.fromkeys(meaning for _, meaning in lowered.graph.failures))
        raise IndexError(f"on a pair that the mask shows, score_mod {causes}") from None
    stats = stats.to(sum_type(q))
    return out.to(q.dtype), stats[..., 0] + stats[..., 1].log(), stats


def backward(
    job: Job, inputs: tuple[Tensor, ...], saved: Any, incoming: Any, learned: list[bool]
) -> list[Tensor]:
    """The gradients of q, k and v, and of the captured tensors that are `learned`."""
    q, k, v = inputs
    plan, given, _, gradients = _prepare(job, q, k, v, learned)
    source = Source(k, v)
    if given is not q:  # what was saved has been rounded
        saved, incoming = run_part(plan, given, source), [x.double() for x in incoming]
    found = differentiate_part(plan, given, source, saved, tuple(incoming))
    captured = job.score_mod.captured if job.score_mod else []
    return [grad.to(x.dtype) for grad, x in zip(found[:3], inputs, strict=True)] + [
        torch.from_numpy(grad)[: x.numel()].view(x.shape).to(x.dtype)
        for grad, x in zip(gradients, captured, strict=True)
        if grad is not None
    ]


class Attend(torch.autograd.Function):
    """Outside any tracer. The captured tensors come again, so that autograd sees them."""

    @staticmethod
    def forward(ctx: Any, job: Job, q: Tensor, k: Tensor, v: Tensor, *captured: Any) -> Any:
        out, lse, stats = forward(job, q, k, v)
        ctx.job = job
        ctx.mark_non_differentiable(stats)
        # Saved, so that a change in place before the backward pass is refused.
        ctx.save_for_backward(q, k, v, out, stats, *(x for x in captured if isinstance(x, Tensor)))
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> Any:
        refuse_second_derivative("flex_attention")
        saved, learned = ctx.saved_tensors, list(ctx.needs_input_grad[4:])
        found = iter(backward(ctx.job, saved[:3], saved[3:5], (grad_out, grad_lse), learned))
        return None, *(next(found) if x else None for x in [True, True, True, *learned])
