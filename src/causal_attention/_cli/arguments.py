"""The command line: its options, their ranges, and the help."""

import argparse
import math
import os
from collections.abc import Sequence
from typing import NoReturn

from ..learn.exercise import CLASSIC_DECIMALS
from ..learn.limits import MAX_TIME_LIMIT, TIME_LIMIT
from ..learn.words import quoted
from .limits import MAX_DECIMALS
from .messages import PROGRAM, CommandError
from .paths import STANDARD_STREAM, suffix

_DESCRIPTION = """\
Causal attention: scores = Q K^T / sqrt(d), with -1e9 wherever a key comes after
its query; then the softmax of each row, times V. Prints one row per query."""

_EPILOG = r"""example (a line 'n d', then n rows each of Q, K and V):
  $ printf '2 2\n1 0\n0 1\n1 0\n0 1\n1 0\n0 1\n' | causal-attention
  [1.0000 0.0000]
  [0.3302 0.6698]

With labels the header is optional, and pasted lists, arrays and tensors work:
  $ echo 'Q = K = V = [[1, 0], [0, 1]]' | causal-attention --explain

To test your own program, function or module, as you wrote it:
  $ causal-attention --test solution.py
  $ causal-attention --test lesson.ipynb:attention
  $ causal-attention --test 'gpt.py:Head(16)'

To run a Python script, or one of llama.cpp's programs, on our kernel:
  $ causal-attention [--precision NAME] --run train.py --epochs 3
  $ causal-attention [--precision NAME] --run llama-server -m model.gguf

exit status: 0 success, 1 not right by --check or --test, 2 bad input or options"""

_SIGNED_OPTIONS = ("--scale", "--mask-value")
_DOCUMENT_FORMS = {".md": "markdown", ".tex": "latex", ".html": "html", ".htm": "html"}
_ANY_SEED = -1


class Arguments(argparse.Namespace):
    file: str
    scale: float | None
    mask_value: float | None
    window: int | None
    decimals: int
    output: str | None
    explain: bool
    plot: str | None
    tokens: str | None
    head: tuple[int, ...]
    check: str | None
    test: str | None
    time_limit: float
    practice: int | None
    version: bool
    info: bool

    def needs_kernel(self) -> bool:
        """`--test` and a bare `--practice` solve no input, and run on NumPy alone."""
        if self.info:
            return False  # it says for itself if the kernel does not load
        shows_solution = self.explain or self.check is not None or self.plot is not None
        return self.version or (self.test is None and (self.practice is None or shows_solution))

    def document_form(self) -> str | None:
        """The form in which `-o` is to hold the steps, if it is not to hold the result."""
        return _DOCUMENT_FORMS.get(suffix(self.output or "")) if self.explain else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see --help)")


def parse_arguments(argv: Sequence[str]) -> Arguments:
    parser = _build_parser()
    arguments = parser.parse_args(_with_attached_signs(argv), Arguments())
    if arguments.output == STANDARD_STREAM:
        arguments.output = None
    given = {name for name, value in vars(arguments).items() if value != parser.get_default(name)}
    if conflict := _conflict(arguments, given):
        parser.error(conflict)
    if arguments.practice == _ANY_SEED:
        arguments.practice = int.from_bytes(os.urandom(2))
    return arguments


def _conflict(arguments: Arguments, given: set[str]) -> str | None:
    """No option is silently ignored."""

    def besides(*allowed: str) -> str:
        names = sorted(given - {"version", *allowed})
        return ", ".join("FILE" if n == "file" else "--" + n.replace("_", "-") for n in names)

    if "info" in given and (others := besides("info")):
        return f"--info describes this installation; expected no {others}"
    if "test" in given and (others := besides("test", "time_limit")):
        return f"--test runs the plain exercise on cases of its own; expected no {others}"
    if "time_limit" in given and "test" not in given:
        return "--time-limit applies to --test; expected that too"
    if "tokens" in given and not given & {"plot", "explain"}:
        return "--tokens labels --plot or --explain; expected one of them"
    if "practice" not in given:
        if arguments.check == arguments.file == STANDARD_STREAM:
            return "--check - reads the answer from standard input; expected a FILE as well"
    elif "file" in given:
        return "--practice makes its own problem; expected no FILE"
    elif not arguments.needs_kernel():
        if others := besides("practice", "output"):
            return f"--practice alone prints a problem; expected no {others}"
    elif arguments.practice == _ANY_SEED:
        return "--practice needs the SEED of the problem to solve, which its first line gives"
    return None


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
        help="Q, K and V, or X, Wq, Wk and Wv: text, JSON, .npz or .safetensors "
        "(default: standard input)",
    )
    parser.add_argument(
        "--version", action="store_true", help="show the version, instruction set and threads"
    )
    parser.add_argument("--info", action="store_true", help="show what a bug report needs")

    add = parser.add_argument_group("the formula").add_argument
    add("--scale", type=_scale, metavar="X", help="multiply Q K^T by X (default: 1/sqrt(d))")
    add(
        "--mask-value",
        type=_mask_value,
        metavar="X",
        help="the score of a hidden key (default: -1e9, or -inf where that would not hide it)",
    )
    add(
        "--window", type=_window, metavar="W", help="a query sees only its last W keys, its own too"
    )

    add = parser.add_argument_group("the result").add_argument
    add(
        "--decimals",
        type=_decimals,
        default=CLASSIC_DECIMALS,
        metavar="N",
        help="decimals to print (default: %(default)s)",
    )
    add("--head", type=_head, default=(), metavar="[B,]H", help="only head H, of batch row B")
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="write to a file: .npy, .npz, .safetensors, .csv, or else text; "
        "with --explain, the steps to .md, .tex or .html",
    )

    add = parser.add_argument_group("learning").add_argument
    add("--explain", action="store_true", help="show the four steps with this input's numbers")
    add("--plot", type=_image, metavar="IMAGE", help="draw the weights to .png, .svg or .pdf")
    add("--tokens", metavar="TEXT", help="a word per key, to label --plot and --explain")
    add(
        "--check",
        metavar="ANSWER",
        help="compare text (or -), .npy or .npz with the right output, and name the likely mistake",
    )
    add(
        "--test",
        metavar="SOLUTION",
        help="test a program, or a function or module in a file, and find the faulty step",
    )
    add(
        "--time-limit",
        type=_seconds,
        default=TIME_LIMIT,
        metavar="S",
        help="seconds for each case of --test (default: %(default)s)",
    )
    add(
        "--practice",
        type=_seed,
        nargs="?",
        const=_ANY_SEED,
        metavar="SEED",
        help="print a problem to work by hand; with --check or --explain, use it as the input",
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
    is_known = suffix(path) in (".pdf", ".png", ".svg")
    _require(is_known, path, "a name that ends in .png or .svg, or in .pdf")
    return path


def _head(text: str) -> tuple[int, ...]:
    index = [_number(part) for part in text.split(",")]
    is_index = len(index) <= 2 and all(at.is_integer() and at >= 0 for at in index)
    _require(is_index, text, "a head such as 2, or a batch row and a head such as 1,2")
    return tuple(map(int, index))


def _seconds(text: str) -> float:
    value = _number(text)
    _require(0 < value <= MAX_TIME_LIMIT, text, f"seconds above 0, at most {MAX_TIME_LIMIT:,}")
    return value


def _seed(text: str) -> int:
    _require(text.isdecimal() and len(text) <= 20, text, "a whole number of up to 20 digits")
    return int(text)


def _number(text: str) -> float:
    """NaN for a word, which then fails every range."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _require(condition: bool, text: str, expected: str) -> None:
    if not condition:
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected {expected}")
