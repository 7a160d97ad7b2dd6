"""`--test` on files as learners have them: notebooks, packages, lessons and chatty programs."""

import json
import time

import numpy as np
import pytest
from command_support import ROOT, refusal, run

from causal_attention._cli.reading.printout import find_result
from causal_attention._cli.running import program, source

FUNCTION, _, MAIN = (ROOT / "examples/solution.py").read_text().partition("if __name__")
PASSED = "Passed 20 of 20 cases.\n"
PROJECT = "def project(x, w_q, w_k, w_v): return x @ w_q, x @ w_k, x @ w_v\n"


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, *texts):
        cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in texts]
        cells.append({"cell_type": "markdown", "source": "def other(q, k, v): attention"})
        (tmp_path / name).parent.mkdir(exist_ok=True)
        is_notebook = name.endswith(".ipynb")
        (tmp_path / name).write_text(json.dumps({"cells": cells}) if is_notebook else texts[0])
        return name

    return save


@pytest.mark.parametrize("name", ["", ":causal_attention"])
def test_of_a_notebook_only_what_the_solution_needs_is_run(save, tmp_path, name):
    save(
        "lesson.ipynb",
        "!pip install x\n%matplotlib inline\nimport no_such_library\nHIDDEN = -1e8",
        "def causal_attention(q, k, v): return 'a first try'",
        "open('trained', 'w')\nscores = train()\nHIDDEN *= 10",
        "%%bash\nls -l | wc -",
        FUNCTION.replace("-1e9", "HIDDEN"),
    )
    assert run("--test", "lesson.ipynb" + name).out.startswith(PASSED)
    assert not (tmp_path / "trained").exists()


@pytest.mark.parametrize(
    "cell",
    [
        "HIDDEN = [-1e9 * x for x in [1]]",
        "HIDDEN = list(map(lambda x: -1e9 * x, [1]))",
        "HIDDEN = [0]\nfor x in [0]: HIDDEN[x] = -1e9",
        "HIDDEN = [0]\nHIDDEN[0] -= 1e9",
        "HIDDEN = []\nHIDDEN.append(-1e9)",
        "HIDDEN = []\nwith memoryview(b'') as x: HIDDEN.append(len(x) - 1e9)",
    ],
)
def test_a_notebook_runs_what_changes_a_name_and_not_what_shares_a_local_one(save, tmp_path, cell):
    cells = "x = open('trained', 'w')", cell, "%%writefile other.py\nHIDDEN = [0]"
    save("a.ipynb", *cells, FUNCTION.replace("-1e9", "HIDDEN[0]"))
    assert run("--test", "a.ipynb").out.startswith(PASSED)
    assert not (tmp_path / "trained").exists()


def test_a_crash_in_a_notebook_shows_its_cell(save):
    out = run("--test", save("a.ipynb", "x = 1", FUNCTION.replace("sum(powers)", "typo"))).out
    assert "a.ipynb, cell 2" in out and "total = typo" in out


def test_a_lesson_may_fail_in_what_the_solution_does_not_need(save):
    save("lesson.py", f"text = open('input.txt').read()\n{FUNCTION}\nwhile True: pass")
    assert run("--test", "lesson.py").out.startswith(PASSED)


def test_a_library_that_only_annotations_name_may_be_missing(save):
    save("mine.py", "from absent import Rows\n" + FUNCTION.replace(": Matrix", ": Rows[float]"))
    assert run("--test", "mine.py").out.startswith(PASSED)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("from gpt.tools import sqrt", ":causal_attention"),
        ("from .tools import sqrt", ":causal_attention"),
        ("from gpt.tools import sqrt", ""),
    ],
)
def test_a_file_may_import_its_own_package(save, monkeypatch, line, name):
    monkeypatch.setattr(program, "_CAN_FORK", False)
    save("gpt/tools.py", "from math import sqrt")
    save("gpt/mine.py", f"{line}\n{FUNCTION.replace('math.sqrt', 'sqrt')}if __name__{MAIN}")
    assert run("--test", "gpt/mine.py" + name).out.startswith(PASSED)


def test_a_module_is_built_as_it_is_named(save):
    pytest.importorskip("torch")
    save(
        "gpt.py",
        "from __future__ import annotations\nimport dataclasses, torch\n"
        "@dataclasses.dataclass\nclass Config:\n  size: Unknown\n"
        "class Head(torch.nn.Module):\n"
        "  def __init__(self, config):\n"
        "    super().__init__(); self.qkv = torch.nn.Linear(8, 3 * config.size)\n"
        "  def forward(self, x):\n"
        "    parts = self.qkv(x).chunk(3, -1)\n"
        "    return torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)",
    )
    status, out, _ = run("--test", "gpt.py:Head(Config(size=16))")
    assert status == 0 and "1 head of dim 16" in out


