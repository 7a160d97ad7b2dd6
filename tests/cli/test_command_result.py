"""What a plain run prints."""

import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from command_support import (
    IDENTITY,
    IDENTITY_OUTPUT,
    ROOT,
    as_printed,
    as_text,
    numbers,
    random_matrices,
    refusal,
    run,
    textbook,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import causal_attention
from causal_attention._cli import solve
from causal_attention._library import INSTRUCTION_SET

FAR_BELOW = "2 1\n-1e5\n1\n1e5\n1\n3\n7\n"  # row 1 scores -1e10 against the only key it sees
LITERAL = "--mask-value=-1e9"


def test_identity_from_standard_input_and_from_a_file():
    assert run(stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert run("-", stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert run(ROOT / "examples/identity.txt") == (0, IDENTITY_OUTPUT, "")


def test_scale_1_gives_the_worked_example_in_circulation():
    assert run("--scale", 1, stdin=IDENTITY).out == "[1.0000 0.0000]\n[0.2689 0.7311]\n"


@pytest.mark.parametrize("n", range(1, 11))
def test_every_classic_size_prints_the_textbook_result(n):
    for d in range(1, 11):
        q, k, v = random_matrices(*[(n, d)] * 3, seed=d)
        assert run(stdin=as_text(q, k, v)) == (0, as_printed(textbook(q, k, v)), "")


def test_a_large_input_is_computed_in_float64():
    q, k, v = random_matrices(*[(300, 70)] * 3)
    printed = run("--decimals", 15, stdin=as_text(q, k, v)).out
    np.testing.assert_allclose(numbers(printed), textbook(q, k, v), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("value", "decimals", "printed"),
    [("-0.00004", 4, "0.0000"), ("-0.0", 4, "0.0000"), ("-0.4", 0, "0"), ("-6e-5", 4, "-0.0001")],
)
def test_zero_is_never_negative(value, decimals, printed):
    assert run("--decimals", decimals, stdin=f"1 1\n1\n1\n{value}").out == f"[{printed}]\n"


def test_a_window_of_one_returns_the_values():
    q, k, v = random_matrices(*[(5, 3)] * 3)
    assert run("--window", 1, stdin=as_text(q, k, v)) == (0, as_printed(v), "")


def test_a_window_past_the_input_changes_nothing():
    assert run("--window", 10**30, stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")


def test_the_future_stays_hidden_from_scores_below_the_classic_mask_value():
    status, out, err = run(stdin=FAR_BELOW)
    assert (status, out) == (0, "[3.0000]\n[3.0000]\n")
    assert err.count("\n") == 1 and "note: -1e9 would not have hidden the future from row 1," in err
    shown = run("--explain", stdin=FAR_BELOW).out
    assert "-inf hides" in shown and "7.0000" not in shown


def test_the_default_is_exact_in_every_head_with_a_window_or_more_queries_than_keys():
    q, k, v = random_matrices((2, 5, 3), (1, 5, 3), (1, 5, 2))
    q[1], k = -1e5 * abs(q[1]), 1e6 * abs(k)
    text = f"q = {q.tolist()}\nk = {k.tolist()}\nv = {v.tolist()}"
    _, out, err = run("--window", 2, stdin=text)
    np.testing.assert_allclose(numbers(out), textbook(q, k, v, -np.inf, 2).reshape(-1, 2), 0, 1e-4)
    assert "row 1 of head 1" in err
    assert run(stdin="q = [[1], [1]]\nk = v = [[7]]").out == "[0.0000]\n[7.0000]\n"


def test_a_named_mask_value_is_literal_and_warns():
    status, out, err = run(LITERAL, stdin=FAR_BELOW)
    assert (status, out) == (0, "[7.0000]\n[3.0000]\n")
    assert err.count("\n") == 1 and "warning: the future leaked into row 1," in err


@pytest.mark.parametrize(
    ("options", "accepted"), [([], [3, 7]), ([LITERAL], [7]), (["--mask-value=-inf"], [3])]
)
def test_check_takes_the_exact_and_the_literal_answer_unless_one_is_named(
    tmp_path, options, accepted
):
    (path := tmp_path / "input").write_text(FAR_BELOW)
    for first in (3, 5, 7):
        result = run(path, *options, "--check", "-", stdin=f"{first}.0000\n3.0000")
        assert result.status == (first not in accepted)


def test_a_score_equal_to_the_mask_value_shares_the_weight():
    text = "3 1\n-1e9\n0\n0\n1\n1\n1\n3\n6\n12"
    assert run(LITERAL, stdin=text).out == "[7.0000]\n[4.5000]\n[7.0000]\n"
    assert run(stdin=text).out == "[3.0000]\n[4.5000]\n[7.0000]\n"


@pytest.mark.parametrize("option", [["--mask-value=-inf"], ["--mask-value", "-inf"]])
def test_an_infinite_mask_value_is_exact(option):
    assert run(*option, stdin=FAR_BELOW) == (0, "[3.0000]\n[3.0000]\n", "")


def test_the_last_row_hides_nothing_so_cannot_leak():
    assert run(stdin="2 1\n0\n-1e6\n1e6\n2e6\n3\n7") == (0, "[3.0000]\n[3.0000]\n", "")


def test_a_leak_lost_in_rounding_gives_no_warning():
    assert run("--mask-value", -100, stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")


def test_a_large_visible_value_does_not_drown_the_leaked_ones():
    assert run(LITERAL, stdin="2 1\n-1e5\n-1\n1e5\n1\n1e30\n7").out == "[7.0000]\n[7.0000]\n"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    queries=st.integers(1, 9),
    keys=st.integers(1, 9),
    window=st.integers(1, 10),
    mask_value=st.sampled_from([-1e9, -30, -2, 0, 3, 1e300]),
    scale=st.sampled_from([-1.5, 0, 0.5]),
)
def test_any_mask_value_is_taken_literally(queries, keys, window, mask_value, scale):
    q, k, v = random_matrices((2, 4, queries, 3), (2, 2, keys, 3), (2, 2, keys, 2))
    text = f"q = {q.tolist()}\nk = {k.tolist()}\nv = {v.tolist()}"
    options = ["--window", window, "--mask-value", mask_value, "--scale", scale, "--decimals", 15]
    expected = textbook(q, k, v, mask_value, window, scale).reshape(-1, 2)
    np.testing.assert_allclose(numbers(run(*options, stdin=text).out), expected, 0, 1e-13)


def test_scores_below_the_mask_value_take_linear_memory():
    n = 3000
    text = as_text(np.full((n, 1), -1e5), np.full((n, 1), 1e5), np.arange(n)[:, None])
    tracemalloc.start()
    result = run(LITERAL, stdin=text)
    assert run(stdin=text).out.startswith("[0.0000]\n[0.5000]\n")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.out.startswith("[1500.0000]\n[1500.5000]\n")  # the mean of the later values
    assert "row 1 and 2,998 more" in result.err
    assert peak < n * n / 4


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1 1\n1e200\n1e200\n1", []),
        ("1 1\n-1e200\n1e200\n1", []),
        ("1 2\n1e200 1e200\n-1e200 2e200\n1 1", []),
        ("1 1\n1e10\n1\n1", ["--scale", 1e300]),
    ],
)
def test_overflow_is_an_error_and_not_nan(text, options):
    assert "overflow float64" in refusal(*options, stdin=text)


def test_huge_scores_that_fit_are_computed():
    text = "2 1\n1e150\n1e150\n1e150\n2e150\n3\n7"
    assert run(stdin=text) == (0, "[3.0000]\n[7.0000]\n", "")


def test_a_long_run_shows_progress_on_a_terminal_only_and_keeps_its_bits(monkeypatch):
    monkeypatch.setattr(solve, "_LONG_RUN", 1000)
    text = as_text(*random_matrices(*[(600, 2)] * 3))
    options = ["--decimals", 17, "--window", 400]
    piped, watched = run(*options, stdin=text), run(*options, stdin=text, terminal=True)
    assert piped.err == "" and "Attending" in watched.err
    assert watched.out == piped.out


def test_a_short_run_shows_no_progress():
    assert run(stdin=IDENTITY, terminal=True) == (0, IDENTITY_OUTPUT, "")


def test_version_names_the_instruction_set_and_threads():
    status, out, _ = run("--version")
    found = re.fullmatch(r"causal-attention (\S+) \((\S+), (\d+) threads?\)\n", out)
    threads = str(causal_attention.get_num_threads())
    assert status == 0
    assert found.groups() == (causal_attention.__version__, INSTRUCTION_SET, threads)


def test_the_example_in_help_is_true():
    status, out, _ = run("--help")
    typed, printed = re.search(r"printf '(.*)' \| .*\n((?:  \[.*\n)+)", out).groups()
    assert status == 0
    assert run(stdin=typed.replace(r"\n", "\n")).out == printed.replace("  [", "[")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scale", "nan"], "--scale: got 'nan'; expected a finite number"),
        (["--mask-value", "inf"], "--mask-value: got 'inf'; expected a finite number or -inf"),
        (["--mask-value", "low"], "--mask-value: got 'low'"),
        (["--window", "0"], "--window: got '0'; expected a whole number of at least 1"),
        (["--window", "1.5"], "--window: got '1.5'"),
        (["--decimals", "-1"], "--decimals: got '-1'; expected a whole number from 0 to 17"),
        (["--decimals", "18"], "--decimals: got '18'"),
        (["--plot", "a.jpg"], "ends in .png or .svg"),
        (["--tokens", "a b"], "--tokens labels --plot or --explain"),
        (["--check", "-"], "expected a FILE as well"),
        (["--scale"], "--scale: expected one argument"),
        (["--exp"], "unrecognized arguments: --exp"),
    ],
)
def test_a_bad_option_is_named(options, message):
    assert message in refusal(*options, stdin=IDENTITY)


