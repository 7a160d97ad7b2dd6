"""Every entry point under every tracer: traced on one input, and replayed on another."""

import pytest
import torch
from support import needs, skip_before
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import causal_attention as ca
from causal_attention import compat
from causal_attention.distributed import ring_attention
from causal_attention.transformers._layer import attention_forward
from causal_attention.transformers._masks import Request

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

TOKENS = 6


def arguments(variant):
    """q, k, v, valid, documents and a number. The first variant pads and packs nothing."""
    torch.manual_seed(variant)
    key = torch.arange(TOKENS)
    valid = key >= torch.tensor([[0], [2 * variant]])
    return *torch.randn(3, 2, 2, TOKENS, 8), valid, key // 4 * variant, torch.tensor(1 + variant)


def learning(variant):
    q, k, v, *rest = arguments(variant)
    return *(x.detach().requires_grad_() for x in (q, k, v)), *rest


def edges(number):
    return torch.arange(3).clamp(max=1) * number + torch.arange(3) // 2 * (TOKENS - number)


def rows(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def layer(q, k, v, mask, **keywords):
    return attention_forward(None, q, k, v, mask, is_causal=True, **keywords)


def paged(q, k, v, *_):
    pool = ca.PagedKVCache(64)
    return pool.attend(q, k, v, [pool.add(), pool.add()])


ENTRY_POINTS = {
    "attention": lambda q, k, v, valid, documents, n: ca.attention(
        q, k, v, mask=ca.causal(valid=valid, documents=documents, offset=-n), dropout=0.3, seed=n
    ),
    "bidirectional": lambda q, k, v, valid, documents, n: ca.attention(
        q, k, v, mask=ca.bidirectional(valid=valid, documents=documents, window=3), scale=n / 4
    ),
    "bounds and bias": lambda q, k, v, valid, documents, n: ca.attention(
        q,
        k,
        v,
        mask=ca.Mask.from_bounds(n, documents + 4),
        bias=q[..., :TOKENS],
        sinks=k[0, :, 0, 0],
    ),
    "dense": lambda q, k, v, valid, documents, n: ca.attention(
        q, k, v, mask=ca.Mask.from_dense(q[..., :TOKENS] > 0)
    ),
    "joined": lambda q, k, v, valid, documents, n: ca.attention(
        q,
        k,
        v,
        mask=ca.Mask.from_dense(q[..., :TOKENS] > -1)
        & ca.causal(offset=n)
        & ca.bidirectional(valid=valid, documents=documents, window=3),
    ),
    "rule": lambda q, k, v, valid, documents, n: ca.attention(
        q,
        k,
        v,
        mask=ca.Mask.from_function(
            lambda b, h, i, j: (i - j) % n == documents[j], TOKENS, TOKENS, like=q
        ),
    ),
    "weights": lambda q, k, v, valid, *_: ca.weights(q, k, mask=ca.causal(valid=valid)) @ v,
    "merge": lambda q, k, v, valid, *_: ca.merge(
        [ca.attention(q, k, v, mask=ca.causal(valid=x), return_lse=True) for x in (valid, ~valid)]
    )[0],
    "sdpa": lambda q, k, v, *_: compat.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa with a mask": lambda q, k, v, valid, *_: compat.scaled_dot_product_attention(
        q, k, v, valid[:, None, None]
    ),
    "flash": lambda q, k, v, *_: compat.flash_attn_func(*rows(q, k, v), window_size=(1, 2)),
    "flash, packed": lambda q, k, v, valid, documents, n: compat.flash_attn_varlen_func(
        *(x[0] for x in rows(q, k, v)), edges(n), edges(n), TOKENS, TOKENS, causal=True
    ),
    "flash, a window in a tensor": lambda q, k, v, valid, documents, n: compat.flash_attn_func(
        *rows(q[:, :, 2:], k, v),
        window_size=torch.stack([n, 2 * n - 3]),
        alibi_slopes=k[0, :, 0, 0],
    ),
    "flash, stacked": lambda q, k, v, valid, documents, n: compat.flash_attn_varlen_qkvpacked_func(
        torch.stack(rows(q, k, v), 2)[0],
        edges(n),
        TOKENS,
        window_size=(n, 1),
        alibi_slopes=k[:, :, 0, 0],
    ),
    "transformers": lambda q, k, v, valid, *_: layer(
        q, k, v, Request(2, TOKENS, TOKENS, attention_mask=valid).make()
    )[0],
    "transformers, packed": lambda q, k, v, valid, documents, n: layer(
        q[:1], k[:1], v[:1], None, cu_seq_lens_q=edges(n), cu_seq_lens_k=edges(n)
    )[0],
}


