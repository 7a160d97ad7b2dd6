"""`--run` on llama.cpp's own programs, and llama.cpp's own tests of the operator."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from llama_support import RUN, counted, folder, program, run
from manual import ROOT, blocks

from causal_attention._llama_cpp import HOST, precision_number

pytestmark = pytest.mark.llama_cpp

CACHE_TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0"}
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away. "


def assert_all_served(result):
    assert result.returncode == 0, result.stderr
    assert counted(result.stderr, "served") > 0
    assert counted(result.stderr, "passed on") == 0


@pytest.mark.parametrize("release", ["conda", "source"])
def test_llama_bench_with_its_default_flags(model_file, release):
    command = [program("llama-bench", release), "-m", model_file(), "-r", 1, "-n", 4, "-o", "json"]
    result = run(*RUN, *command)
    assert_all_served(result)
    assert [(x["n_prompt"], x["n_gen"]) for x in json.loads(result.stdout)] == [(512, 0), (0, 4)]


@pytest.mark.parametrize("release", ["conda", "source"])
def test_a_run_without_flash_attention_says_so(model_file, release):
    command = [program("llama-bench", release), "-m", model_file(), "-p", 8, "-n", 0, "-fa", 0]
    result = run(*RUN, *command)
    assert (result.returncode, counted(result.stderr, "served")) == (0, 0)
    assert counted(result.stderr, "flash attention is off") > 0
    assert "warning: none of the program's attention ran on our kernel" in result.stderr


def saved_log_probabilities(path):
    """After a header and the tokens, each row has a step, a minimum, and 16-bit multiples."""
    context, words, chunks = np.fromfile(path, np.int32, 3, offset=8)
    row = np.dtype([("step", "f4", (1,)), ("least", "f4", (1,)), ("steps", "u2", (words,))])
    rows = np.fromfile(path, row, offset=20 + 4 * context * chunks)
    return rows["least"] + rows["step"] * rows["steps"]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mpt", "gpt-oss"])
def test_llama_perplexity_agrees_with_a_float32_cache(model_file, architecture, tmp_path):
    """By the file that it saves, since it may exit before its last lines are printed."""
    (tmp_path / "text").write_text(TEXT * 20)
    command = [program("llama-perplexity"), "-m", model_file(architecture), "-f", "text"]
    assert_all_served(run(*RUN, *command, "--save-all-logits", "ours", cwd=tmp_path))
    run(*command, *EXACT, "--save-all-logits", "exact", cwd=tmp_path)
    found, expected = (saved_log_probabilities(tmp_path / name) for name in ("ours", "exact"))
    assert len(found) > 500
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected - expected.mean())


def test_llama_cli_reads_its_standard_input(model_file):
    command = [program("llama-cli"), "-m", model_file(), "-n", 4, "--simple-io"]
    assert_all_served(run(*RUN, *command, input="Hello\n/exit\n", timeout=120))


def test_a_programs_failure_is_ours(tmp_path):
    command = [program("llama-perplexity"), "-m", tmp_path / "missing.gguf"]
    assert run(*RUN, *command).returncode == run(*command).returncode != 0


def answers_of_a_server(command, prompts, log):
    """Asks all at once, and then stops the server as a service manager would."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{path}", data, timeout=60) as reply:
            return json.load(reply)

    def complete(prompt):
        options = {"temperature": 0, "return_tokens": True, "grammar": "root ::= [a-z]{40}"}
        return ask("completion", prompt=prompt, n_predict=12, **options)["tokens"]

    command = [*map(str, command), "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            with ThreadPoolExecutor(len(prompts)) as pool:
                answers = list(pool.map(complete, prompts))
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0, log.read_text()
    return answers


def test_llama_server_answers_four_requests_at_once(model_file, tmp_path):
    command, log = [program("llama-server"), "-m", model_file()], tmp_path / "log"
    prompts = [TEXT[5 * i :] * (i + 1) for i in range(4)]
    expected = answers_of_a_server([*command, *EXACT], prompts, log)
    assert answers_of_a_server([*RUN, *command], prompts, log) == expected
    assert counted(log.read_text(), "served") > 0 == counted(log.read_text(), "passed on")


def test_the_manuals_page(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{folder('LLAMA_CPP_CONDA')}:{os.environ['PATH']}")
    Path("model.gguf").symlink_to(model_file())
    Path("text.txt").write_text(TEXT * 20)
    page, namespace = ROOT / "docs/llama-cpp.md", {}
    for block in blocks(page, "python3"):
        exec(block.code, namespace)
    assert namespace["seen"].served and not namespace["seen"].passed_on
    shell = blocks(page, "bash") + blocks(ROOT / "README.md", "bash")
    for line in {line for block in shell for line in block.code.splitlines()}:
        command = [*RUN[:-1], *shlex.split(line, comments=True)[1:]]
        if "llama-server" in command:
            assert all(answers_of_a_server(command, [TEXT], tmp_path / "log"))
        else:
            assert_all_served(run(*command, input="Hello\n/exit\n"))


def test_llama_cpps_own_cases_of_the_operator(tmp_path):
    """CASES narrows them, by a pattern of their parameters. `pytest -s` shows the counts."""
    source, shim = Path(__file__).with_name("backend_ops.c"), tmp_path / "shim.so"
    include = folder("LLAMA_CPP_SOURCE") / "ggml" / "include"
    flags = ["-shared", "-fPIC", f"-I{include}", f"-Wl,-rpath,{Path(HOST).parent}"]
    subprocess.run(["cc", *flags, source, HOST, "-o", shim], check=True)
    command = [program("test-backend-ops", "source"), "-b", "CPU", "-o", "FLASH_ATTN_EXT"]
    settings = {"LD_PRELOAD": str(shim), "PRECISION": str(precision_number(None))}
    result = run(*command, "-p", os.environ.get("CASES", "."), env=os.environ | settings)

    cases = re.findall(
        r"\[(served|passed on)\].*?FLASH_ATTN_EXT\((.*?)\): (\S+)", result.stdout, re.S
    )
    served = [case for case in cases if case[0] == "served"]
    failed = [parameters for _, parameters, verdict in cases if "OK" not in verdict]
    print(f"{len(cases)} cases, {len(served)} served, {len(failed)} failed")
    assert served and failed == [] and result.returncode == 0
    for route, parameters, _ in cases:
        is_ours = set(re.findall(r"type_[KV]+=(\w+)", parameters)) <= CACHE_TYPES
        assert (route == "served") == is_ours, parameters
