"""`KVCache` gives the results of one call on the whole sequence."""

import itertools

import numpy as np
import pytest
import torch
from conformance_kit import (
    DEVICE,
    TRITON,
    assert_same_bits,
    check_against_textbook,
    every_type,
    every_type_or,
    ours,
    random_qkv,
    sized,
)

import causal_attention as ca

EDGES = sized(
    [0, 63, 64, 65, 200, 201, 766, 767, 768, 769, 770, 800], [0, 63, 64, 65, 200, 201, 330, 331]
)


def check_in_steps(
    cache, q, k, v, edges, visible=None, mask=None, mask_at=lambda end: None, **options
):
    def in_steps(q, k, v, mask, **options):
        results = [
            cache.attend(
                *(x[:, :, begin:end] for x in (q, k, v)),
                mask=mask_at(end), return_lse=True, **options,
            )
            for begin, end in itertools.pairwise(edges)
        ]  # fmt: skip
        return tuple(torch.cat(parts, 2) for parts in zip(*results, strict=True))

    found = check_against_textbook(
        q, k, v, visible=visible, function=in_steps, backward=False, **options
    )
    if not TRITON:  # there, the order of summation depends on how many queries share a call
        out, lse = ours(q, k, v, mask=mask, **options)
        assert_same_bits(found["out"], out)
        assert_same_bits(found["lse"], lse)


@every_type
def test_steps_across_tile_edges(dtype):
    check_in_steps(ca.KVCache(), *random_qkv(EDGES[-1], EDGES[-1], dtype), EDGES)


@every_type
def test_64_tokens_one_at_a_time(dtype):
    tokens = sized(64, 8)
    check_in_steps(ca.KVCache(), *random_qkv(tokens, tokens, dtype), range(tokens + 1))


@every_type_or(torch.float16)
@pytest.mark.parametrize(("window", "keep_first"), [(5, 0), (100, 3), (20, 70)])
def test_a_window_lets_keys_go_and_keeps_their_positions(window, keep_first, dtype):
    tokens = EDGES[-1]
    i, j = np.ogrid[:tokens, :tokens]
    visible = ((j <= i) & ((i - j < window) | (j < keep_first)))[None]
    cache = ca.KVCache(window=window, keep_first=keep_first)
    options = {"alibi": torch.tensor([0.01, 0.1], device=DEVICE), "dropout": 0.1, "seed": 5}
    mask = ca.causal(window=window, keep_first=keep_first)
    check_in_steps(cache, *random_qkv(tokens, tokens, dtype), EDGES, visible, mask, **options)
    assert cache._history.dropped > 0


@pytest.mark.parametrize("window", [None, 100])
def test_a_padded_batch(window):
    tokens = EDGES[-1]
    valid = np.arange(tokens) >= np.array([[0], [66]])
    i, j = np.ogrid[:tokens, :tokens]
    visible = valid[:, None] & (j <= i) & (i - j < (window or tokens))
    check_in_steps(
        ca.KVCache(window=window), *random_qkv(tokens, tokens, torch.float16, batch=2), EDGES,
        visible, ca.causal(valid=valid, window=window), lambda end: ca.causal(valid=valid[:, :end]),
    )  # fmt: skip


def test_a_half_precision_cache_under_float32_queries():
    q, k, v = random_qkv(70, 70, torch.float32)
    k, v = k.half().float(), v.half().float()
    check_in_steps(ca.KVCache(dtype="float16"), q, k, v, [0, 68, 69, 70])


@every_type
@pytest.mark.parametrize("used", sized([4, 64, 768], [4, 64]))
def test_stale_slots_are_not_read(used, dtype):
    q, k, v = random_qkv(used + 4, used + 4, dtype)
    clean, stale = ca.KVCache(), ca.KVCache()
    clean.attend(q[:, :, :1], k, v)
    spoiled = [
        x.index_fill(2, torch.arange(used - 1, used + 4, device=DEVICE), torch.nan) for x in (k, v)
    ]
    stale.attend(q[:, :, :1], *spoiled)
    for cache in (clean, stale):
        cache.truncate(used - 1)
    step = [x[:, :, used - 1 : used] for x in (q, k, v)]
    assert_same_bits(stale.attend(*step), clean.attend(*step))


def test_reordered_rows_continue_their_own_sequences():
    q, k, v = random_qkv(20, 20, torch.float16, batch=2)
    cache = ca.KVCache()
    cache.attend(*(x[:, :, :19] for x in (q, k, v)))
    cache.reorder([1, 1, 0])

    def last_step(q, k, v, mask):
        return cache.attend(q, k[:, :, 19:], v[:, :, 19:], return_lse=True)

    q, k, v = (x[[1, 1, 0]] for x in (q[:, :, 19:], k, v))
    check_against_textbook(q, k, v, function=last_step, backward=False)