def appended(q, k, v, valid, documents, n):
    q, k, v = rows(q, k, v)
    caches, angles = torch.stack([k, v]), k[0, :, 0, :2]
    out, lse = compat.flash_attn_with_kvcache(
        q[:, :2], caches[0], caches[1], v[:, :2], k[:, :2], angles.cos(), angles.sin(), n,
        block_table=(torch.arange(2)[:, None] + n) % 2, window_size=(n, 0), return_softmax_lse=True,
    )  # fmt: skip
    return torch.cat([x.flatten() for x in (out, lse, caches)])


def packed_pages(q, k, v, valid, documents, n):
    q, k, v = rows(q, k, v)
    table = (torch.arange(4).view(2, 2) + n) % 4
    pools = (x.reshape(4, 3, 2, 8) for x in (k, v))
    return compat.flash_attn_varlen_func(
        q[0], *pools, edges(n), edges(n + 2), TOKENS, TOKENS, causal=True, block_table=table
    )


# These read their lengths on the host, inside an operator.
INFERENCE = {
    "flash, cached": lambda q, k, v, valid, documents, n: compat.flash_attn_with_kvcache(
        *rows(q[:1], k, v), cache_seqlens=n
    ),
    "flash, cached, fixed length": lambda q, k, v, *_: compat.flash_attn_with_kvcache(
        *rows(q, k, v), cache_seqlens=4, causal=True
    ),
    "flash, appending": appended,
    "flash, packed pages": packed_pages,
}
# These hold state. They refuse a tracer, by name.
STATEFUL = {
    "KVCache": lambda q, k, v, *_: ca.KVCache().attend(q, k, v),
    "PagedKVCache": paged,
    "ring": lambda q, k, v, valid, *_: ring_attention(q, k, v, mask=ca.causal(valid=valid)),
}


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, valid, documents, n):
        return self.function(q, k, v, valid, documents, n)


class Tape(TorchDispatchMode):
    """A tracer that PyTorch knows nothing of."""

    def __init__(self, function, example):
        super().__init__()
        self.example, self.steps = example, []
        with self:
            self.result = function(*example)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.steps.append((op, (args, kwargs or {}), op(*args, **kwargs or {})))
        return self.steps[-1][2]

    def __call__(self, *inputs):
        values = dict(zip(map(id, self.example), inputs, strict=True))
        for op, given, found in self.steps:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: values.get(id(x), x), given)
            anew = tree_leaves(op(*args, **kwargs))
            values.update(zip(map(id, tree_leaves(found)), anew, strict=True))
        return values[id(self.result)]


def compiled(function, example):
    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend="aot_eager")
    function(*example)
    return function


TRACERS = {
    **{
        f"make_fx, {mode}": lambda f, x, mode=mode: make_fx(Wrapped(f), tracing_mode=mode)(*x)
        for mode in ("real", "fake", "symbolic")
    },
    "make_fx, before dispatch": lambda f, x: make_fx(Wrapped(f), pre_dispatch=True)(*x),
    "jit.trace": lambda f, x: torch.jit.trace(Wrapped(f), x),
    "export": lambda f, x: torch.export.export(Wrapped(f), x).module(),
    "compile": compiled,
    "a dispatch mode": Tape,
}


def with_gradients(function):
    def both(q, k, v, *rest):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        out = function(q, k, v, *rest)
        parts = (out, *torch.autograd.grad(out.square().sum(), (q, k, v)))
        return torch.cat([part.flatten() for part in parts])

    return both


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_replay_follows_new_inputs_and_masks(name, tracer):
    if name == "joined" and tracer in ("compile", "export"):
        skip_before("torch", "2.9")  # Dynamo cannot trace `&` between objects
    function = ENTRY_POINTS[name]
    given = learning if tracer == "compile" else arguments  # one compilation serves both checks
    replay = TRACERS[tracer](function, given(0))
    assert_equal(replay(*given(1)), function(*given(1)))
    torch.testing.assert_close(*(with_gradients(f)(*arguments(1)) for f in (replay, function)))


@pytest.mark.parametrize("tracer", ["make_fx, real", "make_fx, symbolic"])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_traced_backward_pass_follows_them_too(name, tracer):
    function = with_gradients(ENTRY_POINTS[name])
    replay = TRACERS[tracer](function, arguments(0))
    torch.testing.assert_close(replay(*arguments(1)), function(*arguments(1)))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", INFERENCE)
