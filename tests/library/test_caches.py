"""What the caches refuse, keep and let go."""

import copy
import functools
import itertools
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, random_inputs

from causal_attention import KVCache, Mask, PagedKVCache, attention, causal
from causal_attention._backends import cpu
from causal_attention._caches.pages import PAGE


@pytest.mark.parametrize("window", [None, 5])
def test_a_padded_batch_whose_padding_is_nan(window):
    q, k, v = random_inputs(0, 300, 300, batch=2)
    valid = np.arange(300) >= [[0], [17]]
    whole = attention(q, k, v, mask=causal(valid=valid, window=window))
    k[1, :, :17] = v[1, :, :17] = np.nan
    cache = KVCache(window=window)
    for t in range(300):
        new = np.s_[:, :, t : t + 1]
        out = cache.attend(q[new], k[new], v[new], mask=causal(valid=valid[:, : t + 1]))
        assert_same_bits(out, whole[new])


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), ml_dtypes.bfloat16])
def test_half_precision_storage_under_float32_queries(dtype):
    q, k, v = random_inputs(0, 9, 9)
    expected = attention(q, k.astype(dtype), v.astype(dtype))
    paged = PagedKVCache(64, dtype=dtype)
    assert_same_bits(KVCache(dtype=dtype).attend(q, k, v), expected)
    assert_same_bits(paged.attend(q, k, v, [paged.add()]), expected)


