"""Score options, dropout, lse and `weights`, forward and backward."""

import numpy as np
import pytest
import torch
from conformance_kit import (
    DEVICE,
    assert_same_bits,
    both_widths,
    check_against_textbook,
    differentiate,
    every_type_or,
    normal,
    ours,
    random_incoming,
    random_qkv,
    sized,
    textbook,
)
from conformance_patterns import build, holes, offset_per_row, plain

import causal_attention as ca
from causal_attention._backends import reference

QUERIES, KEYS = sized((97, 801), (31, 75))


def slopes(*shape):
    return normal(*shape, seed=6).abs() / 8


def sparse_bias(*shape):
    bias = normal(*shape, seed=7)
    return bias.masked_fill(bias < -0.5, -torch.inf)


OPTIONS = {
    "scale": lambda: {"scale": 0.7},
    "negative scale": lambda: {"scale": -0.4},
    "zero scale": lambda: {"scale": 0.0},
    "tight softcap": lambda: {"softcap": 1.5},
    "loose softcap": lambda: {"softcap": 1e4},
    "alibi": lambda: {"alibi": slopes(2)},
    "alibi per batch row": lambda: {"alibi": slopes(2, 2)},
    "sinks": lambda: {"sinks": normal(2) + 3},
    "huge and absent sinks": lambda: {"sinks": torch.tensor([200, -torch.inf], device=DEVICE)},
    "bias": lambda: {"bias": sparse_bias(2, 2, QUERIES, KEYS)},
    "bias per key": lambda: {"bias": sparse_bias(KEYS).half()},
    "bias per query": lambda: {"bias": sparse_bias(2, 1, QUERIES, 1).double()},
    "dropout": lambda: {"dropout": 0.3, "seed": 2**63 + 12345},
    "all": lambda: {
        "scale": 0.5, "softcap": 4.0, "alibi": slopes(2, 2), "sinks": normal(2),
        "bias": sparse_bias(QUERIES, KEYS), "dropout": 0.1, "seed": 7,
    },
}  # fmt: skip


def test_the_suites_textbook_agrees_with_the_reference():
    q, k, v = (x.cpu() for x in random_qkv(9, 12, torch.float64, batch=2, heads=4, kv_heads=2))
    alibi, sinks, bias = (x.cpu().double() for x in (slopes(4), normal(4), sparse_bias(9, 12)))
    positions, visible = np.arange(3, 12)[None], np.tri(9, 12, 3, dtype=bool)[None]
    shared = {"scale": 0.3, "softcap": 2.0}
    out, lse = textbook(
        q, k, v, visible=visible, positions=positions, rounding=torch.float64,
        alibi=alibi, sinks=sinks, bias=bias, **shared,
    )  # fmt: skip
    bias = bias.numpy() + reference.alibi_bias(alibi.numpy(), positions, 12)
    steps = reference.attention_steps(q, k, v, bias=bias, sinks=sinks.numpy(), **shared)
    np.testing.assert_allclose(out, steps.output, atol=1e-14)
    np.testing.assert_allclose(lse, steps.lse, atol=1e-14)


@every_type_or(torch.float32)
@pytest.mark.parametrize("name", OPTIONS)
def test_option_matches_the_textbook(name, dtype):
    options = OPTIONS[name]()
    if "sinks" in options and dtype == torch.float64:
        options["sinks"] = options["sinks"].double()
    check_against_textbook(*random_qkv(QUERIES, KEYS, dtype, batch=2), **options)


@both_widths
@pytest.mark.parametrize("pattern", [offset_per_row, holes])
def test_options_follow_the_masks_positions(pattern, dtype):
    q, k, v = random_qkv(QUERIES, KEYS, dtype, batch=2)
    check_against_textbook(q, k, v, **build(pattern, QUERIES, KEYS)._asdict(), **OPTIONS["all"]())


@both_widths
def test_options_in_a_long_decode_step(dtype):
    keys = sized(1700, 520)
    options = OPTIONS["all"]() | {"bias": sparse_bias(keys), "alibi": slopes(2) / 50}
    check_against_textbook(*random_qkv(1, keys, dtype), **options)


def test_the_lowest_finite_bias_is_not_minus_infinity():
    q, k, v = random_qkv(5, 70, torch.float32)
    bias = torch.full((70,), torch.finfo(torch.float32).min, device=DEVICE)
    out = ca.attention(q, k, v, mask=ca.Mask.from_bounds(0, 70), bias=bias)
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand_as(out))


