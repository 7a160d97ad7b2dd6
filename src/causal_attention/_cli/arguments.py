"""The command line: its options, their ranges, and the help."""

import argparse
import math
from collections.abc import Sequence
from typing import NoReturn

from .exercise import CLASSIC_MASK_VALUE
from .limits import MAX_DECIMALS
from .messages import PROGRAM, CommandError, quoted
from .sources import STANDARD_STREAM, suffix

_DESCRIPTION = """\
Causal attention: scores = Q K^T / sqrt(d), with -1e9 wherever a key comes after
its query; then the softmax of each row, times V. Prints one row per query."""

_EPILOG = r"""example (a line 'n d', then n rows each of Q, K and V):
  $ printf '2 2\n1 0\n0 1\n1 0\n0 1\n1 0\n0 1\n' | causal-attention
  [1.0000 0.0000]
  [0.3302 0.6698]

With labels the header is optional, and pasted lists, arrays and tensors work:
  $ echo 'Q = K = V = [[1, 0], [0, 1]]' | causal-attention --explain

exit status: 0 success, 1 a wrong answer to --check, 2 bad input or options"""

_SIGNED_OPTIONS = ("--scale", "--mask-value")


class Request(argparse.Namespace):
    file: str
    scale: float | None
    mask_value: float
    window: int | None
    decimals: int
    output: str | None
    explain: bool
    plot: str | None
    tokens: list[str] | None
    check: str | None
    version: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see --help)")


def parse_options(argv: Sequence[str]) -> Request:
    parser = _build_parser()
    options = parser.parse_args(_with_attached_signs(argv), Request())
    if options.output == STANDARD_STREAM:
        options.output = None
    if options.tokens is not None and options.plot is None and not options.explain:
        parser.error("--tokens labels --plot or --explain; expected one of them")
    if options.check == options.file == STANDARD_STREAM:
        parser.error("--check - reads the answer from standard input; expected a FILE as well")
    return options


def _build_parser() -> _Parser:
    parser = _Parser(
        prog=PROGRAM,
        usage="%(prog)s [options] [FILE]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "file",
        nargs="?",
        default=STANDARD_STREAM,
        metavar="FILE",
        help="text, .npz or .safetensors with Q, K and V (default: text on standard input)",
    )
    parser.add_argument(
        "--version", action="store_true", help="show the version, instruction set and threads"
    )

    add = parser.add_argument_group("the formula").add_argument
    add("--scale", type=_scale, metavar="X", help="multiply Q K^T by X (default: 1/sqrt(d))")
    add(
        "--mask-value",
        type=_mask_value,
        default=CLASSIC_MASK_VALUE,
        metavar="X",
        help="the score of a hidden key (default: -1e9; -inf masks exactly)",
    )
    add(
        "--window", type=_window, metavar="W", help="a query sees only its last W keys, its own too"
    )

    add = parser.add_argument_group("the result").add_argument
    add("--decimals", type=_decimals, default=4, metavar="N", help="decimals to print (default: 4)")
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="write to a file: .npy, .npz, .safetensors, .csv, or else text",
    )

    add = parser.add_argument_group("learning").add_argument
    add("--explain", action="store_true", help="show the four steps with this input's numbers")
    add("--plot", type=_image, metavar="IMAGE", help="draw the weights to a .png or .svg file")
    add(
        "--tokens",
        type=str.split,
        metavar="TEXT",
        help="a word per key, to label --plot and --explain",
    )
    add(
        "--check",
        metavar="ANSWER",
        help="compare a text file (or -) with the right output, and name the likely mistake",
    )
    return parser


def _with_attached_signs(argv: Sequence[str]) -> list[str]:
    """argparse takes the -inf or -1e9 in `--mask-value -inf` for an option."""
    attached: list[str] = []
    for word in argv:
        if attached and attached[-1] in _SIGNED_OPTIONS and not word.startswith("--"):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def _scale(text: str) -> float:
    value = _number(text)
    _require(math.isfinite(value), text, "a finite number")
    return value


def _mask_value(text: str) -> float:
    value = _number(text)
    _require(value < math.inf, text, "a finite number or -inf")
    return value


def _window(text: str) -> int:
    value = _number(text)
    _require(value.is_integer() and value >= 1, text, "a whole number of at least 1")
    return int(value)


def _decimals(text: str) -> int:
    value = _number(text)
    _require(value in range(MAX_DECIMALS + 1), text, f"a whole number from 0 to {MAX_DECIMALS}")
    return int(value)


def _image(path: str) -> str:
    _require(suffix(path) in (".png", ".svg"), path, "a name that ends in .png or .svg")
    return path


def _number(text: str) -> float:
    """NaN for a word, which then fails every range."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _require(condition: bool, text: str, expected: str) -> None:
    if not condition:
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected {expected}")
