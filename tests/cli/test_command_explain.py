"""`--explain`."""

import re
import tracemalloc

import numpy as np
from command_support import IDENTITY, as_text, numbers, random_matrices, refusal, run

DIM = "\x1b[2m"


def tables(explanation):
    """The lines of each step, less its heading."""
    return [block.splitlines()[1:] for block in explanation.split("\n\n")[1:]]


def cells(table):
    return [line.split()[1:] for line in table[1:]]


def test_the_four_steps_of_the_identity():
    status, out, err = run("--explain", stdin=IDENTITY)
    assert (status, err) == (0, "")
    assert list(map(cells, tables(out))) == [
        [["0.7071", "0.0000"], ["0.0000", "0.7071"]],
        [["0.7071", "-1e9"], ["0.0000", "0.7071"]],
        [["1.0000", "0.0000"], ["0.3302", "0.6698"]],
        [["1.0000", "0.0000"], ["0.3302", "0.6698"]],
    ]


def test_the_classic_size_is_whole_aligned_and_equal_to_a_plain_run():
    text = as_text(*(x * 30 for x in random_matrices(*[(10, 10)] * 3)))
    out = run("--explain", stdin=text).out
    assert out.isascii() and "\x1b" not in out and "..." not in out
    for table in tables(out):
        ends = {tuple(cell.end() for cell in re.finditer(r"\S+", line))[-10:] for line in table}
        assert len(ends) == 1
    assert np.array_equal(np.array(cells(tables(out)[3]), float), numbers(run(stdin=text).out))


def test_options_show_in_the_steps():
    options = ["--scale", 2, "--window", 1, "--mask-value=-inf", "--decimals", 1]
    out = run("--explain", *options, stdin=IDENTITY).out
    assert "Q K^T * 2" in out and "window of 1" in out
    assert cells(tables(out)[1]) == [["2.0", "-inf"], ["-inf", "2.0"]]


def test_only_hidden_cells_are_dimmed_on_a_terminal():
    out = run("--explain", stdin=IDENTITY, terminal=True).out
    assert re.findall(re.escape(DIM) + r" *([^\x1b]+)", out) == ["-1e9", "0.0000"]


def test_no_color_leaves_no_escapes():
    out = run("--explain", stdin=IDENTITY, terminal=True, env={"NO_COLOR": "1"}).out
    assert out == run("--explain", stdin=IDENTITY).out


def test_a_narrow_terminal_drops_columns_and_never_digits():
    text = as_text(*random_matrices(*[(10, 10)] * 3))
    out = run("--explain", stdin=text, terminal=True, env={"NO_COLOR": "1", "COLUMNS": "50"}).out
    for table in tables(out):
        assert max(map(len, table)) <= 50
        assert all(re.fullmatch(r"-?\d\.\d{4}|-1e9|\.\.\.", x) for row in cells(table) for x in row)


def test_a_large_input_is_elided_in_linear_memory():
    n = 3000
    text = as_text(*random_matrices(*[(n, 1)] * 3))
    run("--explain", stdin=IDENTITY)  # so that importing rich is not counted
    tracemalloc.start()
    scores, _, _, output = tables(run("--explain", stdin=text).out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scores[0].split() == ["1", "2", "3", "4", "...", "2997", "2998", "2999", "3000"]
    assert float(cells(output)[-1][0]) == numbers(run(stdin=text).out)[-1, 0]
    assert peak < n * n / 2


def test_of_several_heads_the_first_is_shown():
    out = run("--explain", stdin="q = [[[1]], [[2]]]\nk = [[[3]]]\nv = [[[4]]]").out
    assert "Of the 2 heads, this is head 0." in out and cells(tables(out)[0]) == [["3.0000"]]


def test_tokens_stay_plain_text():
    out = run("--explain", "--tokens", "[red]:smile: \x1b[2Jx", stdin=IDENTITY).out
    assert tables(out)[0][0].split() == ["[red]:smile:", r"\x1b[2Jx"]


def test_fewer_queries_take_the_last_tokens():
    out = run("--explain", "--tokens", "a b", stdin="q: 1\nk: 1\n2\nv: 1\n2").out
    assert tables(out)[0][1].split()[0] == "b"


def test_the_number_of_tokens_must_fit():
    message = refusal("--explain", "--tokens", "a,b", stdin=IDENTITY)
    assert message == "--tokens has 1 word; expected 2, one per key, separated by spaces"
