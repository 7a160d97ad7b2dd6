"""Programs written on PyTorch's own attention, with `compat.activate()` and without."""

import contextlib
import gc
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from dropin_models import kernel_calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import has, needs
from torch import nn
from torch.nn import attention as registry
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from causal_attention import compat, usage
from causal_attention.compat._activation import NAME, layer, worth

pytestmark = [needs("activate"), pytest.mark.filterwarnings("ignore:.*nested tensors")]
SHAPE = (2, 3, 9, 8)


@pytest.fixture(autouse=True)
def _serve_every_size(monkeypatch):
    monkeypatch.setattr(worth, "_LEAST_WORK", 1)
    monkeypatch.setattr(worth, "_DEARER", 1)
    monkeypatch.setattr(worth, "_THEIRS", ())
    yield
    compat.deactivate()


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(x, dtype=dtype, requires_grad=True) for x in shapes or [SHAPE] * 3]


def with_gradients(out, inputs):
    return out, *torch.autograd.grad(out, inputs, out.detach().cos())


def assert_served(call, count, **tolerances):
    expected = call()
    with compat.activate() as activation:
        found = call()
    assert activation.served == count
    assert_close(found, expected, **tolerances)
    return found, expected


@settings(max_examples=80, deadline=None)
@given(
    st.tuples(st.integers(2, 40), st.integers(2, 40)),
    st.permutations(range(3)),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, "causal", "booleans", "floats"]),
    st.sampled_from([None, 0.3]),
)
def test_results_and_strides_are_pytorchs(lengths, order, kv_heads, kind, scale):
    shapes = (2, 4, lengths[0], 8), *[(2, kv_heads, lengths[1], 8)] * 2
    inputs = leaves(*([shape[axis] for axis in (*order, 3)] for shape in shapes))
    inputs = [x.permute(*map(order.index, range(3)), 3) for x in inputs]
    scores = torch.randn(2, 1, *lengths).double()
    scores[:, :, 0] = -torch.inf  # a query that sees nothing
    mask = {"booleans": scores > 0, "floats": scores}.get(kind)
    options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": True}
    found, expected = assert_served(
        lambda: with_gradients(sdpa(*inputs, mask, **options), inputs), 2
    )
    assert found[0].stride() == expected[0].stride() or kv_heads == 1

    def below_sdpa():
        """A compiled program comes this way, and counts on the gradients' strides too."""
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            return with_gradients(sdpa(*inputs, mask, **options), inputs)

    results = assert_served(below_sdpa, 2)
    for ours, theirs in zip(*results, strict=True):
        assert ours.stride() == theirs.stride() or kv_heads == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_types_and_autocast(dtype):
    inputs = leaves(dtype=torch.float32)
    exact = with_gradients(sdpa(*(x.to(dtype).float() for x in inputs), is_causal=True), inputs)
    with compat.activate() as activation, torch.autocast("cpu", dtype, dtype != torch.float32):
        found = with_gradients(sdpa(*inputs, is_causal=True), inputs)
    assert (activation.served, found[0].dtype) == (2, dtype)
    assert_close(found, exact, check_dtype=False, rtol=0, atol=16 * torch.finfo(dtype).eps)


def test_a_left_padded_row_of_lowest_floats_is_as_in_pytorch():
    inputs = leaves(dtype=torch.float32)
    mask = torch.full((9, 9), torch.finfo(torch.float32).min).triu()

    def call():
        out = sdpa(*inputs, mask)
        return out, *torch.autograd.grad(out[:, :, 1:].square().sum(), inputs)

    assert_served(call, 2)


@pytest.mark.parametrize("huge", [-1e9, torch.finfo(torch.float32).min])
def test_a_huge_mask_on_a_whole_row_has_the_gradient_of_the_steps(huge):
    inputs, mask = leaves(dtype=torch.float32), torch.zeros(9, 9)
    mask[2] = huge
    with registry.sdpa_kernel(registry.SDPBackend.MATH):
        expected = with_gradients(sdpa(*inputs, mask), inputs)
    with compat.activate() as activation:
        assert_close(with_gradients(sdpa(*inputs, mask), inputs), expected)
    assert activation.served == 2


