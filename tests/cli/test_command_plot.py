"""`--plot`."""

import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from command_support import (
    IDENTITY,
    IDENTITY_OUTPUT,
    as_text,
    random_matrices,
    refusal,
    run,
    textbook,
)

from causal_attention.learn.exercise import Exercise

matplotlib = pytest.importorskip("matplotlib")
draw = pytest.importorskip("causal_attention.learn.showing.plot").draw


def maps(figure):
    return [axes for axes in figure.axes if axes.images]


def test_a_png_is_written_beside_the_usual_output(tmp_path):
    assert run("--plot", tmp_path / "a.PNG", stdin=IDENTITY) == (0, IDENTITY_OUTPUT, "")
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_small_map_carries_its_numbers_and_plain_tokens(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        result = run("--plot", tmp_path / "a.svg", "--tokens", "$\\no$ <&\x07", stdin=IDENTITY)
    texts = [node.text for node in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")]
    assert (result.status, result.err) == (0, "")
    assert {"1.00", "0.33", "0.67", "hidden"} <= set(texts) and "0.00" not in texts
    assert texts.count("$\\no$") == texts.count(r"<&\x07") == 2


def test_missing_letters_give_one_warning(tmp_path):
    result = run("--plot", tmp_path / "a.png", "--tokens", "\u732b \u98df", stdin=IDENTITY)
    assert result.status == 0 and result.err.count("\n") == 1 and ".svg" in result.err


def test_each_head_has_a_map_of_its_own_weights():
    q, k = random_matrices((2, 2, 20, 3), (2, 1, 20, 3))
    expected = textbook(q, k, np.broadcast_to(np.eye(20), (2, 1, 20, 20)), window=5, scale=1)
    grid = maps(draw(Exercise(q, k, k, scale=1, window=5), None))
    assert grid[2].get_title() == "batch 1, head 0"
    for axes, weights in zip(grid, expected.reshape(4, 20, 20), strict=True):
        shown = axes.images[0].get_array()
        np.testing.assert_allclose(shown.filled(0), weights, atol=1e-7)
        assert np.array_equal(shown.mask, weights == 0) and not axes.texts


def test_a_weight_of_zero_is_not_drawn_as_hidden_nor_a_leak_as_hidden():
    k = np.array([[1e5], [-1e5]])
    (tiny,) = maps(draw(Exercise(np.array([[1.0], [1]]), k, k, scale=1), None))
    (leaking,) = maps(draw(Exercise(np.array([[-1e5], [1]]), k, k, scale=1), None))
    assert tiny.images[0].get_array().tolist() == [[1, None], [1, 0]]
    assert leaking.images[0].get_array().tolist() == [[0, 1], [1, 0]]


def test_without_matplotlib_the_message_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("--plot", tmp_path / "a.png", stdin=IDENTITY)


def test_too_large_a_plot_is_refused_before_anything_is_written(tmp_path):
    options = ["--plot", tmp_path / "a.png", "-o", tmp_path / "out.txt"]
    message = refusal(*options, stdin=as_text(*[[[1]] * 2049] * 3))
    assert message == "--plot would draw 2,049 tokens; expected at most 2,048"
    assert not list(tmp_path.iterdir())
