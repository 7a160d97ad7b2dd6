import copy

import numpy as np
import pytest
import torch
from support import python_output
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from causal_attention import (
    KVCache,
    Mask,
    PagedKVCache,
    attention,
    causal,
    merge,
    set_num_threads,
    weights,
)
from causal_attention._backends import cpu
from causal_attention._frameworks.torch import operators
from causal_attention._plan import Options, make_plan

DOCUMENTS = [0, 0, 0, 1, 1, 2]


def inputs(tokens=6, dtype=torch.float64, grad=True, batch=2):
    generator = torch.Generator().manual_seed(tokens)
    return [
        torch.randn(batch, heads, tokens, 4, generator=generator).to(dtype).requires_grad_(grad)
        for heads in (2, 1, 1)
    ]


def with_gradients(function, *arguments):
    out = function(*arguments)
    leaves = [x for x in arguments if getattr(x, "requires_grad", False)]
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernel_works_in_the_tensors_own_memory(dtype, monkeypatch):
    seen, forward = [], cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *args: seen.extend(args) or forward(*args))
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(dtype=dtype))
    out = attention(q, k, v)
    assert list(map(id, (seen[1], *seen[2][:2], seen[3][0]))) == list(map(id, (q, k, v, out)))
    assert out.dtype == dtype
    assert out.transpose(1, 2).is_contiguous()