@pytest.mark.parametrize("shapes", [[SHAPE] * 3, [SHAPE[1:]] * 3])
@pytest.mark.parametrize("first", [False, True])
def test_the_switch_may_turn_between_forward_and_backward(first, shapes):
    inputs, mask = leaves(*shapes), torch.ones(9, 9).tril(-1).bool()
    expected = with_gradients(sdpa(*inputs, mask), inputs)
    for call in (sdpa, lambda *x: checkpoint(sdpa, *x, use_reentrant=False)):
        compat.activate() if first else compat.deactivate()
        out = call(*inputs, mask)
        compat.deactivate() if first else compat.activate()
        assert_close(with_gradients(out, inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_its_dropout_after_deactivation(reentrant):
    q, k, v = leaves()
    with compat.activate():
        out = checkpoint(lambda v: sdpa(q, k, v, dropout_p=0.5), v, use_reentrant=reentrant)
    out.sum().backward()
    assert_close((v.grad * v).sum(), out.sum())  # it is linear in v


@pytest.mark.parametrize(
    "shapes",
    [[(3, 9, 8)] * 3, [(9, 8)] * 3, [(2, *SHAPE)] * 3, [SHAPE, SHAPE, (2, 3, 9, 4)]],
)
def test_what_pytorch_does_not_fuse_has_two_derivatives(shapes):
    inputs, mask = leaves(*shapes), torch.rand(9, 9).tril(-1) > 0.3

    def call():
        out = sdpa(*inputs, mask).mul_(2)
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        plain = torch.autograd.grad(out.square().sum(), inputs, retain_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), inputs)
        return out.view(-1), first, plain, second

    assert_served(call, 4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [None, "causal", "booleans", "floats"])
@pytest.mark.parametrize(
    "shapes", [[SHAPE] * 3, [SHAPE[1:]] * 3, [(2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 4)]]
)
def test_dropout_drops_what_pytorch_does_with_gradients_on_or_off(shapes, kind, dtype):
    inputs, scores = leaves(*shapes, dtype=dtype), torch.randn(shapes[0][-2], 9, dtype=dtype)
    scores[0] = -torch.inf
    mask = {"booleans": scores > 0, "floats": scores}.get(kind)

    def call():
        torch.manual_seed(1)
        out = sdpa(*inputs, mask, 0.3, kind == "causal", enable_gqa=True)
        return with_gradients(out, inputs) if out.requires_grad else out, torch.get_rng_state()

    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_served(call, 1 + torch.is_grad_enabled())


def test_dropout_is_served_with_both_derivatives():
    def call(*inputs):
        torch.manual_seed(3)
        return sdpa(*inputs, dropout_p=0.4, is_causal=True, enable_gqa=True)

    inputs = leaves((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2))
    with compat.activate() as activation:
        fused = with_gradients(call(*inputs), inputs)
        assert activation.served == 2
        by_steps = torch.autograd.grad(call(*inputs), inputs, fused[0].cos(), create_graph=True)
        assert_close(fused[1:], by_steps)
        with torch.enable_grad():
            assert torch.autograd.gradgradcheck(call, inputs)


@pytest.mark.parametrize(("shape", "dropout"), [(SHAPE, 0.1), (SHAPE[1:], 0)])
def test_what_pytorch_does_not_fuse_may_be_written_to(shape, dropout):
    def call():
        first, second = leaves(shape, shape)
        q, k = first * 1, second * 1
        q += sdpa(q, k, second, dropout_p=dropout)
        k *= q
        with torch.no_grad():
            plain = sdpa(q, k, k, dropout_p=dropout)
        plain += first
        return with_gradients(k + plain, (first, second))

    assert_served(call, 3)


@pytest.mark.parametrize(("shape", "dropout"), [(SHAPE, 0), (SHAPE, 0.1), (SHAPE[1:], 0)])
def test_a_gradient_of_zeros_that_has_no_memory(shape, dropout):
    inputs = leaves(*[shape] * 3)
    with compat.activate():
        found = torch.autograd.grad(sdpa(*inputs, dropout_p=dropout).sgn().sum(), inputs)
    assert not any(x.any() for x in found)


def test_our_own_code_is_not_compiled_for_a_caller_that_is_not():
    def caller(x):
        for _ in range(2):
            x = sdpa(x, x, x)
            if x.isnan().any():  # a break in a loop, so the compiler gives up
                break
        return x

    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(caller, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_served(lambda: compiled(leaves()[0]), 2)
    assert not graphs


def test_usage_counts_each_call_once_with_its_reason(monkeypatch):
    monkeypatch.setattr(worth, "_LEAST_WORK", 1000)
    (q, k, v), tiny = leaves(), torch.ones(1, 1, 2, 2)
    with compat.activate(), usage() as seen:
        sdpa(q, k, v).sum().backward()
        checkpoint(sdpa, q, k, v, use_reentrant=False)
        checkpoint(sdpa, q[0], k[0], v[0], use_reentrant=False)
        sdpa(tiny, tiny, tiny), sdpa(tiny[0], tiny[0], tiny[0])
    assert seen.served == 3
    assert seen.passed_on == {"an unfused call in a checkpoint": 1, "too small to gain": 2}


def test_a_large_boolean_mask_never_becomes_floats():
    with compat.activate(), kernel_calls() as plans:
        sdpa(*leaves(*[(1, 1, 300, 8)] * 3), torch.ones(300, 300).tril().bool())
    assert [x.options.bias for x in plans] == [None]


def test_what_we_cannot_serve_runs_in_pytorch():
    q, k, v, bias, wide = leaves(SHAPE, SHAPE, SHAPE, (9, 9), (1, 1, 4, 1025))
    assert_served(lambda: with_gradients(sdpa(q, k, v, bias), (q, bias)), 2)
    assert_served(lambda: with_gradients(sdpa(wide, wide, wide), wide), 0)
    assert_served(lambda: sdpa(q[:0], k[:0], v[:0]), 0)
    assert_served(lambda: torch.func.jvp(lambda x: sdpa(x, k[0], v[0]), (q[0],), (k[0],)), 0)
    with registry.sdpa_kernel(registry.SDPBackend.MATH):
        assert_served(lambda: with_gradients(sdpa(q, k, v), q), 0)
    assert_served(lambda: torch.func.grad(lambda x: sdpa(x, k, v).sum())(q), 2)


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.ones(2, 3, 9, 7)},
        {"key": torch.ones(2, 2, 9, 8), "value": torch.ones(2, 2, 9, 8)},
        {"value": torch.ones(SHAPE).half()},
        {"attn_mask": torch.ones(4, 9)},
        {"attn_mask": torch.ones(9, 9).int()},
        {"attn_mask": torch.ones(9, 9), "is_causal": True, "dropout_p": 0.1},
        {"query": torch.ones(8)},
    ],
)
def test_a_bad_call_gets_pytorchs_error(change):
    messages = []
    for context in (contextlib.nullcontext, compat.activate):
        with context(), pytest.raises(RuntimeError) as error:
            sdpa(**dict.fromkeys(("query", "key", "value"), torch.ones(SHAPE)) | change)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_a_small_call_is_left_to_pytorch(monkeypatch):
    monkeypatch.undo()
    small, large = torch.randn(1, 1, 8, 8), torch.randn(1, 8, 512, 64)
    assert_served(lambda: sdpa(small, small, small), 0)
    assert_served(lambda: sdpa(large, large, large), 1)


