"""One module per array framework, imported only when its arrays arrive.

Each offers the same names:

    xp                                   its NumPy-like namespace
    convert(value, name, like)           `value` as a floating array of that framework
    inputs(q, k, v)                      `convert` for the three, and the framework's own rules
    cast(array, type_name)
    draw_seed()                          for dropout without one
    reads_in_place(q)                    whether a source may have pages
    attend(plan, q, source, want_lse)    (out, lse) for 4-D arrays, differentiably
    plain_form(q, k, v)                  all that their checks depend on, if `replay` may
                                         serve them; or else None

Those whose arrays can be written to also have `replay(plan, q, v)`, a function from arrays of
that form (or from q and a source's parts) to out, and for the caches `empty` and `transfer`.
"""

import contextlib
import sys
from typing import Any

import numpy as np

from .._arrays import framework_name
from . import numpy

_PACKAGE = sys.modules[__name__]  # it gains an attribute for each module, once that is whole


def of(q: Any, k: Any, v: Any, names: tuple[str, str, str] = ("q", "k", "v")) -> Any:
    """The module for q's framework. Nested lists may stand beside arrays of any framework."""
    if type(q) is type(k) is type(v):
        if type(q) is np.ndarray:
            return numpy
        # An import statement would take a tenth of a small call.
        if (loaded := getattr(_PACKAGE, "torch", None)) and type(q) is loaded.Tensor:
            return loaded
    name = framework_name(q)
    if type(k) is not type(q) or type(v) is not type(q):
        for other, other_name in ((k, names[1]), (v, names[2])):
            found = framework_name(other)
            if found != name and (found != "numpy" or isinstance(other, np.ndarray)):
                raise TypeError(
                    f"{other_name} is a {found} array; expected {name}, like {names[0]}"
                )
    return named(name)


def named(name: str) -> Any:
    if name == "torch":
        return load_torch()
    if name == "jax":
        return load_jax()
    return numpy


def own_steps(like: Any) -> contextlib.AbstractContextManager[Any]:
    """For steps of ours on arrays `like` this, which JAX's checking modes would misjudge."""
    return load_jax().own_steps() if framework_name(like) == "jax" else contextlib.nullcontext()


def load_jax() -> Any:
    """Also registers the foreign function."""
    from . import jax

    return jax


def load_torch() -> Any:
    """Also defines the operators."""
    from . import torch

    return torch
