"""A module's projections: finds them, and makes them give our Q, K and V for one call."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .forms import layer_role, loose_layer_role, role_of, words_of

_MOST_DEPTH = 4  # of modules within modules


class Projection(NamedTuple):
    name: str
    role: str
    part: Any  # a layer of PyTorch, or a matrix
    biases: list[Any]  # of a matrix

    @property
    def is_layer(self) -> bool:
        return hasattr(self.part, "register_forward_hook")

    def as_matrix(self) -> "Projection":
        if not self.is_layer:
            return self
        return self._replace(part=self.part.weight, biases=_biases(_held(self.part)))

    def widths(self, is_transposed: bool) -> tuple[int, int]:
        """Of its input and its output."""
        if self.is_layer:
            is_transposed = hasattr(self.part, "in_features")  # unlike GPT-2's Conv1D
        rows, columns = (self.part.weight if self.is_layer else self.part).shape
        return (columns, rows) if is_transposed else (rows, columns)


class Anatomy(NamedTuple):
    projections: list[Projection]  # of Q, K and V, head by head if each head has its own
    out: Projection | None
    sizes: dict[str, int]  # by role, from attributes such as `n_head`
    masks: list[tuple[Any, str]]  # the owner and the name of each stored mask
    has_scale: bool
    order: str  # of the parts of a fused projection
    modules: list[Any]
    doubt: str  # why all this may be mistaken

    @property
    def most_tokens(self) -> int | None:
        return min((getattr(*mask).shape[-1] for mask in self.masks), default=None)

    def of(self, role: str) -> list[Projection]:
        return [projection for projection in self.projections if projection.role == role]

    def widths(self, is_transposed: bool) -> dict[str, int]:
        """Of Q, K and V over all heads. A fused projection's parts count as equally wide."""
        widths = dict.fromkeys("qkv", 0)
        for projection in self.projections:
            for part in projection.role:
                widths[part] += projection.widths(is_transposed)[1] // len(projection.role)
        return widths


def dissect(owner: object, function: Callable[..., Any]) -> Anatomy:
    members = list(_members(owner, "", _MOST_DEPTH))
    found: list[Projection] = []
    sizes: dict[str, int] = {}
    layers, masks, has_scale = [], [], False
    for path, value, holder in members:
        name = path.rpartition(".")[2]
        role, layer = role_of(name), _layer_role(path, _is_layer(value))
        shape: tuple[int, ...] = getattr(value, "shape", ())
        if _is_layer(value):
            layers.append(Projection(path, layer or "", value, []))
            found += layers[-1:] if layer else []
        elif layer and len(shape) == 2:
            found.append(Projection(path, layer, value, _biases(_held(holder))))
        elif len(shape) >= 2 and shape[-1] == shape[-2] > 1:
            is_stored = hasattr(holder, name) and not getattr(value, "requires_grad", False)
            masks += [(holder, name)] * is_stored
        elif role and type(value) is int:
            sizes.setdefault(role.name, value)
        has_scale |= bool(role and role.name == "scale") and not isinstance(value, bool | None)
    # An array that is plainly named `Q` beside a `W_q` is left from the last call.
    weights = [x for x in found if x.is_layer or not _is_result(x.name)]
    found = weights if _is_complete(weights) else found
    others, doubt = [x for x in layers if not x.role], ""
    if not _is_complete(found):
        found = _in_order(layers)
        doubt = "Its layers' names do not say which gives Q, K or V." * (len(found) > 2)
    elif len(others) == 1 and all(x.role != "o" for x in found):
        found.append(others[0]._replace(role="o"))
    elif others:
        doubt = f"It holds layers that are no part of attention, such as `{others[0].name}`."
    code = getattr(inspect.unwrap(function), "__code__", None)
    # Such code, and nn.MultiheadAttention, read a layer's matrix and never call the layer.
    if "weight" in getattr(code, "co_names", ()) or any("in_proj_weight" in x.name for x in found):
        found = [x.as_matrix() for x in found]
    outs = [x for x in found if x.role == "o"]
    projections = [x for x in found if x.role != "o"]
    modules = [x for x in [owner, *(value for _, value, _ in members)] if "training" in _held(x)]
    order = _fused_order(code, [x.name for x in projections])
    return Anatomy(projections, [*outs, None][0], sizes, masks, has_scale, order, modules, doubt)


