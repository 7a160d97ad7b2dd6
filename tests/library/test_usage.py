"""`usage()` on the kernel's own calls. tests/llama has llama.cpp's."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from causal_attention import _usage, attention, usage
from causal_attention._library import kernel

Q, KV = np.ones((1, 4, 5, 8), np.float32), np.ones((1, 2, 5, 8), np.float32)


def test_it_counts_the_calls_of_its_own_block_on_any_thread():
    attention(Q, KV, KV)
    with usage() as outer:
        attention(Q, KV, KV)
        assert outer.served == 1
        with usage() as inner, ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: attention(Q[:, :, :1], KV, KV), range(10)))
        attention(Q, KV, KV)
    with usage():
        attention(Q, KV, KV)
    assert (outer.served, inner.served, outer.passed_on) == (12, 10, {})
    assert 0 < inner.kernel_seconds < outer.kernel_seconds
    assert re.search(r"^served +12  [\d.]+ s, \d+% of [\d.]+ s$", str(outer), re.MULTILINE)
    assert re.search(r"^  decode, 4/2 heads of 8, float32 +10 ", str(outer), re.MULTILINE)


def test_it_counts_tensors():
    torch = pytest.importorskip("torch")
    q = torch.ones(1, 2, 3, 4, requires_grad=True)
    with usage() as seen:
        attention(q, q, q).sum().backward()
        with torch.no_grad():
            attention(q, q, q)
    assert re.search(r"^  prefill, 2/2 heads of 4, float32 +2 ", str(seen), re.MULTILINE)
    assert re.search(r"^  backward, 2/2 heads of 4, float32 +1 ", str(seen), re.MULTILINE)


def test_it_counts_each_run_of_a_jitted_function():
    jax = pytest.importorskip("jax")
    x, jitted = jax.numpy.ones((1, 2, 600, 16)), jax.jit(attention)
    before = jitted(x, x, x)
    with usage() as seen:
        unawaited = [jitted(x, x, x) for _ in range(3)]
        attention(x, x, x)
    assert seen.served == 4 and seen.kernel_seconds > 0
    assert "prefill, 2/2 heads of 16, float32" in str(seen)
    np.testing.assert_array_equal(before, unawaited[0])


def test_nothing_of_it_is_left_after_a_block_that_fails():
    before = kernel.forward
    with pytest.raises(ValueError), usage() as seen:
        attention(Q, KV[..., :3], KV)
    assert (kernel.forward, seen.served) == (before, 0)


def test_the_table_adds_up_routes_and_stays_small(monkeypatch):
    totals = _usage.Totals.empty()
    routes = [*_usage.ROUTES, lambda: _usage.Totals(*map(Counter, totals))]
    monkeypatch.setattr(_usage, "ROUTES", routes)
    totals.passed_on["an earlier reason"] += 1
    with usage() as seen:
        attention(Q, KV, KV)
        totals.served.update({f"shape {i}": 100 for i in range(20)})
        totals.passed_on["a reason"] += 1200
    rows = [re.split(r"  +", line.strip())[:2] for line in str(seen).splitlines()]
    assert (seen.served, seen.passed_on) == (2001, {"a reason": 1200})
    assert rows[-3:] == [["other shapes", "1,300"], ["passed on", "1,200"], ["a reason", "1,200"]]
