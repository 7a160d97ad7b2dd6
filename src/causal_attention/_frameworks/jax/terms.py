"""What a call's operands mean for one block of queries, as `by_blocks.find_terms` is for a plan."""

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import Array
from ..._backends.reference import dropout_draws
from ..._masks import Bounds, visible_to
from ..by_blocks import Terms
from .calls import Operands, number, sum_type
from .masks import as_words


def terms_of(operands: Operands, first: Array, rows: int) -> Terms:
    """For so many queries from the `first` on. Those past the last see nothing."""
    (batch, heads, queries, _), keys = operands.q.shape, operands.k.shape[2]
    wide, arrays = sum_type(operands.q), _spelled_out(operands)
    query = first.astype(np.int32) + jnp.arange(rows, dtype=np.int32)
    exists, query = query < queries, jnp.minimum(query, queries - 1)

    bounds = Bounds(*(arrays.get(name) for name in Bounds._fields))  # type: ignore[arg-type]
    visible = visible_to(bounds, query, slice(0, keys), jnp) & exists[None, None, :, None]
    if (dense := arrays.get("dense")) is not None:
        visible = visible & dense[:, :, query % dense.shape[2]]
    scale, softcap, boost = number(operands, "factors")
    if "scale" in arrays:
        scale = jax.lax.stop_gradient(arrays["scale"]).astype(wide)
    distance = gain = None
    if "alibi" in arrays:
        distance = _distance(arrays["position"][:, query], keys, wide)
    if "seed" in arrays:
        seed, position = arrays["seed"].view(np.uint32), arrays["position"][:, query, 0]
        draws = dropout_draws(seed, batch, heads, position, keys, jnp)
        gain = jnp.where(draws >= number(operands, "threshold"), boost, 0)
    return Terms(visible, scale, softcap, distance, gain)


def _distance(position: Array, keys: int, wide: np.dtype) -> Array:
    """Subtracts on both words of each position, and rounds only then."""
    low, high = (position[:, None, :, None, word] for word in (0, 1))
    key = jnp.arange(keys, dtype=np.int32)[None, None, None]
    low, high = low - key, high - ((low >= 0) & (low < key)).astype(np.int32)
    return abs((high - (low >> 31)).astype(wide) * 2.0**32 + low.astype(wide))


def _spelled_out(operands: Operands) -> dict[str, Array]:
    """The arrays that are given, and those that the band stands for."""
    arrays = {name: jnp.asarray(x) for name, x in operands.arrays.items() if x is not None}
    if "start" not in arrays:
        query = jnp.arange(operands.q.shape[2], dtype=np.int32)[None]
        start, stop, position = (query + number(operands, x) for x in ("start", "stop", "position"))
        arrays |= {"start": start, "stop": stop, "position": as_words(position)}
    return arrays | {"kept": number(operands, "kept")}
