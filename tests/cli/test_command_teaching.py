"""Handouts, heads, practice problems, and input as JSON or as X with projections."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from command_support import (
    IDENTITY,
    IDENTITY_OUTPUT,
    as_printed,
    numbers,
    random_matrices,
    refusal,
    run,
    textbook,
)
from markdown_it import MarkdownIt

AWKWARD = ["[x](y)*a*|<b>&lt;", "$\\_#%&{~}^--猫"]
X, WQ, WK, WV = random_matrices((3, 4), (4, 2), (4, 2), (4, 3))
PROJECTED = {"X": X, "Wq": WQ, "W_k": WK, "wv": WV}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def handout(name):
    options = ["--explain", "-o", name, "--tokens", " ".join(AWKWARD)]
    assert run(*options, stdin=IDENTITY) == (0, "", "")
    with open(name, encoding="utf-8") as file:
        return file.read()


@pytest.mark.parametrize("name", ["steps.md", "steps.HTML"])
def test_a_page_has_the_steps_and_plain_tokens(name):
    page = handout(name)
    if name.endswith(".md"):
        page = MarkdownIt("commonmark").enable("table").render(page)
    cells = re.findall(r"<t[dh]\b[^>]*>(?:<code>|<em>)?([^<]*)", page)
    weights = ["", *AWKWARD, AWKWARD[0], "1.0000", "0.0000", AWKWARD[1], "0.3302", "0.6698"]
    assert page.count("<table") == 4 and list(map(html.unescape, cells))[18:27] == weights


def test_latex_has_the_steps_and_escaped_tokens():
    source = handout("steps.tex")
    assert source.count(r"\begin{tabular}") == 4 and r"Q K^T / \sqrt{2}" in source
    assert r"{\$\textbackslash{}\_\#\%\&\{\textasciitilde{}\}\textasciicircum{}-{}-{}猫}" in source
    assert "& $0.3302$ & $0.6698$" in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles():
    handout("steps.tex")
    subprocess.run(["pdflatex", "-halt-on-error", "steps.tex"], check=True, timeout=120)
    assert os.path.getsize("steps.pdf")


def test_other_names_still_get_the_result(tmp_path):
    assert "4. Output" in run("--explain", "-o", "a.txt", stdin=IDENTITY).out
    assert run("-o", "a.md", stdin=IDENTITY) == (0, "", "")
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "a.md").read_text() == IDENTITY_OUTPUT


def test_a_plot_may_be_a_pdf(tmp_path):
    pytest.importorskip("matplotlib")
    assert run("--plot", "a.pdf", "--tokens", "$ \\", stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_chosen_head_is_the_one_printed_explained_and_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    q, k, v = random_matrices((2, 4, 3, 2), (2, 2, 3, 2), (2, 2, 3, 2))
    np.savez("in.npz", q=q, k=k, v=v)
    expected = textbook(q, k, v)
    assert run("in.npz", "--head", 3).out == as_printed(expected[0, 3])
    out = run("in.npz", "--head", "1,2", "--explain", "--plot", "a.svg").out
    assert "Of the 8 heads, this is batch 1, head 2." in out
    assert out.split()[-2:] == [f"{x:.4f}" for x in expected[1, 2, -1]]
    assert re.findall(r"batch \d, head \d", (tmp_path / "a.svg").read_text()) == ["batch 1, head 2"]
    assert refusal("in.npz", "--head", 4) == "there is no head 4; expected 0 to 3"
    assert "no batch row 1" in refusal("--head", "1,0", stdin=IDENTITY)


@pytest.mark.parametrize("seed", range(8))
def test_a_practice_problem_can_be_worked_by_hand_and_checked(seed):
    problem = run("--practice", seed).out
    q, k, v = numbers(problem.partition("3 4\n")[2]).reshape(3, 3, 4)
    scores = q @ k.T / 2
    given = {int(x): float(y) for x, y in re.findall(r"exp\((\d)\) = ([\d.]+)", problem)}
    powers = np.tril([[given[score] for score in row] for row in scores])
    by_hand = as_printed((powers / powers.sum(1, keepdims=True)).round(4) @ v, ".2f")
    assert run("--practice", seed, "--check", "-", stdin=by_hand).status == 0
    unscaled = as_printed(textbook(q, k, v, scale=1), ".2f")
    assert "scale is missing" in run("--practice", seed, "--check", "-", stdin=unscaled).out
    assert run("--practice", seed, "--explain") == run("--explain", stdin=problem)


def test_a_problem_names_the_seed_that_gives_it_again(tmp_path):
    problem = run("--practice").out
    assert run("--practice", re.search(r"\d+", problem)[0], "-o", "a.txt") == (0, "", "")
    assert (tmp_path / "a.txt").read_text() == problem
    assert len({run("--practice", seed).out.partition("# Q")[2] for seed in range(5)}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--practice", "--explain"], "needs the SEED"),
        (["--practice", "1", "in.txt"], "expected no FILE"),
        (["--practice", "1", "--window", "2"], "expected no --window"),
        (["--practice", "-1"], "got '-1'"),
        (["--time-limit", "1"], "applies to --test"),
        (["--head", "first"], "got 'first'"),
    ],
)
def test_options_that_do_not_go_together_are_named(options, message):
    assert message in refusal(*options, stdin=IDENTITY)


def test_json_is_read_and_other_members_are_mentioned():
    text = '{"Q": [[1, 0], [0, 1]], "k": [[1, 0], [0, 1]], "v": [[1.0, 0], [0, 1e0]]'
    assert run(stdin=f"\ufeff\n{text}}}") == (0, IDENTITY_OUTPUT, "")
    assert run(stdin=f"// week 3\n```json\n{text}}}\n```\n") == (0, IDENTITY_OUTPUT, "")
    assert "line 3, column" in refusal(stdin=f"Week 3\n\n{text}")
    assert run(stdin='{"week": 3}\n' + IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert "ignored 'name'" in run(stdin=text + ', "name": "one"}').err


@pytest.mark.parametrize(
    ("q", "message"),
    [
        ("[[1],]", "line 1, column 12: the JSON is not valid"),
        ("[[1], [1, 2]]", "q is uneven"),
        ("[[true]]", "q holds true; expected numbers"),
        ('[["1"]]', 'q holds "1"'),
        ("[[NaN]]", "q[0, 0] is nan"),
        (f"[[{'9' * 5000}]]", "q[0, 0] is inf"),
        ("[]", "expected at least one number"),
        ("1", "q has shape ()"),
        ('[[1]], "q": [[2]]', "'q' appears twice"),
        ("[" * 30 + "1" + "]" * 30, "q has shape"),
        ("[" * 100 + "1" + "]" * 100, "q is uneven"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_its_cause(q, message):
    assert message in refusal(stdin=f'{{"q": {q}, "k": [[1]], "v": [[1]]}}')


def labelled(matrices, show=np.ndarray.tolist, mark=" = "):
    return "".join(f"{name}{mark}{show(matrix)}\n" for name, matrix in matrices.items())


def test_x_and_projections_are_read_in_every_form():
    expected = (0, as_printed(textbook(X @ WQ, X @ WK, X @ WV)), "")
    np.savez("in.npz", **PROJECTED)
    assert run("in.npz") == expected
    assert run(stdin=json.dumps({name: x.tolist() for name, x in PROJECTED.items()})) == expected
    assert run(stdin=labelled(PROJECTED)) == expected
    assert run(stdin="Week 3\n3 4\n" + labelled(PROJECTED, as_printed, "\n")) == expected
    assert run(stdin="X = Wq = Wk = Wv = [[1, 0], [0, 1]]").out == IDENTITY_OUTPUT
    assert run(stdin="x = [[1, 0], [0, 1]]; wq = wk = wv = [[1, 0], [0, 1]]").out == IDENTITY_OUTPUT


def test_the_explanation_starts_with_the_projections():
    out = run("--explain", stdin=labelled(PROJECTED)).out
    assert out.index("K = X Wk") < out.index(f"{(X @ WK)[2, 1]:.4f}") < out.index("V = X Wv")


def test_x_above_q_k_and_v_is_still_a_title():
    text = "X = [[5, 5]]\nWq = [[7]]\nQ = K = V = [[1, 0], [0, 1]]"
    assert run(stdin=text) == (0, IDENTITY_OUTPUT, "")
    assert run(stdin="X: the embeddings\nWq: learned\n" + IDENTITY) == (0, IDENTITY_OUTPUT, "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Wq": WQ.T}, "Wq has shape (2, 4); expected (4, dim)"),
        ({"wv": None}, "the input ends without Wv"),
        ({"X": X * 1e300, "Wq": WQ * 1e300}, "(X Wq)[0, 0] is"),
    ],
)
def test_bad_projections_name_their_cause(changes, message):
    matrices = {name: x for name, x in (PROJECTED | changes).items() if x is not None}
    assert message in refusal(stdin=labelled(matrices))
