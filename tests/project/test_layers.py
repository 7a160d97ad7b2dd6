"""The structure that docs/architecture.md describes."""

import ast
import importlib.metadata

import pytest
from support import ROOT

import causal_attention

PACKAGE = ROOT / "src" / "causal_attention"

# A module may import from its own entry, and from rows below its own.
LAYERS = [
    ["__main__"],
    ["_cli", "compat", "transformers", "distributed"],
    ["__init__", "_hf"],
    ["_compat", "_ring"],
    ["_cache", "_paged"],
    ["_store"],
    ["_api"],
    ["_frameworks"],
    ["_cpu", "_triton"],
    ["_problem"],
    ["_mask", "_threads"],
    ["_bounds", "_arrays", "_reference"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_entries(path):
    folder = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            names = [[*base, *module, alias.name] for alias in node.names]
        for package, *rest in names:
            if package == PACKAGE.name:
                yield rest[0] if rest and rest[0] in DEPTH else "__init__"


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    assert [e for e in imported_entries(path) if e != own and DEPTH[e] <= DEPTH[own]] == []


def test_every_other_module_is_private():
    public = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "."))}
    assert public == {"compat", "distributed", "transformers", "py"}


def test_the_package_and_its_metadata_agree_on_the_version():
    assert causal_attention.__version__ == importlib.metadata.version("causal-attention")