def test_threads_follow_pytorch_until_they_are_set(monkeypatch):
    counts = []
    monkeypatch.setattr(cpu, "forward", lambda *args: counts.append(args[4]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    attention(*inputs())
    set_num_threads(3)
    attention(*inputs())
    assert counts == [7, 3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": causal(window=2, keep_first=1), "softcap": 1.5, "alibi": [0.1, 0.3]},
        {"mask": causal(documents=DOCUMENTS, valid=[0, 1, 1, 1, 0, 1]), "bias": np.eye(6)},
        {"dropout": 0.4, "seed": 2**64 - 1},
    ],
)
def test_gradcheck(options):
    def call(q, k, v, sinks):
        return attention(q, k, v, sinks=sinks, return_lse=True, **options)

    sinks = torch.tensor([0.5, -1], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (*inputs(), sinks), check_batched_grad=True)


def test_weights_and_merge_are_differentiable():
    def merged(q, k, v):
        halves = (causal(valid=torch.arange(6) % 2 == parity) for parity in (0, 1))
        return merge(attention(q, k, v, mask=mask, return_lse=True) for mask in halves)[0]

    q, k, v = inputs()
    torch.testing.assert_close(with_gradients(merged, q, k, v), with_gradients(attention, q, k, v))
    assert torch.autograd.gradcheck(lambda q, k: weights(q, k, softcap=2, sinks=[0, 1]), (q, k))


def test_merging_rows_that_see_nothing_gives_zero_gradients():
    q, k, v = inputs()
    nothing = attention(q, k, v, mask=Mask.from_bounds(0, 0), return_lse=True)
    assert not any(g.any() for g in torch.autograd.grad(merge([nothing] * 2)[0].sum(), (q, k, v)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", [None, causal(documents=DOCUMENTS, window=2)])
def test_opcheck(dtype, mask):
    q, k, v = inputs(dtype=dtype)
    q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    sinks = torch.zeros(2, requires_grad=True)
    bias = torch.zeros(6, 6, requires_grad=mask is None)
    plan = make_plan(q, k, v, Options(mask, sinks=sinks, bias=bias, dropout=0.1, seed=1))
    report = torch.library.opcheck(operators.forward_op, operators.flatten(plan, q, k, v))
    assert set(report.values()) == {"SUCCESS"}


def test_autocast_lowers_the_inputs_and_gradients_keep_their_type():
    q, k, v = inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v.bfloat16())
    assert_equal(out, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_manual_seed_and_survives_checkpointing(reentrant):
    def run(wrap):
        torch.manual_seed(5)
        q, k, v = inputs()
        out = wrap(lambda *x: attention(*x, dropout=0.5), q, k, v)
        out.square().sum().backward()
        return out, q.grad, k.grad, v.grad

    plain = run(lambda f, *x: f(*x))
    assert_equal(run(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)), plain)
    assert not torch.equal(attention(*inputs(), dropout=0.5), plain[0])


def test_backward_uses_the_scale_and_the_seed_of_the_forward_pass():
    def gradients(change):
        q, k, v = inputs()
        scale, seed = (torch.nn.Parameter(torch.tensor(x), False) for x in (0.5, 7))
        out = attention(q, k, v, scale=scale, dropout=0.5, seed=seed)
        scale += change
        seed += change
        return torch.autograd.grad(out.square().sum(), (q, k, v))

    assert_equal(gradients(1), gradients(0))


def test_per_sample_gradients_with_a_mask_for_each_sample():
    def loss(q, k, v, documents):
        return attention(q, k, v, mask=causal(documents=documents)).square().sum()

    q, k, v = inputs()
    documents = torch.tensor([DOCUMENTS, DOCUMENTS[::-1]])
    expected = torch.autograd.grad(loss(q, k, v, documents), (q, k, v))
    assert_equal(torch.func.vmap(torch.func.grad(loss, (0, 1, 2)))(q, k, v, documents), expected)
    assert_equal(torch.func.grad(loss)(q, k, v, documents.numpy()), expected[0])
    shared = torch.func.vmap(attention, (0, None, None))(q, k[0], v[0])
    assert_equal(shared[1], attention(q[1], k[0], v[0]))


def test_jacobians_by_reverse_mode():
    q, k, v = (x[0, 0] for x in inputs(grad=False))
    expected = torch.autograd.functional.jacobian(lambda q: attention(q, k, v), q)
    assert_equal(torch.func.jacrev(attention)(q, k, v), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_dynamic_shapes_and_a_mask_argument(backend):
    def call(q, k, v, mask):
        return attention(q, k, v, mask=mask, scale=q.shape[-1] ** -0.5, alibi=[0.1, 0.2]) * 2

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((6, "default"), (9, "fail_on_recompile"), (70, "fail_on_recompile")):
        mask = causal(window=tokens - 3, documents=torch.arange(tokens) // 5, offset=0)
        arguments = (*inputs(tokens), mask)
        with torch.compiler.set_stance(stance):
            assert_equal(with_gradients(compiled, *arguments), with_gradients(call, *arguments))


def test_compile_with_masks_built_inside():
    def call(q, k, v, valid):
        keys = k.shape[2]
        near = causal(valid=valid, window=3, offset=keys - q.shape[2])
        far = Mask.from_bounds(0, (torch.arange(keys) - 2).clamp(min=0))
        out, _ = merge([attention(q, k, v, mask=m, return_lse=True) for m in (near, far)])
        return out + weights(q, k) @ v + attention(q[0], k[0], v[0], dropout=0.5)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (6, 9):
        results = []
        for function in (compiled, call):
            torch.manual_seed(0)
            results.append(with_gradients(function, *inputs(tokens), torch.arange(tokens) != 1))
        torch.testing.assert_close(*results)


def squared(function):
    return lambda *arguments: function(*arguments).square().sum()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(squared(f)),
    "vmap": torch.func.vmap,
    "vmap of grad": lambda f: torch.func.vmap(torch.func.grad(squared(f))),
    "grad of vmap": lambda f: torch.func.grad(squared(torch.func.vmap(f))),
    "jacrev": lambda f: torch.func.jacrev(lambda *x: f(*x).sum((0, 2, 3))),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in TRANSFORMS),
        pytest.param("vmap of grad", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiled_transforms(name, backend):
    def ours(x, documents):
        return attention(x, x, x, mask=causal(documents=documents), bias=x[..., :1].mT)

    def textbook(x, documents):
        visible = (documents[..., :, None] == documents[..., None, :]).tril().unsqueeze(-3)
        return torch.where(visible, x @ x.mT / 2 + x[..., :1].mT, -torch.inf).softmax(-1) @ x

    compiled = torch.compile(TRANSFORMS[name](ours), fullgraph=True, backend=backend)
    for order in (1, -1):
        given = inputs(grad=False)[0] * order, torch.tensor([DOCUMENTS[::order], [0] * 6])
        torch.testing.assert_close(compiled(*given), TRANSFORMS[name](textbook)(*given))


def test_a_compiled_second_derivative_is_right_or_refused():
    x = inputs(2, grad=False)[0][0, 0]
    plain = torch.func.grad(squared(lambda x: attention(x, x, x)))
    masked = torch.func.grad(squared(lambda x: attention(x, x, x, mask=causal(valid=x[:, 0] < 9))))
    for function in (torch.func.grad(squared(plain)), lambda x: torch.func.jvp(masked, (x,), (x,))):
        torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x), function(x))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"would freeze .* outside torch\.compile"):
        torch.compile(torch.func.grad(squared(masked)), backend="aot_eager")(x)


def test_forward_mode_under_a_dispatch_mode():
    q, k, v = inputs(grad=False)
    expected = torch.func.jvp(attention, (q, k, v), (q, k, v))
    with FlopCounterMode(display=False):
        assert_equal(torch.func.jvp(attention, (q, k, v), (q, k, v)), expected)


def test_an_exported_program_takes_transforms_and_loses_no_tangent():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x)

    x = inputs(grad=False)[0]
    program = torch.export.export(Layer(), (x,)).module()
    for transform in (
        lambda f: torch.func.grad(squared(f))(x),
        lambda f: torch.func.jvp(f, (x,), (x,)),
    ):
        assert_equal(transform(program), transform(Layer()))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"torch\.func\.jvp"):
        program(forward_ad.make_dual(x, x))


def test_the_first_call_of_a_process_can_be_a_compiled_one():
    source = """
    import torch, causal_attention as ca
    call = lambda x: ca.attention(x, x, x, mask=ca.causal(window=2))
    print(torch.compile(call, fullgraph=True, backend="eager")(torch.ones(3, 2)).sum().item())
    """
    assert python_output(source) == "6.0"


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, documents):
            return attention(q, k, v, mask=causal(documents=documents, window=4))

    def arguments(tokens):
        return *inputs(tokens, grad=False), torch.arange(tokens) // 5

    tokens = torch.export.Dim("tokens", min=2)
    shapes = [{2: tokens}] * 3 + [{0: tokens}]
    program = torch.export.export(Layer(), arguments(6), dynamic_shapes=shapes, strict=strict)
    assert_equal(program.module()(*arguments(11)), Layer()(*arguments(11)))


