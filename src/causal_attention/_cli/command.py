"""One run of the command: read, solve, show, and turn every failure into a line and a status."""

import io
import math
import os
import sys
from collections.abc import Sequence

import numpy as np

from .. import __version__
from .._backends.cpu import INSTRUCTION_SET, THREADED
from .._threads import get_num_threads
from .arguments import Request, parse_options
from .exercise import Exercise, head_name
from .labels import token_labels
from .messages import PROGRAM, CommandError, compact, counted, report
from .output import check_destinations, text_lines, write_output
from .solve import solve
from .sources import read_matrices

_WRONG_ANSWER = 1
_BAD_INPUT = 2
_INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command on `argv`, by default the process's own, and returns the exit status."""
    try:
        if sys.stdout is None:
            raise CommandError("standard output is closed")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for tokens in any script
        try:
            return _run(parse_options(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except CommandError as error:
        report("error", str(error))
    except MemoryError:
        report("error", "not enough memory for this input")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:  # files report their own, so this one is about standard output
        _discard_unwritten_output()
        if isinstance(error, BrokenPipeError):
            return _CLOSED_PIPE
        report("error", f"cannot write the output: {error.strerror or error}")
    return _BAD_INPUT


def _run(options: Request) -> int:
    if options.version:
        threads = get_num_threads() if THREADED else 1
        print(f"{PROGRAM} {__version__} ({INSTRUCTION_SET}, {counted(threads, 'thread')})")
        return 0

    # Whatever can be refused is refused before the work starts and before anything is written.
    check_destinations(
        {"-o": options.output, "--plot": options.plot},
        {"the input": options.file, "the answer": options.check},
    )
    q, k, v = read_matrices(options.file)
    scale = 1 / math.sqrt(q.shape[-1]) if options.scale is None else options.scale
    exercise = Exercise(q, k, v, scale, options.mask_value, options.window)
    labels = token_labels(exercise, options.tokens)
    if options.plot is not None:
        from .plot import check_plottable

        check_plottable(exercise)
    if options.check is not None:
        from .answer import read_answer

        answer = read_answer(options.check, v.shape[-1])

    output, leaks = solve(exercise)
    if leaks.any():
        report("warning", _describe_leaks(exercise, leaks))

    if options.output is not None:
        write_output(options.output, output, options.decimals)
    if options.plot is not None:
        from .plot import write_plot

        write_plot(options.plot, exercise, labels)
    if options.explain:
        from .explain import explanation

        sys.stdout.write(explanation(exercise, labels, options.decimals))
    if options.check is not None:
        from .check import judge

        is_right, lines = judge(answer, exercise, output)
        print("\n" * options.explain + "\n".join(lines))
        return 0 if is_right else _WRONG_ANSWER
    if options.output is None and not options.explain:
        sys.stdout.writelines(text_lines(output, options.decimals))
    return 0


def _describe_leaks(exercise: Exercise, leaks: np.ndarray) -> str:
    *head, row = map(int, np.unravel_index(leaks.argmax(), leaks.shape))
    where = f"row {row + 1}" + (f" of {head_name(tuple(head))}" if head else "")
    if others := int(leaks.sum()) - 1:
        where += f" and {others:,} more"
    source = "the future" if exercise.window is None else "the future or keys outside the window"
    return (
        f"{source} leaked into {where}, where no visible score is far above the mask value, "
        f"{compact(exercise.mask_value)}; --mask-value=-inf is exact"
    )


def _discard_unwritten_output() -> None:
    """Otherwise Python tries again at exit, and prints a traceback."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
