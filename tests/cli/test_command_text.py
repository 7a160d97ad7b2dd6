"""Text as people have it gives the clean result, or a message that names the cause."""

import math
import re
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from command_support import IDENTITY, IDENTITY_OUTPUT, posix_only, random_matrices, refusal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from causal_attention._cli.messages import CommandError
from causal_attention._cli.reading import blocks, rows, sources
from causal_attention._cli.reading.answer import parse_answer
from causal_attention._cli.reading.text_input import parse_matrices

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)

MATRICES = [[[1, -0.5], [0.25, 2]], [[3, 4], [5, 6]], [[7, 8], [9, 0.001]]]
CLEAN = "2 2\n1 -0.5\n0.25 2\n3 4\n5 6\n7 8\n9 0.001\n"
LABELLED = "Q:\n1 -0.5\n0.25 2\nK:\n3 4\n5 6\nV:\n7 8\n9 0.001\n"

SPELLINGS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(" ", "\t"),
    "non-breaking spaces": CLEAN.replace(" ", "\xa0"),
    "commas": CLEAN.replace(" ", ","),
    "commas and spaces": CLEAN.replace(" ", ", "),
    "semicolons": CLEAN.replace(" ", ";"),
    "trailing cells": CLEAN.replace(" ", ",").replace("\n", ",,\n,,,\n"),
    "empty first column": ";" + CLEAN.replace(" ", ";").replace("\n", "\n;"),
    "quoted cells": '"' + CLEAN.rstrip().replace(" ", '","').replace("\n", '"\n"') + '"',
    "decimal commas with semicolons": CLEAN.replace(" ", ";").replace(".", ","),
    "decimal commas with tabs": CLEAN.replace(" ", "\t").replace(".", ","),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n"),
    "comments": "# 3 3\n" + CLEAN.replace("\n", " # Q: [1\n"),
    "titles": "Homework 3: Q, K and V\n2024-01-05\n=====\n[draft]\nn d\n" + CLEAN,
    "Markdown fence": f"```text\n{CLEAN}```\n",
    "header and labels": "2 2\n" + LABELLED,
    "labels": LABELLED,
    "bare labels": LABELLED.replace(":", ",").lower(),
    "labels beside rows": LABELLED.replace(":\n", " = "),
    "labels in any order": "2 2\nV:\n7 8\n9 0.001\nQ:\n1 -0.5\n0.25 2\nK:\n3 4\n5 6\n",
    "first label left out": "2 2\n" + LABELLED.removeprefix("Q:\n"),
    "our own output": "2 2\n[1.0000 -0.5000]\n[0.25 2]\n[3 4]\n[5 6]\n[7 8]\n[9 0.0010]\n",
    "number forms": "2.0 +2\n+1 \u2212.5\n25E-2 2.\n3 4\n5 6\n7 8\n9 1e\u22123\n",
    "lists": "q=[[1,-0.5],[0.25,2]]; k=[[3,4],[5,6],]; v = [\n [7, 8],\n [9, 1e-3]\n]",
    "source code": (
        "import numpy as np\n"
        "Q = np.array([[1, -0.5], [0.25, 2]], dtype=np.float32)\n"
        'K = torch.tensor([[3, 4], [5, 6]], device="cpu", requires_grad=True)\n'
        "V = jnp.array([[7, 8], [9, 0.001]])"
    ),
    "tensor prints": (
        "Q: tensor([[ 1.0000, -0.5000],\n        [ 0.2500,  2.0000]], grad_fn=<MmBackward0>)\n"
        "K: tensor([[3., 4.],\n        [5., 6.]], device='cuda:0', dtype=torch.float16,\n"
        "       grad_fn=<ViewBackward0>)\n"
        "V: Array([[7.e+00, 8.e+00],\n       [9.e+00, 1.e-03]], dtype=float32)"
    ),
}


def read(text):
    return [matrix.tolist() for matrix in parse_matrices(sources.decode(text.encode())).values()]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reads_as_the_clean_form(name):
    assert read(SPELLINGS[name]) == MATRICES


