"""The code in the README, the docs and the examples does what they say."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import numpy as np
import pytest
from manual import PAGES, ROOT, blocks, each_page, inline_tokens
from support import has

# `console` blocks are played by tests/cli/test_command_docs.py. `python3` and `bash` blocks need
# llama.cpp, and are played by tests/llama/test_llama_programs.py. The others are played here.
KINDS = ("python", "py", "sh", "console", "c", "cmake", "python3", "bash")
NEWER = {
    "activate()": ("torch", "2.9"),
    "nnx.MultiHeadAttention": ("flax", "0.12"),
    "cache=cache)": ("transformers", "5.24"),
}
TARGETS_OUTSIDE_CI = {"bench", "format", "gpu"}


@each_page()
def test_every_block_is_of_a_kind_that_a_test_runs(page):
    for block in blocks(page):
        assert block.kind in KINDS, (
            f"{page.name}:{block.line}: no test runs this block; mark it as one of {KINDS}, "
            "or as `text` right after the `python` block that prints it"
        )


def execute(block, page, namespace):
    exec(compile("\n" * block.line + block.code, page, "exec"), namespace)


@each_page("python")
def test_python_blocks_run_and_print_what_follows_them(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page, "python"):
        if any(text in block.code and not has(*needed) for text, needed in NEWER.items()):
            continue
        execute(block, page, namespace)
        assert capsys.readouterr().out == (block.output or ""), f"{page.name}:{block.line}"


@pytest.mark.slow
@each_page("py")
@pytest.mark.filterwarnings("error")
def test_blocks_that_download_a_model(page, capsys):
    """They are marked `py`, which keeps them out of the quick tests."""
    for block in blocks(page, "py"):
        namespace = {}
        execute(block, page, namespace)
        assert namespace["model"].config._attn_implementation == "causal_attention"
        assert capsys.readouterr().out.strip()


@each_page("c")
def test_c_blocks_are_from_the_examples(page):
    """tests/project/test_c_programs.py runs those."""
    examples = " ".join(" ".join(x.read_text().split()) for x in ROOT.glob("examples/*.c"))
    for block in blocks(page, "c"):
        assert " ".join(block.code.split()) in examples


@each_page("cmake")
def test_cmake_blocks_are_from_the_examples(page):
    """`make test-cmake` builds those."""
    for block in blocks(page, "cmake"):
        assert block.code in (ROOT / "examples/CMakeLists.txt").read_text()


def make_targets(arguments):
    return {word for word in arguments if "=" not in word and not word.startswith("-")}


def check_make(arguments):
    """Not run here: CI or the release's checks run the same target."""
    release = (ROOT / "Makefile").read_text().partition("\ntest-release:")[2].partition("\n\n")[0]
    checked = {"test-release", *re.findall(r"[\w-]+", (ROOT / ".ci/run").read_text() + release)}
    assert make_targets(arguments) <= checked | TARGETS_OUTSIDE_CI


def check_pip(arguments):
    """Not run, as it would compile or download: pip knows the options, and the extras exist."""
    subprocess.check_output([sys.executable, "-m", "pip", *arguments, "--help"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])


def check_torchrun(arguments):
    """Not run here: the ring's own test starts that example with those options, on a free port."""
    *options, example = arguments
    assert example == "examples/ring_attention.py"
    assert " ".join(options) in (ROOT / "tests/ring/test_ring_example.py").read_text()


def check_cmake(arguments):
    """Not run here: `make test-cmake` runs the same line."""
    assert shlex.join(["cmake", *arguments]) in (ROOT / "scripts/test-cmake.sh").read_text()


CHECKED = {"make": check_make, "cmake": check_cmake, "pip": check_pip, "torchrun": check_torchrun}
EXECUTED = {
    "causal-attention": shutil.which("causal-attention", path=sysconfig.get_path("scripts")),
    "python": sys.executable,
}


@each_page("sh")
def test_shell_lines_succeed(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    # The walkthrough's reader writes this file, by mending the two mistakes.
    first_try = (ROOT / "examples/first_try.py").read_text()
    mended = first_try.replace("k=2", "k=1").replace("k.T", "k.T / np.sqrt(q.shape[1])")
    (tmp_path / "mine.py").write_text(mended)

    for line in (line for block in blocks(page, "sh") for line in block.code.splitlines()):
        words, settings = shlex.split(line, comments=True), {}
        while words and "=" in words[0]:
            settings.update([words.pop(0).split("=", 1)])
        if words[:3] == ["python", "-m", "pip"]:
            del words[:2]
        if not words:
            continue
        program, *arguments = words
        if program in CHECKED:
            CHECKED[program](arguments)
        else:
            assert program in EXECUTED, f"no test runs `{line}`"
            command = [EXECUTED[program], *arguments]
            subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_knows_every_target_that_a_page_names():
    lines = [line for page in PAGES for block in blocks(page) for line in block.code.splitlines()]
    lines += [x.content for page in PAGES for x in inline_tokens(page) if x.type == "code_inline"]
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("make ")]
    targets = make_targets(word for call in calls for word in call[1:])
    dry_run = ["make", "--dry-run", "--print-data-base", *sorted(targets)]
    rules = subprocess.check_output(dry_run, cwd=ROOT, text=True)
    # Otherwise make would take the folder `docs` for a target that is up to date.
    assert targets <= set(re.search(r"^\.PHONY:(.*)", rules, re.MULTILINE)[1].split())


@pytest.mark.slow
def test_the_tiny_gpt_learns_as_it_does_on_sdpa(capsys):
    runpy.run_path(str(ROOT / "examples" / "train_tiny_gpt.py"), run_name="__main__")
    _, ours, theirs = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    assert len(ours) == 50
    assert ours[-1] < 0.6 * ours[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
