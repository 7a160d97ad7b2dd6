"""Jagged nested tensors in the SDPA drop-in, against PyTorch on each sequence."""

import pytest
import torch
from dropin_models import kernel_calls
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

from causal_attention.compat import scaled_dot_product_attention as ours


def jagged(values, lengths, gap=0):
    """(batch, heads, tokens*, dim), or without heads."""
    offsets = torch.tensor([0, *(n + gap for n in lengths)]).cumsum(0)
    nested = torch.nested.nested_tensor_from_jagged(
        values[: offsets[-1]], offsets, torch.tensor(lengths) if gap else None
    )
    return nested.transpose(1, 2) if values.ndim == 3 else nested


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(20, *x, dtype=torch.float64, requires_grad=True) for x in shapes]


@pytest.mark.parametrize("gap", [0, 2])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shapes", [[(4, 8), (2, 8), (2, 5)], [(8,)] * 3, [(1, 8)] * 3])
@pytest.mark.parametrize("key_lengths", [[3, 0, 5, 1], [6, 2, 2, 0]])
def test_each_sequence_attends_alone(key_lengths, shapes, is_causal, gap):
    inputs = leaves(*shapes)
    q, k, v = (
        jagged(inputs[0], [3, 0, 5, 1], gap),
        *(jagged(x, key_lengths, gap) for x in inputs[1:]),
    )
    options = {"is_causal": is_causal, "enable_gqa": q.ndim == 4}
    with kernel_calls() as plans:
        out = ours(q, k, v, **options)
    assert [plan.options.bias for plan in plans] == [None]
    assert out.shape[:-1] == q.shape[:-1]

    def parts(x, lengths):
        return [x.values().narrow(-2, at, n) for at, n in zip(x.offsets(), lengths, strict=False)]

    rows = zip(parts(q, [3, 0, 5, 1]), parts(k, key_lengths), parts(v, key_lengths), strict=True)
    expected = torch.cat([theirs(*row, **options) for row in rows], -2)
    found = torch.cat(parts(out, [3, 0, 5, 1]), -2)
    assert_close(found, expected)
    assert_close(
        *(
            torch.autograd.grad(x.square().sum(), inputs, retain_graph=True)
            for x in (found, expected)
        )
    )


def test_a_block_runs_and_compiles():
    project = torch.nn.Linear(8, 24).double()

    def block(x, attention=ours):
        q, k, v = (y.unflatten(-1, (2, 4)).transpose(1, 2) for y in project(x).chunk(3, -1))
        return x + attention(q, k, v).transpose(1, 2).flatten(-2)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 5], [2, 7, 4]):
        x = jagged(leaves((8,))[0].detach(), lengths)
        expected = [block(row[None], theirs)[0] for row in x.unbind()]
        assert_close(block(x).unbind(), expected)
        assert_close(compiled(x).unbind(), expected)


def test_sequences_that_overlap_are_refused_compiled_too():
    values, offsets = leaves((8,))[0].detach(), torch.tensor([0, 3, 20])
    x = torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor([5, 4]))
    torch.compiler.reset()
    for call in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        with pytest.raises((ValueError, RuntimeError), match="sequences overlap"):
            call(x, x, x)


def test_refusals():
    (values,) = leaves((2, 8))
    x = jagged(values, [3, 5])
    with pytest.raises(ValueError, match="attn_mask is given"):
        ours(x, x, x, torch.ones(1))
    with pytest.raises(TypeError, match="key is not jagged"):
        ours(x, values, values)
    with pytest.raises(ValueError, match="key has 3 sequences"):
        ours(x, *[jagged(values, [3, 4, 1])] * 2)
    with pytest.raises(ValueError, match="value has other offsets"):
        ours(x, x, jagged(values, [4, 4]))
    with pytest.raises(ValueError, match="query has shape"):
        ours(*[x.transpose(1, 2)] * 3)
