"""`learn.check` finds out how to call a solution, and no form lets a wrong one pass."""

import numpy as np
import pytest
from learner_code import blamed, function
from learner_forms import FAULTS, FUNCTIONS, HEADER, WITH_TORCH, source

from causal_attention import learn

every_form = pytest.mark.parametrize("form", FUNCTIONS | WITH_TORCH)


def solution(form, *edits):
    if form in WITH_TORCH:
        pytest.importorskip("torch")
    return function(source(form, *edits))


def check(form, *edits):
    return learn.check(solution(form, *edits))


@every_form
def test_a_right_solution_passes_and_one_line_says_how_it_was_called(form):
    report = check(form)
    assert report, report
    assert report.text.splitlines()[1].startswith("Called as ") and report.text.count("\n") == 1


@every_form
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_solution_fails_and_its_step_alone_is_named(form, fault):
    edit, step = FAULTS[fault]
    report = check(form, edit)
    assert not report and blamed(report.text) == {step}, report


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (
            "mask to add",
            "attention(Q, K, V, mask) on NumPy arrays of (tokens, dim); mask: 0 or -1e9",
        ),
        ("optional mask that keeps", "mask: True to keep; the output is item 0 of what it returns"),
        ("fused", "(batch, tokens, 32); 4 heads of dim 8; Q, K and V put in at c_attn"),
    ],
)
def test_the_call_is_described(form, words):
    assert words in check(form).text


@pytest.mark.parametrize(
    ("form", "edit", "steps", "words"),
    [
        ("one head", {"math.sqrt(d)": "math.sqrt(C)"}, {1}, "2.31x too small at d = 6"),
        ("fused", {"math.sqrt(d)": "math.sqrt(C)"}, {1}, "2x too small at d = 8"),
        ("x and weights", {"W_k.shape[1]": "X.shape[1]"}, {1}, "right with square weight"),
        ("x and weights", {"X @ W_k": "X @ W_q"}, {1}, "do not follow"),
        ("fused", {"q @ k.t": "k @ q.t"}, {1}, "swapped"),
        ("one head", {"self.value(x)": "self.key(x)"}, {4}, "by K, not by V"),
        ("mask to add", {"scores + mask": "scores * mask"}, {2}, "multiplied in"),
        ("optional mask that keeps", {"-1e9": "-1e-9"}, {2}, "-1e-9"),
        ("optional mask that keeps", {"-1e9": "-5"}, {2}, "score about -5"),
        ("optional mask that keeps", {"weights @ V,": "weights.T @ V,"}, {4}, "transposed"),
        ("four axes and a mask that hides", {"hidden, -1": "hidden, 1"}, {3}, "the keys' axis"),
        # A mask that we pass must not cover up one that the solution makes itself.
        (
            "optional mask that keeps",
            {"scores if mask is None": "np.where(np.tri(n, k=1), scores, -1e9) if mask is None"},
            {2},
            "off by one",
        ),
        (
            "optional mask that keeps",
            {"scores if mask is None": "scores + 0 * np.tri(n) if mask is None"},
            {2},
            "mask is missing",
        ),
        (
            "optional mask that keeps",
            {"scores if mask is None": "scores + ~np.tri(n, dtype=bool) * -np.inf if mask is None"},
            {2},
            "NaN",
        ),
        (
            "mask to add",
            {"mask):": "mask, temperature=1.0):", "math.sqrt(d)": "temperature"},
            {1},
            "sqrt(d)",
        ),
        ("flag and dropout", {"np.tri(n)": "np.ones((n, n))"}, {2}, "mask is missing"),
        ("fused", {"y.transpose(1, 2).reshape": "y.reshape"}, set(), "split and merged"),
        ("fused", {"self.c_proj(y": "(y"}, set(), "skips its output projection"),
        ("fused", {"@ v": "@ v[:, :1]"}, set(), "head 1 is wrong"),
        ("numpy batch", {"@ V": "@ V[0]"}, set(), "Batch row 1"),
        ("heads and an output matrix", {" @ w_o.T": ""}, set(), "output's weights applied"),
        ("grouped heads and three inputs", {"W_v(value)": "W_v(key)"}, set(), "wrong tensor"),
        ("buffer", {"output.copy_(": "output = ("}, set(), "left its output at 0"),
    ],
)
def test_a_fault_of_one_form_is_found(form, edit, steps, words):
    report = check(form, edit)
    assert not report and blamed(report.text) == steps and words in report.text, report


def test_code_for_a_batch_does_not_pass_because_it_is_right_without_one():
    code = '''
def attention(q, k, v):
    """Each is (batch, tokens, dim)."""
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[1])
    return softmax(np.where(np.tri(q.shape[-2]), scores, -1e9), -1) @ v
'''
    assert "n instead of d" in learn.check(function(HEADER + code)).text
    assert learn.check(function(HEADER + code.replace("batch, ", "")))


