"""Calls a solution in one form: an exercise goes in, and a matrix comes out."""

import contextlib
import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arrays import as_float64
from ..checking.cases import Sizes
from ..checking.guard import Guard
from ..checking.judge import differs
from ..checking.report import Outcome
from ..exercise import Exercise
from ..words import counted
from .forms import NO_MASK, WEIGHTS, Container, Layout, Supplies, Value
from .layers import Anatomy, giving, holding, replaced
from .signature import Parameter

_MOST_NUMBERS = 2**20  # in what is returned: a view may claim far more than memory holds
_MOST_PARTS = 6  # of a tuple that holds the output
_ALL_AXES = ("batch", "heads", "tokens", "dim")


class _FaultError(Exception):
    """The call returned, but not with an output that can be judged."""


class Target(NamedTuple):
    name: str
    call: Callable[..., Any]
    parameters: list[Parameter]
    anatomy: Anatomy
    guard: Guard

    def takes(self, *roles: str) -> bool:
        return any(x.role and x.role.name in roles for x in self.parameters)

    @property
    def doubt(self) -> str:
        """What was guessed, so that a failure may be ours."""
        guessed = (x.name for x in self.parameters if x.is_guessed_mask)
        return next((f"It is not clear that `{x}` is a mask." for x in guessed), self.anatomy.doubt)


class Geometry(NamedTuple):
    sizes: Sizes
    heads: int = 1
    kv_heads: int = 1
    features: int = 0  # the width of X, if there is one
    is_transposed: bool = False  # weight matrices are (out, in)
    is_interleaved: bool = False  # a fused projection has q, k and v of each head side by side
    as_layers: bool = False  # weight parameters are called, not multiplied
    is_stacked: bool = False  # each head has a weight matrix of its own
    cuts_mask: bool = False  # of a module that takes only as many tokens as its mask has
    is_last_resort: bool = False