def test_with_none_named_the_only_plausible_one_is_used_or_all_are_listed(save):
    helpers = PROJECT + "def softmax(x): pass\ndef dot(a, b, n): pass\nclass GPT: pass\n"
    assert source.plausible(save("one.py", helpers + FUNCTION)) == ["causal_attention"]
    message = refusal("--test", save("two.py", FUNCTION + "class Head:\n def forward(s, x): pass"))
    assert "'causal_attention', 'Head'; name one: --test two.py:causal_attention" in message
    assert "has no function of Q, K and V; found 'f'" in refusal(
        "--test", save("a.ipynb", "def f(): 1")
    )


def test_where_no_form_fits_the_status_is_2_and_there_is_no_score(save):
    status, out, err = run("--test", save("mine.py", "def attention(q, k, v, mask, rope): pass"))
    assert status == 2 and "Passed" not in out and "def adapter(q, k, v)" in out
    assert err.count("\n") == 1


def test_what_cannot_be_loaded_is_named(save, tmp_path):
    status, out, _ = run("--test", save("mine.py", "def f(q, k, v):\n  a = 1\n   return v") + ":f")
    assert status == 1 and "IndentationError" in out and "line 3" in out and "__main__" not in out
    assert "is not Python" in refusal("--test", "mine.py:Head(16")
    (tmp_path / "a.ipynb").write_text("[]")
    assert "is not a notebook" in refusal("--test", "a.ipynb:f")


@pytest.mark.parametrize("name", ["mine.py", "mine.py:f"])
def test_code_given_as_input_is_pointed_to_test(save, name):
    save("mine.py", FUNCTION)
    assert "--test" in refusal(name)


def test_threads_that_a_function_leaves_running_do_not_hold_up_the_verdict(save):
    start = "    n, d = "
    thread = "    threading.Thread(target=time.sleep, args=[999]).start()\n"
    save("mine.py", "import threading, time\n" + FUNCTION.replace(start, thread + start))
    began = time.monotonic()
    assert run("--test", "mine.py", "--time-limit", 1).out.startswith(PASSED)
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    "sizes", ['map(int, input("Enter n and d: ").split())', 'int(input("n? ")), int(input("d? "))']
)
def test_a_program_may_prompt_and_print_for_debugging(save, sizes):
    main = f"""
n, d = {sizes}
q, k, v = ([list(map(float, input(f"Row {{i + 1}} of {{x}}: ").split())) for i in range(n)] for x in "QKV")
for i, row in enumerate(causal_attention(q, k, v)):
    print(*(f"{{x:.4f}}" for x in row))
    print("debug: v =", v[i])
"""  # noqa: E501
    assert run("--test", save("mine.py", FUNCTION + main)).out.startswith(PASSED)
    wrong = run("--test", save("mine.py", FUNCTION.replace("j > i", "False") + main))
    assert wrong.status == 1 and "The fault is in step 2 (the mask)." in wrong.out


@pytest.mark.parametrize(
    "text",
    [
        "Enter n and d: Enter Q: [1.0 2.0]\n[3.0 4.0]",
        "Enter row 1 of V: Enter row 2 of V: 1 2\n3 4\nDone in 0.5 s",
        "n = 2\nscores: [[9. 9.]\n [9. 9.]]\n[1 2]\n[3 4]",
        "[[9. 9.]\n [9. 9.]]\n[[1. 2.]\n [3. 4.]]",
        "2 2\n1 2\n3 4",
        "Output:\n1 2\n3 4\nWeights:\n9 9\n9 9",
        "[DEBUG] [9, 9]\n[1, 2]\n[DEBUG] [9, 9]\n[3, 4]",
        "Scaled:\n9 9\n9 9\nWeighted values:\n1 2\n3 4",
        "Result of QK^T:\n9 9\n9 9\nAttention:\n1 2\n3 4",
        "Context:\n1 2\n3 4\nCheck:\n9 9\n9 9",
        "Output shape: (2, 2)\n1 2\n3 4",
        "Output:\ntorch.Size([2, 2])\n1 2\n3 4",
        "Row 1: [1, 2]\nRow 2: [3, 4]",
        "d: result = tensor([[1., 2.],\n  [3., 4.]], dtype=torch.float64)",
        "x: [[np.float64(1.0), np.float64(2.0)], [np.float64(3e0), np.float64(4.0)]]",
    ],
)
def test_the_result_is_found_among_other_prints(text):
    assert np.array_equal(find_result(text, (2, 2)), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "text", ["check:\n1 2\n3 4\nOutput:\n1 2 0\n3 4 0", "Output:\n0 0\n1 2\n3 4"]
)
def test_a_result_of_the_wrong_shape_is_not_replaced_by_other_rows(text):
    assert find_result(text, (2, 2)) is None
