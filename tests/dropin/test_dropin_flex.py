"""`compat.flex_attention`: well-known patterns, block masks, compiling and refusals."""

import inspect
import math

import pytest
import torch
from dropin_flex import assert_matches, dense, learned, leaves
from support import has, needs
from torch.nn import functional as F
from torch.nn.attention import flex_attention as theirs
from torch.testing import assert_close

from causal_attention import attention, usage
from causal_attention.compat import flex_attention

BUCKETS, GATES, NEAR = learned(32, 4), learned(2, 4, 300), learned(4, 7, 7)
WIDTH = 20


def t5(s, b, h, i, j):
    distance = (i - j).clamp(min=0)
    far = 16 + (torch.log(distance.float() / 16) / math.log(128 / 16) * 16).long()
    return s + BUCKETS[torch.where(distance < 16, distance, far.clamp(max=31)), h]


def alibi(s, b, h, i, j):
    return s - torch.exp2(-(h + 1) * 8.0 / 4) * (i - j).abs()


def softcap(s, b, h, i, j):
    return 1.5 * torch.tanh(s / 1.5)


def neighbourhood(s, b, h, i, j):
    down, across = j // WIDTH - i // WIDTH, j % WIDTH - i % WIDTH
    bias = NEAR[h, (down + 3).clamp(0, 6), (across + 3).clamp(0, 6)]
    return torch.where((down.abs() <= 3) & (across.abs() <= 3), s + bias, -math.inf)


def forgetting(s, b, h, i, j):
    kept = F.logsigmoid(GATES + 4).cumsum(2)
    return s + kept[b, h, i] - kept[b, h, j]


def causal(b, h, i, j):
    return i >= j


def block_mask(rule, batch=None, heads=None, queries=300, keys=300, **options):
    return theirs.create_block_mask(rule, batch, heads, queries, keys, device="cpu", **options)


@pytest.mark.parametrize("score_mod", [None, t5, alibi, softcap, neighbourhood, forgetting])
def test_well_known_functions(score_mod):
    inputs = leaves(queries=300, keys=300)
    assert_matches(inputs, score_mod, block_mask(causal), (BUCKETS, GATES, NEAR))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types(dtype):
    table, within = learned(4, 200, dtype=dtype), 4 * torch.finfo(dtype).eps
    score_mod = lambda s, b, h, i, j: s + table[h, i - j]  # noqa: E731
    assert_matches(leaves(dtype=dtype), score_mod, captured=[table], within=within)


@needs("torch", "2.13")
@pytest.mark.filterwarnings("ignore")
def test_the_signature_and_the_results_are_pytorchs():
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert parameters(flex_attention) == parameters(theirs.flex_attention)
    q, k, v = (x.detach() for x in leaves(kv_heads=4))
    mask = block_mask(lambda b, h, i, j: i > j, 2, None, 37, 150)
    found, expected = (
        f(q, k[:1], v[:1], softcap, mask, 0.3, return_aux=theirs.AuxRequest(lse=True))
        for f in (flex_attention, theirs.flex_attention)
    )
    assert_close(found, expected)
    _, aux = flex_attention(q, k, v, return_aux=theirs.AuxRequest(max_scores=True))
    assert_close(aux, theirs.AuxOutput(None, (q @ k.mT).amax(3) / math.sqrt(8)))


@pytest.mark.parametrize("size", [128, 32, 48, 256, (64, 128)])
def test_a_block_mask_of_any_block_size(size):
    documents = torch.arange(300) // torch.tensor([[70], [200]])

    def rule(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (j <= i + 30 * h)

    inputs, mask = leaves(queries=290, keys=300), block_mask(rule, 2, 4, 290, BLOCK_SIZE=size)
    assert_matches(inputs, softcap, mask)
    assert_close(attention(*inputs, mask=mask), dense(*inputs, None, rule)[0].float())


def test_blocks_overrule_the_rule_which_runs_only_where_they_are_partial():
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]])
    full = torch.tensor([[[0, 1]]], dtype=torch.int32), torch.tensor([[[[0, 1], [0, 1]]]])
    mask = theirs.BlockMask.from_kv_blocks(counts, indices.int(), full[0], full[1].int())
    mask.mask_mod = lambda b, h, i, j: (i + j) % 2 == 0

    def meaning(b, h, i, j):
        return torch.where(i // 128 == j // 128, (i + j) % 2 == 0, i > j)

    q, k, v = leaves(queries=256, keys=256, kv_heads=4)
    assert_close(flex_attention(q, k, v, block_mask=mask), dense(q, k, v, None, meaning)[0].float())


def test_an_index_may_be_out_of_range_on_hidden_pairs():
    table, inputs = learned(9), leaves(queries=300, keys=300, kv_heads=4)
    mask = block_mask(lambda b, h, i, j: (i >= j) & (i - j < 9))
    found = flex_attention(*inputs, lambda s, b, h, i, j: s + table[i - j], mask)
    expected = dense(*inputs, lambda s, b, h, i, j: s + table[(i - j).clamp(0, 8)], mask.mask_mod)[
        0
    ]
    assert_close(
        *(torch.autograd.grad(x.sum(), table) for x in (found, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_whole_and_sees_new_values(backend):
    reach, slope = torch.tensor(100), learned(4)

    def score_mod(s, b, h, i, j):
        return softcap(t5(s, b, h, i, j), b, h, i, j) - slope[h] * (i - j) / 300

    torch.compiler.reset()
    mask = block_mask(theirs.and_masks(causal, lambda b, h, i, j: i - j < reach))
    compiled = torch.compile(flex_attention, fullgraph=True, backend=backend)
    inputs = leaves(queries=300, keys=300)
    assert_matches(inputs, score_mod, mask, [BUCKETS, slope], call=compiled)
    slope.data *= 2
    reach -= 9
    with torch.compiler.set_stance("fail_on_recompile"):
        for call in (compiled, flex_attention):
            assert_matches(inputs, score_mod, mask, [BUCKETS, slope], call=call)
    assert_matches(inputs, None, call=compiled)


@pytest.mark.filterwarnings("ignore:While compiling")
@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
def test_a_module_with_a_learned_table_is_traced(tracer):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(learned(4, 150).detach())

        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s + self.table[h, (i - j).abs()])

    torch.compiler.reset()
    layer, inputs = Layer(), tuple(leaves(kv_heads=4))
    if tracer == "compile":
        traced = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        traced = torch.export.export(layer, inputs, strict="strict" in tracer).module()
    losses = [(x(*inputs).square().sum(), [*x.parameters()]) for x in (traced, layer)]
    torch.testing.assert_close(*(torch.autograd.grad(*x) for x in losses))


def every_operator(s, b, h, i, j):
    total = abs(s) + abs(-abs(i - j)) / 9 + 2 / (s * s + 1) + 2**s + (1 - s) ** 2 + (+s) % 3
    total -= (3 & j) + (j | i) % 5 + (j ^ 3) // 7 + 7 % (j + 1) + (1 << h) + (~j >> 4)
    total = total + F.tanh(abs(s)) + F.sigmoid(i - j)
    return total / 9 + (3 < j) + (s >= 0) + (i != j)  # noqa: SIM300


@pytest.mark.filterwarnings("ignore:While compiling")
@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=needs("torch", "2.13"))])
def test_a_compiler_hides_no_operator(exports):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v, every_operator, mask)

    torch.compiler.reset()
    mask = block_mask(lambda b, h, i, j: abs(i - j) < 9, None, None, 37, 150)
    inputs = tuple(leaves(kv_heads=4))
    if exports:
        traced = torch.export.export(Layer(), inputs, strict=True).module()
    else:
        traced = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*inputs), Layer()(*inputs))


