"""`--test`: what running a file adds to `learn.check`."""

import os
import select
import signal
import subprocess
import sys

import pytest
from command_support import COMMAND, ROOT, posix_only, refusal, run

from causal_attention._cli.running import program

SOLUTION = (ROOT / "examples/solution.py").read_text()
QUOTE = '"' if os.name == "nt" else "'"
PASSED = "Passed 20 of 20 cases.\n"
WITH_NUMPY = """\
import numpy as np
n, d, *rest = map(float, open(0).read().split())
q, k, v = np.array(rest, np.float32).reshape(3, int(n), int(d))
scores = np.where(np.tri(int(n)), q @ k.T / d**0.5, -np.inf)
powers = np.exp(scores - scores.max(1, keepdims=True))
print(powers / powers.sum(1, keepdims=True) @ v)
"""


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def judge(source, function="", *options, name="my solution.py"):
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
        return run("--test", name + function, *options)

    return judge


@pytest.mark.parametrize("function", ["", ":causal_attention"])
def test_the_example_passes(judge, function):
    status, out, err = judge(SOLUTION, function)
    called = "Called as causal_attention(q, k, v) on lists" if function else "Run as a program"
    assert (status, err) == (0, "") and out.startswith(PASSED + called) and out.count("\n") == 2


@posix_only
def test_any_executable_may_be_tested(judge):
    script = f'#!/bin/sh\nexec "{sys.executable}" -S "{ROOT}/examples/solution.py"\n'
    assert judge(script, name="solve").out.startswith(PASSED)


def test_a_python_file_runs_where_there_is_no_fork(judge, monkeypatch):
    monkeypatch.setattr(program, "_CAN_FORK", False)
    assert judge(SOLUTION).out.startswith(PASSED)


def test_a_print_of_a_float32_array_passes_with_a_note_on_the_format(judge):
    status, out, _ = judge(WITH_NUMPY)
    assert status == 0 and out.startswith(PASSED) and "[1.0000 0.0000]" in out


def test_a_program_runs_as_python_would_run_it(judge, tmp_path):
    (tmp_path / "neighbour.py").write_text(SOLUTION + "\nruns = []")
    source = """\
import atexit, sys, threading
from neighbour import causal_attention, runs
assert "causal_attention" not in sys.modules  # a learner may well give a file that name
assert not runs and sys.argv[1:] == [] and __file__.endswith("my solution.py")
runs.append(1)
(n, d), *rows = [[float(x) for x in line.split()] for line in sys.stdin.buffer]
n, lines = int(n), []
solve = lambda: lines.extend(causal_attention(rows[:n], rows[n : 2 * n], rows[2 * n :]))
threading.Timer(0.001, solve).start()
atexit.register(lambda: print(lines))
sys.exit()
"""
    assert judge(source).out.startswith(PASSED)


def test_two_bugs_are_seen_through_four_printed_decimals(judge):
    status, out, err = judge(SOLUTION.replace("j > i", "j > i + 1").replace("/ math.s", "* math.s"))
    assert (status, err) == (1, "")
    assert "token 2 sees token 3" in out and "4x too large at d = 4" in out
    assert "off by one" in out and "scale was multiplied in" in out


@pytest.mark.parametrize("function", ["", ":causal_attention"])
def test_a_crash_shows_the_learners_own_traceback(judge, function):
    status, out, _ = judge(SOLUTION.replace("sum(powers)", "sum(power)"), function)
    frames = [line for line in out.splitlines() if "File " in line]
    assert status == 1 and "total = sum(power)" in out and "NameError" in out
    assert frames and all("my solution.py" in line for line in frames)


@pytest.mark.parametrize(
    ("source", "function", "message"),
    [
        ("while True: print(1)", "", "Too much output"),
        ("import sys\nwhile True: sys.stderr.write('x' * 999)", "", "Too much output"),
        ("print('1 2')", "", "Wrong shape: the output has 1 row of 2 numbers"),
        ("print('[1.0 \\x1b[2J]')", "", "Wrong format: line 1: row 1 of the answer has '\\x1b'"),
        ("import os; os.write(1, b'\\xff')", "", "Wrong format"),
        ("def g(q, k, v): input()", "", f"--test {QUOTE}my solution.py:g{QUOTE}"),
        ("print(", "", "SyntaxError"),
        pytest.param(
            "import os; os.kill(os.getpid(), 9)", "", "killed by signal 9", marks=posix_only
        ),
        ("input()", ":f", "if __name__"),
        ("import os\ndef f(q, k, v): os._exit(0)", ":f", "ended the process"),
        ("def f(q, k, v):\n  while True: print(1)", ":f", "Too much output"),
    ],
)
def test_each_failure_has_its_own_message(judge, source, function, message):
    status, out, err = judge(source, function)
    assert (status, err) == (1, "") and message in out
    assert out.replace("\n", "").isprintable() and len(out) < 2000


@pytest.mark.parametrize(
    ("source", "function"),
    [
        ("while True: pass", ""),
        ("while True: pass", ":f"),
        ("def f(q, k, v):\n  while True: pass", ":f"),
        ("def f(q, k, v): sum(iter(int, 1))", ":f"),  # native code, which no signal handler stops
    ],
)
def test_an_endless_loop_meets_the_time_limit(judge, source, function):
    status, out, _ = judge(source, function, "--time-limit", 0.2)
    assert status == 1 and "still running after 0.2 s" in out


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_nothing_that_a_solution_starts_outlives_the_command(tmp_path, name):
    event = signal.Signals[name]
    os.mkfifo(tmp_path / "alive")
    (tmp_path / "loop").write_text("#!/bin/sh\n(echo up; sleep 60) >alive &\nwait\n")
    (tmp_path / "loop").chmod(0o755)
    command = [*COMMAND, "--test", "loop", "--time-limit", "1"]
    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process,
        open(tmp_path / "alive") as alive,
    ):
        assert alive.readline() == "up\n"
        process.send_signal(event)
        assert select.select([alive], [], [], 30)[0] and alive.read() == ""  # its writer is gone
        assert process.stderr.read() == b""
    assert process.returncode == (130 if event == signal.SIGINT else -event)


def test_a_test_needs_only_numpy():
    hidden = "rich", "safetensors", "matplotlib", "torch", "causal_attention._kernel"
    source = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
        "from causal_attention._cli import main; from causal_attention import learn\n"
        "print(learn.check(lambda q, k, v: v).passed)\n"
        f"main(['--test', '{ROOT.as_posix()}/examples/solution.py'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert printed.startswith("3\n" + PASSED)


@posix_only
def test_what_cannot_be_tested_is_bad_input(judge, tmp_path):
    (tmp_path / "solution.cpp").write_text("int main() {}")
    assert "No such file" in refusal("--test", "missing.py:f")
    assert "is not a file" in refusal("--test", ".")
    assert "compile it first" in refusal("--test", "solution.cpp")
    for result, message in (
        (judge("text", name="notes"), "cannot be started"),
        (judge(SOLUTION, ":solve"), "no function named 'solve'; found 'causal_attention'"),
        (judge(SOLUTION, "", "--scale", 1, "in.txt"), "expected no FILE, --scale"),
    ):
        assert result.status == 2 and message in result.err
