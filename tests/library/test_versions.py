"""What is too old says so in one line, when it is used, and stops nothing else."""

import re

import pytest
import torch
import transformers
from support import ROOT, has, python_output, run_python

from causal_attention import _versions, compat
from causal_attention.transformers import Cache, register


@pytest.mark.parametrize(
    ("found", "is_enough"),
    [
        ("2.6.0", True),
        ("2.10.0+cpu", True),
        ("2.6rc1", True),
        ("2.6.0a0+git1", True),
        ("3.0.0.dev0", True),
        ("2.5.1", False),
        ("1.13.1", False),
    ],
)
def test_versions_compare_by_number(monkeypatch, found, is_enough):
    monkeypatch.setattr(torch, "__version__", found)
    assert _versions.at_least("torch", "2.6") == is_enough


def test_a_numpy_below_the_floor_is_one_line_from_the_command():
    result = run_python("""
    import sys, numpy
    numpy.__version__ = "1.25.2"
    from causal_attention._cli import main
    sys.exit(main(["-"]))
    """)
    assert result.returncode == 2
    assert re.fullmatch(r".*needs numpy 1\.26 or later; found 1\.25\.2\n", result.stderr)


def test_frameworks_below_the_floor_are_refused_only_when_used():
    source = """
    import jax, numpy, torch, transformers
    torch.__version__, jax.__version__ = "2.5.1", "0.4.38"
    import causal_attention as ca, causal_attention.compat, causal_attention.transformers
    x = numpy.ones((3, 2), "f4")
    print(ca.attention(x, x, x, mask=ca.causal(valid=[0, 1, 1])).sum())

    def register_on_new_torch():
        torch.__version__, transformers.__version__ = "2.6.0", "4.56.2"
        ca.transformers.register()

    for use in (
        lambda: ca.attention(*[torch.ones(3, 2)] * 3),
        lambda: ca.compat.flash_attn_func,
        ca.transformers.register,
        lambda: ca.attention(*[jax.numpy.ones((3, 2))] * 3),
        register_on_new_torch,
        lambda: ca.transformers.Cache,
    ):
        try:
            use()
        except ImportError as error:
            print(error)
    """
    assert python_output(source).splitlines() == [
        "4.0",
        *["causal-attention needs torch 2.6 or later; found 2.5.1"] * 3,
        "causal-attention needs jax 0.5 or later; found 0.4.38",
        *["causal-attention needs transformers 4.57 or later; found 4.56.2"] * 2,
    ]


def tiny_model():
    register()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="causal_attention"
    )


USES = {
    "activate": compat.activate,
    "continuous batching": lambda: tiny_model().generate_batch([[1, 2]]),
    "recurrent layers": lambda: Cache(transformers.Lfm2Config(full_attn_idxs=[1])),
    "cache keyword": lambda: (x := tiny_model())(torch.tensor([[1]]), cache=Cache(x.config)),
}


@pytest.mark.parametrize("feature", _versions.FEATURES)
def test_a_feature_names_the_version_that_it_needs(feature):
    name, package, version = _versions.FEATURES[feature]
    if has(package, version):
        pytest.skip(f"needs {package} before {version}")
    with pytest.raises(ImportError) as error:
        USES[feature]()
    found = {"torch": torch, "transformers": transformers}[package].__version__
    assert str(error.value) == f"{name} needs {package} {version} or later; found {found}"


def test_deactivate_works_on_any_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0")
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    with pytest.raises(ImportError, match=r"needs torch 2\.9"):
        compat.activate()
    compat.deactivate()
    x = torch.ones(1, 8, 512, 64)  # large enough to be served
    with torch.profiler.profile() as profile:
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert {event.key.partition("::")[0] for event in profile.key_averages()} == {"aten"}


def test_the_page_and_the_oldest_job_have_the_same_versions():
    page = (ROOT / "docs" / "versions.md").read_text().lower().replace("pytorch", "torch")
    script = (ROOT / "scripts" / "test-oldest.sh").read_text()
    for package, version in _versions.FLOORS.items():
        assert f"| {package} | {version} |" in page
        assert re.search(rf"{package}==?{re.escape(version)}\b", script)
    for _, package, version in _versions.FEATURES.values():
        assert f"| {package} {version} |" in page
