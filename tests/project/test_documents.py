"""The README, the docs and the examples do what they say."""

import re
import runpy

import numpy as np
import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run_and_print_what_follows_them(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    blocks = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.S)
    for code, shown in blocks:
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_tiny_gpt_learns_as_it_does_on_sdpa(capsys):
    runpy.run_path(str(ROOT / "examples" / "train_tiny_gpt.py"), run_name="__main__")
    _, ours, theirs = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    assert len(ours) == 50
    assert ours[-1] < 0.6 * ours[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
def test_the_readmes_lines_for_a_real_model():
    """Its block is marked `py`, which keeps the download out of the quick tests."""
    (code,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(), re.S)
    namespace = {}
    try:
        exec(code, namespace)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    assert namespace["model"].config._attn_implementation == "causal_attention"
