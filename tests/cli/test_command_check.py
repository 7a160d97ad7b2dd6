"""`--check`. Each wrong answer here is computed as a learner's program would compute it."""

import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from command_support import (
    IDENTITY,
    IDENTITY_OUTPUT,
    as_printed,
    as_text,
    random_matrices,
    refusal,
    run,
    softmax,
    textbook,
)

from causal_attention.learn.checking import answer as check_module

N, D = 5, 3
Q, K, V = random_matrices(*[(N, D)] * 3)
TEXT = as_text(Q, K, V)
RIGHT = textbook(Q, K, V)
SCORES = Q @ K.T / np.sqrt(D)
PAST, EYE = np.tri(N, dtype=bool), np.eye(N, dtype=bool)
MASKED = np.where(PAST, SCORES, -1e9)


def hiding(hidden, value=-1e9):
    with np.errstate(invalid="ignore"):
        return softmax(np.where(hidden, value, SCORES)) @ V


MISTAKES = [
    ("scale is missing", textbook(Q, K, V, scale=1)),
    ("scale was applied twice", textbook(Q, K, V, scale=1 / D)),
    ("scale uses n instead of d", textbook(Q, K, V, scale=N**-0.5)),
    ("mask is missing", softmax(SCORES) @ V),
    ("mask is transposed", hiding(~PAST.T)),
    ("mask is inverted", hiding(PAST)),
    ("hides the diagonal", hiding(~PAST | EYE)),
    ("hides the diagonal", hiding(~PAST | EYE, -np.inf)),
    ("hides the diagonal", np.nan_to_num(hiding(~PAST | EYE, -np.inf))),
    ("multiplied in", softmax(SCORES * PAST) @ V),
    ("after the softmax", softmax(SCORES) * PAST @ V),
    ("after the softmax", np.where(PAST, softmax(SCORES), -1e9) @ V),
    ("down each column", softmax(MASKED.T).T @ V),
    ("softmax is missing", MASKED @ V),
    ("softmax is missing", SCORES * PAST @ V),
    ("Q and K are swapped", textbook(K, Q, V)),
    ("These are the weights", softmax(MASKED)),
    ("scale was multiplied in", textbook(Q, K, V, scale=D**0.5)),
    ("applied late", textbook(Q, K, V, scale=1) / D**0.5),
    ("off by one", hiding(~np.tri(N, k=1, dtype=bool))),
    ("0 * -inf", RIGHT * np.nan),
    ("-1e-9", hiding(~PAST, -1e-9)),
    ("sums lack keepdims", np.exp(MASKED) / np.exp(MASKED).sum(axis=1) @ V),
    ("weights are transposed", softmax(MASKED).T @ V),
    ("last digit", np.trunc(RIGHT * 1e4) / 1e4),
]


@pytest.fixture
def check(tmp_path):
    def check(text, answer, *options):
        (tmp_path / "input.txt").write_text(text)
        return run(tmp_path / "input.txt", "--check", "-", *options, stdin=answer)

    return check


def named(result):
    return [line for line in result.out.splitlines() if line.startswith("- ")]


@pytest.mark.parametrize(("name", "output"), MISTAKES, ids=[name for name, _ in MISTAKES])
def test_each_mistake_is_named_and_no_other(check, name, output):
    result = check(TEXT, as_printed(output))
    assert (result.status, result.err) == (1, "")
    (found,) = named(result)
    assert name in found


def test_the_worked_example_in_circulation_lacks_the_scale(check):
    assert check(IDENTITY, "[1.0000 0.0000]\n[0.2689 0.7311]\n") == (
        1,
        "Wrong: row 2, column 1 is 0.2689; expected 0.3302 (2 of 4 numbers differ).\n"
        "Likely mistake:\n"
        "- The scale is missing: the scores were not divided by sqrt(d).\n",
        "",
    )


