"""What a solution's signature and source say of how it is called."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .forms import ENTRIES, Role, role_of

_QKV, _WEIGHTS = ("q", "k", "v"), ("wq", "wk", "wv")
_SHARED = ("tokens", "dim", "width", "input", "size", "dropout", "bias", "switch", "padding")
_STATED_SHAPE = re.compile(r"""[(\["']\s*(?:batch\w*|B|bs|b)((?:\s*[, ]\s*\w+){2,3})\s*[)\]"']""")


class NoFormError(Exception):
    """Says why no form can be tried."""


class Parameter(NamedTuple):
    name: str
    role: Role | None  # None if it keeps its default
    is_required: bool
    declared: inspect.Parameter

    @property
    def is_guessed_mask(self) -> bool:
        named = role_of(self.name)
        return bool(self.role and self.role.name == "mask" and not (named and named.name == "mask"))


def entry_of(solution: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """What to call, and the function whose signature that has."""
    if inspect.isroutine(solution):
        return solution, solution
    for name in ENTRIES:
        if inspect.ismethod(method := getattr(solution, name, None)):
            return (solution if callable(solution) else method), method
    if callable(solution):
        return solution, solution
    methods = [
        method
        for name in vars(type(solution))
        if not name.startswith("_") and inspect.ismethod(method := getattr(solution, name))
    ]
    methods = [x for x in methods if takes_matrices(list(declared_by(x)))] or methods
    return (methods[0], methods[0]) if len(methods) == 1 else None


def takes_matrices(names: list[str]) -> bool:
    roles = {role.name for role in map(role_of, names) if role}
    return roles >= set(_QKV) or roles >= {"x", *_WEIGHTS} or roles >= {"x", "wqkv"}


def parameters_of(function: Callable[..., Any], has_layers: bool) -> list[Parameter]:
    declared = declared_by(function)
    required = [name for name, x in declared.items() if x.default is x.empty]
    roles = {
        name: x if (x := parameter_role(declared[name])) and x.values else None for name in declared
    }
    if has_layers and not (len(required) >= 3 and takes_matrices(required)):
        roles |= {name: None for name, role in roles.items() if role and role.name in _QKV}
        roles |= _named(list(declared), ["x"])
    elif not takes_matrices(list(declared)):
        roles |= _by_position(list(declared), required, roles)
    sizes = {"dim", "width", "size"} & {role.name for role in roles.values() if role}
    unknown = [x for x in required if roles[x] is None or (x.lower() == "m" and not sizes)]
    if unknown and not any(role and role.name == "mask" for role in roles.values()):
        roles[unknown.pop(0)] = role_of("mask")
    if unknown:
        raise NoFormError(f"It is not clear what the parameter `{unknown[0]}` should be given.")

    is_told_causal = any(role and role.name == "causal" for role in roles.values())
    taken: set[str] = set()
    parameters = []
    for name, role in roles.items():
        if role and name not in required:
            # Our mask would cover up a fault in the one that the flag turns on.
            is_spare = role.name in taken - set(_SHARED) or (role.name == "mask" and is_told_causal)
            role = None if is_spare or not role.replaces(declared[name].default) else role
        taken |= {role.name} if role else set()
        parameters.append(Parameter(name, role, name in required, declared[name]))
    return parameters


def parameter_role(parameter: inspect.Parameter) -> Role | None:
    is_flag = parameter.annotation in (bool, "bool")
    return role_of(parameter.name, is_flag or parameter.default)


def _by_position(
    names: list[str], required: list[str], roles: dict[str, Role | None]
) -> dict[str, Role | None]:
    found = [role.name if role else "" for role in roles.values()]
    if set(found[1:]) >= set(_WEIGHTS) or "wqkv" in found[1:]:
        return _named(names, ["x"])
    if len(required) >= 4 and found[0] == "x" and all(x.lower()[0] == "w" for x in names[1:4]):
        return _named(names, ["x", *_WEIGHTS])
    if len(names) < 3:
        raise NoFormError(
            "It takes neither Q, K and V, nor X and three weight matrices, and it holds no "
            "projections with names such as `query`, `key` and `value`."
        )
    return _named(names, list(_QKV))


def _named(names: list[str], roles: list[str]) -> dict[str, Role | None]:
    return {name: role_of(role) for name, role in zip(names, roles, strict=False)}


def declared_by(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Without `*args` and `**kwargs`. Where nothing more is known, it takes three matrices."""
    with contextlib.suppress(ValueError, TypeError):
        every = inspect.signature(function).parameters.values()
        named = {x.name: x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        if named or not any(x.kind == x.VAR_POSITIONAL for x in every):
            return named
    return {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in _QKV}


def stated_axes(function: Callable[..., Any]) -> set[int]:
    """How many axes the shapes in its source have, such as 3 for `(batch, tokens, dim)`."""
    text = function.__doc__ or ""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        text += inspect.getsource(function)
    return {1 + len(re.findall(r"\w+", rest)) for rest in _STATED_SHAPE.findall(text)}


def libraries_named(function: Callable[..., Any]) -> set[str]:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return set()
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    modules = {value.__name__.partition(".")[0] for value in named if inspect.ismodule(value)}
    modules |= set(re.findall(r"numpy|torch|jax", str(function.__annotations__)))
    return {"numpy" if name == "jax" else name for name in modules & {"numpy", "torch", "jax"}}
