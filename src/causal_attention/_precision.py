"""Whether products may give up some accuracy for speed."""

from collections.abc import Callable
from typing import Any

# As floats, which cross every tracer. They are the C library's numbers but for "auto", since here
# 0 leaves it to the setting at the time of the run.
_LEVELS = {"auto": -1.0, "highest": 1.0, "high": 2.0, "medium": 3.0}

_setting = "auto"
listeners: list[Callable[[], None]] = []  # for hosts that cannot ask Python


def set_precision(name: str) -> None:
    """Sets the precision of every later call that names none, compiled ones included.

    Args:
        name: "highest" keeps every product in float32 or wider. "high" lets them run in 16 bits,
            or on a GPU in TF32, with an error like float16's. "medium" lets inference run in 8
            bits, with an error of about 1%. "auto" is "highest" where q, K and V are all float32
            or float64, and otherwise "high".
    """
    global _setting
    _level_of(name, "name")
    _setting = name
    for listener in listeners:
        listener()


def get_precision() -> str:
    """The name last set; "auto" at first."""
    return _setting


def check_precision(precision: Any) -> float:
    return 0.0 if precision is None else _level_of(precision, "precision")


def in_force(level: float) -> int:
    return max(int(level or _LEVELS[_setting]), 0)


def allows_tf32(level: float) -> bool:
    return in_force(level) >= _LEVELS["high"]


def _level_of(value: Any, name: str) -> float:
    if not isinstance(value, str) or value not in _LEVELS:
        raise ValueError(f"{name} is {value!r}; expected 'auto', 'highest', 'high' or 'medium'")
    return _LEVELS[value]
