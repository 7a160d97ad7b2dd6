"""flash-attn's functions against its documented behaviour, written out densely."""

import contextlib
import inspect
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from causal_attention import compat
from causal_attention.compat import (
    _flash_cache,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

HEADS, KV_HEADS, DIM = 4, 2, 8
sides = st.integers(-1, 6)
options = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window_size": st.just((-1, -1)) | st.tuples(sides, sides),
        "softcap": st.sampled_from([0.0, 1.5]),
        "softmax_scale": st.sampled_from([None, 0.7]),
    }
)
slope_axes = st.integers(0, 2)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def make_slopes(axes, batch):
    """The argument, and each row's slopes."""
    slopes = torch.rand((batch, HEADS)[-axes:]) if axes else None
    return slopes, torch.zeros(batch, HEADS) if slopes is None else slopes.expand(batch, -1)


def textbook(q, k, v, slopes, causal, window_size, softcap, softmax_scale):
    """(out, lse) of one sequence, (tokens, heads, dim)."""
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or DIM**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    scores = scores - slopes.double()[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((left < 0) | (-ahead <= left)) & ((right < 0) | (ahead <= right))
    powers = scores.exp() * visible
    sums = powers.sum(-1, keepdim=True)
    return torch.einsum("hqk,khd->qhd", powers / sums.where(sums > 0, 1), v), sums[..., 0].log()


def assert_same_gradients(actual, expected, leaves):
    incoming = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, leaves, incoming) for out in (actual, expected)))


def edges_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def test_arguments_are_in_flash_attns_order():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    shared += "return_attn_probs"
    expected = {
        flash_attn_func: f"q k v {shared}",
        flash_attn_varlen_func: (
            f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared} block_table"
        ),
        compat.flash_attn_qkvpacked_func: f"qkv {shared}",
        compat.flash_attn_kvpacked_func: f"q kv {shared}",
        compat.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {shared}",
        compat.flash_attn_varlen_kvpacked_func: (
            f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared}"
        ),
        flash_attn_with_kvcache: (
            "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
            "cache_leftpad block_table softmax_scale causal window_size softcap "
            "rotary_interleaved alibi_slopes num_splits return_softmax_lse"
        ),
    }
    defaults = dict.fromkeys(("causal", "deterministic", "return_attn_probs"), False)
    defaults |= {"dropout_p": 0, "softcap": 0, "window_size": (-1, -1), "num_splits": 0}
    defaults |= {"rotary_interleaved": True, "return_softmax_lse": False}
    for function, names in expected.items():
        parameters = inspect.signature(function).parameters
        assert list(parameters) == names.split()
        assert all(x.default in (x.empty, defaults.get(name)) for name, x in parameters.items())


@settings(max_examples=20)
@given(options)
def test_stacked_tensors_and_a_window_in_a_tensor(options):
    qkv, edges = randn(2, 5, 3, HEADS, DIM).requires_grad_(), edges_of([5, 5])
    expected = flash_attn_func(*qkv.unbind(2), **options)
    options, packed = (
        options | {"window_size": torch.tensor(options["window_size"])},
        qkv.flatten(0, 1),
    )
    for out in (
        compat.flash_attn_qkvpacked_func(qkv, **options),
        compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
        compat.flash_attn_varlen_qkvpacked_func(packed, edges, 5, **options),
        compat.flash_attn_varlen_kvpacked_func(
            packed[:, 0], packed[:, 1:], edges, edges, 5, 5, **options
        ),
    ):
        assert_close(out.view_as(expected), expected)
        assert_close(
            *(
                torch.autograd.grad(x.square().sum(), qkv, retain_graph=True)
                for x in (out, expected)
            )
        )
    assert_close(flash_attn_with_kvcache(*qkv.unbind(2), **options), expected)
    with pytest.raises(ValueError, match=r"kv has shape .* expected \(batch, tokens, 2, heads"):
        compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


