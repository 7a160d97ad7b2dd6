"""For learners and teachers: `check` tests a solution, and `explain` shows the steps."""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .checking.function import check
    from .checking.report import Report
    from .explanation import Explanation, explain

__all__ = ["Explanation", "Report", "check", "explain"]

_HOMES = {
    "check": ".checking.function",
    "Report": ".checking.report",
    "explain": ".explanation",
    "Explanation": ".explanation",
}


def __getattr__(name: str) -> object:
    """Imports wait for first use: every run of the command passes through this module."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
