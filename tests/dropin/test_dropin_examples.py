"""Each example runs as a user would run it, and shows what it claims."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

pytestmark = pytest.mark.slow


def lines_of(name):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    return subprocess.check_output(command, text=True).splitlines()


def numbers(line):
    return [float(x) for x in re.findall(r"\d+\.\d+", line)]


def test_gpt():
    first, *_, last, served = lines_of("activate_gpt")
    assert numbers(last)[0] < 0.7 * numbers(first)[0]
    assert served == "served 40 calls"  # ten steps of two layers, forward and backward


@pytest.mark.parametrize("name", ["activate_vision_transformer", "activate_whisper"])
def test_each_of_four_encoder_layers_is_served(name):
    assert int(re.search(r"served (\d+) calls$", lines_of(name)[-1])[1]) >= 4  # and a decoder's


def test_flax():
    ours, theirs = map(numbers, lines_of("flax_model"))
    assert ours[-1] < ours[0]
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_pipeline():
    theirs, ours = lines_of("checkpoint_pipeline")
    assert ours == theirs


def test_trainer():
    before, after = numbers(lines_of("checkpoint_trainer")[-1])
    assert after < before - 0.3


def test_chat_on_a_document():
    _, *answers = lines_of("chat_on_a_document")
    assert len({line.partition("?")[2] for line in answers}) == 3