def test_a_compiled_step_writes_into_the_callers_caches():
    torch.compiler.reset()
    step = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    q, (k, v) = randn(2, 4, HEADS, DIM), randn(2, 2, 4, KV_HEADS, DIM)
    caches = [torch.zeros(3, 6, KV_HEADS, DIM).double() for _ in range(2)]
    outs = [step(q[:, [i]], *caches, k[:, [i]], v[:, [i]], cache_seqlens=i) for i in range(4)]
    assert_close(torch.cat(outs, 1), flash_attn_func(q, k, v, causal=True))
    assert_close([x[:2, :4] for x in caches], [k, v])
    with pytest.raises(ValueError, match="reach 7"):
        step(q[:, [0]], *caches, k[:, [0]], v[:, [0]], cache_seqlens=6)


@settings(max_examples=120)
@given(st.integers(0, 12), st.integers(0, 12), options, slope_axes)
def test_equal_rows(queries, keys, options, axes):
    torch.manual_seed(0)
    q, k, v = randn(2, queries, HEADS, DIM), *randn(2, 2, keys, KV_HEADS, DIM)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    slopes, by_row = make_slopes(axes, 2)
    out, lse, probs = flash_attn_func(
        q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options
    )
    rows = [textbook(*row, **options) for row in zip(q, k, v, by_row, strict=True)]
    expected = [torch.stack(parts) for parts in zip(*rows, strict=True)]
    assert_close([out, lse], expected)
    assert not probs.numel()
    assert_same_gradients(out, expected[0], leaves)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), min_size=1, max_size=4),
    options,
    slope_axes,
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_packed_sequences(lengths, options, axes, paged, training, watched):
    torch.manual_seed(0)
    batch = len(lengths)
    cu_q, cu_k = (edges_of(side) for side in zip(*lengths, strict=True))
    q = randn(cu_q[-1] + 2, HEADS, DIM)  # two queries belong to no sequence
    k, v = randn(2, *((4 * batch, 3) if paged else (cu_k[-1] + 1,)), KV_HEADS, DIM)
    leaves = [x.requires_grad_(training) for x in (q, k, v)]
    table = torch.randperm(4 * batch).view(batch, 4).int() if paged else None
    slopes, by_row = make_slopes(axes, batch)
    given = options | {"window_size": torch.tensor(options["window_size"]), "block_table": table}
    with FlopCounterMode(display=False) if watched else contextlib.nullcontext():
        out, lse, _ = flash_attn_varlen_func(
            q, k, v, cu_q, cu_k, 9, 12, alibi_slopes=slopes, return_attn_probs=True, **given
        )

    rows = []
    for row, (first, end) in enumerate(pairwise(cu_k)):
        own = [
            x[table[row]].flatten(0, 1)[: end - first] if paged else x[first:end] for x in (k, v)
        ]
        rows.append(textbook(q[cu_q[row] : cu_q[row + 1]], *own, by_row[row], **options))
    expected = torch.cat([*(out for out, _ in rows), torch.zeros_like(q[-2:])])
    assert_close(out, expected)
    assert_close(lse[:, :-2], torch.cat([lse for _, lse in rows], 1))
    if training:
        assert_same_gradients(out, expected, leaves)


def test_probs_show_what_dropout_dropped():
    q, k, v = randn(3, 2, 9, HEADS, DIM)
    edges = edges_of([9, 9])
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    for out, _, probs in (
        flash_attn_func(q, k, v, 0.3, return_attn_probs=True),
        flash_attn_varlen_func(*packed, edges, edges, 9, 9, 0.3, return_attn_probs=True),
    ):
        assert (probs < 0).any()
        assert_close(probs.abs(), (torch.einsum("bqhd,bkhd->bhqk", q, k) / DIM**0.5).softmax(-1))
        assert_close(out.view_as(q), torch.einsum("bhqk,bkhd->bqhd", probs.relu() / 0.7, v))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_types_and_defaults(dtype):
    torch.manual_seed(0)
    q, k, v = randn(3, 1, 9, HEADS, DIM).to(dtype)
    wide = (x.double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide).transpose(1, 2).to(dtype)
    edges = edges_of([9])
    assert_close(flash_attn_func(q, k, v), expected)
    assert_close(flash_attn_varlen_func(q[0], k[0], v[0], edges, edges, 9, 9), expected[0])
    assert_close(flash_attn_with_kvcache(q, k, v), expected)