@pytest.mark.parametrize(("name", "shape"), [("alibi", (2,)), ("scale", ())])
def test_an_option_that_needs_a_gradient_is_refused(name, shape):
    q, k, v = inputs(grad=False)
    with pytest.raises((ValueError, TypeError), match=f"{name} .*needs a gradient"):
        attention(q, k, v, **{name: torch.ones(shape, requires_grad=True)})
    with pytest.raises((ValueError, TypeError), match=f"{name} .*needs a gradient"):
        torch.func.grad(lambda x: attention(q, k, v, **{name: x}).sum())(torch.ones(shape))


def test_frameworks_cannot_be_mixed():
    q, k, v = inputs(grad=False)
    with pytest.raises(TypeError, match="k is a numpy array; expected torch"):
        attention(q, k.numpy(), v)
    with pytest.raises(TypeError, match="v is a torch array; expected numpy"):
        attention(q.numpy(), k.numpy(), v)


def test_meta_tensors_give_shapes():
    out = attention(*(x.to("meta") for x in inputs()))
    assert (out.shape, out.device.type) == ((2, 2, 6, 4), "meta")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_caches_hold_tensors_in_and_out_of_inference_mode(dtype):
    q, k, v = inputs(80, torch.float32, grad=False)
    expected = attention(q, k.to(dtype), v.to(dtype))
    cache, paged = KVCache(dtype=dtype), PagedKVCache(256, dtype=dtype)
    sequences = [paged.add(), paged.add()]
    for t in range(80):
        new = np.s_[:, :, t : t + 1]
        with torch.inference_mode(t % 2 == 0):
            assert_equal(cache.attend(q[new], k[new], v[new]), expected[new])
            assert_equal(paged.attend(q[new], k[new], v[new], sequences), expected[new])
            cache.reorder(torch.tensor([0, 1]))


def test_a_cache_refuses_to_lose_a_gradient():
    cache = KVCache()
    with pytest.raises(ValueError, match="no_grad"):
        cache.attend(*inputs())
    with torch.no_grad():
        cache.attend(*inputs())
    assert len(cache) == 6
    assert not cache.read()[0].requires_grad


@pytest.mark.parametrize("shape", [(2, 2, 6, 6), (2, 1, 6), (6, 1), ()])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_the_bias_takes_a_gradient(shape, dropout):
    def call(q, k, v, bias):
        options = {"bias": bias, "softcap": 2, "mask": causal(window=4)}
        return *attention(q, k, v, dropout=dropout, seed=1, return_lse=True, **options), weights(
            q, k, **options
        )

    bias = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (*inputs(), bias), fast_mode=True)


def test_the_callers_tensors_can_still_be_resized():
    q, k, v = inputs(grad=False)
    valid, bias = torch.ones(6, dtype=torch.bool), torch.zeros(6)
    options = {"mask": causal(valid=valid), "bias": bias}
    for x in (attention(q, k, v, **options), KVCache().attend(q, k, v), q, k, v, valid, bias):
        assert x.resize_(1000).numel() == 1000


def test_a_negated_view_is_read_as_its_values():
    q, k, v = inputs(grad=False)
    negated = torch.complex(k, k).conj().imag
    assert negated.is_neg()
    assert_equal(attention(q, negated, v), attention(q, -k, v))


def test_a_cache_copied_in_inference_mode_decodes_on_outside_it():
    q, k, v = inputs(grad=False)
    cache, paged = KVCache(), PagedKVCache(64)
    ids = [paged.add(), paged.add()]
    cache.attend(q[:, :, :5], k[:, :, :5], v[:, :, :5])
    paged.attend(q[:, :, :5], k[:, :, :5], v[:, :, :5], ids)
    with torch.inference_mode():
        cache, paged = copy.deepcopy((cache, paged))
    last = q[:, :, 5:], k[:, :, 5:], v[:, :, 5:]
    assert_equal(cache.attend(*last), attention(q, k, v)[:, :, 5:])
    assert_equal(paged.attend(*last, ids), attention(q, k, v)[:, :, 5:])


def test_a_sequence_id_may_be_a_tensor():
    pool = PagedKVCache(64)
    sequence = torch.tensor(pool.add())
    pool.attend(*inputs(40, grad=False, batch=1), [sequence])
    pool.truncate(sequence, 3)
    assert (pool.length(0), pool.free_tokens, len(pool)) == (3, 32, 1)
    pool.free(sequence)
    assert (pool.free_tokens, len(pool)) == (64, 0)


def test_a_default_device_keeps_the_short_way(monkeypatch):
    arguments = inputs(grad=False)
    expected = attention(*arguments)
    monkeypatch.delattr(operators, "attend")
    with torch.device("cpu"):
        assert_equal(attention(*arguments), expected)