def test_one_matrix_may_serve_as_all_three():
    assert run(stdin="Q = K = V = [[1, 0], [0, 1]]") == (0, IDENTITY_OUTPUT, "")


def test_the_header_settles_what_a_comma_means():
    assert read("1 2\n0,5 1\n1,25;2\n-2,5 3,5") == [[[0.5, 1]], [[1.25, 2]], [[-2.5, 3.5]]]
    assert read("1,2\n0,5\n1,250\n-2,5") == [[[0, 5]], [[1, 250]], [[-2, 5]]]


@pytest.mark.parametrize("show", [str, repr, lambda x: x.tolist()])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (3, 30), (2, 3, 2), (1, 2, 2, 20)])
def test_numpy_prints_keep_their_shape_even_when_wrapped(show, shape):
    q, k, v = random_matrices(shape, shape, shape)
    text = f"q = {show(q)}\nk = {show(k)}\nv = {show(v)}"
    assert read(text) == [q.tolist(), k.tolist(), v.tolist()]


def test_without_a_header_the_matrices_may_differ_in_size():
    assert read("Q:\n[1 2]\nK:\n1 2\n3 4\nV:\n5\n6") == [[[1, 2]], [[1, 2], [3, 4]], [[5], [6]]]


REST = "\nK = [[1, 0], [0, 1]]\nV = [[1, 0], [0, 1]]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the input is empty; expected a header 'n d'"),
        ("# nothing\n\n", "line 1: the input is empty"),
        ("hello\n", "line 1: no numbers were found"),
        ("2\n", "line 1: the header is '2'; expected a header 'n d'"),
        ("2 2 2\n", "line 1: the header is '2 2 2'"),
        ("0 2\n", "line 1: the header is '0 2'; expected 'n d', two whole numbers"),
        ("2.5 2\n", "two whole numbers"),
        ("2 x\n1 0\n0 1\n", "(line 1, '2 x', was read as a title)"),
        ("1 1025\n", "expected a d of at most 1,024"),
        ("1000000000 1000000000\n", "expected at most 268,435,456 numbers in Q, K and V"),
        ("2 2\n", "line 1: the input ends after 0 rows of Q; expected 2"),
        ("2 2\n1 0\n0 1\n1\n", "line 4: row 1 of K has 1 number; expected 2, as the header says"),
        ("2 2\n1 0\n0 1 2\n", "line 3: row 2 of Q has 3 numbers; expected 2"),
        (IDENTITY[:-4], "line 6: the input ends after 1 row of V; expected 2"),
        (IDENTITY + "1 1\n", "line 8: V has too many rows; expected 2, as the header says"),
        ("1 1\n1\n2\nthree\n", "line 4: row 1 of V has 'three'; expected a number"),
        ("1 1\nNaN\n", "line 2: row 1 of Q has 'NaN'; expected a finite number"),
        ("1 1\n-inf\n", "has '-inf'; expected a finite number"),
        ("1 1\n1e999\n", "has '1e999', which overflows float64"),
        ("1 1\n1_0\n", "has '1_0'; expected a number"),
        ("Q:\n1 0\n#DIV/0! 1\n", "line 3: row 2 of Q has '#DIV/0!'; expected a number"),
        ("1 1\n1/2\n", "has '1/2'; expected a number"),
        ("1 1\n1\u200b\n", r"has '1\u200b'"),
        ("1 1\n\x1b]0;x\n", r"has '\x1b'"),
        ("1 2\n1,,0\n", "line 2: row 1 of Q has an empty cell"),
        ("1 4\n0,5 1,5\n", "has '0,5', where the comma could be a decimal comma or a separator"),
        ("1 2\n1,234;5\n", "has '1,234', where the comma could be a decimal comma, a thousands"),
        ("1 3\n1.234,5;6\n", "has '1.234,5', where the comma could be a decimal comma, a thous"),
        ("1 1\n0,5\n", "has '0,5', where the comma could be a decimal comma or a separator"),
        ("2 1\nQ = [[1,0],[0,1]]", "row 1 of Q has 2 numbers; expected 1, as the header says"),
        ("Q = [[1],[2,3]]", "row 2 of Q has 2 numbers; expected 1, like the rows before it"),
        ("1 2\n0,5,1,5\n", "row 1 of Q has 4 numbers; expected 2"),
        ("Q:\n0,5\n1,5\n", "line 2: row 1 of Q has '0,5', where the comma could be a decimal"),
        ("Q:\n0,5;1,5\n", "where the comma could be a decimal comma"),
        ("Q:\n1 000 2\n", "has '000', which could be part of a number with a thousands mark"),
        ("Q:\n1) 1 0\n", "has '1)'; expected a number"),
        ("Q:\n1 0\n1\n", "line 3: row 2 of Q has 1 number; expected 2, like the rows before it"),
        ("Q:\nK:\n1", "line 2: K starts after 0 rows of Q; expected at least 1"),
        ("Q: 1\nK: 1\n", "line 2: the input ends without V"),
        ("Q: 1\nq: 1\n", "line 2: Q appears twice"),
        ("3 2\n" + LABELLED, "line 5: K starts after 2 rows of Q; expected 3, as the header says"),
        ("1 2\n" + LABELLED, "line 4: Q has too many rows; expected 1, as the header says"),
        ("Q = [[1, 0, 0]]" + REST, "k has dim 2; expected q's dim, 3"),
        ("Q = [1 0; 0 1]" + REST, "line 1: Q is a flat list, which could be one row or several"),
        ("Q:\n[1 0\n 0 1]" + REST, "Q is a flat list"),
        ("Q = [1, 0]" + REST, "Q is a flat list"),
        ("2 2\nQ = [1 0; 0 1]", "(give each row its own line or brackets)"),
        ("Q: 1 0; 0 1" + REST, "line 1: row 1 of Q mixes ';' with other separators"),
        ("Q = [[1, 0], [0, 1]" + REST, "line 1: a '[' is still open"),
        ("Q = [[1, 0], [0, 1]]]" + REST, "closes nothing"),
        ("Q = [[1, 0], 0, 1]" + REST, "has '0' between rows"),
        ("Q = [[1, 0, [0, 1]]" + REST, "has a '[' among its numbers"),
        ("Q = [[]]", "row 1 of Q is empty"),
        ("Q = [[[1], [2]], [[3]]]", "hold 1 list; expected 2 like those before them"),
        ("Q = [[[1]]] [[[2]]]", "Q has rows outside its brackets"),
        ("Q = [[[[[1]]]]]", "is nested too deeply"),
        ("Q = np.array([[1, 0], [0, 1]]).T" + REST, "has '.T'; expected a number"),
        (f"Q = {np.ones((40, 40))!r}", "row 1 of Q has '...', so the print was shortened"),
        ("Q:\n" + "1 " * 1025, "expected at most 1,024 in a row"),
        ("Q = [[" + "1,\n" * 1025, "expected at most 1,024 in a row"),
        (IDENTITY.encode("utf-16"), "line 1: the text is not UTF-8"),
        ("1 1\n# caf\xe9\n".encode("cp1252"), "line 2: the text is not UTF-8 (byte 0xe9)"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_text_names_its_cause(text, message):
    assert message in refusal(stdin=text)


@posix_only
def test_errors_name_the_file(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert "empty.txt: line 1: the input is empty" in refusal(tmp_path / "empty.txt")
    assert r"no\nfile: No such file" in refusal(tmp_path / "no\nfile")
    assert "Is a directory" in refusal(tmp_path)


@pytest.mark.parametrize("text", ["80000 1000\n", "1 1\n" + "10 " * 10**6])
def test_a_promise_or_an_endless_row_allocates_little(text):
    tracemalloc.start()
    refusal(stdin=text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20 + 8 * len(text)


def test_text_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "sparse.txt").open("wb") as file:
        file.truncate(2**28 + 1)
    monkeypatch.setattr(sources, "_read_bytes", None)
    assert "expected at most 268,435,456 bytes" in refusal(tmp_path / "sparse.txt")


def test_a_stream_is_refused_once_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(sources, "MAX_TEXT_BYTES", 10)
    assert "the text is too long" in refusal(stdin=IDENTITY)


@st.composite
def dressed_matrices(draw):
    shape = (3, draw(st.integers(1, 4)), draw(st.integers(1, 4)))
    elements = st.one_of(st.integers(-999, 999), st.floats(allow_nan=False, allow_infinity=False))
    matrices = draw(arrays(np.float64, shape, elements=elements)).tolist()
    separator = draw(st.sampled_from([" ", "\t", "\xa0", ",", ", ", ";", " ; "]))
    ending = draw(st.sampled_from(["\n", "\r\n", "\n\n", " # note\n", ",,\n", ";\n"]))
    left, right = draw(st.sampled_from([("", ""), ("[", "]"), ("[ ", " ]")]))
    label = draw(st.sampled_from(["", "{}:", "{} =", "{}"]))
    minus = draw(st.sampled_from(["-", "\u2212"]))

    lines = [draw(st.sampled_from(["", "Exercise 1"])), f"{shape[1]}{separator}{shape[2]}"]
    for name, matrix in zip("QkV", matrices, strict=True):
        lines.append(label.format(name))
        for row in matrix:
            cells = (repr(x).removesuffix(".0").replace("-", minus) for x in row)
            lines.append(left + separator.join(cells) + right)
    return matrices, ending.join(lines)


@SEEDED
@given(dressed_matrices())
def test_spellings_combine(case):
    matrices, text = case
    assert read(text) == matrices


@SEEDED
@given(dressed_matrices(), st.data())
def test_a_lost_row_is_always_noticed(case, data):
    lines = case[1].split("\n")
    with_numbers = [index for index, line in enumerate(lines) if any(map(str.isdigit, line))]
    del lines[data.draw(st.sampled_from(with_numbers[-3 * len(case[0][0]) :]))]
    with pytest.raises(CommandError, match=r"^line \d+: "):
        read("\n".join(lines))


PIECES = [*"012.,;-e[]()#\n\n  ", "Q:", "K=", "v", "1 1\n", "tensor(", "dtype=x", "nan", "[[1]]"]


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_a_result_or_a_clear_error(text):
    try:
        assert all(
            np.abs(matrix).max() <= sys.float_info.max for matrix in parse_matrices(text).values()
        )
    except CommandError as error:
        assert "expected" in str(error)
    try:
        assert parse_answer(text, 2).numbers.size
    except CommandError as error:
        assert "expected" in str(error)


ROWS = st.lists(
    st.sampled_from(
        ["1.5 -2e3", "7\t.25", " 3  4 ", "", "5,6", "1;2"] * 8 + ["8", "1e999 1", "- 1"]
    ),
    min_size=20,
    max_size=45,
)


@SEEDED
@given(ROWS, st.sampled_from(["\n", "\r\n", "\r"]), st.integers(-1, 1), st.booleans(), st.data())
def test_blocks_read_and_refuse_exactly_as_single_rows_do(
    lines, ending, surplus, is_labelled, data
):
    if data.draw(st.booleans()):
        separator = data.draw(st.sampled_from(" ,;"))
        lines = [separator.join(re.split(r"[\s,;]+", line.strip())) for line in lines]
    header = [f"{sum(map(bool, lines)) + surplus} 2"] * data.draw(st.booleans() | st.just(1))
    labels = [[f"{name}:"] * is_labelled for name in "QKV"]
    text = ending.join([*header, *(line for label in labels for line in label + lines), ""])

    def outcome():
        try:
            return read(text)
        except CommandError as error:
            return str(error)

    with mock.patch.object(blocks, "_MOST_CHARACTERS", data.draw(st.sampled_from([100, 2**16]))):
        in_blocks = outcome()
    with mock.patch.object(blocks, "_LEAST_CHARACTERS", math.inf):
        assert in_blocks == outcome()


@pytest.mark.parametrize("separator", [" ", "\t", ",", ", ", ";"])
@pytest.mark.parametrize("label", ["", "{}:\r\n"])
def test_plain_rows_do_not_go_through_the_grammar_one_by_one(separator, label):
    matrix = np.arange(20_000).reshape(-1, 2).tolist()
    body = "".join(f"{a}{separator}{b}\r\n" for a, b in matrix)
    text = "10000 2\r\n" + "".join(label.format(name) + body for name in "QKV")
    with mock.patch.object(rows, "split_cells", wraps=rows.split_cells) as split:
        assert read(text) == [matrix] * 3
    assert split.call_count < 50


@pytest.mark.parametrize("form", [".0f", ".4f", "g", ".3e", ""])
def test_an_answer_has_the_same_precision_in_blocks_as_in_single_rows(form):
    (matrix,) = random_matrices((200, 2))
    lines = [f"{a / 7:{form}},{b * 300:{form}}" for a, b in matrix.tolist()]
    plain = parse_answer("\n".join(lines), 2)
    bracketed = parse_answer("\n".join(f"[{line}]" for line in lines), 2)
    assert plain[1:] == bracketed[1:] and np.array_equal(plain.numbers, bracketed.numbers)


JSON = '{"q": [[1, 0], [0, 1]], "k": [[1, 0], [0, 1]], "v": [[1, 0], [0, 1]]}'


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("scale = 1", "--scale"),
        ("Scale: 0.5", "--scale"),
        ("scale,1,", "--scale"),
        ('"scale";"0,5"', "--scale"),
        ("causal-attention --scale 1 --explain", "--scale"),
        ("n = 2, sm_scale = d ** -1", "--scale"),
        ("Window size: 1", "--window"),
        ("--mask-value -inf", "--mask-value"),
        ("mask = [[1, 1], [1, 1]]", "--help"),
        ("isCausal: false", "--help"),
        ("num_heads 2", "--help"),
        ("W_o = [[2, 0], [0, 2]]", "--help"),
    ],
)
def test_a_line_that_sets_an_option_is_refused(line, remedy):
    for text in (f"{line}\n{IDENTITY}", f"{IDENTITY}{line}\n", f"{line}\n{JSON}"):
        message = refusal(stdin=text)
        assert "is a setting" in message and remedy in message