def test_all_mistakes_that_fit_are_named(check):
    q, k, v = random_matrices(*[(4, 2)] * 3)  # sqrt(n) is d
    twice, by_n = named(check(as_text(q, k, v), as_printed(textbook(q, k, v, scale=0.5))))
    assert "twice" in twice and "n instead of d" in by_n


@pytest.mark.parametrize("cell", ["0.9999", "nan", "inf", "0e9"])
def test_an_unexplained_answer_is_said_to_be_so(check, cell):
    result = check(IDENTITY, f"1.0000 0.0000\n0.3302 {cell}")
    assert result.status == 1
    assert "row 2, column 2" in result.out and "None of the usual mistakes" in result.out


@pytest.mark.parametrize("form", [".2f", ".4f", ".10f", ".17f", "g", ".3e", ""])
def test_a_right_answer_passes_at_its_own_precision(check, form):
    v = V * [1, 1e3, 1e-3]
    result = check(as_text(Q, K, v), as_printed(textbook(Q, K, v), form))
    assert result.status == 0 and result.out.startswith("Right")


@pytest.mark.parametrize(
    "answer",
    [
        "[[1.         0.        ]\n [0.33023845 0.66976155]]",
        "out = tensor([[1.0000, -0.0000],\n        [0.3302, 0.6698]], grad_fn=<MmBackward0>)",
        "\ufeffOutput:\r\n1,0\r\n0.3302,0.6698\r\n",
        "1;0\n0,33;0,67",
    ],
)
def test_answers_are_read_as_people_have_them(check, answer):
    assert check(IDENTITY, answer).status == 0


def test_dropped_zeros_do_not_loosen_the_comparison(check):
    assert check(IDENTITY, "1 0\n0.3302 0.7").status == 1


def test_a_difference_is_shown_at_the_precision_of_its_cell(check):
    result = check("1 2\n1 1\n1 1\n123.456 0.001", "1.2399e+02 1.0000e-03")
    assert "is 123.99; expected 123.46 (1 of 2 numbers differs)" in result.out
    assert "is nan; expected 0.12500" in check("1 1\n1\n1\n0.125", "[nan]").out


@pytest.mark.parametrize("answer", ["1 0\n0 1", "1.0 0.0\n0.3 0.7"])
def test_an_answer_that_fits_a_mistake_too_is_not_called_right(check, answer):
    result = check(IDENTITY, answer)
    assert result.status == 1 and result.out.startswith("Too coarse")
    assert "scale is missing" in result.out and "swapped" not in result.out  # no decimal shows that


def test_whole_numbers_that_are_exact_are_right(check):
    result = check("1 2\n1 1\n1 1\n1 1", "1 1")
    assert result.status == 0 and "print more" in result.out


@pytest.mark.parametrize("answer", ["0.12", "0.13"])
def test_a_tie_may_round_either_way(check, answer):
    assert check("1 1\n1\n1\n0.125", answer).status == 0


def in_float32(q, k, v):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.T / np.float32(q.shape[1] ** 0.5)
    return softmax(np.where(np.tri(len(q)), scores, np.float32(-1e9))) @ v


@pytest.mark.parametrize("show", [str, repr, lambda x: str(x.tolist())])
@pytest.mark.parametrize("size", [0.01, 1, 4, 30])
def test_a_right_answer_in_float32_is_right(check, show, size):
    for seed, shape in enumerate([(2, 2), (5, 3), (10, 10), (15, 64)]):
        q, k, v = (size * x for x in random_matrices(*[shape] * 3, seed=seed))
        result = check(as_text(q, k, v), show(in_float32(q, k, v)))
        assert result.status == 0 and result.out.startswith("Right"), result.out