def test_a_compiled_rule_keeps_its_numbers_whole():
    times = 1.7e9 + torch.arange(300).double()
    mask = block_mask(lambda b, h, i, j: (1.7e9 + 103.5 - times[j] > 0) & (5 - i % 7 != 0.1))
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    assert_matches(leaves(queries=300, keys=300), None, mask, call=compiled)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_partly_indexed_tensor_has_its_other_axes(compiles):
    def score_mod(s, b, h, i, j):
        rows = GATES[b]
        return s + rows[h][j % (rows.shape[-1] - len(rows))] * rows[h].numel() / 300

    torch.compiler.reset()
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    inputs, (_, heads, length) = leaves(kv_heads=4), GATES.shape
    found = (compiled if compiles else flex_attention)(*inputs, score_mod)
    expected = flex_attention(
        *inputs, lambda s, b, h, i, j: s + GATES[b, h, j % (length - heads)] * length / 300
    )
    assert torch.equal(found, expected)


def test_a_second_derivative_is_refused():
    q, k, v = leaves(kv_heads=4)
    with pytest.raises(ValueError, match="create_graph is True"):
        torch.autograd.functional.jvp(lambda x: flex_attention(x, k, v), q, q)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def partly_constant(s, b, h, i, j):
    with torch.no_grad():
        constant = s.tanh()
    return s - constant


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: Reversed.apply(s),
        lambda s, b, h, i, j: s + Reversed.apply(GATES[b, h, j]),
        partly_constant,
        lambda s, b, h, i, j: s - s.data / 2,
    ],
)
def test_a_function_that_changes_its_gradient_unseen_is_refused(score_mod, compiles):
    torch.compiler.reset()
    call = torch.compile(flex_attention, backend="aot_eager") if compiles else flex_attention
    # An older compiler wraps our error in its own.
    with pytest.raises(RuntimeError, match="detach" if has("torch", "2.13") else "cannot fuse"):
        call(*leaves(kv_heads=4), score_mod)


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s if i > j else -s, "torch.where"),
        (lambda s, b, h, i, j: s + GATES[b, h].sum(), "sum"),
        (lambda s, b, h, i, j: s + GATES[b, :, j], "slice"),
        (lambda s, b, h, i, j: s + GATES[b, h], "whole axis"),
    ],
)
def test_what_cannot_be_fused_is_refused_with_its_line(score_mod, named):
    with pytest.raises(NotImplementedError, match=named) as error:
        flex_attention(*leaves(kv_heads=4), score_mod)
    assert f"{__file__}, line {score_mod.__code__.co_firstlineno}: " in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"block_mask": block_mask(causal)}, "made for 300 queries and 300 keys"),
        ({"block_mask": block_mask(causal, 3, None, 37, 150)}, "batch, heads"),
        ({"block_mask": causal}, "expected a BlockMask"),
        ({"score_mod": lambda *_: None}, "returned a NoneType"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flex_attention(*leaves(), **{"enable_gqa": True} | change)


def test_another_device_goes_to_pytorch(monkeypatch):
    monkeypatch.setattr(theirs, "flex_attention", lambda *given: given[3])
    x = torch.ones(1, 1, 2, 2, device="meta")
    with usage() as seen:
        assert flex_attention(x, x, x, softcap) is softcap
    assert (seen.served, sum(seen.passed_on.values())) == (0, 1)
