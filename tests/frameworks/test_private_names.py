"""A private name that PyTorch moves costs the feature that needs it, by name, and no other."""

import json
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from support import needs, python_output

from causal_attention import _torch_internals, compat

SOURCE = Path(_torch_internals.__file__).read_text()
NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCE)))
REFUSES = {
    "_top_saved_tensors_default_hooks": "activate",
    "_current_graph_task_id": "activate",
    "_destroy": "activate",
    "_fused_sdp_choice": "activate",
    "_get_dispatch_mode": "a cache under a mode",
    "_TorchDispatchModeKey": "a cache under a mode",
    "_dispatch_tls_is_dispatch_key_excluded": "forward mode",
    "_assert_async": "assert in a graph",
    "tree_map_only": "lazy tensors",
    "current_tx": "fullgraph",
    "comptime": "hidden steps",
    "TransformGetItemToIndex": "mapped indexing",
}
SLOWS = {
    "_is_torch_function_mode_enabled",
    "_get_current_function_mode_stack",
    "DeviceContext",
    "_profiler_enabled",
    "is_legacy_batchedtensor",
    "_current_level",
}

# The name is gone whenever we look for it. PyTorch's own callers would have followed the move, so
# it is back for them. Each name gets a fork of a process that has imported only PyTorch.
PROGRAM = """
import gc, json, os, pkgutil, warnings
import torch, torch._dynamo
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

x = torch.arange(12.0).view(1, 1, 3, 4).cos()
jacobian = torch.autograd.functional.jacobian

def within(context, call):
    with context:
        return call()

def textbook(x):
    return (x @ x.mT / 2 + torch.full((3, 3), -1e9).triu(1)).softmax(-1) @ x

ROUTES = {
    "forward": lambda f: f(x),
    "backward": lambda f: jacobian(lambda x: f(x).sum(), x),
    "batched backward": lambda f: jacobian(lambda x: f(x).sum(), x, vectorize=True),
    "vmap": lambda f: torch.func.vmap(f)(x[None]),
    "forward mode": lambda f: torch.func.jvp(f, (x,), (x,)),
    "make_fx": lambda f: make_fx(f)(-x)(x),
    "before dispatch": lambda f: make_fx(f, pre_dispatch=True)(-x)(x),
    "jit.trace": lambda f: torch.jit.trace(f, -x, check_trace=False)(x),
    "a default device": lambda f: within(torch.device("cpu"), lambda: f(x)),
}
EXPECTED = {name: route(textbook) for name, route in ROUTES.items()}
torch.testing.assert_close(x, x)  # its imports, once for all forks

def features():
    import causal_attention as ca
    from causal_attention import _torch_internals as internals, compat

    def ours(x):
        return ca.attention(x, x, x, mask=ca.causal(valid=x[0, 0, :, 0] < 2))

    def same(name):
        return lambda: torch.testing.assert_close(ROUTES[name](ours), EXPECTED[name])

    def mapped_indexing():
        internals.MAPS_INDICES = False
        internals.mapped_indexing()

    def fullgraph():
        from torch._dynamo.symbolic_convert import tls
        tls.current_tx = type("Translator", (), {"one_graph": True})
        assert internals.compiles_one_graph()

    return {name: same(name) for name in ROUTES} | {
        "a cache under a mode": lambda: within(
            FlopCounterMode(display=False), lambda: ca.KVCache().attend(x, x, x)
        ),
        "activate": lambda: within(compat.activate(), lambda: None),
        "assert in a graph": lambda: internals.assert_in_graph(torch.tensor(True), ""),
        "lazy tensors": lambda: internals.tree_map_only(int, str, [1]),
        "fullgraph": fullgraph,
        "hidden steps": lambda: internals.compile_time_hook()(None),
        "mapped indexing": mapped_indexing,
    }

def without(name):
    resolve = pkgutil.resolve_name
    module, _, path = name.partition(":")
    *owners, last = path.split(".")

    def resolve_without(wanted):
        if wanted != name:
            return resolve(wanted)
        owner = resolve(f"{module}:{'.'.join(owners)}")
        value = vars(owner)[last]
        delattr(owner, last)
        try:
            return resolve(wanted)
        finally:
            setattr(owner, last, value)

    pkgutil.resolve_name = resolve_without
    errors = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for feature, use in features().items():
            try:
                use()
            except Exception as error:
                errors[feature] = f"{type(error).__name__}: {error}"
    return errors, sorted({str(x.message) for x in caught if x.category is RuntimeWarning})

gc.disable()  # it would copy every page into each fork
for name in NAMES:
    if not os.fork():
        print(json.dumps({name: without(name)}), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def outcomes():
    if not hasattr(os, "fork") or sys.platform == "darwin":
        pytest.skip("needs a safe fork")
    lines = python_output(f"NAMES = {NAMES}{PROGRAM}", OMP_NUM_THREADS="1").splitlines()
    return {name: outcome for line in lines for name, outcome in json.loads(line).items()}


@needs("activate")
@pytest.mark.parametrize("name", NAMES)
def test_a_moved_name_costs_one_feature_and_says_so(name, outcomes):
    errors, warnings = outcomes[name]
    last, lacks = re.split("[:.]", name)[-1], f"has no {name.replace(':', '.')},"
    assert list(errors) == ([REFUSES[last]] if last in REFUSES else []), errors
    assert all(x.startswith("ImportError") and lacks in x for x in errors.values()), errors
    assert [lacks in x for x in warnings] == [True] * (last in SLOWS)


def test_no_private_name_is_used_without_being_looked_up():
    assert not re.search(r"(from|import) torch\S*\._|from torch\S* import _", SOURCE)
    code = re.sub(r'".*?"', "", SOURCE)
    stand_ins = {"torch._C._dispatch_tls_local_include_set", "torch._C._get_tracing_state"}
    assert set(re.findall(r"\btorch(?:\.\w+)*\._(?!_)[\w.]+", code)) == stand_ins


@needs("activate")
@pytest.mark.parametrize("name", ["FUSED_FORWARD", "FUSED_BACKWARD", "SDPA", "FUSED_LAYER"])
def test_a_moved_operator_costs_activate(name, monkeypatch):
    monkeypatch.setattr(_torch_internals, name, "aten::_moved")
    with pytest.raises(ImportError, match=r"no torch\.ops\.aten\._moved, .*compat\.activate\(\)"):
        compat.activate()


@pytest.mark.parametrize("name", ["_ragged_idx", "_maybe_min_seqlen", "_maybe_max_seqlen"])
def test_a_moved_attribute_costs_jagged_tensors(name):
    x = torch.nested.nested_tensor([torch.ones(2, 4)], layout=torch.jagged)
    others = {"_ragged_idx", "_maybe_min_seqlen", "_maybe_max_seqlen"} - {name}
    moved = types.SimpleNamespace(**{other: getattr(x, other) for other in others})
    with pytest.raises(ImportError, match=f"{name}, .*jagged tensors"):
        _torch_internals.ragged_axis(moved), _torch_internals.length_range(moved)
