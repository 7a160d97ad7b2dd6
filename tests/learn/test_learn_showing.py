"""`learn.explain`, a mask's drawing, and the example notebook."""

import ast
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from support import ROOT

from causal_attention import learn
from causal_attention._masks.drawing import mask_html

EYE = [[1, 0], [0, 1]]
WEIGHTS = [["1.0000", "0.0000"], ["0.3302", "0.6698"]]


def grids(html, tag="td"):
    """The texts in each row of each table. Parsing as XML also shows that nothing is unescaped."""
    tables = ElementTree.fromstring(f"<root>{html}</root>").iter("table")
    return [
        [["".join(cell.itertext()) for cell in row.iter(tag)] for row in table.iter("tr")]
        for table in tables
    ]


def test_the_steps_show_as_text_as_html_and_as_arrays():
    shown = learn.explain(EYE, EYE, EYE)
    assert "2  0.3302  0.6698" in str(shown) and "\x1b" not in repr(shown)
    _, masked, weights, _ = (grid[1:] for grid in grids(shown._repr_html_()))
    assert masked[0] == ["0.7071", "-1e9"] and weights == WEIGHTS
    np.testing.assert_allclose(shown.steps.weights, np.array(WEIGHTS, float), atol=5e-5)


def test_tensors_are_taken_as_they_come():
    torch = pytest.importorskip("torch")
    eye = torch.eye(2, dtype=torch.bfloat16, requires_grad=True)
    assert str(learn.explain(eye, eye, eye)) == str(learn.explain(EYE, EYE, EYE))


def test_tokens_stay_text_in_a_notebook():
    tokens = ["<script>&", " $a b$"]
    html = learn.explain(EYE, EYE, EYE, tokens=tokens)._repr_html_()
    assert grids(html, "th")[0] == [tokens, tokens[:1], tokens[1:]]


def test_a_head_can_be_chosen():
    q, k = np.arange(8.0).reshape(2, 4, 1, 1), np.array([1.0, 10, 100, 1000]).reshape(2, 2, 1, 1)
    assert learn.explain(q, k, k, head=3).steps.scores == 3 * 10
    assert learn.explain(q, k, k, head=(1, 1)).steps.scores == 5 * 100


@pytest.mark.parametrize(
    ("q", "options", "message"),
    [
        ([[1, 0], [1]], {}, "q is not rows of numbers"),
        ([[1, 0, 0]], {}, "k has dim 2"),
        ([[np.nan, 0]], {}, "q holds NaN"),
        ([[1e308, 1e308]], {}, "overflow"),
        ([], {}, "q holds no numbers"),
        (EYE, {"tokens": ["a"]}, "tokens has 1 word; expected 2"),
        (EYE, {"head": 1}, "there is no head 1"),
    ],
)
def test_bad_input_is_named(q, options, message):
    with pytest.raises(ValueError, match=message):
        learn.explain(q, [[4, 4], [4, 4]], EYE, **options)


def test_a_mask_is_drawn_pair_by_pair_under_a_plain_title():
    html = mask_html("causal(<b>&)", np.array([[[1, 0, 0], [1, 1, 0]], [[0, 0, 1], [0, 0, 0]]]) > 0)
    assert [["".join(row) for row in grid] for grid in grids(html)] == [
        ["■··", "■■·"],
        ["··■", "···"],
    ]
    assert ElementTree.fromstring(html).find("code").text == "causal(<b>&)"


def test_a_large_mask_is_drawn_in_blocks_and_an_empty_one_not_at_all():
    html = mask_html("", np.broadcast_to(np.tri(1000, dtype=bool), (20, 1000, 1000)))
    assert len(grids(html)) == 8 and "first 8 of 20" in html and "32 x 32 pairs" in html
    assert "".join(grids(html)[0][2]) == "■■□" + "·" * 29
    assert grids(mask_html("", np.zeros((1, 0, 5), bool))) == []


def run_cell(source, namespace):
    """As a notebook does: the value of a last expression is the cell's output."""
    *statements, last = ast.parse(source).body
    is_shown = isinstance(last, ast.Expr)
    exec(ast.unparse(ast.Module(statements + [last] * (not is_shown), [])), namespace)
    return eval(ast.unparse(last), namespace) if is_shown else None


def test_the_example_notebook_runs_and_its_exercise_can_be_solved():
    cells = json.loads((ROOT / "examples/learning.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    namespace = {}
    _, steps, mask, report = (run_cell(source, namespace) for source in sources)
    assert grids(steps._repr_html_())[2][4][1] == "0.8846"  # "its" on "cat"
    assert repr(mask) == "causal(window=3)"
    assert not report and "keepdims" in repr(report)
    assert run_cell(sources[-1].replace("sum(axis=1)", "sum(axis=1, keepdims=True)"), namespace)


def test_the_future_stays_hidden_from_scores_below_the_classic_mask_value():
    shown = learn.explain([[-1e5], [0]], [[1e5], [0]], [[3], [7]])
    assert shown.steps.output.tolist() == [[3], [5]]
    assert "-1e9 would not have hidden" in shown.render("markdown").replace("\\", "")
    assert "-inf hides every later key" in str(shown)
