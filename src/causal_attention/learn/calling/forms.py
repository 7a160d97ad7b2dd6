"""The ways in which learners' code takes its input, as data. A new way is a new row here.

A form is one container, one layout, and one value for each parameter. Sizes go by name and are
never swapped, so that code which scales by the wrong one fails in every form.
"""

import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Container(NamedTuple):
    words: str
    library: str  # never imported here: code that needs it has done that by now
    make: Callable[[np.ndarray], Any]  # a fresh copy, in which booleans and integers stay such


def _tensor(array: np.ndarray, dtype: str) -> Any:
    torch = sys.modules["torch"]
    kind = getattr(torch, dtype) if array.dtype.kind == "f" else None
    return torch.tensor(array.tolist(), dtype=kind)


CONTAINERS = [
    Container("lists", "math", np.ndarray.tolist),
    Container("NumPy arrays", "numpy", np.ndarray.copy),
    Container("float32 tensors", "torch", lambda array: _tensor(array, "float32")),
    Container("float64 tensors", "torch", lambda array: _tensor(array, "float64")),
]


class Layout(NamedTuple):
    """Heads without an axis of their own lie side by side in `dim`."""

    axes: tuple[str, ...]
    is_flat: bool = False  # only for code that is told the sizes


LAYOUTS = [
    Layout(("tokens", "dim")),
    Layout(("batch", "tokens", "dim")),
    Layout(("batch", "heads", "tokens", "dim")),
    Layout(("batch", "tokens", "heads", "dim")),
    Layout(("tokens", "dim"), is_flat=True),
]

# A program's input, from the lines `n d` and a row each.
INPUT_TEXTS: dict[str, Callable[[str], str]] = {
    "`n d` and the rows of Q, K and V": lambda text: text,
    "`n`, `d` and the rows of Q, K and V, a line each,": lambda text: text.replace(" ", "\n", 1),
    "`n d` and then Q, K and V, a number a line,": (
        lambda text: text.replace(" ", "\n").replace("\n", " ", 1)
    ),
    "`n`, `d`, Q, K and V, a number a line,": lambda text: text.replace(" ", "\n"),
}

# The axes in front of a mask's (tokens, tokens).
MASK_AXES: list[tuple[str, ...]] = [(), ("batch",), ("batch", "1")]


class Supplies(NamedTuple):
    """What one call can be given."""

    arrays: dict[str, np.ndarray]  # by role
    batch: int
    heads: int
    tokens: int
    dim: int
    features: int  # the width of X, or else of Q
    past: np.ndarray  # booleans, true for a visible key


class Value(NamedTuple):
    words: str  # for the report, if it needs any
    make: Callable[[Supplies], Any]  # an array is put into the container


def _always(default: object) -> bool:
    return True


def _never(default: object) -> bool:
    return False


def _is_number(default: object) -> bool:
    """A default of None leaves the work to the solution, and that work is tested too."""
    return isinstance(default, int | float) and not isinstance(default, bool)


def _is_flag(default: object) -> bool:
    return isinstance(default, bool)


class Role(NamedTuple):
    name: str
    pattern: str  # of a parameter's or an attribute's name, in lower case with underscores
    values: tuple[Value, ...]  # the likeliest first
    replaces: Callable[[object], bool] = _always  # whether a parameter with this default is given
    built: object = None  # what a constructor is given, if it can be given anything


def _array(name: str, pattern: str, replaces: Callable[[object], bool] = _always) -> Role:
    return Role(name, pattern, (Value("", lambda given: given.arrays[name]),), replaces)


def _constant(value: object) -> Value:
    return Value(repr(value), lambda given: value)


NO_MASK = _constant(None)
_MASKS = (
    NO_MASK,
    Value("0 or -1e9 to add", lambda given: np.where(given.past, 0, -1e9)),
    Value("True to keep", lambda given: given.past),
    Value("True to hide", lambda given: ~given.past),
    Value("1 to keep", lambda given: given.past * 1.0),
    Value("1 to hide", lambda given: ~given.past * 1.0),
    Value("0 or -inf to add", lambda given: np.where(given.past, 0, -np.inf)),
    _constant(True),
)
_LENGTHS = Value("the keys that each query sees", lambda given: given.past.sum(axis=-1))
_DIM = Value("dim", lambda given: given.dim)
_FEATURES = Value("the width", lambda given: given.features)
_ROOT = Value("sqrt(dim)", lambda given: math.sqrt(given.dim))
_INVERSE_ROOT = Value("1/sqrt(dim)", lambda given: 1 / math.sqrt(given.dim))
_SCALES = (_INVERSE_ROOT, _ROOT, _constant(1.0), _constant(True))

_Q, _K, _V, _O = (
    "(?:qs?|query|queries)",
    "(?:ks?|keys?)",
    "(?:vs?|vals?|values?)",
    "(?:o|out(put)?)",
)
_FUSED = "(?:qkv|kqv|query_key_value)"
_MATRIX = r"((x|in|inputs?|mat|matrix)_?)?{}(_?(mat|vec|in|state|tensor|list|seq|arr|row|\d)\w*)?"
_WEIGHTS = r"(w|weights?|proj)_?{0}(_\w+)?|{0}_?(w|weight\w*|proj\w*)"

# A constructor gets these in turn. They differ, so that a scale by the wrong one shows.
WIDTHS = (32, 16, 48, 64)