@pytest.mark.parametrize(
    "text",
    [
        IDENTITY,
        FAR_BELOW,
        "1 2\n1 1\n1 1\n-0.00001 -0.0\n\n",
        *(as_text(*random_matrices(*[shape] * 3)) for shape in [(1, 10), (10, 1), (10, 10)]),
    ],
    ids=["identity", "leak", "negative zero", "1x10", "10x1", "10x10"],
)
def test_the_plain_solution_prints_what_the_command_prints(text):
    without_packages = [sys.executable, "-S", ROOT / "examples/solution.py"]
    printed = subprocess.check_output(without_packages, input=text, text=True)
    assert printed == run(LITERAL, stdin=text).out


def info_rows(**env):
    status, out, err = run("--info", env=env)
    assert (status, err) == (0, "")
    return dict(re.split(r" {2,}", line, maxsplit=1) for line in out.splitlines())


def test_info_gives_what_a_bug_report_needs():
    rows = info_rows(OMP_PLACES="\x1b[2J")
    assert rows["causal-attention"] == causal_attention.__version__
    assert rows["instruction set"].startswith(INSTRUCTION_SET)
    assert rows["numpy"] == np.__version__
    assert rows["threads"].startswith(f"{causal_attention.get_num_threads()} of")
    assert ("beside PyTorch" in rows["OpenMP"]) == (rows["torch"] != "not installed")
    assert "OMP_PLACES=" in rows["settings"] and rows["settings"].isprintable()
    assert "expected no --explain" in refusal("--info", "--explain")


def test_info_reports_what_does_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "causal_attention._library", None)
    assert info_rows()["instruction set"].startswith("the kernel does not load: ")
