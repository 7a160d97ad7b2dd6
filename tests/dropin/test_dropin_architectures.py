"""No architecture of the installed transformers gives other numbers than eager attention."""

from collections import defaultdict

import pytest
from dropin_architectures import MATCHES, REFUSED, UNUSED, WRONG, model_classes, verdict
from support import ROOT, has, needs

NEWEST = needs("transformers", "5.27")


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    """A few default configs name a backbone on the hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # It calls a layer causal that is not, and passes no mask.
        pytest.param("BridgeTowerModel", MATCHES, marks=needs("transformers", "5.0")),
        pytest.param("DeepseekV32Model", MATCHES, marks=NEWEST),  # it selects its keys
        ("BloomModel", UNUSED),
        ("GPTNeoModel" if has("transformers", "5.13") else "SamVisionModel", REFUSED),
    ],
)
def test_each_outcome(name, expected):
    assert verdict(name)[0] == expected


def test_a_wrong_kernel_would_be_noticed(monkeypatch):
    monkeypatch.setattr("causal_attention.transformers._masks._valid_keys", lambda *_: None)
    assert verdict("BertModel" if has("transformers", "5.0") else "GemmaModel")[0] == WRONG


@pytest.mark.slow
def test_every_architecture():
    found = defaultdict(dict)
    for kind, name in model_classes().items():
        outcome, why = verdict(name)
        found[outcome][kind] = why
    print({outcome: len(kinds) for outcome, kinds in found.items()}, list(found[REFUSED]))
    assert found[WRONG] == {}
    assert len(found[MATCHES]) >= 380  # or the models are no longer being built
    page = (ROOT / "docs" / "transformers.md").read_text()
    assert [kind for kind in found[REFUSED] if f"`{kind}`" not in page] == []
