"""`--run` as a process, on small programs of our own. These need no llama.cpp."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from llama_support import RUN, counted, run

from causal_attention._llama_cpp import HOST
from causal_attention._usage import Tally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--run needs Linux")

# Prints its arguments, copies its input, and ends with the count of arguments. If the first is
# "ready", it waits for SIGINTs and ends with the count of those.
PROGRAM = r"""
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int in_ggml(void);
static volatile int interrupts;
static void count(int number) { ++interrupts; }
int main(int argc, char** argv) {
  sigaction(SIGINT, &(struct sigaction){.sa_handler = count}, 0);
  for (int i = 1; i < argc; ++i) printf("%s\n", argv[i]);
  fflush(stdout);
  if (argc > 1 && !strcmp(argv[1], "ready")) {
    alarm(60);
    while (!interrupts) usleep(1000);
    usleep(200000);
    return 100 + interrupts;
  }
  for (int c; (c = getchar()) != EOF;) putchar(c);
  fputs("its own error\n", stderr);
  return argc - in_ggml();
}
"""
GGML = "int in_ggml(void) { return 1; }"


def build(folder, ggml=GGML, name="llama-cli", is_shared=True):
    (folder / "ggml.c").write_text(ggml)
    (folder / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-shared", "ggml.c", "-o", "libggml-base.so"], cwd=folder, check=True)
    link = ["-L.", "-lggml-base", "-Wl,-rpath,$ORIGIN"] if is_shared else ["ggml.c"]
    subprocess.run(["cc", "main.c", *link, "-o", name], cwd=folder, check=True)
    return folder / name


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("a folder"))


def test_arguments_streams_and_the_status_pass_through(program):
    arguments = ["--help", "--run", "two words", "", "$HOME", "--precision"]
    result = run(*RUN, program, *arguments, input="typed")
    assert (result.returncode, result.stdout) == (6, "\n".join([*arguments, "typed"]))
    assert result.stderr.startswith("its own error\n")
    assert counted(result.stderr, "served") == counted(result.stderr, "passed on") == 0


def test_llama_bench_gets_flash_attention_unless_it_is_told_otherwise(tmp_path):
    bench = build(tmp_path, name="llama-bench")
    assert run(*RUN, bench, "-p", 8).stdout.split() == ["-fa", "1", "-p", "8"]
    assert run(*RUN, bench, "-fa", "0,1").stdout.split() == ["-fa", "0,1"]


def started(program, through=(), **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen([*through, *RUN, program, "ready"], text=True, **pipes | options)
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 101), (signal.SIGTERM, -15)])
def test_a_signal_reaches_the_program_and_the_table_still_comes(program, number, status):
    with started(program) as process:
        process.send_signal(number)
        assert counted(process.stderr.read(), "served") == 0
        assert process.wait() == status


def test_a_signal_to_the_whole_group_reaches_the_program_once(program):
    """llama-server takes a second one as the order to end at once."""
    with started(program, process_group=0) as process:
        process.send_signal(signal.SIGSTOP)  # so that the two cannot merge into one
        os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.02)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 101


def test_a_signal_is_relayed_after_the_bystander_was_killed(program):
    with started(program) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(children[0]), signal.SIGKILL)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 101


def in_a_terminal(program):
    keyboard, terminal = os.openpty()
    as_a_login = ["env", "--default-signal", "setsid", "--ctty"]  # the tests may run under nohup
    process = started(program, as_a_login, stdin=terminal)
    os.close(terminal)
    return process, open(keyboard, "wb", 0)


def test_a_terminals_ctrl_c_reaches_the_program_once(program):
    process, keyboard = in_a_terminal(program)
    with process, keyboard:
        keyboard.write(b"\x03")
        assert process.wait(30) == 101


def test_closing_the_terminal_ends_the_program(program):
    process, keyboard = in_a_terminal(program)
    with process:
        keyboard.close()
        assert process.wait(30) == -signal.SIGHUP


def test_the_status_passes_where_the_parent_ignores_its_children(program):
    assert run("env", "--ignore-signal=CHLD", *RUN, program, 1, 2, 3, input="").returncode == 3


def test_the_counts_need_no_file_to_stay(program, tmp_path):
    with started(program, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        left = list(tmp_path.iterdir())
        process.terminate()
    assert left == []


def test_the_program_does_not_outlive_the_command(program):
    with started(program) as process:
        process.kill()
        assert process.communicate(timeout=30) == ("", "")  # it waits for the program's pipes


def assert_refused(result, message):
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("causal-attention: error: ")
    assert message in result.stderr.splitlines()[0]


def test_a_program_that_we_cannot_get_into_is_refused_before_it_runs(tmp_path):
    assert_refused(run(*RUN, build(tmp_path, is_shared=False), "ran"), "-DBUILD_SHARED_LIBS=ON")
    script = tmp_path / "wrapper"
    script.write_text("#!/bin/sh\necho ran\n")
    script.chmod(0o755)
    assert_refused(run(*RUN, script), "not a script")


def test_an_unknown_release_is_refused_before_it_runs(tmp_path):
    program = build(tmp_path, GGML + "void ggml_backend_sched_graph_compute_async(void) {}")
    assert_refused(run(*RUN, program, "ran"), "does not know this release of llama.cpp")


def test_a_release_with_other_tensors_is_refused():
    memory = ctypes.create_string_buffer(b"\x01" * 1024)
    anything = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(memory))
    address = ctypes.cast(anything, ctypes.c_void_p).value
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(lambda name: address)
    bind = ctypes.CDLL(HOST).causal_attention_bind
    bind.restype = ctypes.c_char_p
    assert b"its tensors are laid out in another way" in bind(find, ctypes.byref(Tally()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--run"], "--run needs a PROGRAM"),
        (["--run", "llama-nothing"], "cannot find the program llama-nothing"),
        (["--run", "train.py"], "cannot read train.py"),
        (["--run", "python", "train.py"], "expected the script itself"),
        (["--explain", "--run", "llama-cli"], "expected only --precision NAME"),
        (["--precision=low", "--run", "llama-cli"], "--precision is 'low'"),
    ],
)
def test_a_wrong_command_line_is_refused(arguments, message):
    assert_refused(run(*RUN[:-1], *arguments), message)


def test_without_the_extra_the_import_names_it():
    code = "import sys; sys.modules['llama_cpp'] = None; import causal_attention.llama_cpp"
    assert "install the extra `llama-cpp`" in run(sys.executable, "-c", code).stderr