def test_other_threads_and_inference_mode_are_served():
    q, k, v = leaves()
    thread = threading.Thread(target=sdpa, args=(q, k, v))
    with compat.activate() as activation, kernel_calls() as plans:
        thread.start()
        thread.join()
    assert activation.served == len(plans) == 1
    with torch.inference_mode():
        assert_served(lambda: (sdpa(q, k, v), sdpa(q[0], k[0], v[0])), 2)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks", ["", "padding", "future", "padding and future"])
def test_transformer_modules(masks, training, batch_first):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=batch_first)
    model = nn.TransformerEncoder(block, 2, enable_nested_tensor=batch_first).train(training)
    x = torch.randn((3, 9, 16) if batch_first else (9, 3, 16))
    padding = torch.arange(9) >= torch.tensor([[9], [4], [6]]) if "padding" in masks else None
    future = torch.ones(9, 9).triu(1).bool() if "future" in masks else None

    @torch.set_grad_enabled(training)
    def call():
        out = model(x, future, padding)
        return with_gradients(out, list(model.parameters())) if training else out

    assert_served(call, 4 if training else 2)


@pytest.mark.parametrize("is_worth_it", [False, True])
@pytest.mark.parametrize("name", ["src_mask", "src_key_padding_mask"])
def test_a_layers_float_mask_is_added_with_gradients_on_or_off(name, is_worth_it, monkeypatch):
    monkeypatch.setattr(layer, "_LAYER_COST", 1 if is_worth_it else 2**40)
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x, mask = torch.randn(3, 9, 16), torch.randn(9 if name == "src_mask" else 3, 9)
    mask[:, 4] = -torch.inf
    expected = block(x, **{name: mask})
    with compat.activate() as activation, torch.no_grad():
        assert_close(block(x, **{name: mask}), expected)
        mask[0, 0] = torch.nan
        assert block(x, **{name: mask})[0, 0].isnan().all()
    assert activation.served == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_program_follows_the_switch(backend):
    def model(q, k, v):
        return sdpa(q.sin(), k, v, is_causal=True).transpose(1, 2).flatten(2) + 1

    torch.compiler.reset()
    inputs, compiled = leaves(), torch.compile(model, fullgraph=True, backend=backend)
    with compat.activate():
        assert_close(*(with_gradients(f(*inputs), inputs) for f in (compiled, model)))
    assert_served(lambda: with_gradients(compiled(*inputs), inputs), 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_is_the_same_program():
    class Calls(nn.Module):
        def forward(self, x):
            return sdpa(x, x, x, is_causal=True), sdpa(x[0], x[0], x[0], dropout_p=0.1)

    def programs():
        shapes = [{2: torch.export.Dim("tokens")}]
        program = torch.export.export(Calls(), (torch.ones(SHAPE),), dynamic_shapes=shapes)
        return [x.graph_module.code for x in (program, program.run_decompositions())]

    with compat.activate():
        found = programs()
    assert found == programs()
    assert "scaled_dot_product" not in found[1]


def test_blocks_nest_and_everything_is_restored():
    def tables():
        names = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]

    before, inputs = tables(), leaves()
    with pytest.raises(ZeroDivisionError), compat.activate() as outer:
        with compat.activate() as inner:
            sdpa(*inputs)
        sdpa(*inputs)
        assert not has("torch", "2.13") or registry.current_flash_attention_impl() == NAME
        raise ZeroDivisionError
    sdpa(*inputs)
    compat.deactivate()
    assert (outer.served, inner.served) == (2, 1)
    assert not has("torch", "2.13") or registry.current_flash_attention_impl() is None
    assert tables() == before