@both_widths
@pytest.mark.parametrize("used", ["out", "lse"])
def test_gradient_of_one_result_alone(used, dtype):
    q, k, v = random_qkv(QUERIES, KEYS, dtype)
    grad_out, grad_lse = random_incoming(q, v)
    incoming = [grad_out] if used == "out" else [grad_out * 0, grad_lse]
    found = check_against_textbook(q, k, v, incoming=incoming, sinks=normal(2))
    assert found["grad_v"].any() == (used == "out")


@both_widths
def test_merged_halves_equal_the_whole(dtype):
    def in_halves(q, k, v, mask):
        cut, offset = KEYS - QUERIES // 2, KEYS - QUERIES
        early = ours(q, k[:, :, :cut], v[:, :, :cut], mask=ca.causal(offset=offset))
        return ca.merge([early, ours(q, k[:, :, cut:], v[:, :, cut:])])

    check_against_textbook(*random_qkv(QUERIES, KEYS, dtype), function=in_halves)


@pytest.mark.parametrize("seed", [0, 2**31 + 5, 2**32, 2**64 - 1])
@pytest.mark.parametrize("offset", [-2, 2**40])
def test_dropout_keeps_exactly_the_references_survivors(seed, offset):
    queries, keys = 12, 70
    q, k, _ = random_qkv(queries, keys, torch.float32, batch=2, heads=4, kv_heads=2)
    identity = torch.eye(keys, device=DEVICE).expand(2, 2, keys, keys)
    out = ca.attention(q, k, identity, mask=ca.causal(offset=offset), dropout=0.4, seed=seed)
    positions = np.arange(queries) + offset
    survivors = reference.dropout_survivors(0.4, seed, 2, 4, positions, keys)
    visible = np.arange(keys) <= positions[:, None]
    np.testing.assert_array_equal(out.cpu() != 0, survivors & visible)


def test_dropout_leaves_lse_alone():
    q, k, v = random_qkv(QUERIES, KEYS, torch.float32)
    assert_same_bits(ours(q, k, v, dropout=0.5, seed=1)[1], ours(q, k, v)[1])


@both_widths
def test_backward_repeats_bit_for_bit(dtype):
    q, k, v = random_qkv(*sized((500, 500), (40, 40)), dtype, heads=4)
    first, second = (differentiate(ours, q, k, v, random_incoming(q, v)) for _ in range(2))
    for name, expected in first.items():
        assert_same_bits(second[name], expected, name)


@every_type_or(torch.float16)
@pytest.mark.parametrize(
    ("pattern", "keys", "with_options"), [(plain, 33, False), (holes, sized(800, 270), True)]
)
def test_weights_are_attention_over_the_identity(pattern, keys, with_options, dtype):
    def through_weights(q, k, v, **options):
        return ca.weights(q, k, **options), ours(q, k, k, **options)[1]

    q, k, _ = random_qkv(9, keys, dtype, batch=2)
    identity = torch.eye(keys).to(k).expand(2, 1, keys, keys)
    options = {"softcap": 3.0, "alibi": slopes(2) / 10, "sinks": normal(2, dtype=dtype)}
    case = build(pattern, 9, keys)
    found = check_against_textbook(
        q, k, identity, **case._asdict(), function=through_weights,
        incoming=random_incoming(q, identity)[:1], **(options if with_options else {}),
    )  # fmt: skip
    assert {"grad_q", "grad_k"} <= found.keys()
    assert not found["out"].transpose(0, 1)[:, torch.tensor(~case.visible)].any()


def test_weights_ignore_a_hidden_nan_key():
    q, k, _ = random_qkv(9, 70, torch.float32)
    mask = ca.causal(valid=np.arange(70) != 64)

    def with_gradients(k):
        leaves = [x.clone().requires_grad_() for x in (q, k)]
        weights = ca.weights(*leaves, mask=mask)
        return weights, *torch.autograd.grad(weights, leaves, normal(*weights.shape))

    spoiled = k.clone()
    spoiled[:, :, 64] = torch.nan
    for found, expected in zip(with_gradients(spoiled), with_gradients(k), strict=True):
        assert_same_bits(found, expected)
