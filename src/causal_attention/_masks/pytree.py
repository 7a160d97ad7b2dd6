"""Lets a Mask be an argument of a jitted function, which may run before any call of ours."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._arrays import imported
from .pattern import OWN_ARRAYS, SIZES, Pattern


class _StandIn(NamedTuple):
    """What JAX has put in the place of `bits`, such as a sharding."""

    leaf: Any


@functools.cache
def register(mask_type: Any) -> None:
    def flatten(mask: Any) -> tuple[list[Any], tuple[Any, ...]]:
        arrays = mask._pattern._asdict()
        arrays["others"] = [mask_type(other) for other in arrays["others"]]
        static: list[Any] = [(name, arrays.pop(name), None) for name in SIZES]
        arrays["bits"] = _as_leaf(arrays["bits"])
        for name, x in arrays.items():
            # JAX would wrap these to 32 bits.
            if isinstance(x, (int, np.ndarray)) and np.abs(x).max(initial=0) >= 2**31:
                static.append((name, tuple(np.ravel(x).tolist()), np.shape(x)))
                arrays[name] = None
        return list(arrays.values()), tuple(static)

    def unflatten(static: tuple[Any, ...], arrays: list[Any]) -> Any:
        fields: dict[str, Any] = {
            name: x if shape is None else np.reshape(x, shape) for name, x, shape in static
        }
        leaves: dict[str, Any] = dict(zip(OWN_ARRAYS, arrays[:-1], strict=True))
        leaves["bits"] = _from_leaf(leaves["bits"])
        leaves["others"] = tuple(other._pattern for other in arrays[-1])
        return mask_type(Pattern(**leaves | fields))

    imported.jax.tree_util.register_pytree_node(mask_type, flatten, unflatten)


def _as_leaf(bits: Any) -> Any:
    """Every leaf's first axis counts batch rows, and all the rows share this table."""
    if isinstance(bits, _StandIn):
        return bits.leaf
    return None if bits is None else bits[..., None, :, :, :]


def _from_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, (np.ndarray, imported.jax.Array)) or leaf.ndim < 2:
        return None if leaf is None else _StandIn(leaf)
    if leaf.ndim < 4 or leaf.shape[-4] != 1:
        raise ValueError(
            "a Mask from from_dense or from_function is cut or joined along an axis, but its batch "
            "rows share a table; expected the booleans, with Mask.from_dense called afterwards"
        )
    return leaf[..., 0, :, :, :]
