"""`learn.check`: right code passes, and wrong code is told its faulty step."""

import itertools
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from learner_code import BUGS, HIDE, LISTS, NUMPY, SHIFT, TORCH, blamed, edited, function, with_bugs

from causal_attention import learn
from causal_attention.learn.checking.cases import all_cases

COMMON = ["scale multiplied", "swapped", "triu(2)", "-1e-9 set", "sum keepdims", "overflow"]
FLOAT32 = {
    "    n, d": "    q, k, v = (x.astype(np.float32) for x in (q, k, v))\n    n, d",
    "np.sqrt(d)": "d**0.5",
}


def report(source, *edits, **options):
    return learn.check(function(edited(source, *edits)), **options)


def text(source, *edits, **options):
    result = report(source, *edits, **options)
    assert not result
    return str(result)


@pytest.mark.parametrize("precision", [{}, FLOAT32], ids=["float64", "float32"])
@pytest.mark.parametrize(
    "style",
    [
        {},
        {"-1e9": "-np.inf"},
        {HIDE: "scores + future.astype(scores.dtype) * -1e9"},
        {"q @ k.T /": "(q / 3) @ k.T * 3 /"},
        {"np.exp(scores": "np.exp2(1.442695 * scores", " - scores.max": " - 1.442695 * scores.max"},
        {"weights @ v": "(weights @ v).round(4).tolist()"},
        {"weights @ v": "np.trunc(weights @ v * 1e4) / 1e4"},
        {"    return weights @ v": "    v[:] = weights @ v\n    q *= 0\n    return v"},
    ],
)
def test_a_right_solution_passes(style, precision):
    result = report(NUMPY, style, precision)
    assert result and (result.passed, result.total) == (20, 20), result
    called = "Called as attention(q, k, v) on NumPy arrays of (tokens, dim)."
    assert str(result) == repr(result) == f"Passed 20 of 20 cases.\n{called}"


def test_lists_and_tensors_are_given_to_code_written_for_them():
    torch = pytest.importorskip("torch")
    assert report(LISTS) and report(TORCH)
    assert report(TORCH, {"weights @ v": "weights.double() @ v"})
    assert report(TORCH, {"weights @ v": "list(weights @ v.requires_grad_())"})

    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert learn.check(Layer())
    assert "2x too large" in text(TORCH, {" / q.size(-1) ** 0.5": ""})


def test_the_tolerance_is_the_fourth_decimal_give_or_take_one():
    assert report(NUMPY, {"weights @ v": "weights @ v + 1e-4"})
    assert report(NUMPY, {"weights @ v": "weights @ v + 2e-4"}).passed == 0


def test_the_cases_are_fixed_and_cover_the_exercise():
    cases = all_cases()
    shapes = [case.exercise.q.shape for case in cases]
    assert (shapes[0], shapes[-1]) == ((1, 1), (10, 10)) and {(1, 10), (10, 1)} < set(shapes)
    assert max(case.exercise.steps().masked.max() for case in cases) > 710  # exp overflows
    assert any(len(set(case.exercise.steps().scores[-1])) == 1 for case in cases[2:])
    for one, other in zip(cases, all_cases(), strict=True):
        assert np.array_equal(one.exercise[:3], other.exercise[:3])


@pytest.mark.parametrize("precision", [{}, FLOAT32], ids=["float64", "float32"])
@pytest.mark.parametrize("name", BUGS)
def test_each_bug_is_traced_to_its_step_and_named(name, precision):
    _, step, words = BUGS[name]
    source = with_bugs(name)
    found = text(source, {old: new for old, new in precision.items() if old in source})
    assert blamed(found) == {step}
    assert words in found.partition("Likely mistake:")[2]


@pytest.mark.parametrize(
    "names",
    list(itertools.combinations(COMMON, 2))
    + [("no transpose", "mask late"), ("swapped", "no softmax")]
    + [("weights.T", name) for name in ("no scale", "triu(0)", "overflow")],
    ids="+".join,
)
def test_two_bugs_are_both_found(names):
    found = text(with_bugs(*names))
    assert blamed(found) == {BUGS[name][1] for name in names}
    assert all(BUGS[name][2] in found for name in names)


def test_causes_that_give_the_same_outputs_are_all_named():
    found = text(with_bugs("weights.T", "axis=0"))  # the same as K Q^T under a transposed mask
    assert ", or else in step 3 (the softmax) and step 4" in found
    assert all(BUGS[name][2] in found for name in ("weights.T", "axis=0", "swapped", "tril"))


