"""The structure that docs/architecture.md describes."""

import ast
import importlib.metadata
import inspect
import re
from collections import Counter

import pytest
from support import ROOT

import causal_attention
from causal_attention._call import ARRAY_OPTIONS, NUMBER_OPTIONS, Options

PACKAGE = ROOT / "src" / "causal_attention"

SOURCES = sorted(PACKAGE.rglob("*.py"))
every_source = pytest.mark.parametrize("path", SOURCES, ids=lambda p: str(p.relative_to(PACKAGE)))

# A module may import from its own entry, and from rows below its own.
LAYERS = [
    ["__main__", "_old_names"],
    ["_cli"],
    ["__init__"],
    ["learn", "compat", "transformers", "distributed", "llama_cpp"],
    ["_llama_cpp"],
    ["_caches"],
    ["_api"],
    ["_plan"],
    ["_frameworks"],
    ["_backends"],
    ["_call"],
    ["_masks"],
    ["_usage"],
    ["_library", "_openmp"],
    ["_threads", "_precision", "_shapes", "_files"],
    ["_arrays"],
    ["_torch_internals"],
    ["_older_torch"],
    ["_versions"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def entry_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    """Each imported name, as its dotted path within the package."""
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
                yield rest if rest and rest[0] in DEPTH else ["__init__"]


@every_source
def test_imports_point_down(path):
    own = entry_of(path)
    assert [x for x in imports(path) if x[0] != own and DEPTH[x[0]] <= DEPTH[own]] == []


@every_source
def test_the_kernel_is_reached_through_the_one_door(path):
    if DEPTH[entry_of(path)] < DEPTH["_plan"]:
        behind = {
            ".".join(x) for x in imports(path) if x[0] in ("_frameworks", "_backends", "_call")
        }
        # The textbook's steps are no kernel.
        allowed = r"_backends\.reference"
        assert not {x for x in behind if not re.match(allowed, x)}


@every_source
def test_only_the_masks_folder_knows_what_a_mask_holds(path):
    if entry_of(path) not in ("_masks", "_old_names"):
        assert not re.search(
            r"\b(_pattern|_memo|_has_arrays|Pattern)\b(?<!re.Pattern)", path.read_text()
        )
        assert not [
            x for x in imports(path) if x[0] == "_masks" and len(x) > 2 and x[1] != "tensors"
        ]


@every_source
def test_pytorchs_private_names_are_kept_apart(path):
    if entry_of(path) not in ("_torch_internals", "_older_torch"):
        private = r"\b(torch(\.\w+)*|forward_ad)\._(?!_)|from torch\S* import .*\b_\w"
        assert not re.search(private, path.read_text())


def test_a_class_name_means_one_thing():
    nodes = [node for path in SOURCES for node in ast.parse(path.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_every_option_is_declared_once_and_offered():
    keywords = list(inspect.signature(causal_attention.attention).parameters)[3:-1]
    assert keywords == list(Options._fields)
    assert {*ARRAY_OPTIONS, *NUMBER_OPTIONS, "mask", "seed"} == set(Options._fields)


def test_the_kernels_includes_point_down():
    order = ["hosts", "api", "products", "kernel", "tiles", "sources", "simd", "runtime", ""]
    for path in (ROOT / "csrc").glob("*/**/*.?pp"):
        own = path.relative_to(ROOT / "csrc").parts[0]
        for folder in re.findall(r'#include "(?:(\w+)/)?[\w/]+\.hpp"', path.read_text()):
            assert order.index(folder) >= order.index(own), path


def test_every_other_module_is_private():
    public = {entry_of(path) for path in SOURCES if not entry_of(path).startswith("_")}
    assert public == {"compat", "distributed", "learn", "llama_cpp", "transformers"}


def test_the_package_and_its_metadata_agree_on_the_version():
    assert causal_attention.__version__ == importlib.metadata.version("causal-attention")