@pytest.mark.parametrize("step", [1, 50])
def test_kept_keys_count_from_the_first_real_key_of_each_row(step, tmp_path):
    q, k, v = random_inputs(0, 450, 450, batch=3)
    valid, pattern = np.arange(450) >= [[0], [8], [150]], {"window": 6, "keep_first": 4}
    cache, outs = KVCache(**pattern), []
    for first in range(0, 450, step):
        new = [x[:, :, first : first + step] for x in (q, k, v)]
        outs.append(cache.attend(*new, mask=causal(valid=valid[:, : first + step])))
        if first == 400:
            cache.save(tmp_path / "cache")
            cache = KVCache.load(tmp_path / "cache")
    expected = attention(q, k, v, mask=causal(**pattern, valid=valid))
    np.testing.assert_array_equal(np.concatenate(outs, 2), expected)
    assert cache.read()[0].shape[2] < 450

    new = [x[:, :, :1] for x in (q, k, v)]
    with pytest.raises(ValueError, match=r"starts at key 200.*padding in every call"):
        cache.attend(*new, mask=causal(valid=np.arange(451) >= 200))
    with pytest.raises(ValueError, match="no chunk or documents"):
        cache.attend(*new, mask=causal(**pattern, documents=np.arange(451) // 200))


def test_a_window_bounds_memory_and_appending_seldom_copies():
    step = random_inputs(0, 1, 1, 64)
    windowed, growing, stores = KVCache(window=16, keep_first=4), KVCache(), []
    tracemalloc.start()
    for _ in range(3000):
        windowed.attend(*step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windowed) == 3000
    assert peak < 500 * 2 * 64 * 4
    for _ in range(3000):
        growing.attend(*step)
        if not stores or stores[-1] != growing._history.store.room:
            stores.append(growing._history.store.room)
    assert len(stores) < 16


def test_a_window_lets_a_long_prompt_go_at_the_next_step():
    cache = KVCache(window=16)
    cache.attend(*random_inputs(0, 5000, 5000))
    cache.attend(*random_inputs(0, 1, 1))
    assert cache._history.store.room < 200


def test_forks_that_all_write_need_one_copy_fewer_than_their_number():
    cache = PagedKVCache(2 * PAGE)
    first = cache.add()
    cache.attend(*random_inputs(0, 3, 3), [first])
    cache.attend(*random_inputs(1, 2, 2), [first, cache.fork(first)])
    assert cache.free_tokens == 0
    with pytest.raises(MemoryError, match="needs 1 more pages of 32 tokens and 0 are free"):
        cache.attend(*random_inputs(2, 1, 1), [cache.add()])


def test_an_interrupted_call_spoils_no_fork(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    q, k, v = random_inputs(0, 6, 6)
    cache = PagedKVCache(4 * PAGE)
    longer = cache.add()
    cache.attend(q[:, :, :5], k[:, :, :5], v[:, :, :5], [longer])
    shorter = cache.fork(longer)
    cache.truncate(shorter, 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpu, "forward", interrupt)
        cache.attend(*random_inputs(1, 2, 2), [longer, shorter])
    out = cache.attend(q[:, :, 5:], k[:, :, 5:], v[:, :, 5:], [longer])
    assert_same_bits(out, attention(q, k, v)[:, :, 5:])


def step(**sizes):
    return random_inputs(1, 1, 1, **sizes)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.attend(*step(dim=4)), ValueError, "k has 1 heads of dim 4"),
        (lambda c: c.attend(*step(batch=2)), ValueError, "batch size 2"),
        (lambda c: c.attend(*step(dtype=float)), TypeError, "k is numpy float64"),
        (lambda c: c.attend(*step(), window=3), TypeError, "unknown option 'window'"),
        (lambda c: c.attend(*step(), mask=causal(window=9)), ValueError, "within the cache's"),
        (lambda c: c.attend(*step(), mask=causal(offset=0)), ValueError, "no offset"),
        (lambda c: c.attend(*step(), mask=causal(valid=[True])), ValueError, "expected 501"),
        (lambda c: c.attend(*random_inputs(0, 400, 1)), ValueError, "q has 400 queries"),
        (lambda c: c.truncate(501), ValueError, "n is 501"),
        (lambda c: c.truncate(10), ValueError, "window has let go"),
        (lambda c: c.reorder([1]), ValueError, r"rows is \[1\]"),
        (lambda c: c.reorder([0.5]), TypeError, "rows is"),
        (lambda c: KVCache(dtype="int16"), TypeError, "dtype is 'int16'"),
        (lambda c: KVCache(dtype="float64").attend(*step()), TypeError, "dtype is float64"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(call, error, words):
    q, k, v = random_inputs(0, 501, 501)
    cache = KVCache(window=4)
    for begin in range(0, 500, 50):
        cache.attend(*(x[:, :, begin : begin + 50] for x in (q, k, v)))
    with pytest.raises(error, match=words):
        call(cache)
    out = cache.attend(q[:, :, 500:], k[:, :, 500:], v[:, :, 500:])
    assert_same_bits(out, attention(q, k, v, mask=causal(window=4))[:, :, 500:])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sequences": [7]}, "sequence is 7"),
        ({"sequences": [0, 0]}, "each id once"),
        ({"sequences": [0, 1]}, "add up to k's 3 tokens"),
        ({"sequences": [0, 1], "counts": [4, -1]}, "counts is -1"),
        ({"sequences": [0], "mask": causal(offset=0)}, "expects window"),
        ({"sequences": [0], "bias": 0.0}, "bias is given"),
    ],
)
def test_a_bad_paged_call_is_refused_by_name(arguments, words):
    cache = PagedKVCache(64)
    cache.add(), cache.add()
    with pytest.raises(ValueError, match=words):
        cache.attend(*random_inputs(0, 3, 3), **arguments)
    assert (cache.length(0), cache.free_tokens) == (0, 64)


def test_threads_that_share_a_pool_each_get_their_own_sequence():
    pool = PagedKVCache(64 * PAGE)

    def serve(seed):
        q, k, v = random_inputs(seed, 100, 100)
        sequence, outs = pool.add(), []
        for t in range(100):
            outs.append(pool.attend(*(x[:, :, t : t + 1] for x in (q, k, v)), [sequence]))
            pool.free(pool.fork(sequence))
        pool.free(sequence)
        assert_same_bits(np.concatenate(outs, 2), attention(q, k, v))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    assert pool.free_tokens == 64 * PAGE


def test_threads_that_share_a_cache_lose_no_token():
    cache = KVCache()

    def fill(value):
        x = np.full((1, 1, 1, 8), value, "f4")
        for _ in range(100):
            cache.attend(x, x, x), cache.append(x, x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert np.bincount(cache.read()[0][0, 0, :, 0].astype(int)).tolist() == [200] * 4


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize(
    ("given", "dtype", "fits", "overflows"),
    [
        ("f4", "float16", 65519, 7e4),
        ("f4", "bfloat16", 3.39e38, 3.4e38),
        ("f8", "float32", 3.4e38, 3.5e38),
        ("f8", "int8", 1e36, 1e39),
        ("f4", "int4", 1e36, 3e38),
    ],
)
def test_a_number_that_would_overflow_is_refused(side, given, dtype, fits, overflows):
    def tokens(size):
        found = np.zeros((3, 1, 1, 2, 1024), given)
        found[side, ..., 0, :], found[side, ..., 1, :2] = -size, [np.nan, np.inf]
        return found

    cache, pool = KVCache(dtype=dtype), PagedKVCache(64, dtype=dtype)
    for call in (
        lambda x: cache.append(*x[1:]),
        lambda x: cache.attend(*x),
        lambda x: pool.attend(*x, [pool.add()]),
    ):
        call(tokens(fits)), call(tokens(fits))
        before = len(cache), pool.free_tokens
        with pytest.raises(ValueError, match=f"{'qkv'[side]} holds .* overflows .* {dtype}"):
            call(tokens(overflows))
        assert (len(cache), pool.free_tokens) == before
    np.testing.assert_allclose(cache.read()[side - 1][..., 0, :].mean(dtype="f8"), -fits, rtol=0.05)


def test_steps_that_reuse_their_checks_still_check_what_changes():
    q, k, v = random_inputs(0, 9, 9, batch=2)
    cache = KVCache()
    for t, scale in enumerate([None] * 3 + [0.5] * 3 + [2.0] * 3):
        new, options = np.s_[:, :, t : t + 1], {} if scale is None else {"scale": scale}
        out = cache.attend(q[new], k[new], v[new], **options)
        assert_same_bits(out, attention(q, k, v, scale=scale)[new])
    cache.reorder([0])
    with pytest.raises(ValueError, match="batch size 2"):
        cache.attend(q[new], k[new], v[new], **options)


def count_calls(action):
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(event == "call"))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(calls)


def test_bookkeeping_calls_no_function_for_each_sequence():
    def calls_for(count):
        pool = PagedKVCache(2 * count * PAGE)
        ids = [pool.add() for _ in range(count)]
        pool.attend(*step(batch=count), ids)
        inputs = step(batch=count)
        return count_calls(lambda: (pool.attend(*inputs, ids), pool.free_tokens))

    assert calls_for(500) < calls_for(5) + 100


def interrupted_at(line, action):
    """Whether `action` was stopped, by a Ctrl-C at the given line of those that our code runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if "_caches" in os.path.dirname(frame.f_code.co_filename) else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(
    "change",
    [
        lambda pool: pool.free(0),
        lambda pool: pool.truncate(0, 5),
        lambda pool: pool.fork(0),
        lambda pool: pool.attend(*random_inputs(1, 60, 60), [0, 1]),
    ],
    ids=["free", "truncate", "fork", "attend"],
)
def test_an_interrupt_at_any_line_leaves_a_change_done_or_not_done(change):
    def new_pool():
        pool = PagedKVCache(20 * PAGE)
        pool.attend(*random_inputs(0, 100, 100), [pool.add()])
        pool.truncate(pool.fork(0), 40)
        return pool

    def behaviour(pool):
        live = [x for x in range(3) if x in pool._book.sequences]
        seen = [pool.free_tokens, live]
        pool.attend(*random_inputs(2, 200, 200), [pool.add()])  # writes over any freed page
        return seen + [pool.attend(*step(), [x]).tolist() for x in live]

    done = new_pool()
    change(done)
    outcomes = behaviour(new_pool()), behaviour(done)
    for line in itertools.count():
        pool = new_pool()
        if not interrupted_at(line, functools.partial(change, pool)):
            break
        assert behaviour(pool) in outcomes
    assert line > 10


def test_a_block_mask_is_refused_where_a_cache_must_narrow_the_mask():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import BlockMask

    one = torch.ones(1, 1, 1, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(one, 0 * one[None], seq_lengths=(9, 9))
    x, pool = torch.ones(1, 1, 9, 4), PagedKVCache(32)
    with pytest.raises(TypeError, match="pass a BlockMask as"):
        KVCache(window=4).attend(x, x, x, mask=mask)
    with pytest.raises(TypeError, match="pass a BlockMask as"):
        pool.attend(x, x, x, [pool.add()], mask=mask)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_kept_keys_count_from_the_padding_of_either_side_of_an_and(is_dense, order):
    q, k, v = random_inputs(0, 200, 200, batch=2)
    valid, pattern = np.arange(200) >= [[0], [10]], {"window": 8, "keep_first": 4}
    expected, cache = attention(q, k, v, mask=causal(**pattern, valid=valid)), KVCache(**pattern)
    for first, end in itertools.pairwise([0, 50, *range(190, 201)]):
        other = Mask.from_dense(np.ones((end - first, end), bool)) if is_dense else causal()
        a, b = [causal(valid=valid[:, :end]), other][::order]
        found = cache.attend(*(x[:, :, first:end] for x in (q, k, v)), mask=a & b)
        np.testing.assert_allclose(found, expected[:, :, first:end], atol=1e-6)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_refused_derivative_costs_a_full_pool_no_page(mode):
    torch = pytest.importorskip("torch")
    from torch.autograd import forward_ad

    x, pool = torch.ones(1, 128, 4), PagedKVCache(128)
    pool.attend(x, x, x, [sequence := pool.add()])
    with forward_ad.dual_level(), pytest.raises((ValueError, NotImplementedError), match="cache"):
        slope = torch.ones(1, requires_grad=mode == "reverse")
        alibi = slope if mode == "reverse" else forward_ad.make_dual(slope, slope)
        pool.attend(*[x[:, :1]] * 3, [sequence], mask=causal(window=8), alibi=alibi)
    pool.truncate(sequence, 50)
    assert pool.free_tokens == 64


@pytest.mark.parametrize("dtype", [None, "int8", "int4"])
def test_a_pools_pickle_holds_nothing_of_a_freed_sequence(dtype):
    def pickled_after(seed):
        pool = PagedKVCache(PAGE, dtype=dtype)
        pool.attend(*random_inputs(seed, PAGE, PAGE), [freed := pool.add()])
        pool.free(freed)
        pool.attend(*step(), [pool.add()])
        return pickle.dumps(pool)

    assert pickled_after(2) == pickled_after(3)


def test_a_cache_that_is_emptied_forgets_its_padding():
    used, fresh = (KVCache(window=8, keep_first=2) for _ in range(2))
    used.attend(*random_inputs(0, 300, 300), mask=causal(valid=np.arange(300) >= 290))
    used.truncate(0)
    for cache in (used, fresh):
        cache.attend(*random_inputs(1, 900, 900))
        cache.attend(*step())
    assert_same_bits(used.read(), fresh.read())


@pytest.mark.parametrize("make", [KVCache, functools.partial(PagedKVCache, 32)])
def test_copies_and_pickles_keep_what_a_user_has_added(make):
    cache = make()
    cache.owner = "me"
    for twin in (copy.copy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert twin.owner == "me"