def _is_layer(value: Any) -> bool:
    is_module = hasattr(value, "register_forward_hook") and not hasattr(value, "num_embeddings")
    return is_module and len(getattr(getattr(value, "weight", None), "shape", ())) == 2


def _is_result(path: str) -> bool:
    role = role_of(path)
    return role is not None and role.name in ("q", "k", "v", "output")


def _layer_role(path: str, is_layer: bool) -> str | None:
    """The `0` of `to_out.0` and the `weight` of `query.weight` say nothing."""
    names = [x for x in path.split(".") if not x.isdigit() and words_of(x) not in ("w", "weight")]
    return (loose_layer_role if is_layer else layer_role)(names[-1]) if names else None


def _held(owner: Any) -> dict[str, Any]:
    if isinstance(owner, list | tuple):
        return {str(index): item for index, item in enumerate(owner[:64])}
    held = dict(getattr(owner, "__dict__", {}))
    for store in ("_parameters", "_buffers", "_modules"):
        held |= held.pop(store, {})
    return held


def _members(owner: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    """The path, the value and the owner of each."""
    for name, value in _held(owner).items():
        yield prefix + name, value, owner
        is_leaf = _is_layer(value) or hasattr(value, "shape") or inspect.ismodule(value)
        if depth and not (is_leaf or inspect.isclass(value) or inspect.isroutine(value)):
            yield from _members(value, f"{prefix}{name}.", depth - 1)


def _biases(held: dict[str, Any]) -> list[Any]:
    return [
        value
        for name, value in held.items()
        if len(getattr(value, "shape", ())) == 1
        and (words_of(name).startswith("b") or words_of(name).endswith(("bias", "_b")))
    ]


def _is_complete(found: list[Projection]) -> bool:
    counts = {sum(part in x.role for x in found) for part in "qkv"}
    return len(counts) == 1 and counts != {0}


def _in_order(layers: list[Projection]) -> list[Projection]:
    """Layers with other names are taken in the order of their making."""
    inputs, outputs = layers[0].widths(False) if layers else (0, 0)
    roles = {1: ["qkv"], 2: ["qkv", "o"], 3: ["q", "k", "v"], 4: ["q", "k", "v", "o"]}
    if len(layers) not in roles or (len(layers) < 3 and outputs != 3 * inputs):
        return []
    return [x._replace(role=role) for x, role in zip(layers, roles[len(layers)], strict=True)]


def _fused_order(code: types.CodeType | None, names: list[str]) -> str:
    """As in `k, q, v = ...`. Trying every order would let swapped scores pass."""
    roles = map(role_of, code.co_varnames[code.co_argcount :] if code else ())
    order = "".join(dict.fromkeys(x.name for x in roles if x and x.name in ("q", "k", "v")))
    return order if len(order) == 3 else "kqv" if "kqv" in "".join(names) else "qkv"


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    before, is_own = getattr(owner, name), name in _held(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def giving(
    projection: Projection, values: np.ndarray | None, inputs: list[Any]
) -> contextlib.AbstractContextManager[None]:
    """The layer gives `values`, or else NaN. What it was given is added to `inputs`."""
    original = projection.part.forward

    def forward(x: Any) -> Any:
        inputs.append(x.detach().clone())
        output = original(x)
        if values is None:
            return output * np.nan
        return output.new_tensor(values.tolist()).reshape(output.shape)

    # A forward hook would miss code that calls `layer.forward(x)`.
    return replaced(projection.part, "forward", forward)


@contextlib.contextmanager
def holding(projection: Projection, matrix: np.ndarray) -> Iterator[None]:
    """The matrix has these numbers and its biases are 0, until all are put back."""
    arrays = [projection.part, *projection.biases]
    arrays = [x if isinstance(x, np.ndarray) else x.data for x in arrays]
    kept = [x * 1 for x in arrays]
    try:
        for array in arrays[1:]:
            array[...] = 0
        is_numpy = isinstance(arrays[0], np.ndarray)
        arrays[0][...] = matrix if is_numpy else arrays[0].new_tensor(matrix)
        yield
    finally:
        for array, numbers in zip(arrays, kept, strict=True):
            array[...] = numbers