def turned(x, angles, interleaved):
    """Rotary embedding as a complex product. `angles` is (tokens, pairs)."""
    pairs = angles.shape[-1]
    front, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    parts = (front[..., ::2], front[..., 1::2]) if interleaved else front.chunk(2, -1)
    result = torch.view_as_real(torch.complex(*parts) * torch.exp(1j * angles)[:, None])
    return torch.cat([(result if interleaved else result.mT).flatten(-2), rest], -1)


@settings(max_examples=250)
@given(st.data(), options, slope_axes, st.sampled_from(["rows", "indexed", "paged"]))
def test_cache(data, options, axes, layout):
    torch.manual_seed(0)
    queries, added = data.draw(st.integers(1, 4)), data.draw(st.integers(0, 4))
    held = data.draw(st.lists(st.integers(0, 8), min_size=2, max_size=2))
    pads = data.draw(st.none() | st.tuples(*(st.integers(0, length) for length in held)))
    interleaved = data.draw(st.sampled_from([None, False, True])) if added else None
    shape, table = {
        "rows": ((3, 12), torch.tensor([[0], [1]])),
        "indexed": ((4, 12), torch.tensor([[3], [1]])),
        "paged": ((9, 3), torch.randperm(9)[:8].view(2, 4)),
    }[layout]
    caches, q = randn(2, *shape, KV_HEADS, DIM), randn(2, queries, HEADS, DIM)
    new, angles = randn(2, 2, added, KV_HEADS, DIM), randn(12, 3)
    slopes, by_row = make_slopes(axes, 2)

    expected_caches, rows = caches.clone(), []
    for row, length in enumerate(held):
        own_q, (own_k, own_v) = q[row], new[:, row]
        if interleaved is not None:
            steps = queries if options["causal"] or options["window_size"] != (-1, -1) else 1
            own_q = turned(own_q, angles[length : length + steps], interleaved)
            own_k = turned(own_k, angles[length : length + added], interleaved)
        own = caches[:, table[row]].flatten(1, 2)
        own[:, length : length + added] = torch.stack([own_k, own_v])
        expected_caches[:, table[row]] = own.unflatten(1, (-1, shape[1]))
        seen = own[:, pads[row] if pads else 0 : length + added]
        rows.append(textbook(own_q, *seen, by_row[row], **options))

    if layout == "paged":  # entries that hold no key may be anything
        table[torch.arange(4) * 3 >= torch.tensor(held)[:, None] + added] = -1
    given_before = q.clone(), new.clone()
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            patch.setattr(_flash_cache, "reads_in_place", lambda q: False)
        result = flash_attn_with_kvcache(
            q,
            *caches,
            *(new if added else ()),
            *(() if interleaved is None else (angles.cos(), angles.sin())),
            cache_seqlens=held[0] if held[0] == held[1] else torch.tensor(held).int(),
            cache_batch_idx=table[:, 0].int() if layout == "indexed" else None,
            cache_leftpad=pads and torch.tensor(pads).int(),
            block_table=table.int() if layout == "paged" else None,
            rotary_interleaved=interleaved,
            alibi_slopes=slopes,
            return_softmax_lse=True,
            **options,
        )
    assert_close(result, [torch.stack(parts) for parts in zip(*rows, strict=True)])
    assert_close(caches, expected_caches)
    assert_close((q, new), given_before, rtol=0, atol=0)


