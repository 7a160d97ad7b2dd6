"""The transcripts in the README and the docs are what the command prints."""

import shlex
import shutil

from command_support import ROOT, run
from manual import blocks, each_page


def transcripts(page):
    """(command line, output) for each `$` line of each console block."""
    for block in blocks(page, "console"):
        assert block.code.startswith("$ ")
        for entry in block.code.removeprefix("$ ").split("\n$ "):
            yield entry.partition("\n")[::2]


def play(line):
    """Runs a pipeline of `cat`, `printf` and the command."""
    stream, warnings = "", ""
    for stage in line.split(" | "):
        program, *arguments = shlex.split(stage)
        if program == "cat":
            stream = (ROOT / arguments[0]).read_text()
        elif program == "printf":
            stream = arguments[0].replace(r"\n", "\n")
        else:
            assert program == "causal-attention"
            _, stream, warnings = run(*arguments, stdin=stream)
    return warnings + stream


@each_page("console")
def test_shown_output_is_true(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for line, shown in transcripts(page):
        assert play(line).rstrip("\n") == shown.rstrip("\n"), line