def test_a_kernel_outlives_deactivation_for_threads_that_are_entering_it():
    earlier = [x for x in gc.get_objects() if is_one_of_our_kernels(x)]
    with compat.activate():
        kernels = (x for x in gc.get_objects() if is_one_of_our_kernels(x))
        alive = [weakref.ref(x) for x in kernels if x not in earlier]
    gc.collect()
    assert alive
    assert all(reference() for reference in alive)


def is_one_of_our_kernels(x):
    return type(x) is types.FunctionType and x.__qualname__ == "never_compiled.<locals>.entry"


@needs("torch", "2.13")
def test_pytorchs_registry_switches_us_and_keeps_another_library():
    class Other:
        def remove(self):
            pass

    with kernel_calls() as plans:
        registry.activate_flash_attention_impl("causal_attention")
        sdpa(*leaves())
        registry.register_flash_attention_impl("other", register_fn=Other)
        registry.activate_flash_attention_impl("other")
        sdpa(*leaves())
    assert len(plans) == 1
    assert_served(lambda: sdpa(*leaves()), 1)
    assert registry.current_flash_attention_impl() == "other"
    registry.restore_flash_attention_impl()


def test_a_program_that_never_deactivates_starts_and_ends_in_silence():
    code = "from causal_attention import compat; compat.activate()"
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("function", [sdpa, compat.scaled_dot_product_attention])
def test_the_kernel_has_its_name_in_the_profiler(function):
    inputs = leaves()
    with compat.activate(), torch.profiler.profile() as profile:
        with torch.no_grad():
            function(*inputs)
        function(*inputs).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["causal_attention::kernel_forward"] == 2
    assert counts["causal_attention::kernel_backward"] == 1