def test_a_replay_follows_new_lengths_and_pages(name, tracer):
    replay = TRACERS[tracer](INFERENCE[name], arguments(0))
    assert_equal(replay(*arguments(1)), INFERENCE[name](*arguments(1)))


@pytest.mark.parametrize("tracer", ["make_fx, symbolic", "compile"])
def test_traced_pages_take_gradients(tracer):
    function = with_gradients(packed_pages)
    if tracer == "compile":
        replay = with_gradients(compiled(packed_pages, learning(0)))
    else:
        replay = TRACERS[tracer](function, arguments(0))
    torch.testing.assert_close(replay(*arguments(1)), function(*arguments(1)))


def test_an_operator_that_reads_lengths_loses_no_tangent():
    q, *rest = arguments(1)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: INFERENCE["flash, cached"](q, *rest), (q,), (q,))
    found = torch.func.jvp(lambda q: packed_pages(q, *rest), (q,), (q,))[1]
    expected = torch.autograd.functional.jvp(lambda q: packed_pages(q, *rest), q, q)[1]
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", INFERENCE)
def test_inductor_takes_the_calls_that_read_lengths(name):
    function = torch.compile(INFERENCE[name], fullgraph=True)
    for variant in range(2):
        given = arguments(variant)
        torch.testing.assert_close(function(*given), INFERENCE[name](*given))


@pytest.mark.parametrize("tracer", [x for x in TRACERS if x not in ("a dispatch mode", "compile")])
@pytest.mark.parametrize("name", STATEFUL)
def test_what_cannot_be_traced_is_refused(name, tracer):
    if tracer == "export":
        skip_before("torch", "2.8")  # it then runs Dynamo, whose refusal the next test has
    cause = "under a tracer or torch.func" if name == "ring" else "is traced; a cache expects"
    with pytest.raises(TypeError, match=cause):
        TRACERS[tracer](STATEFUL[name], arguments(0))


@pytest.mark.parametrize("name", STATEFUL)
def test_what_holds_state_cannot_be_one_compiled_graph(name):
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(STATEFUL[name], arguments(0))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_mode_that_only_looks_on_changes_nothing(name):
    assert_equal(Tape(STATEFUL[name], arguments(1)).result, STATEFUL[name](*arguments(1)))


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_fake_tensors_give_a_fake_result(name):
    expected = ENTRY_POINTS[name](*arguments(1))
    real = arguments(1)
    with FakeTensorMode() as mode:
        found = ENTRY_POINTS[name](*map(mode.from_tensor, real))
    assert (found.fake_mode, found.shape, found.stride()) == (
        mode,
        expected.shape,
        expected.stride(),
    )


@pytest.mark.parametrize("name", ENTRY_POINTS | INFERENCE | STATEFUL)
def test_symbolic_trace_is_refused(name):
    with pytest.raises((TypeError, torch.fx.proxy.TraceError)):
        torch.fx.symbolic_trace(Wrapped((ENTRY_POINTS | INFERENCE | STATEFUL)[name]))


@pytest.mark.parametrize("tracer", ["make_fx, symbolic", "jit.trace"])
def test_a_replay_follows_new_lengths_and_a_new_dim(tracer):
    def function(q, k, v, *_):
        return ca.attention(q, k, v, mask=ca.bidirectional(window=(2, 1)))

    other = torch.randn(3, 2, 5, 4), *torch.randn(2, 3, 2, 9, 4), *arguments(0)[3:]
    assert_equal(TRACERS[tracer](function, arguments(0))(*other), function(*other))


@needs("transformers", "5.0")  # for BERT to take any attention
def test_a_traced_model_follows_new_padding():
    import transformers

    ca.transformers.register()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=9, num_hidden_layers=1, initializer_range=1.0, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="causal_attention")
    model.eval().requires_grad_(False)

    def function(ids, mask):
        return model(ids, attention_mask=mask).last_hidden_state

    ids, padded = torch.arange(12).view(2, 6) % 9, arguments(1)[3].long()
    found = torch.jit.trace(function, (ids, torch.ones_like(ids)))(ids, padded)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, function(ids, padded), atol=1e-4, rtol=1e-4)


@needs("torch", "2.8")
def test_the_operators_stay_out_of_cuda_graphs():
    for name in ("forward", "backward", "backward_with_bias"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.causal_attention, name).default.tags
