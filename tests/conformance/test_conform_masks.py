"""Every mask pattern gives the textbook's results, and hides what it says it hides."""

import operator

import numpy as np
import pytest
import torch
from conformance_kit import (
    DEVICE,
    DTYPES,
    assert_same_bits,
    both_widths,
    check_against_textbook,
    differentiate,
    every_type,
    every_type_or,
    normal,
    ours,
    random_incoming,
    random_qkv,
    sized,
)
from conformance_patterns import PATTERNS, build, documents

import causal_attention as ca

name_of = operator.attrgetter("__name__")
every_pattern = pytest.mark.parametrize("pattern", PATTERNS, ids=name_of)
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
SPECIALS = (torch.nan, torch.inf, -torch.inf)


def spoiled(tensor, where):
    """NaN and both infinities in the tokens `where` (batch, tokens) is true."""
    specials = torch.tensor(SPECIALS).to(tensor)
    index = torch.arange(tensor.shape[2])[:, None] + torch.arange(tensor.shape[3]) // 8
    return torch.where(on_device(where)[:, None, :, None], specials[index % 3], tensor)


def on_device(flags):
    return torch.tensor(np.asarray(flags), device=DEVICE)


def check_hidden_keys(q, k, v, visible, bad_keys, **options):
    """Queries that see no bad key keep their bits; so do all gradients if only those are asked."""
    unaffected = on_device(~(visible & bad_keys[:, None]).any(-1))[:, None].expand(q.shape[:3])
    assert unaffected.any()
    grad_out, grad_lse = random_incoming(q, v)
    incoming = grad_out * unaffected[..., None], grad_lse * unaffected
    clean = differentiate(ours, q, k, v, incoming, **options)
    found = differentiate(ours, q, spoiled(k, bad_keys), spoiled(v, bad_keys), incoming, **options)
    for name, expected in clean.items():
        rows = unaffected if name in ("out", "lse") else ...
        assert_same_bits(found[name][rows], expected[rows], name)
    for name in ("grad_k", "grad_v"):
        assert not found[name].transpose(1, 2)[on_device(bad_keys)].any(), name
    assert not found["out"][~unaffected].isfinite().any()


@every_pattern
@pytest.mark.parametrize(("queries", "keys"), sized([(193, 193), (130, 835)], [(63, 131)]))
@every_type_or(torch.float32)
def test_pattern_matches_its_predicate(pattern, queries, keys, dtype):
    case = build(pattern, queries, keys)
    check_against_textbook(*random_qkv(queries, keys, dtype, batch=2), **case._asdict())


@pytest.mark.parametrize("pattern", sized(PATTERNS, PATTERNS[::2]), ids=name_of)
def test_pattern_in_a_decode_step(pattern):
    keys = sized(1600, 530)  # long enough to be split
    case = build(pattern, 2, keys)
    q, k, v = random_qkv(2, keys, torch.float16, batch=2)
    alibi = torch.tensor([0.01, 0.002], device=DEVICE)
    check_against_textbook(q, k, v, **case._asdict(), alibi=alibi, backward=False)


