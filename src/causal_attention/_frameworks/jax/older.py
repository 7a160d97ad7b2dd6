"""What older releases of JAX need. All of it goes when the floor reaches 0.10."""

from typing import Any

import jax

from ..._arrays import Array

type_of: Any = getattr(jax, "typeof", None) or jax.core.get_aval  # type: ignore[attr-defined]


def explicit_axes(x: Array) -> tuple[str, ...]:
    mesh = getattr(getattr(type_of(x), "sharding", None), "mesh", None)
    return getattr(mesh, "explicit_axes", ())


def varying_axes(x: Array) -> frozenset[str]:
    found = type_of(x)
    if hasattr(found, "manual_axis_type"):
        return frozenset(found.manual_axis_type.varying)
    return frozenset(getattr(found, "vma", ()))


def made_varying(x: Array, axes: tuple[str, ...]) -> Array:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(x, axes, to="varying")
    return jax.lax.pvary(x, axes)  # type: ignore[attr-defined]
