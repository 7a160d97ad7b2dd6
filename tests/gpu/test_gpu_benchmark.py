"""The GPU benchmark's logic, on CPU tensors and with a stand-in for the clock."""

import importlib
from pathlib import Path

import pytest
import torch
from support import needs

CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of back ends that a CPU lacks


@pytest.fixture
def gpu(monkeypatch):
    def race(contestants, **_):
        for call in contestants.values():
            call()
        return {name: 0.01 if name == "ours" else 0.02 for name in contestants}

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("gpu")
    monkeypatch.setattr(module, "race", race)
    torch.manual_seed(0)
    return module


@pytest.mark.parametrize("pattern", ["causal", "window", "documents", "softcap"])
def test_flex_attention_is_asked_the_same_question(gpu, pattern):
    contestants = gpu.contestants(pattern, 64, CPU)
    q, k, v = 3 * torch.randn(3, 1, 2, 64, 16)
    found, expected = (contestants[name](q, k, v) for name in (gpu.FLEX, gpu.OURS))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@needs("torch", "2.10")  # for SDPA to fuse shared heads on a CPU
def test_tables_hold_times_and_ratios(gpu, capsys):
    gpu.report_training("causal", [(1, 2, 32, 16)], CPU)
    gpu.report_decode([(1, 64)], CPU, probe_bytes=2**20)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| 1 x")]
    forward, both, decode = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert forward[:4] == both[:4] == ["1 x 2 x 32 x 16", "1", "2 (2.00x)", "-"]
    assert decode == ["1 x 64", "1", "2 (2.00x)", "-", "50%"]


def test_a_contestant_that_disagrees_stops_the_run(gpu):
    ones = torch.ones(1, 1, 2, 2)
    with pytest.raises(AssertionError, match="other differs"):
        gpu.compare({gpu.OURS: lambda: ones, "other": lambda: 2 * ones}, CPU)