def test_more_than_float32_rounding_is_wrong(check):
    assert check(TEXT, as_printed(RIGHT + 3e-5, ".8f")).status == 1
    # Neither a huge value with no weight nor a huge score excuses an error.
    assert check("2 1\n1\n1e3\n0\n1e3\n1e9\n1", "1000000000\n1.001").status == 1


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_an_answer_may_be_an_array_file(tmp_path, name, dtype):
    def judge(array):
        path, array = tmp_path / name, array.astype(dtype)
        save = {".npy": np.save, ".npz": np.savez}.get(path.suffix)
        save(path, array) if save else safetensors.numpy.save_file({"y": array}, path)
        return run("--check", path, stdin=TEXT)

    assert judge(RIGHT).status == judge(RIGHT.round(4)).status == judge(RIGHT[None]).status == 0
    assert judge(RIGHT.round()).status == judge(RIGHT * np.nan).status == 1
    wrong = judge(textbook(Q, K, V, scale=1))
    assert wrong.status == 1 and "scale is missing" in wrong.out


def test_an_archive_of_several_arrays_must_name_the_answer(tmp_path):
    np.savez(tmp_path / "a.npz", out=RIGHT, weights=EYE)
    assert run("--check", tmp_path / "a.npz", stdin=TEXT).status == 0
    np.savez(tmp_path / "a.npz", a=RIGHT, b=RIGHT)
    assert "or one named out" in refusal("--check", tmp_path / "a.npz", stdin=TEXT)
    np.save(tmp_path / "a.npy", np.array([None]))
    assert "pickled objects" in refusal("--check", tmp_path / "a.npy", stdin=TEXT)


def test_two_mistakes_are_named_together(check):
    result = check(TEXT, as_printed(softmax(np.where(np.tri(N, k=1), Q @ K.T, -1e9)) @ V))
    scale, mask = named(result)
    assert "together" in result.out and "scale is missing" in scale and "off by one" in mask


def test_an_answer_of_another_size_is_wrong(check):
    result = check(IDENTITY, "[1.0000 0.0000]")
    assert result.status == 1
    assert "the answer has 1 row of 2 numbers; expected 2 rows of 2 numbers" in result.out


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("", "the answer has no numbers"),
        ("[1.0 x]", "line 1: row 1 of the answer has 'x'"),
        ("1 0\n1", "line 2: row 2 of the answer has 1 number; expected 2"),
    ],
)
def test_an_unreadable_answer_is_bad_input(check, answer, message):
    status, out, err = check(IDENTITY, answer)
    assert (status, out) == (2, "") and message in err


def test_options_define_the_right_answer(check):
    assert check(IDENTITY, "1 0\n0.2689 0.7311", "--scale", 1).status == 0
    assert "window is missing" in check(IDENTITY, IDENTITY_OUTPUT, "--window", 1).out


def test_grouped_heads_and_fewer_queries(check):
    q, k, v = random_matrices((4, 2, 3), (2, 5, 3), (2, 5, 2))
    text = f"q = {q.tolist()}\nk = {k.tolist()}\nv = {v.tolist()}"
    assert check(text, run(stdin=text).out).status == 0
    result = check(text, str(textbook(q, k[:, :2], v[:, :2]).round(4)))
    assert "column 1 of head 0" in result.out and "first query on the first key" in result.out


@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (3000, 1)])
def test_a_long_thin_input_is_diagnosed_in_linear_memory(tmp_path, queries, keys):
    q, k, v = random_matrices((queries, 1), (keys, 1), (keys, 1))
    np.savez(tmp_path / "in.npz", q=q, k=k, v=v)
    tracemalloc.start()
    result = run(tmp_path / "in.npz", "--check", "-", stdin="9.1234\n" * queries)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "None of the usual mistakes" in result.out and peak < 3000 * 3000


def test_a_large_input_is_judged_but_not_diagnosed(check, monkeypatch):
    monkeypatch.setattr(check_module, "MAX_DIAGNOSED_WEIGHTS", N * N - 1)
    result = check(TEXT, as_printed(softmax(SCORES) @ V))
    assert result.status == 1 and "up to 24 weights" in result.out
