"""Decode has a loop for each number of rows, type and layout. Each must give prefill's bits."""

import numpy as np
import pytest
from support import TYPES, assert_same_bits, random_inputs

from causal_attention import KVCache, attention, causal, set_num_threads

PROMPT = 48  # queries, which is too many for decode
SOME_COUNTS = (1, 3, 5, 8, 9, 12, 17, 24)  # in one part and in two, at each vector width


def assert_decode_matches_prefill(q, k, v, counts=SOME_COUNTS, bias=None, **options):
    def last(count):
        rows = np.s_[..., -count:, :]
        own_bias = None if bias is None else bias[rows]
        return attention(q[rows], k, v, bias=own_bias, return_lse=True, **options)

    whole, whole_lse = last(PROMPT)
    assert np.isfinite(whole.astype(float)).all()
    for count in counts:
        out, lse = last(count)
        assert_same_bits(out, whole[..., -count:, :])
        assert_same_bits(lse, whole_lse[..., -count:])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("dim", "value_dim"), [(16, 32), (64, 80), (128, 112), (272, 144), (7, 9)])
def test_every_number_of_rows_at_every_width(dim, value_dim, dtype):
    inputs = random_inputs(0, PROMPT, 181, dim, value_dim, dtype=dtype)
    assert_decode_matches_prefill(*inputs, counts=range(1, 26))


@pytest.mark.parametrize(
    ("given", "held"),
    [*((dtype, None) for dtype in TYPES), (np.float32, "int8"), (np.float32, "int4")],
)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 96), (272, 32)])
def test_every_number_of_rows_through_a_cache(dim, value_dim, given, held):
    q, k, v = random_inputs(0, PROMPT, 800, dim, value_dim, dtype=given)
    valid = np.arange(800) != 700
    k[:, :, ~valid] = v[:, :, ~valid] = np.nan
    options = {"mask": causal(valid=valid), "sinks": [1.0], "softcap": 5.0, "precision": "highest"}
    cache = KVCache(dtype=held)
    whole = cache.attend(q, k, v, **options)
    assert np.isfinite(whole.astype(float)).all()
    for count in range(1, 42):
        new = np.s_[:, :, -count:]
        cache.truncate(800 - count)
        assert_same_bits(cache.attend(q[new], k[new], v[new], **options), whole[new])


@pytest.mark.parametrize("keys", [20, 31, 32, 33, 48, 128, 129, 160, 769])
@pytest.mark.parametrize("window", [None, 1, 45])
def test_runs_of_keys_that_start_or_end_anywhere(keys, window):
    inputs = random_inputs(0, PROMPT, keys, 32)
    assert_decode_matches_prefill(*inputs, counts=(1, 4, 7, 11, 19), mask=causal(window=window))


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "token-major": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "transposed": lambda x: x.swapaxes(2, 3).copy().swapaxes(2, 3),
    "reversed": lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("queries", [1, 4, 11, 19, PROMPT])
def test_the_layout_of_k_and_v_changes_no_bit(layout, dtype, queries):
    q, k, v = random_inputs(0, queries, 200, 32, heads=2, dtype=dtype)
    assert_same_bits(attention(q, LAYOUTS[layout](k), LAYOUTS[layout](v)), attention(q, k, v))


@pytest.mark.parametrize(
    "options",
    [{"softcap": 2.0}, {"alibi": [0.1]}, {"sinks": [1.0]}, {"dropout": 0.3, "seed": 1}],
    ids=lambda options: next(iter(options)),
)
def test_every_score_option(options):
    assert_decode_matches_prefill(*random_inputs(0, PROMPT, 300, 16), **options)


@pytest.mark.parametrize("as_bias", [False, True])
def test_hidden_nan_in_some_tiles(as_bias):
    q, k, v = random_inputs(0, PROMPT, 400, 32)
    valid = ~np.isin(np.arange(400), [3, 290, 291])
    k[:, :, ~valid] = v[:, :, ~valid] = np.nan
    bias = np.tile(np.where(valid, 0, -np.inf), (PROMPT, 1))
    assert_decode_matches_prefill(
        q, k, v, **({"bias": bias} if as_bias else {"mask": causal(valid=valid)})
    )


@pytest.mark.parametrize("heads", [1, 3])
def test_more_segments_than_can_wait_for_their_turn(heads):
    q, k, v = random_inputs(0, 1, 60_000, 16, heads=heads, group=2)
    set_num_threads(1)
    alone = attention(q, k, v)
    for threads in (2, 4, 7):
        set_num_threads(threads)
        assert_same_bits(attention(q, k, v), alone)


def test_a_scale_that_overflows_leaves_the_padding_of_q_at_zero():
    inputs = random_inputs(0, PROMPT, PROMPT, dim=1)
    assert_decode_matches_prefill(*inputs, scale=1e39, softcap=2.0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("heads", "dim", "queries"), [(3, 16, 2), (6, 272, 5), (40, 32, 2)])
def test_token_major_heads_that_decode_together_change_no_bit(heads, dim, queries, threads):
    q, k, v = random_inputs(0, queries, 1700, dim, batch=2, heads=heads, group=2)
    valid = np.arange(1700) >= [[0], [800]]
    k[1, :, :800] = v[1, :, :800] = np.nan
    options = {"mask": causal(valid=valid), "sinks": np.arange(2 * heads) / 9}
    expected = attention(q, k, v, **options)
    set_num_threads(threads)
    assert_same_bits(attention(q, *map(LAYOUTS["token-major"], (k, v)), **options), expected)