def test_unused_cache_slots_may_hold_nan():
    q, caches = randn(2, 1, HEADS, DIM), randn(2, 2, 8, KV_HEADS, DIM)
    where = {"cache_seqlens": torch.tensor([3, 7]), "cache_leftpad": torch.tensor([0, 2])}
    expected = flash_attn_with_kvcache(q, *caches, **where)
    caches[:, 0, 3:] = caches[:, 1, :2] = caches[:, 1, 7:] = torch.nan
    assert torch.equal(flash_attn_with_kvcache(q, *caches, **where), expected)


ANGLES = torch.ones(8, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"cache_seqlens": 7}, "reach 9"),
        ({"cache_seqlens": torch.tensor([1, -1])}, "cache_seqlens holds -1"),
        ({"cache_seqlens": torch.tensor([1.0, 1.0])}, "cache_seqlens holds float32"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx holds 2"),
        ({"cache_leftpad": torch.tensor([0, 4])}, "cache_leftpad is"),
        ({"block_table": torch.tensor([[0], [2]])}, "block_table holds 2"),
        ({"block_table": torch.tensor([[0], [-1]])}, "block_table holds -1"),
        ({"block_table": torch.tensor([[0]])}, "block_table has shape"),
        ({"block_table": torch.tensor([[0], [1]]), "cache_batch_idx": 0}, "one of the two"),
        ({"v": None}, "v is None"),
        ({"v": torch.ones(2, 1, KV_HEADS, DIM)}, "v has shape"),
        ({"v": torch.ones(2, 2, KV_HEADS, DIM).half()}, "v is torch.float16"),
        ({"q": torch.ones(2, 2, 3, DIM)}, "3 heads"),
        ({"rotary_cos": ANGLES}, "rotary_sin is None"),
        ({"rotary_cos": ANGLES[:4], "rotary_sin": ANGLES[:4]}, "rotary_cos has 4 rows"),
        ({"rotary_cos": ANGLES.T, "rotary_sin": ANGLES.T}, "rotary_cos has 8 columns"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"window_size": 4}, "window_size is 4"),
        ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
    ],
)
def test_a_refused_call_writes_nothing(changes, message):
    caches, new = torch.zeros(2, 2, 8, KV_HEADS, DIM), torch.ones(2, 2, KV_HEADS, DIM)
    arguments = {"q": torch.ones(2, 2, HEADS, DIM), "k": new, "v": new, "cache_seqlens": 3}
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **arguments | changes)
    assert not caches.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": [1, 2, 5]}, "cu_seqlens_q is"),
        ({"cu_seqlens_k": [0, 4, 3]}, "cu_seqlens_k is"),
        ({"cu_seqlens_k": [0, 3, 6]}, "cu_seqlens_k ends at 6"),
        ({"cu_seqlens_k": [0, 3]}, "cu_seqlens_k has 2 entries"),
        ({"max_seqlen_q": 2}, "max_seqlen_q is 2"),
        ({"block_table": torch.zeros(2, 1).int()}, "k has shape"),
        ({"dropout_p": 1.0}, "dropout_p is 1.0"),
    ],
)
def test_packed_refusals(changes, message):
    x, edges = torch.ones(5, HEADS, DIM), edges_of([2, 3])
    arguments = {"cu_seqlens_q": edges, "cu_seqlens_k": edges, "max_seqlen_q": 3, "max_seqlen_k": 3}
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(x, x, x, **arguments | changes)


def test_a_call_that_fails_after_appending_leaves_the_caches_as_they_were(monkeypatch):
    def refuse(*_):
        raise ValueError("refused")

    monkeypatch.setattr("causal_attention._backends.cpu.forward", refuse)
    caches, new = torch.zeros(2, 1, 8, 2, 4), torch.ones(3, 1, 1, 2, 4)
    with pytest.raises(ValueError, match="refused"):
        flash_attn_with_kvcache(new[0], *caches, *new[1:], cache_seqlens=3)
    assert not caches.any()
