"""Runs the command, and computes what it should print without any of its code."""

import contextlib
import io
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from causal_attention._cli import main

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "causal_attention"]

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX files or signals")

IDENTITY = "2 2\n1 0\n0 1\n1 0\n0 1\n1 0\n0 1\n"
IDENTITY_OUTPUT = "[1.0000 0.0000]\n[0.3302 0.6698]\n"

_COLOUR_SETTINGS = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "COLUMNS")


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Terminal(io.StringIO):
    def isatty(self):
        return True


def run(*arguments, stdin="", terminal=False, env=None):
    """Calls `main` in this process."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    out, err = (Terminal(), Terminal()) if terminal else (io.StringIO(), io.StringIO())
    plain = {name: value for name, value in os.environ.items() if name not in _COLOUR_SETTINGS}
    with (
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(data))),
        mock.patch.dict(os.environ, {**plain, "TERM": "xterm", **(env or {})}, clear=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def run_process(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    options["env"] = os.environ | {"PYTHONUNBUFFERED": ""}  # a buffer can fail as late as exit
    return subprocess.run([*COMMAND, *map(str, arguments)], text=True, timeout=120, **options)


def refusal(*arguments, **options):
    """The message of a run that must end with one line of error and nothing else."""
    status, out, err = run(*arguments, **options)
    assert (status, out) == (2, "")
    assert err.startswith("causal-attention: error: ")
    assert err.endswith("\n") and err[:-1].isprintable()
    return err.removeprefix("causal-attention: error: ").rstrip("\n")


def as_text(q, k, v):
    rows = [" ".join(map(repr, row)) for x in (q, k, v) for row in np.asarray(x).tolist()]
    return "\n".join([f"{len(q)} {len(q[0])}", *rows, ""])


def as_printed(matrix, form=".4f"):
    return "".join("[" + " ".join(f"{x:z{form}}" for x in row) + "]\n" for row in matrix)


def numbers(printed):
    lines = [line for line in printed.splitlines() if not line.startswith("#")]
    return np.array([[float(cell) for cell in line.strip("[]").split()] for line in lines])


def random_matrices(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).round(2) for shape in shapes]


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def textbook(q, k, v, mask_value=-1e9, window=math.inf, scale=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    if q.ndim > 2:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2)
    scores = scores / math.sqrt(q.shape[-1]) if scale is None else scores * scale
    queries, keys = scores.shape[-2:]
    position, key = np.arange(queries)[:, None] + keys - queries, np.arange(keys)
    scores[..., (key > position) | (key <= position - window)] = mask_value
    return softmax(scores) @ v
