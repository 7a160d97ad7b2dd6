"""The many names under which PyTorch shows one operation to a function mode."""

_OPERATORS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "pos": "positive",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "neg", "abs")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}  # fmt: skip
_ALIASES = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "absolute": "abs", "clip": "clamp", "not_equal": "ne", "less": "lt", "less_equal": "le",
    "greater": "gt", "greater_equal": "ge", "min": "minimum", "max": "maximum", "arctan": "atan",
    "arctan2": "atan2", "log_sigmoid": "logsigmoid", "special_expit": "sigmoid", "fix": "trunc",
}  # fmt: skip
CASTS = (
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "bool",
    "char", "byte", "as_tensor", "clone", "contiguous",
)  # fmt: skip
# These ask only for a symbol's type and device.
BY_TYPE = (
    "__get__", "size", "dim", "numel", "is_floating_point", "result_type", "new_ones", "new_zeros",
    "new_full", "new_tensor", "ones_like", "zeros_like", "full_like", "__len__",
)  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
IN_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")


def plain_name(name: str) -> tuple[str, bool, bool]:
    """As in `FUNCTIONS`; whether its operands come swapped; and whether it works in place."""
    # A strict export shows the functions of Python's `operator` in place of the methods.
    if name.startswith("__") or name in ("and_", "or_"):
        name = name.strip("_")
    if name in _OPERATORS:
        return _OPERATORS[name], False, False
    if name[:1] in ("r", "i") and name[1:] in _OPERATORS:
        return _OPERATORS[name[1:]], name[0] == "r", name[0] == "i"
    plain = name[:-1] if name.endswith("_") else name
    return _ALIASES.get(plain, plain), False, plain != name
