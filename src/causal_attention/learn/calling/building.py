"""Small sizes for a class that was named without any."""

import itertools
import re

from .forms import CONFIG, WIDTHS, Role, role_of
from .signature import NoFormError, declared_by, parameter_role


class _Config:
    """Stands in for a model's configuration, whichever fields the constructor reads."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        self._widths = itertools.cycle(widths)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or (value := self._chosen(role_of(name))) is None:
            raise AttributeError(f"no value is known for {name!r}")
        setattr(self, name, value)
        return value

    def __getitem__(self, name: str) -> object:
        return getattr(self, name)

    def __repr__(self) -> str:
        return "..."

    def _chosen(self, role: Role | None) -> object:
        return role and (next(self._widths) if role.built is WIDTHS else role.built)


def constructor_arguments(kind: type, widths: tuple[int, ...]) -> dict[str, object]:
    """Each width that it asks for is the next of `widths`."""
    config = _Config(widths)
    arguments: dict[str, object] = {}
    for name, parameter in declared_by(kind).items():
        role = parameter_role(parameter)
        if parameter.kind == parameter.POSITIONAL_ONLY:
            continue
        if parameter.default is not parameter.empty:
            arguments |= {name: True} if role and role.built is True else {}
        elif (value := config if re.fullmatch(CONFIG, name) else config._chosen(role)) is not None:
            arguments[name] = value
        else:
            raise NoFormError(f"It is not clear what the constructor's `{name}` should be.")
    return arguments