@pytest.mark.parametrize(
    ("edits", "steps", "seen"),
    [
        ({"np.sqrt(d)": "8"}, {1}, "scores are 4x too small at d = 4"),
        ({"np.sqrt(d)": "2"}, {1}, "scores are 1.5x too large at d = 9"),
        ({"np.sqrt(d)": "np.sqrt(min(d, 9))"}, {1}, "too large at d = 10"),
        ({"np.sqrt(d)": "np.sqrt(d - (d == 7))"}, {1}, "too large at d = 7"),
        ({"np.sqrt(d)": "int(np.sqrt(d))"}, {1}, "too large at d = "),
        ({"q @ k.T": "q @ q.T"}, {1}, "do not follow Q K^T"),
        ({"-1e9": "-10"}, {2}, "Hidden keys score about -10"),
        (
            {"np.triu(np.ones((n, n)), 1)": "np.triu(np.ones((n, n)), 1) * (np.arange(n) != 2)"},
            {2},
            "token 2 sees token 3",
        ),
        ({"n)), 1)": "n)), 1) + np.eye(n, k=-2)"}, {2}, "token 3 does not see token 1"),
        ({"weights @ v": "0.62 * weights @ v"}, {3}, "rows sum to 0.62,"),
        ({"weights @ v": "weights.round(2) @ v"}, {3}, "weights are rounded"),
        ({"weights @ v": "weights @ v + q"}, {4}, "not weighted sums"),
        ({"np.sqrt(d)": "5", "-1e9": "-3", SHIFT: ""}, {1, 2, 3}, "2.5x too small"),
        ({"q @ k.T": "q @ (k * (1 + k[-1, 0])).T"}, {1}, "Changing token 4 changes"),
        ({SHIFT: ".clip(-50, 50)"}, set(), "Only cases with large scores fail"),
        ({"(n, n)": "(d, d)"}, {2}, "n and d mixed up"),
        ({"weights @ v": "(weights @ v).squeeze()"}, set(), "n = 1 or d = 1"),
        ({"weights @ v": "(weights @ v).round(2)"}, set(), "rounded to 2 decimals"),
    ],
)
def test_a_bug_without_a_name_is_described(edits, steps, seen):
    found = text(NUMPY, edits)
    assert seen in found and blamed(found) == steps


def test_the_smallest_failing_case_is_shown_in_full():
    found = text(with_bugs("no mask"))
    shown = re.search(r"Input.*?:\n(.*)Expected:\n(.*)Got:\n(.*?)\n\n", found, re.DOTALL)
    numbers, expected, got = (np.array(re.findall(r"-?[\d.]+", x), float) for x in shown.groups())
    q, k, v = numbers[2:].reshape(3, 2, 1)
    assert found.startswith("Passed 3 of 20 cases.") and numbers[:2].tolist() == [2, 1]
    for printed, source in ((expected, NUMPY), (got, with_bugs("no mask"))):
        np.testing.assert_allclose(printed, function(source)(q, k, v).ravel(), atol=5e-5)


@pytest.mark.parametrize("source", [NUMPY, LISTS, TORCH], ids=["numpy", "lists", "torch"])
def test_a_crash_shows_the_bug_and_not_a_wrong_guess_at_the_type(source):
    pytest.importorskip("torch")
    found = text(source, {"    return ": "    return typo + "})
    assert "NameError: name 'typo'" in found and "in attention" in found
    assert "causal_attention" not in found


@pytest.mark.parametrize("write", ["=", "+="])
def test_rows_that_are_one_list_are_not_blamed_on_the_mask(write):
    edit = {"out = []": "out = [[0.0] * d] * n", "out += [[": "for c, x in enumerate(["}
    found = text(LISTS, edit, {"range(d)]]": f"range(d)]): out[i][c] {write} x"})
    assert blamed(found) == {4} and "make a new list for each" in found


def test_an_overflow_that_raises_has_its_traceback_and_its_cause():
    found = text(LISTS, {" - max(scores)": ""})
    assert "OverflowError" in found and "softmax overflows" in found


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "Is `return` missing?"),
        ("return v, v", "the output is item 0 of what it returns"),
        ("return np.broadcast_to(0.0, (10**8, 10**8))", "the ndarray that it returned is not"),
        ("raise type('\\x1b[2J', (Exception,), {})", "it raised \\x1b[2J"),
        ("return '[1.0]'", "the str that it returned is not a matrix"),
        ("return [[1], [1, 2]]", "the list that it returned is not a matrix"),
        ("return v[0]", "Wrong shape: the output has shape (1,); expected 1 row of 1 number"),
        ("return np.transpose(v)", "has 1 row of 2 numbers; expected 2 rows of 1 number"),
        ("raise SystemExit(3)", "raised SystemExit"),
        ("while True: print('x' * 99)", "Too much output"),
        ("print('\\x1b[2J'); return [[9]]", "\\x1b[2J"),
    ],
)
def test_each_other_failure_has_its_own_message(body, message, capsys):
    found = text(f"import numpy as np\ndef attention(q, k, v):\n    {body}")
    assert message in found and found.replace("\n", "").isprintable()
    assert capsys.readouterr() == ("", "")


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="Windows has no alarms")
def test_an_endless_loop_is_stopped_and_the_callers_alarm_is_kept():
    before = signal.getsignal(signal.SIGALRM)
    loop = "while n > 2:\n        try: n += 1\n        except Exception: pass\n    return"
    found = text(NUMPY, {"return": loop}, time_limit=0.2)
    assert "Time limit" in found and "n = 3" in found
    assert signal.getsignal(signal.SIGALRM) is before


def test_a_check_may_run_in_any_thread_and_keeps_its_time_limit():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(report, NUMPY).result()
        loop = {"return": "while True: pass\n    return"}
        assert "Time limit" in pool.submit(text, NUMPY, loop, time_limit=0.2).result(30)


def test_ctrl_c_reaches_the_caller():
    with pytest.raises(KeyboardInterrupt):
        report(NUMPY, {"return weights @ v": "raise KeyboardInterrupt"})


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="expected a function of q, k and v"):
        learn.check("solution.py")
