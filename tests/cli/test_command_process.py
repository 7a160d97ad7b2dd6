"""What only a real process shows: imports, pipes and redirections."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
from command_support import (
    COMMAND,
    IDENTITY,
    IDENTITY_OUTPUT,
    as_text,
    posix_only,
    run,
    run_process,
)

from causal_attention._cli import solve

SLOW_IMPORTS = {"rich", "matplotlib", "safetensors", "ml_dtypes", "torch", "jax"}


def test_a_plain_run_imports_nothing_slow():
    program = (
        "import sys, causal_attention._cli as c; c.main(); print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=IDENTITY, capture_output=True, text=True
    )
    assert done.stdout == IDENTITY_OUTPUT
    assert not SLOW_IMPORTS & set(done.stderr.split())


def test_bad_input_ends_the_process_with_status_2():
    done = run_process(input="2 2\n1 x\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "causal-attention: error: line 2: row 1 of Q has 'x'; expected a number\n"


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ([], 2),
        ([], 3000),
        (["--explain"], 2),
        (["--version"], 2),
        pytest.param(["-o", "/dev/stdout"], 2, marks=posix_only),
    ],
)
def test_a_closed_pipe_is_quiet(options, rows):
    reading, writing = os.pipe()
    os.close(reading)
    done = run_process(*options, input=as_text(*[[[1]] * rows] * 3), stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        done = run_process(input=IDENTITY, stdout=full)
    assert done.returncode == 2
    assert done.stderr.startswith("causal-attention: error: cannot write the output: ")
    assert done.stderr.count("\n") == 1


def test_a_file_redirected_to_standard_input_is_not_overwritten(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text(IDENTITY)
    with path.open() as file:
        done = run_process("-o", path, stdin=file)
    assert done.returncode == 2 and "would overwrite the input" in done.stderr
    assert path.read_text() == IDENTITY


@posix_only
def test_typed_input_ends_at_the_first_ctrl_d():
    keyboard, terminal = os.openpty()
    os.write(keyboard, IDENTITY.encode() + b"\x04")
    done = run_process(stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert done.stdout == IDENTITY_OUTPUT and "Ctrl-D" in done.stderr


def test_tokens_survive_an_ascii_terminal():
    printed = subprocess.check_output(
        [*COMMAND, "--explain", "--tokens", "caf\xe9 au"],
        input=IDENTITY.encode(),
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    assert rb"caf\xe9" in printed


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows redirects in a code page")
def test_redirected_output_is_utf_8():
    command = [*COMMAND, "--explain", "--tokens", "caf\xe9 \u732b"]
    assert "\u732b" in subprocess.check_output(command, input=IDENTITY.encode()).decode()


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (KeyboardInterrupt, (130, "", "")),
        (MemoryError, (2, "", "causal-attention: error: not enough memory for this input\n")),
    ],
)
def test_ctrl_c_and_lack_of_memory_leave_no_traceback(monkeypatch, event, expected):
    def interrupted(exercise):
        raise event

    monkeypatch.setattr(solve, "solve", interrupted)
    assert run(stdin=IDENTITY) == expected


def run_after(prelude, *arguments, **env):
    """The command in a process where `on_import(name)`, from the prelude, hears of each import."""
    program = (
        f"import os, signal, sys, warnings\n{prelude}\n"
        "sys.addaudithook(lambda event, args: event == 'import' and on_import(args[0]))\n"
        "from causal_attention._cli import main\nsys.exit(main())"
    )
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(
        command, input=IDENTITY, capture_output=True, text=True, env=os.environ | env
    )
    return done.returncode, done.stdout, done.stderr


# NumPy's C code imports datetime, and turns whatever goes wrong there into an ImportError.
@pytest.mark.parametrize(
    "module", ["causal_attention._cli.process", "numpy", "datetime", "argparse"]
)
def test_ctrl_c_is_silent_from_the_first_import_on(module):
    prelude = f"on_import = lambda name: name == {module!r} and signal.raise_signal(signal.SIGINT)"
    assert run_after(prelude) == (130, "", "")


def test_a_bad_setting_is_one_line():
    status, out, err = run_after("on_import = bool", CAUSAL_ATTENTION_ISA="nonsense")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("causal-attention: error: CAUSAL_ATTENTION_ISA is 'nonsense'")


def test_a_warning_from_loading_the_kernel_is_one_line():
    prelude = "on_import = lambda name: name.endswith('._kernel') and warnings.warn('one thread')"
    assert run_after(prelude) == (0, IDENTITY_OUTPUT, "causal-attention: warning: one thread\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("options", "status", "lines"),
    [(["nofile"], 2, 0), (["--nonsense"], 2, 0), (["--mask-value", "0"], 0, 2)],
)
def test_a_message_that_cannot_be_written_changes_nothing_else(options, status, lines):
    with open("/dev/full", "w") as full:
        done = run_process(*options, input=IDENTITY, stderr=full)
    assert (done.returncode, done.stdout.count("\n")) == (status, lines)


@posix_only
@pytest.mark.parametrize("name", ["/dev/fd/{}", "link.npz"])
def test_output_to_an_open_file_continues_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with open("log", "ab", buffering=0) as log:
        log.write(b"before\n")
        os.symlink(f"/dev/fd/{log.fileno()}", "link.npz")
        assert run("-o", name.format(log.fileno()), stdin=IDENTITY) == (0, "", "")
    before, _, added = (tmp_path / "log").read_bytes().partition(b"\n")
    assert before == b"before"
    if name.endswith(".npz"):
        assert np.load(io.BytesIO(added))["out"][0].tolist() == [1, 0]
    else:
        assert added.decode() == IDENTITY_OUTPUT


@posix_only
@pytest.mark.parametrize("name", ["/dev/stdout", "log"])
def test_output_to_redirected_standard_output_is_appended(tmp_path, name):
    (tmp_path / "log").write_text("before\n")
    with open(tmp_path / "log", "a") as log:
        run_process("-o", name, input=IDENTITY, stdout=log, cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "before\n" + IDENTITY_OUTPUT
