"""Settings in the input. They are refused, since a result that left them out would be wrong."""

import re
from collections.abc import Iterator

from ...learn.words import quoted

# Parts of the names under which people change the formula.
_STEMS = (
    "scal(?:ed?|ing)|temperature|mask(?:ed|ing)?|window|causal|bidirectional|bias|dropout|alibi|"
    "soft_?cap|slopes|sinks?|padding|offset|rope|rotary|heads|n(?:um)?_?heads?|decimals|seq_?lens|"
    "lengths"
)
_SETTING = re.compile(rf"(?i)(?<![a-z])(?:(?:{_STEMS})(?![a-z])|w_?o(?:ut)?$|b_?[qkvo]$)")
_NAME = r"(?<![\w-])[a-z_-][\w-]*+(?: (?:size|value|factor|rate))?"
_VALUE = r"(?:[-+\u2212]?(?:\.?[0-9][^\s,;]*|inf)|true|false|yes|no|on|off|none)\s*(?:[,;)}]|--|$)"
_ASSIGNMENT = rf"(?i)({_NAME})(?=['\"]?(?:\s*=|\s*:\s*(?:\[|$)|[\s:,;'\"]+{_VALUE}))"
_MOST_CHARACTERS = 2000  # of a line: bounds the search
_OPTIONS = {"scal": "--scale", "window": "--window", "decimals": "--decimals"}
_OPTIONS |= {"mask.?value": "--mask-value"}


def objection(name: str, value: object = None) -> str | None:
    """Why a member or an array of this name cannot be passed over, if it cannot."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    is_mask = words == "m" and not isinstance(value, int | float)  # a number counts the keys
    is_default = value is True and words.endswith(("causal", "masked", "masking", "scaled"))
    if is_default or not (is_mask or _SETTING.search(words)):
        return None
    option = next((flag for stem, flag in _OPTIONS.items() if re.search(stem, words)), None)
    remedy = f"give {option} on the command line" if option else "see --help for what can be set"
    return f"{quoted(name)} is a setting, which the input cannot hold; remove it, and {remedy}"


def objections_in(line: str) -> Iterator[str]:
    """For a line such as `scale = 1`, `Window size: 2` or `--scale 1`."""
    for found in re.finditer(_ASSIGNMENT, line[:_MOST_CHARACTERS]):
        value = line[found.end() : found.end() + 20]
        is_on = bool(re.match(r"(?i)[\s=:,;'\"]*(?:true|yes|on|1)\b", value))
        is_matrix = re.match(r"[\s=:'\"]*[\w.(]*\[", value)
        if message := objection(found[1], None if is_matrix else is_on):
            yield message
