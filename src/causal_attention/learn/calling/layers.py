"""A module's projections: finds them, and makes them give our Q, K and V for one call."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .forms import layer_role, role_of, words_of

_MOST_DEPTH = 4  # of modules within modules


class Projection(NamedTuple):
    name: str
    role: str
    part: Any  # a layer that takes hooks, or a matrix
    biases: list[Any]  # of a matrix

    @property
    def is_layer(self) -> bool:
        return hasattr(self.part, "register_forward_hook")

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
    most_tokens: int | None  # the size of a stored mask
    has_scale: bool
    order: str  # of the parts of a fused projection
    modules: list[Any]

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
    unnamed, masks, has_scale = [], [], False
    for path, value, siblings in members:
        name = path.rpartition(".")[2]
        role, layer = role_of(name), _layer_role(path)
        shape: tuple[int, ...] = getattr(value, "shape", ())
        if _is_layer(value):
            unnamed.append(Projection(path, layer or "", value, []))
            found += unnamed[-1:] if layer else []
        elif layer and len(shape) == 2:
            found.append(Projection(path, layer, value, _biases(siblings)))
        elif len(shape) >= 2 and shape[-1] == shape[-2] > 1:
            masks += [] if getattr(value, "requires_grad", False) else [shape[-1]]
        elif role and type(value) is int:
            sizes.setdefault(role.name, value)
        has_scale |= bool(role and role.name == "scale") and not isinstance(value, bool | None)
    if not _is_complete(found):
        found = _in_order(unnamed)
    outs = [x for x in found if x.role == "o"]
    projections = [x for x in found if x.role != "o"]
    if outs and any(x.name.endswith("in_proj_weight") for x in projections):
        # nn.MultiheadAttention reads the matrix of this layer, and never calls it.
        last = outs[0].part
        outs[0] = Projection(outs[0].name, "o", last.weight, _biases({"bias": last.bias}))
    modules = [x for x in [owner, *(value for _, value, _ in members)] if hasattr(x, "training")]
    order = _fused_order(function, [x.name for x in projections])
    most_tokens = min(masks, default=None)
    return Anatomy(projections, [*outs, None][0], sizes, most_tokens, has_scale, order, modules)


def _is_layer(value: Any) -> bool:
    is_module = hasattr(value, "register_forward_hook") and not hasattr(value, "num_embeddings")
    return is_module and len(getattr(getattr(value, "weight", None), "shape", ())) == 2


def _layer_role(path: str) -> str | None:
    """The `0` of `to_out.0` and the `weight` of `query.weight` say nothing."""
    names = [x for x in path.split(".") if not x.isdigit() and words_of(x) not in ("w", "weight")]
    return layer_role(names[-1]) if names else None


def _members(owner: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    if isinstance(owner, list | tuple):
        held = {str(index): item for index, item in enumerate(owner[:64])}
    else:
        held = dict(getattr(owner, "__dict__", {}))
        for store in ("_parameters", "_buffers", "_modules"):
            held |= held.pop(store, {})
    for name, value in held.items():
        yield prefix + name, value, held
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


def _fused_order(function: Callable[..., Any], names: list[str]) -> str:
    """As in `k, q, v = ...`. Trying every order would let swapped scores pass."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    roles = map(role_of, code.co_varnames[code.co_argcount :] if code else ())
    order = "".join(dict.fromkeys(x.name for x in roles if x and x.name in ("q", "k", "v")))
    return order if len(order) == 3 else "kqv" if "kqv" in "".join(names) else "qkv"


@contextlib.contextmanager
def evaluating(anatomy: Anatomy) -> Iterator[None]:
    """Without dropout, for the length of one call."""
    modes = [module.training for module in anatomy.modules]
    try:
        for module in anatomy.modules:
            module.training = False
        yield
    finally:
        for module, mode in zip(anatomy.modules, modes, strict=True):
            module.training = mode


@contextlib.contextmanager
def giving(projection: Projection, values: np.ndarray | None, inputs: list[Any]) -> Iterator[None]:
    """The layer gives `values`, or else NaN. What it was given is added to `inputs`."""

    def hook(layer: Any, arguments: tuple[Any, ...], output: Any) -> Any:
        inputs.append(arguments[0].detach().clone())
        if values is None:
            return output * np.nan
        return output.new_tensor(values.tolist()).reshape(output.shape)

    with projection.part.register_forward_hook(hook):
        yield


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
        arrays[0][...] = matrix if is_numpy else arrays[0].new_tensor(matrix.tolist())
        yield
    finally:
        for array, numbers in zip(arrays, kept, strict=True):
            array[...] = numbers