@pytest.mark.parametrize(
    "member", ['"scale": 1', '"window": 1', '"is_causal": false', '"options": {"temperature": 2}']
)
def test_a_json_member_that_sets_an_option_is_refused(member):
    assert "is a setting" in refusal(stdin=f"{JSON[:-1]}, {member}}}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n_head = 2\n" + IDENTITY, "'n_head' is a setting"),
        ("masked = False\n" + IDENTITY, "'masked' is a setting"),
        ("scaled: no\n" + IDENTITY, "'scaled' is a setting"),
        ("M = [[0, 0], [0, 0]]\n" + IDENTITY, "'M' is a setting"),
        ("d_k = 64\n" + IDENTITY, "line 1: the keys are said to have 64 columns, but K has 2"),
        ("Q = K = V = [[1 0; 0 1]]", "mixes ';' with other separators"),
        ("Q = K = V = [[0,5, 1,5], [2,5, 3,5]]", "could be a decimal comma"),
    ],
)
def test_what_could_mean_another_result_is_refused(text, words):
    assert words in refusal(stdin=text)


def test_what_only_speaks_of_an_option_is_a_title():
    titles = "Scaled attention, part 2\nCausal mask: 2 tokens\nn = 2\ncausal = True\n# scale = 1\n"
    titles += "m = 2, d_k = 2, masked = True\n"
    assert run(stdin=titles + IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert run(stdin=JSON[:-1] + ', "causal": true}').out == IDENTITY_OUTPUT
