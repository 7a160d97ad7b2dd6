"""Runs a plan in q's framework, which picks the back end."""

from typing import Any

from .. import _frameworks
from .._arrays import Array, with_four_axes
from .._call import Gradients, Plan, Source
from .checks import check_weights_size
from .plan import seeded


def run(plan: Plan, q: Array, source: Source, return_lse: bool = False) -> Any:
    """out, or (out, lse), differentiably."""
    if plan.options.dropout:
        plan = seeded(plan, q)
    if plan.rank < 4:
        q = with_four_axes(q)
        if source.placement is None:
            source = Source(with_four_axes(source.k), with_four_axes(source.v))
    out, lse = _frameworks.of(q, q, q).attend(plan, q, source, return_lse)
    return to_rank(plan.rank, out, lse, return_lse)


def run_weights(plan: Plan, q: Array, k: Array) -> Array:
    """The weights that `run` gives to the values, after dropout."""
    check_weights_size((*with_four_axes(q).shape[:3], plan.keys))
    with _frameworks.own_steps(k):
        no_values = with_four_axes(k)[..., :0]
    return run(plan._replace(weights_only=True), q, Source(k, no_values))


def to_rank(rank: int, out: Array, lse: Array, return_lse: bool) -> Any:
    """Takes back the axes that `with_four_axes` added."""
    if rank < 4:
        first = (0,) * (4 - rank)
        with _frameworks.own_steps(out):
            out, lse = out[first], lse[first] if return_lse else None
    return (out, lse) if return_lse else out


def reads_in_place(q: Array) -> bool:
    """Whether a source for `q` may have pages or blocks."""
    return bool(_frameworks.of(q, q, q).reads_in_place(q))


def store_tokens(source: Source, k: Array, v: Array, first_keys: Any) -> None:
    """Puts k and v, laid out as q would be, into blocks: each sequence's from its first key on."""
    _frameworks.of(k, k, k).transfer(source, k, v, first_keys, True)


def fetch_tokens(source: Source, k: Array, v: Array, first_keys: Any) -> None:
    """The reverse. From integers, k and v must be float32."""
    _frameworks.of(k, k, k).transfer(source, k, v, first_keys, False)


def run_part(plan: Plan, q: Array, source: Source) -> tuple[Array, Array]:
    """(out, stats) over some of the keys, for tensors. The caller merges and differentiates."""
    out, _, stats = _frameworks.of(q, q, q).devices.forward(plan, q, source, False, True)
    return out, stats


def differentiate_part(
    plan: Plan, q: Array, source: Source, saved: tuple[Array, Array], incoming: tuple[Array, Array]
) -> Gradients:
    """`run_part`'s share, from the merged (out, stats). All but q's are in the type of the sums."""
    return _frameworks.of(q, q, q).devices.backward(plan, q, source, saved, incoming)  # type: ignore[no-any-return]
