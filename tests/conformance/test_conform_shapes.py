"""Lengths across tile edges, head sizes and groups, mixed types and layouts."""

import numpy as np
import pytest
import torch
from conformance_kit import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    TRITON,
    both_widths,
    check_against_textbook,
    differentiate,
    every_type,
    ours,
    random_incoming,
    random_qkv,
    sized,
    type_id,
)

import causal_attention as ca

LENGTHS = sized(
    [(n, n) for n in (1, 2, 15, 17, 63, 64, 65, 127, 128, 129, 767, 768, 769)]
    + [(1, 64), (1, 768), (1, 769), (3, 1537), (70, 1600), (200, 65)],
    [(1, 1), (63, 63), (64, 64), (65, 65), (129, 129), (1, 64), (3, 513), (100, 33)],
)
DIMS = [(1, 1), (7, 7), (8, 4), (24, 40), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]
DIMS += [] if TRITON else [(576, 512), (1024, 1024)]


@every_type
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_lengths_across_tile_edges(queries, keys, dtype):
    check_against_textbook(*random_qkv(queries, keys, dtype))


@both_widths
@pytest.mark.parametrize("window", sized([1, 63, 64, 65, 192, 193, 257], [192, 193]))
def test_windows_across_tile_edges(window, dtype):
    queries, keys = sized((400, 400), (64, 256))
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    visible = ((distance >= 0) & (distance < window))[None]
    q, k, v = random_qkv(queries, keys, dtype)
    check_against_textbook(q, k, v, mask=ca.causal(window=window), visible=visible)


@both_widths
@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
def test_head_sizes(dim, value_dim, dtype):
    queries, keys = sized((70, 140), (9, 75))
    check_against_textbook(*random_qkv(queries, keys, dtype, dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (6, 2), (7, 1), (71, 1)])
@pytest.mark.parametrize("queries", [1, sized(70, 5)])
def test_grouped_heads(heads, kv_heads, queries):
    q, k, v = random_qkv(queries, 90, torch.float16, heads=heads, kv_heads=kv_heads)
    per_head = torch.linspace(0, 0.5, heads, device=DEVICE)
    check_against_textbook(q, k, v, alibi=per_head, sinks=per_head)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=type_id)
@pytest.mark.parametrize("queries", [1, 40])
def test_keys_and_values_narrower_than_q(narrow, queries):
    q, k, v = random_qkv(queries, sized(800, 100), torch.float32)
    found = check_against_textbook(q, k.to(narrow), v.to(narrow))
    assert found["grad_k"].dtype == found["grad_v"].dtype == narrow


def dot_in_order(builder, a, b, total, *_):
    """For Triton's interpreter: one fused multiply-add after another, as a GPU does it."""
    sums = total.data
    for column, row in zip(a.data.T.astype(np.float64), b.data, strict=True):
        sums = (sums + column[:, None] * row).astype(np.float32)
    return type(total)(sums, total.dtype.scalar)


@both_widths
def test_peaked_scores(dtype, monkeypatch):
    if INTERPRETED:  # BLAS rounds k @ q.T unlike q @ k.T, so backward would see other scores
        monkeypatch.setattr(
            "triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_in_order
        )
    q, k, v = random_qkv(*sized((200, 900), (40, 100)), dtype)
    check_against_textbook(q * 6, k * 6, v)  # scores reach 170


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0}, {"queries": 0}, {"keys": 0}], ids=lambda x: next(iter(x))
)
@pytest.mark.parametrize("with_arrays", [False, True])
def test_empty_axes(sizes, with_arrays):
    q, k, v = random_qkv(**({"queries": 3, "keys": 5} | sizes), dtype=DTYPES[0])
    mask = ca.causal(valid=np.ones(k.shape[2], bool)) if with_arrays else None
    found = differentiate(ours, q, k, v, random_incoming(q, v), mask=mask)
    for name, like in (("out", q), ("grad_q", q), ("grad_k", k), ("grad_v", v)):
        assert torch.equal(found[name], torch.zeros_like(like)), name
    assert torch.equal(found["lse"], q.new_full(q.shape[:3], -torch.inf))
    assert ca.weights(q, k, mask=mask).shape == (*q.shape[:3], k.shape[2])
