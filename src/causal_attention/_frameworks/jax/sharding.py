"""What an array's type says about a mesh of devices, which JAX spells anew every few releases."""

from typing import Any

import jax

from ..._arrays import Array

type_of: Any = getattr(jax, "typeof", None) or jax.core.get_aval  # type: ignore[attr-defined]


def has_explicit_axes(x: Array) -> bool:
    mesh = getattr(getattr(type_of(x), "sharding", None), "mesh", None)
    return bool(getattr(mesh, "explicit_axes", ()))


def gathered(x: Array) -> Array:
    """Whole on every device, where explicit axes would forbid a step along a sharded one."""
    if not has_explicit_axes(x):
        return x
    whole = type_of(x).sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.sharding.auto_axes(lambda x: x, out_sharding=whole)(x)


def varying_alike(tree: Any, like: Any = None) -> Any:
    """Under `shard_map`, each array says over which axes it varies, and all here must agree."""
    axes = frozenset().union(*(_varies_over(x) for x in jax.tree.leaves(like or tree)))

    def widened(x: Array) -> Array:
        missing = tuple(axes - _varies_over(x))
        if hasattr(jax.lax, "pcast"):
            return jax.lax.pcast(x, missing, to="varying")
        return jax.lax.pvary(x, missing)  # type: ignore[attr-defined]

    return jax.tree.map(widened, tree) if axes else tree


def _varies_over(x: Array) -> frozenset[str]:
    found = type_of(x)
    if hasattr(found, "manual_axis_type"):
        return frozenset(found.manual_axis_type.varying)
    return frozenset(getattr(found, "vma", ()))
