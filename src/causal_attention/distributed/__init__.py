"""Ring attention: one sequence spread over the ranks of a torch.distributed process group.

Gradients follow one rule: they are those of the sum of all ranks' losses. A shard gets its complete
gradient. A tensor of which every rank has a copy gets this rank's share, to be summed over ranks.

    _call.py       one `ring_attention` call: checks, agreement, autograd
    _shards.py     `shard` and `unshard`
    _passes.py     forward and backward around the ring
    _pairs.py      which pieces of queries see which pieces of keys, and through what mask
    _agreement.py  the ranks compare their arguments before any tensor moves
    _ranks.py      the process group, and transfers between neighbours
    _zigzag.py     which tokens a rank holds

A *piece* is a run of consecutive tokens. A *shard* is a rank's two pieces, end to end. A *block* is
a shard of K with its shard of V; its *owner* is the rank that it starts from.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._masks import Mask
from .._plan import Options as _Options
from . import _call, _shards
from ._ranks import Ring as _Ring

__all__ = ["ring_attention", "shard", "unshard"]

_Result = TypeVar("_Result")


def shard(
    x: Tensor, group: "torch.distributed.ProcessGroup | None" = None, *, axis: int = -2
) -> Tensor:
    """A copy of this rank's tokens of the whole tensor `x`. Nothing is sent.

    The tokens are cut into 2 x ranks pieces, and rank r gets the r-th from each end. The gradient
    of `x` is that of the shard at this rank's tokens, and 0 at the others.

    Args:
        x: of any type and length, the same on every rank.
        group: the default group if None, or a ring of one if there is no default group.
        axis: where the tokens are.
    """
    return _shards.shard(x, _Ring.of(group), axis)


def unshard(
    x: Tensor, group: "torch.distributed.ProcessGroup | None" = None, *, axis: int = -2
) -> Tensor:
    """The whole tensor, on every rank, from each rank's shard `x`. All ranks must call it.

    Backward sums the ranks' gradients of the whole. So a loss on the whole that every rank
    computes counts once per rank, unless it is divided by their number.
    """
    return _outside_graph(_shards.unshard)(x, _Ring.of(group), axis)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Mask | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    bias: None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
) -> Any:
    """This rank's shard of `attention` over the whole sequence.

    All ranks must call it with the same options, and all must run its backward pass or none.
    If any rank's arguments are wrong, or differ from another's, every rank raises.

    Args:
        q, k, v: this rank's shards, as `shard` deals them, in the shapes that `attention` takes.
        mask: for the whole sequence, not for a shard.
        group: as for `shard`.
        scale, softcap, alibi, return_lse: as for `attention`.
        sinks: as for `attention`. The gradient covers this rank's queries; sum it over the ranks.
        bias, dropout, seed: a bias, and dropout other than 0, are refused.
    """
    options = _Options(mask, scale, softcap, alibi, sinks, bias, dropout, seed)
    return _outside_graph(_call.attend)(q, k, v, _Ring.of(group), options, return_lse)


def _outside_graph(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Shapes come from other ranks, so no graph can hold them. Spares eager callers an import."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
