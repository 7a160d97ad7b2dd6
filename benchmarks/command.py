"""The command's start-up beside `import numpy`, its reader, and how long `--test` takes."""

import functools
import os
import subprocess
import sys
import sysconfig
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import milliseconds, print_table, race

from causal_attention._cli.reading.sources import read_inputs

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMAND = Path(sysconfig.get_path("scripts"), "causal-attention")
TOKENS, DIM = 300, 64
PLAIN_NUMBERS = 135_000  # in each of Q, K and V: 3 MB of text

AS_PROGRAM = """
n, d, *numbers = map(float, open(0).read().split())
print(attention(*np.reshape(numbers, (3, int(n), int(d)))))
"""


def classic(matrix: np.ndarray, separator: str = " ") -> str:
    rows = "".join(separator.join(map(str, row)) + "\n" for row in matrix.tolist())
    return f"{len(matrix)} {matrix.shape[1]}\n" + 3 * rows


def lists(matrix: np.ndarray) -> str:
    return "".join(f"{name} = {matrix.tolist()}\n" for name in "qkv")


FORMS: dict[str, Callable[[np.ndarray], str]] = {
    "header and rows": classic,
    "CSV": functools.partial(classic, separator=","),
    "Python lists, a line each": lists,
}


def process(folder: Path, *words: str | Path, status: int = 0) -> Callable[[], None]:
    """It starts from cached bytecode, as installed packages do."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}

    def run() -> None:
        assert subprocess.run(words, stdout=subprocess.DEVNULL, env=env).returncode == status

    return run


def start_up(rounds: int, folder: Path) -> None:
    programs = {
        "numpy": process(folder, sys.executable, "-c", "import numpy"),
        "command": process(folder, COMMAND, EXAMPLES / "identity.txt"),
    }
    best = race(programs, rounds)
    ratio = best["command"] / best["numpy"]
    print_table(
        "The command: start-up (target: at most 1.5x)",
        ["`import numpy`, ms", "2 x 2 exercise, ms", "Ratio"],
        [[milliseconds(best["numpy"]), milliseconds(best["command"]), f"{ratio:.2f}x"]],
    )


def judging(rounds: int, folder: Path) -> None:
    wrong = (EXAMPLES / "first_try.py").read_text()
    right = wrong.replace("k=2", "k=1").replace("k.T", "k.T / q.shape[1] ** 0.5")
    (folder / "right.py").write_text(right + AS_PROGRAM)
    (folder / "wrong.py").write_text(wrong + AS_PROGRAM)
    solutions = {
        "Plain Python program, right": (EXAMPLES / "solution.py", 0),
        "NumPy program, right": (folder / "right.py", 0),
        "NumPy program, two mistakes": (folder / "wrong.py", 1),
        "NumPy function, two mistakes": (f"{EXAMPLES / 'first_try.py'}:attention", 1),
    }
    runs = {
        name: process(folder, COMMAND, "--test", solution, status=status)
        for name, (solution, status) in solutions.items()
    }
    print_table(
        "The command: `--test` (target: at most 3 s)",
        ["Solution", "Time, s"],
        [[name, f"{seconds:.2f}"] for name, seconds in race(runs, rounds).items()],
    )


def plain_rows(rounds: int, folder: Path) -> None:
    numbers = np.random.default_rng(0).normal(size=PLAIN_NUMBERS).round(4)
    path, rows = folder / "plain.txt", []
    for dim, separator in ((1, " "), (4, " "), (4, ","), (1000, " ")):
        path.write_text(classic(numbers.reshape(-1, dim), separator))
        delimiter = separator.strip() or None
        readers = {
            "numpy": functools.partial(np.loadtxt, path, delimiter=delimiter, skiprows=1),
            "command": functools.partial(read_inputs, str(path)),
        }
        best = race(readers, rounds)
        ratio = best["command"] / best["numpy"]
        form = f"{dim:,}" + ", CSV" * (separator == ",")
        rows.append([form, *map(milliseconds, best.values()), f"{ratio:.2f}x"])
    print_table(
        "The command: reading 3 MB of plain rows (target: at most 3x)",
        ["Numbers in a row", "`numpy.loadtxt`, ms", "Ours, ms", "Ratio"],
        rows,
    )


def peak_bytes(path: Path) -> int:
    tracemalloc.start()
    read_inputs(str(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def reader_scaling(rounds: int, folder: Path) -> None:
    matrix = np.random.default_rng(0).normal(size=(TOKENS, DIM)).round(4)
    paths = {"small": folder / "small.txt", "large": folder / "large.txt"}
    rows = []
    for form, write in FORMS.items():
        paths["small"].write_text(write(matrix))
        paths["large"].write_text(write(np.tile(matrix, (10, 1))))
        readers = {size: functools.partial(read_inputs, str(p)) for size, p in paths.items()}
        best = race(readers, rounds)
        peaks = {size: peak_bytes(path) for size, path in paths.items()}
        rows.append(
            [
                form,
                f"{paths['large'].stat().st_size / 1e6:.1f}",
                milliseconds(best["large"]),
                f"{peaks['large'] / 1e6:.1f}",
                f"{best['large'] / best['small']:.1f}x",
                f"{peaks['large'] / peaks['small']:.1f}x",
            ]
        )
    print_table(
        "The command: reading ten times the text (target: at most 11x)",
        ["Form", "Text, MB", "Time, ms", "Peak memory, MB", "Time grew", "Memory grew"],
        rows,
    )


def main(rounds: int = 7) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start_up(3 * rounds, Path(folder))  # starting a process varies more than a call does
        for measure in (judging, plain_rows, reader_scaling):
            measure(rounds, Path(folder))


if __name__ == "__main__":
    main()