class CallForm(NamedTuple):
    target: Target
    container: Container
    layout: Layout
    geometry: Geometry
    values: tuple[Value | None, ...]  # for each parameter; None leaves its default
    mask_axes: tuple[str, ...] = ()
    part: int | str | None = None  # of what is returned

    def solve(self, exercise: Exercise) -> Outcome:
        """The exercise alone shows a faulty step best. Among others it must be right as well."""
        if exercise.queries > self.geometry.sizes.tokens:
            return Outcome(problem="It is built for fewer tokens.")
        outcome, _ = self.run(exercise)
        if outcome.output is None or outcome.output.shape != exercise.v.shape:
            return outcome
        has_more = self.has_batch or self.geometry.heads > 1 or self._out_matrix
        if not has_more or differs(outcome.output, exercise.steps().output).any():
            return outcome
        varied, _ = self.run(exercise, is_varied=True)
        if not varied.problem:
            return outcome
        problem = f"It is right on this input alone, but not among others. {varied.problem}"
        return varied._replace(output=None, problem=problem, is_near=True)

    @property
    def has_batch(self) -> bool:
        return "batch" in self.layout.axes

    @property
    def has_mask(self) -> bool:
        return self.values != self.without_mask().values

    @property
    def _out_matrix(self) -> bool:
        out = self.target.anatomy.out
        return self.target.takes("wo") or (out is not None and not out.is_layer)

    def without_mask(self) -> "CallForm":
        values = tuple(
            (NO_MASK if x.is_required else None) if x.role and x.role.name == "mask" else value
            for x, value in zip(self.target.parameters, self.values, strict=True)
        )
        return self._replace(values=values, mask_axes=())

    def describe(self) -> str:
        """Such as `attend(q, k, v, mask) on lists of (tokens, dim); mask: True to keep`."""
        pairs = zip(self.target.parameters, self.values, strict=True)
        given = {x.name: value for x, value in pairs if value is not None}
        geometry, axes = self.geometry, list(self.layout.axes)
        if "heads" not in axes and geometry.features:
            axes[-1] = str(geometry.features)
        elif "heads" not in axes and geometry.heads > 1:
            axes[-1] = "heads * dim"
        shape = (" * " if self.layout.is_flat else ", ").join(axes)
        notes = [f"{name}: {value.words}" for name, value in given.items() if value.words]
        if geometry.sizes.dim:
            notes.append(f"{counted(geometry.heads, 'head')} of dim {geometry.sizes.dim}")
        if projections := self.target.anatomy.projections:
            names = dict.fromkeys(re.sub(r".*\.(?=\D)", "", x.name) for x in projections)
            notes.append(f"Q, K and V put in at {', '.join(names)}")
        if geometry.is_stacked:
            notes.append("the weights are (heads, features, dim)")
        if geometry.as_layers:
            notes.append("the weights are layers")
        if geometry.cuts_mask:
            notes.append("its stored mask is cut to fit, since it takes only one length")
        if self.part is not None:
            notes.append(f"the output is item {self.part!r} of what it returns")
        call = f"{self.target.name}({', '.join(given)}) on {self.container.words} of ({shape})"
        return "; ".join([call, *notes])

    def run(self, exercise: Exercise, is_varied: bool = False) -> tuple[Outcome, list[Any]]:
        """Also gives the parts of what was returned that could be the output.

        Every head gets the same input, unless `is_varied`: then heads and batch rows all differ.
        """
        whole = self._spread(exercise, is_varied)
        parts: list[Any] = []
        result, outcome = self.target.guard(lambda: self._outcome(whole, is_varied, parts))
        return (outcome if outcome.problem else result._replace(log=outcome.log)), parts

    def _spread(self, exercise: Exercise, is_varied: bool) -> Exercise:
        def heads(matrix: np.ndarray, count: int, sign: int) -> np.ndarray:
            if not is_varied:
                return matrix[None, None].repeat(count, axis=1)
            row = np.stack([np.roll(matrix, turn, axis=0) * sign**turn for turn in range(count)])
            return np.stack([row, row[:, ::-1]][: 1 + self.has_batch])

        q = heads(exercise.q, self.geometry.heads, -1)
        k = heads(exercise.k, self.geometry.kv_heads, 1)
        return exercise._replace(q=q, k=k, v=heads(exercise.v, self.geometry.kv_heads, -1))

    def _placed(self, array: np.ndarray) -> np.ndarray:
        """From (batch, heads, tokens, dim) to the layout."""
        axes = self.layout.axes
        if "heads" in axes:
            return array.transpose([_ALL_AXES.index(axis) for axis in axes])
        packed = _packed(array)
        return packed.ravel() if self.layout.is_flat else packed if self.has_batch else packed[0]

    def _inputs(self, whole: Exercise, shift: int) -> np.ndarray:
        """X, in which each token has one feature of its own: X W can then be any matrix."""
        rows = np.eye(self.geometry.features)[
            (shift - np.arange(whole.queries)) % self.geometry.features
        ]
        return np.stack([rows, rows[::-1]][: len(whole.q)])[:, None]

    def _projected(self, whole: Exercise, role: str) -> np.ndarray:
        """(batch, tokens, width): what the projection of this role is to give."""
        order = self.target.anatomy.order
        parts = [getattr(whole, name) for name in order if name in role]
        if self.geometry.is_interleaved:
            return _packed(np.concatenate(parts, axis=-1))
        return np.concatenate(list(map(_packed, parts)), axis=-1)

    def _weights(self, whole: Exercise, role: str, values: np.ndarray) -> np.ndarray:
        shift = 0 if self.target.takes("x") else "qkv".index(role[0])
        matrix = self._inputs(whole, shift)[0, 0].T @ values[0]
        if self.geometry.is_stacked:
            return np.stack(np.split(matrix, self.geometry.heads, axis=1))
        return np.asarray(matrix.T if self.geometry.is_transposed else matrix)

    def _given(self, whole: Exercise, zeros: np.ndarray, mixer: np.ndarray) -> Supplies:
        batch, heads, tokens, dim = whole.q.shape
        arrays = {"output": zeros, "wo": mixer}
        for shift, role in enumerate("qkv"):
            array = self._inputs(whole, shift) if self.geometry.features else getattr(whole, role)
            arrays[role] = self._placed(array)
        arrays["x"] = arrays["q"]
        for role in ("q", "k", "v", "qkv"):
            if self.target.takes(f"w{role}"):
                arrays[f"w{role}"] = self._weights(whole, role, self._projected(whole, role))
        front = [batch if axis == "batch" else 1 for axis in self.mask_axes]
        past = np.broadcast_to(np.tri(tokens, dtype=bool), (*front, tokens, tokens))
        features = self.geometry.features or heads * dim
        return Supplies(arrays, batch, heads, tokens, dim, features, past)

    @contextlib.contextmanager
    def _projecting(self, whole: Exercise, mixer: np.ndarray) -> Iterator[dict[str, list[Any]]]:
        """Yields what each layer was given, by role."""
        anatomy = self.target.anatomy
        inputs: dict[str, list[Any]] = {}
        with contextlib.ExitStack() as stack:
            for module in anatomy.modules:  # turns dropout off
                stack.enter_context(replaced(module, "training", False))
            for owner, name in anatomy.masks if self.geometry.cuts_mask else ():
                cut = getattr(owner, name)[..., : whole.queries, : whole.queries]
                stack.enter_context(replaced(owner, name, cut))
            for role in dict.fromkeys(x.role for x in anatomy.projections):
                shares = np.split(self._projected(whole, role), len(anatomy.of(role)), axis=-1)
                for projection, values in zip(anatomy.of(role), shares, strict=True):
                    stack.enter_context(
                        giving(projection, values, inputs.setdefault(role, []))
                        if projection.is_layer
                        else holding(projection, self._weights(whole, role, values))
                    )
            if out := anatomy.out:
                stack.enter_context(
                    giving(out, None, inputs.setdefault("o", []))
                    if out.is_layer
                    else holding(out, mixer)
                )
            yield inputs

    def _outcome(self, whole: Exercise, is_varied: bool, parts: list[Any]) -> Outcome:
        shape = (*whole.q.shape[:-1], whole.v.shape[-1])
        order = self._placed(np.arange(math.prod(shape)).reshape(shape))
        # An output matrix that moves the columns along shows whether it is applied.
        turn = int(is_varied and self._out_matrix)
        mixer = np.roll(np.eye(order.shape[-1] if self._out_matrix else 0), turn, axis=1)
        mixer = mixer.T if self.geometry.is_transposed else mixer
        given = self._given(whole, np.zeros(order.shape), mixer)
        arguments = self._arguments(given)
        with self._projecting(whole, mixer) as inputs:
            returned = self._call(arguments)
        if self.target.takes("output"):
            roles = {x.role.name: x.name for x in self.target.parameters if x.role}
            returned = arguments[roles["output"]]
        parts += [key for key, item in _parts(returned) if _has_rank_of(item, order)]
        try:
            picked = returned if self.part is None else dict(_parts(returned)).get(self.part)
            output = self._numbers(picked, inputs, given)
        except _FaultError as fault:
            return Outcome(problem=str(fault), shown=reprlib.repr(returned))
        if output.shape != order.shape:
            is_guessed = self.target.takes("wq", "wqkv")  # weights come in many shapes
            if order.shape == shape[-2:]:
                return Outcome(output, may_be_misfit=is_guessed)
            problem = f"Wrong shape: the output has shape {output.shape}; expected {order.shape}."
            return Outcome(problem=problem, may_be_misfit=is_guessed)
        heads = np.empty(shape)
        heads.flat[order.ravel()] = np.roll(output, -turn, axis=-1).ravel()
        return self._compared(heads, whole, is_varied)

    def _arguments(self, given: Supplies) -> dict[str, Any]:
        made = {
            x.name: value.make(given)
            for x, value in zip(self.target.parameters, self.values, strict=True)
            if value is not None
        }
        made |= {k: self.container.make(x) for k, x in made.items() if isinstance(x, np.ndarray)}
        for x in self.target.parameters if self.geometry.as_layers else ():
            if x.role and x.role.name in WEIGHTS:
                made[x.name] = lambda rows, matrix=made[x.name]: rows @ matrix
        return made

    def _call(self, arguments: dict[str, Any]) -> Any:
        """By position as far as possible, since a decorator may pass on nothing else."""
        positional, named = [], dict(arguments)
        for x in self.target.parameters:
            if x.name not in named or x.declared.kind == x.declared.KEYWORD_ONLY:
                break
            positional.append(named.pop(x.name))
        return self.target.call(*positional, **named)

    def _numbers(self, value: Any, inputs: dict[str, list[Any]], given: Supplies) -> np.ndarray:
        try:
            output = as_float64(value, _MOST_NUMBERS)
        except (TypeError, ValueError, RuntimeError):
            raise _FaultError(_not_a_matrix(value)) from None
        if self.target.takes("output") and not output.any():
            raise _FaultError("Wrong format: it left its output at 0. Write into it, with `[:] =`.")
        fed = {role: as_float64(x[0]) for role, x in inputs.items() if x and role in tuple("qkv")}
        for role, x in fed.items():
            # A hook gives our numbers whatever the layer was given, so that is checked here.
            if self.target.takes("x"):
                is_wrong = not np.array_equal(x, next(iter(fed.values())))
            else:
                is_wrong = any(np.array_equal(x, given.arrays[y]) for y in "qkv" if y != role)
            if is_wrong:
                raise _FaultError("Wrong input: a projection is applied to the wrong tensor.")
        if "o" not in inputs:
            return output
        if not inputs["o"] or not np.isnan(output).all():
            raise _FaultError("Wrong output: what it returns skips its output projection.")
        return as_float64(inputs["o"][-1])

    def _compared(self, heads: np.ndarray, whole: Exercise, is_varied: bool) -> Outcome:
        if is_varied:
            if not (wrong := differs(heads, whole.steps().output).any(axis=(-2, -1))).any():
                return Outcome(heads[0, 0])
            suspects = ["sequences of a batch kept apart"] * self.has_batch
            suspects += ["heads kept apart and in order"] * (self.geometry.heads > 1)
            suspects += ["output's weights applied"] * self._out_matrix
            batch, head = np.argwhere(wrong)[0]
            return Outcome(
                heads[0, 0],
                problem=f"Batch row {batch}, head {head} is wrong: are the "
                f"{', and the '.join(suspects)}?",
            )
        if not np.allclose(heads, heads[:, :1], rtol=1e-3, atol=1e-3, equal_nan=True):
            return Outcome(
                problem="Wrong numbers: heads that get the same Q, K and V give different outputs. "
                "Are they split and merged with a transpose, and not by a reshape alone?",
                is_near=True,
            )
        return Outcome(heads[0, 0])


def _packed(array: np.ndarray) -> np.ndarray:
    """From (batch, heads, tokens, dim) to (batch, tokens, heads * dim)."""
    return array.swapaxes(1, 2).reshape(len(array), array.shape[2], -1)


def _parts(returned: Any) -> list[tuple[Any, Any]]:
    if not isinstance(returned, Mapping | tuple | list) or len(returned) > _MOST_PARTS:
        return []
    return list(returned.items() if isinstance(returned, Mapping) else enumerate(returned))


def _has_rank_of(item: Any, array: np.ndarray) -> bool:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return as_float64(item, _MOST_NUMBERS).ndim == array.ndim
    return False


def _not_a_matrix(value: object) -> str:
    if value is None:
        return "Wrong format: it returned None; expected a matrix. Is `return` missing?"
    return (
        f"Wrong format: the {type(value).__name__} that it returned is not a matrix; "
        "expected n rows of d numbers."
    )
