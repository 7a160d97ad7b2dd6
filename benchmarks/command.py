"""The command's start-up beside `import numpy`, and how its reader scales with the text."""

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

from causal_attention._cli.sources import read_matrices

IDENTITY = Path(__file__).parents[1] / "examples" / "identity.txt"
TOKENS, DIM = 300, 64


def classic(matrix: np.ndarray, separator: str = " ") -> str:
    rows = "".join(separator.join(map(str, row)) + "\n" for row in matrix.tolist())
    return f"{len(matrix)} {DIM}\n" + 3 * rows


def lists(matrix: np.ndarray) -> str:
    return "".join(f"{name} = {matrix.tolist()}\n" for name in "qkv")


FORMS: dict[str, Callable[[np.ndarray], str]] = {
    "header and rows": classic,
    "CSV": functools.partial(classic, separator=","),
    "Python lists, a line each": lists,
}


def start_up(rounds: int, folder: Path) -> None:
    programs: dict[str, list[str | Path]] = {
        "numpy": [sys.executable, "-c", "import numpy"],
        "command": [Path(sysconfig.get_path("scripts"), "causal-attention"), IDENTITY],
    }
    # Both start from cached bytecode, as installed packages do.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    run = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, env=env)
    best = race({name: functools.partial(run, words) for name, words in programs.items()}, rounds)
    ratio = best["command"] / best["numpy"]
    print_table(
        "The command: start-up (target: at most 1.5x)",
        ["`import numpy`, ms", "2 x 2 exercise, ms", "Ratio"],
        [[milliseconds(best["numpy"]), milliseconds(best["command"]), f"{ratio:.2f}x"]],
    )


def peak_bytes(path: Path) -> int:
    tracemalloc.start()
    read_matrices(str(path))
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
        readers = {size: functools.partial(read_matrices, str(p)) for size, p in paths.items()}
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
        reader_scaling(rounds, Path(folder))


if __name__ == "__main__":
    main()
