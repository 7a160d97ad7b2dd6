"""Arrays on a mesh of devices."""

from typing import Any

import jax

from ..._arrays import Array
from .older import explicit_axes, made_varying, type_of, varying_axes


def gathered(x: Array) -> Array:
    """Whole on every device, where explicit axes would forbid a step along a sharded one."""
    if not explicit_axes(x):
        return x
    whole = type_of(x).sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.sharding.auto_axes(lambda x: x, out_sharding=whole)(x)


def varying_alike(tree: Any, like: Any = None) -> Any:
    """Under `shard_map`, each array says over which axes it varies, and all here must agree."""
    axes = frozenset().union(*(varying_axes(x) for x in jax.tree.leaves(like or tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: made_varying(x, tuple(axes - varying_axes(x))), tree)