@every_pattern
@every_type_or(torch.float16)
def test_hidden_nan_and_inf_change_no_bit(pattern, dtype):
    queries, keys = sized((150, 800), (30, 100))
    mask, visible, _ = build(pattern, queries, keys)
    bad_keys = ~visible[:, queries // 3]  # all that one query does not see
    check_hidden_keys(*random_qkv(queries, keys, dtype, batch=2), visible, bad_keys, mask=mask)


@both_widths
@pytest.mark.parametrize("first_bad", sized([1, 63, 64, 65, 767, 768, 769], [64, 65]))
def test_a_spoiled_future_is_hidden_at_every_tile_edge(first_bad, dtype):
    tokens = first_bad + 40
    bad_keys = np.arange(tokens)[None] >= first_bad
    check_hidden_keys(
        *random_qkv(tokens, tokens, dtype), np.tri(tokens, dtype=bool)[None], bad_keys
    )


@every_type
def test_a_bias_of_minus_infinity_hides_nan(dtype):
    queries, keys = sized((70, 800), (20, 100))
    i, j = np.ogrid[:queries, :keys]
    visible = ((i + j) % 3 == 0)[None]
    bias = normal(queries, keys).masked_fill(~on_device(visible[0]), -torch.inf)
    options = {"mask": ca.Mask.from_bounds(0, keys), "bias": bias}
    check_hidden_keys(*random_qkv(queries, keys, dtype), visible, ~visible[:, 0], **options)


@both_widths
def test_hidden_nan_stays_hidden_under_every_option(dtype):
    tokens = sized(200, 70)
    slopes = torch.tensor([0.1, 0.3], device=DEVICE)
    options = {"softcap": 5.0, "alibi": slopes, "sinks": slopes, "dropout": 0.2, "seed": 3}
    visible, bad_keys = np.tri(tokens, dtype=bool)[None], np.arange(tokens)[None] >= tokens - 20
    check_hidden_keys(*random_qkv(tokens, tokens, dtype), visible, bad_keys, **options)


@both_widths
def test_hidden_nan_is_hidden_from_a_decode_step(dtype):
    keys = sized(1600, 600)
    bad_keys = (np.arange(keys) % 97 == 5)[None]
    q, k, v = random_qkv(1, keys, dtype)
    check_hidden_keys(q, k, v, ~bad_keys[None], bad_keys, mask=ca.causal(valid=~bad_keys))


@both_widths
@pytest.mark.parametrize("special", SPECIALS)
def test_a_visible_special_value_shows_in_its_own_column(special, dtype):
    tokens, key = sized(200, 100), 30  # its tile is partial for some queries and full for others
    q, k, v = random_qkv(tokens, tokens, dtype)
    q = q / 4  # no weight rounds to 0
    expected = ca.attention(q, k, v)
    v[..., key, 5] = expected[..., key:, 5] = special
    torch.testing.assert_close(ca.attention(q, k, v), expected, rtol=0, atol=0, equal_nan=True)


@both_widths
@pytest.mark.parametrize("name", ["q", "k", "grad_out"])
def test_visible_nan_reaches_only_the_gradients_of_its_document(name, dtype):
    tokens = 80
    q, k, v = random_qkv(tokens, tokens, dtype)
    grad_out = random_incoming(q, v)[0]
    mask = ca.causal(documents=np.arange(tokens) >= 40)
    clean = differentiate(ours, q, k, v, [grad_out], mask=mask)
    {"q": q, "k": k, "grad_out": grad_out}[name][..., 20, :] = torch.nan
    found = differentiate(ours, q, k, v, [grad_out], mask=mask)
    for grad in ("grad_q", "grad_k", "grad_v"):
        assert found[grad][..., 20, :].isnan().all(), grad
        assert_same_bits(found[grad][..., 40:, :], clean[grad][..., 40:, :], grad)


@every_type
@pytest.mark.parametrize("with_sinks", [False, True])
def test_padding_queries_with_no_gradient_add_nothing(with_sinks, dtype):
    tokens, length = sized((300, 131), (150, 50))
    q, k, v = random_qkv(tokens, tokens, dtype)
    padding = np.arange(tokens)[None] >= length
    incoming = random_incoming(q, v)
    for grad in incoming:
        grad[:, :, length:] = 0
    sinks = normal(2) if with_sinks else None
    clean = differentiate(ours, q, k, v, incoming, sinks=sinks)
    found = differentiate(ours, *(spoiled(x, padding) for x in (q, k, v)), incoming, sinks=sinks)
    for name in clean.keys() - {"out", "lse"}:
        assert_same_bits(found[name], clean[name], name)
        assert name == "grad_sinks" or not found[name][:, :, length:].any(), name


def test_one_mask_serves_other_lengths_heads_and_types_in_turn():
    mask = build(documents, 70, 70).mask
    for queries, heads, dtype in [(70, 2, DTYPES[0]), (3, 2, DTYPES[0]), (70, 4, DTYPES[1])] * 2:
        q, k, v = random_qkv(queries, 70, dtype, batch=2, heads=heads)
        visible = build(documents, queries, 70).visible
        check_against_textbook(q, k, v, mask=mask, visible=visible, backward=False)


def test_padding_that_holds_nan_adds_nothing_to_the_gradient_of_a_bias():
    def gradient(padding):
        x = normal(1, 2, 20, 16)
        x[:, :, 15:] = padding
        bias = normal(2, 20, 20).requires_grad_()
        return torch.autograd.grad(ca.attention(x, x, x, bias=bias)[:, :, :15].sum(), bias)

    torch.testing.assert_close(gradient(torch.nan), gradient(1))