@pytest.mark.parametrize("scale", ["* scale", "/ scale"])
def test_a_required_scale_is_given_as_it_is_used(scale):
    assert check("mask to add", {"mask):": "mask, scale):", "/ math.sqrt(d)": scale})


@pytest.mark.parametrize("dim", [1, 2, 3, 5, 8, 24, 128])
def test_float32_is_enough_at_any_head_size(dim):
    assert check("one head", {"Head(6)": f"Head({dim})"})


@pytest.mark.parametrize(
    "edit",
    [
        {"self.key(x)": "self.key.forward(x)"},
        {"self.key(x)": "x @ self.key.weight.T + self.key.bias"},
        {"self.tril[:n, :n]": "self.tril"},
    ],
)
def test_a_module_may_use_its_parts_in_other_ways(edit):
    assert check("one head", edit)
    assert blamed(check("one head", edit, FAULTS["scales by n"][0]).text) == {1}


@pytest.mark.parametrize(
    ("form", "edit"),
    [
        ("one head", {"self.key": "self.make_keys", "self.query": "self.queryMaker"}),
        ("one head", {"Head(6)": "Head", "head_size": "inner_features"}),
        ("one head", {"Head(6)": "Head", "head_size": "output_dim"}),
        ("a list of heads", {"self.proj": "self.mixer"}),
        ("numpy class", {"        self.b_v =": "        self.Q = np.ones((3, 2)); self.b_v ="}),
        ("x and weights", {"X @ W_q": "W_q(X)", "X @ W_k": "W_k(X)", "X @ W_v": "W_v(X)"}
            | {"W_k.shape[1]": "W_k(X).shape[1]"}),
        ("heads and an output matrix", {"num_heads, mask": "mask", "num_heads": "4"}),
        ("heads and an output matrix", {"w_o, ": "w_o, b_out, ", "w_o.T": "w_o.T + b_out"}),
        ("mask to add", {"mask": "penalty"}),
    ],
)  # fmt: skip
def test_other_names_and_habits_are_understood(form, edit):
    assert check(form, edit)
    assert blamed(check(form, edit, FAULTS["scales by n"][0]).text) == {1}


@pytest.mark.parametrize(
    ("form", "edit", "words"),
    [
        ("mask to add", {"+ mask": "+ np.tri(n) * mask", "mask": "bonus"}, "`bonus` is a mask"),
        ("one head", {".key": ".a", ".query": ".b", ".value": ".c"}, "do not say which gives Q"),
        (
            "a list of heads",
            {
                "return self.proj(": "return self.mix(",
                "32)\n": "32)\n        self.mix = nn.Linear(6, 6)\n",
            },
            "no part of attention, such as `mix`",
        ),
    ],
)
def test_a_failure_that_may_come_of_a_guess_blames_nothing(form, edit, words):
    report = check(form, edit)
    assert report.total == 0 and words in report.text, report


def test_a_class_is_built_with_widths_that_differ_unless_it_needs_them_equal():
    widths = {"Head(6)": "Head", "self, head_size": "self, embedding_dim, hidden_dim"}
    widths |= {"(32, head_size)": "(embedding_dim, hidden_dim)"}
    assert blamed(check("one head", widths, {"math.sqrt(d)": "math.sqrt(C)"}).text) == {1}
    assert check("one head", widths, {"self.value(x)": "self.value(x).view(B, n, C)"})


def test_a_wrapper_of_pytorchs_layer_is_tested():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.nn.Module):
        def __init__(self, batch_first):
            super().__init__()
            self.attend = torch.nn.MultiheadAttention(12, 3, 0.5, batch_first=batch_first)
            torch.nn.init.ones_(self.attend.out_proj.bias)

        def forward(self, x):
            future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            return self.attend(x, x, x, attn_mask=future)[0]

    assert learn.check(Wrapper(batch_first=True))
    assert not learn.check(Wrapper(batch_first=False))


@pytest.mark.parametrize("form", ["a list of heads", "parameters, no batch and a wider V"])
def test_a_module_is_left_as_it_was(form):
    module = solution(form)
    before = {name: x.clone() for name, x in module.state_dict().items()}
    assert learn.check(module)
    assert all(x.training and "forward" not in vars(x) for x in module.modules())
    assert all(np.array_equal(x, before[name]) for name, x in module.state_dict().items())


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def attention(q, k, v, mask, rope): pass", "the parameter `rope`"),
        ("def attention(x, wq, wk, wv): return x[0]", "The output has the wrong shape"),
        ("def attention(x): pass", "neither Q, K and V"),
        ("def attention(q, k, v): a, b, c, d, e = q.shape", "Tried: lists, NumPy arrays"),
        ("class attention:\n def __init__(self, colour): pass", "constructor's `colour`"),
        ("class attention:\n def __init__(self, **sizes): sizes['d']", "with its arguments"),
    ],
)
def test_where_no_form_fits_there_is_an_adapter_and_no_score(code, words):
    report = learn.check(function(code))
    assert not report and report.total == 0 and "Passed" not in report.text
    assert words in report.text and report.text.splitlines()[-3].startswith("  def adapter(")