# The first role that matches a name has it.
ROLES = [
    _array("wq", _WEIGHTS.format(_Q)),
    _array("wk", _WEIGHTS.format(_K)),
    _array("wv", _WEIGHTS.format(_V)),
    _array("wqkv", _WEIGHTS.format(_FUSED)),
    _array("wo", _WEIGHTS.format(_O) + "|w_?proj", _never),
    _array("q", _MATRIX.format(_Q)),
    _array("k", _MATRIX.format(_K)),
    _array("v", _MATRIX.format(_V)),
    _array("x", r"xs?|inp(uts?)?|hidden(_states?)?|(\w+_)?embeddings?|tokens|seq(uence)?|src|x_in"),
    _array("output", rf"{_O}(_\w*(buf|mat|ptr)\w*)?|res(ult)?|dst|buffer", _never),
    Role("bias", r"b(ias)?_?([qkvo]|qkv|out|proj)", (Value("0", lambda given: 0.0),), _never),
    Role("switch", r"(return|need)_\w+|output_(att|weight)\w*|train(ing)?|(\w+_)?bias|verbose|"
         r"debug|(use_)?flash\w*",
         (_constant(False),), _never, built=False),
    Role("causal", r"(is_|use_|apply_)?(causal|masked|decoder|autoregressive)|causality|masking|"
         r"(is|use|apply|with)_(causal_)?mask(ing)?|mask_future", (_constant(True),), built=True),
    Role("padding", r"\w*pad\w*|\w*cache|\w*past\w*", (_constant(None),), _never),
    Role("mask", r"\w*mask\w*", _MASKS),
    Role("mask", r"valid_lens?", (NO_MASK, _LENGTHS)),
    Role("scale", r"(\w+_)?scal(e|ing)(_factor)?|sqrt_\w+", _SCALES, _is_number),
    Role("scale", r"temp(erature)?", _SCALES, _never),  # an optional one is besides the scale
    Role("dropout", r"(\w+_)?p?_?drop(out)?(_\w+)?|p",
         (_constant(0.0), _constant(None), Value("none", lambda given: lambda x: x)), _is_number,
         built=0.0),
    Role("heads", r"(n|num|no|number_of)_?(att\w*_|q_)?heads?|heads|n?h|head_(num|count)",
         (Value("heads", lambda given: given.heads),), _is_number, built=4),
    Role("kv heads", r"(n|num)_?(kv|key_value)_?heads?",
         (Value("heads", lambda given: given.heads),), _is_number, built=2),
    Role("batch", r"b|bs|batch(_size)?", (Value("batch", lambda given: given.batch),), _is_number),
    Role("tokens", r"[nmtls]|(max_)?(seq|sequence|context|ctx|q|k|kv)_?(len|length|size)|max_len|"
         r"block_size|(n|num)_(tokens|ctx|positions)|length",
         (Value("tokens", lambda given: given.tokens),), _is_number, built=16),
    Role("dim", r"d(im)?_?(out_)?([qkvh]|qk|kq|head|key|value)|(head|key|value|k|v)_?(dim|size)|hs",
         (_DIM,), _is_number, built=8),
    Role("input", r"d(im)?_?in|in(put)?_(dim|size|features)", (_FEATURES,), _is_number, built=24),
    Role("width", r"d(im)?_?(model|embed|out)|n_?(embd|embed|state)|(num_)?hiddens|c|"
         r"(model|emb|embed|embedding|hidden|out|output)_(dim|dimension|size)",
         (_FEATURES,), _is_number, built=WIDTHS),
    Role("size", r"d|dim|dimension|depth|e", (_DIM, _FEATURES), _is_number, built=WIDTHS),
    # A constructor's other sizes may be anything, since its layers then say what they are.
    Role("other size", r"(\w+_)?(d|dims?|dimensions?|size|features|channels|units|width|hidden|"
         r"emb\w*)(_\w+)?", (), _never, built=WIDTHS),
    Role("device", r"device", (_constant("cpu"),), _never, built="cpu"),
]  # fmt: skip

WEIGHTS = ("wq", "wk", "wv", "wqkv", "wo")

# A parameter whose default is True or False is a flag, whatever else its name could mean.
FLAGS = {"mask": Role("causal", "", (_constant(True),), built=True)}
FLAGS["scale"] = Role("scaled", "", (_constant(True),), _is_flag, built=True)

# The projections of a module, by the name of the layer or the matrix.
_LAYER = r"((w|weights?|to|fc|lin|linear|proj|dense|c)_?)?{}(_?(w|weights?|proj\w*|lin\w*|layer|fc|net|map|matrix|transform))*"  # noqa: E501
LAYERS = {
    "q": _LAYER.format(_Q),
    "k": _LAYER.format(_K),
    "v": _LAYER.format(_V),
    "kv": _LAYER.format("(kv|key_value)"),
    "qkv": _LAYER.format(f"({_FUSED}|attn|in)"),
    "o": _LAYER.format(f"({_O}|final|unify_?heads|combine_?heads)")
    + r"|(c_)?proj(ection)?|fc|dense|linear|w_?0",
}

ENTRIES = ("forward", "__call__")  # of an object, before any other method
CONFIG = r"config|cfg|conf|args|params|hparams"


def words_of(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def role_of(name: str, default: object = None) -> Role | None:
    role = next((role for role in ROLES if re.fullmatch(role.pattern, words_of(name))), None)
    return FLAGS.get(role.name, role) if role and _is_flag(default) else role


def layer_role(name: str) -> str | None:
    return next((role for role, x in LAYERS.items() if re.fullmatch(x, words_of(name))), None)


def loose_layer_role(name: str) -> str | None:
    """Such as `make_keys`. For an array this would take `key_cache` as well."""
    found = (x for x in map(layer_role, words_of(name).split("_")) if x in ("q", "k", "v"))
    return layer_role(name) or next(found, None)
