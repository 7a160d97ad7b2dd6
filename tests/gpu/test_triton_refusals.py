"""What the Triton back end cannot run on is refused by name. No GPU is needed to see that."""

import importlib
import sys
import types

import pytest
import torch

import causal_attention as ca
from causal_attention._plan import Options, Source, make_plan

triton = pytest.importorskip("triton")

from causal_attention._backends import triton as backend  # noqa: E402
from causal_attention._backends.triton import configs  # noqa: E402


@pytest.mark.parametrize(
    ("found", "message"),
    [(types.SimpleNamespace(__version__="3.2.0"), "found 3.2.0"), (None, "importing it failed")],
)
def test_an_old_or_missing_triton(found, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", found)
    monkeypatch.delitem(sys.modules, backend.__name__)
    with pytest.raises(ImportError, match=rf"need triton 3\.6 or later .*\[gpu\].*{message}"):
        importlib.import_module(backend.__name__)


def describe(monkeypatch, name, major, minor, hip=None):
    card = types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    return configs.describe.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("card", "message"),
    [(("Tesla T4", 7, 5), r"Tesla T4 \(sm_75\)"), (("MI300X", 9, 4, "6.4"), r"MI300X \(AMD\)")],
)
def test_a_card_that_the_kernels_are_not_written_for(card, message, monkeypatch):
    with pytest.raises(ValueError, match=f"{message}; expected an NVIDIA GPU of Ampere"):
        describe(monkeypatch, *card)


def test_ampere_is_taken(monkeypatch):
    assert describe(monkeypatch, "A100", 8, 0) == configs.Device(40, is_hopper=False)


def test_a_cuda_graph_takes_only_what_a_replay_follows():
    x = torch.ones(1, 1, 4, 8)

    def capture(**options):
        backend._check_capturable(make_plan(x, x, x, Options(**options)), Source(x, x))

    capture(mask=ca.causal(window=2))
    with pytest.raises(RuntimeError, match="freeze dropout's seed"):
        capture(dropout=0.1, seed=1)
    with pytest.raises(RuntimeError, match="freeze a mask with arrays"):
        capture(mask=ca.causal(documents=[0, 0, 1, 1]))
