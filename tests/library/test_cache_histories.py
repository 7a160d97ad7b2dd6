"""Any sequence of operations on a cache, against plain lists of tokens."""

import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import assert_same_bits, random_inputs, seeds

from causal_attention import KVCache, PagedKVCache, attention, causal
from causal_attention._caches.contiguous import ROLLBACK
from causal_attention._caches.pages import PAGE

lengths = st.sampled_from([0, 1, 1, 2, 5, 31, 32, 33, 100])


def attend_to_list(q, tokens, **options):
    """`tokens` is a plain list of (key, value) pairs, each (heads, dim)."""
    k, v = (
        np.array([t[i] for t in tokens], q.dtype).reshape(-1, 2, 8).swapaxes(0, 1) for i in (0, 1)
    )
    return attention(q, k, v, **options)


def as_tokens(k, v):
    return list(zip(k.swapaxes(0, 1), v.swapaxes(0, 1), strict=True))


class ContiguousAgainstLists(RuleBasedStateMachine):
    @initialize(window=st.sampled_from([None, 1, 3, 70]), keep_first=st.sampled_from([0, 2, 66]))
    def start(self, window, keep_first):
        self.cache = KVCache(window=window, keep_first=keep_first)
        self.mask = causal(window=window, keep_first=keep_first)
        self.rows, self.promised = [[], []], 0
        self.attend(0, 1)

    @rule(seed=seeds, count=lengths)
    def attend(self, seed, count):
        q, k, v = random_inputs(seed, count, count, batch=len(self.rows), heads=2, group=2)
        self.promised = max(self.promised, len(self.cache) - ROLLBACK)
        out = self.cache.attend(q, k, v, alibi=[0.1] * 4)
        for b, row in enumerate(self.rows):
            row += as_tokens(k[b], v[b])
            assert_same_bits(out[b], attend_to_list(q[b], row, mask=self.mask, alibi=[0.1] * 4))

    @rule(back=st.sampled_from([0, 1, 5, 64, 150, 10**6]))
    def truncate(self, back):
        n = max(0, len(self.cache) - back)
        try:
            self.cache.truncate(n)
        except ValueError:
            assert n < self.promised
        else:
            self.rows = [row[:n] for row in self.rows]

    @rule(data=st.data())
    def reorder(self, data):
        order = data.draw(st.lists(st.integers(0, len(self.rows) - 1), min_size=1, max_size=3))
        self.cache.reorder(order)
        self.rows = [list(self.rows[b]) for b in order]

    @rule(count=lengths)
    def be_refused(self, count):
        inputs = random_inputs(0, count, count, batch=len(self.rows), heads=2)
        with pytest.raises(ValueError, match="sinks"):
            self.cache.attend(*inputs, sinks=[0.0] * 3)

    @invariant()
    def knows_its_length(self):
        assert len(self.cache) == len(self.rows[0])


class PagedAgainstLists(RuleBasedStateMachine):
    capacity = 12 * PAGE

    def __init__(self):
        super().__init__()
        self.cache, self.lists = PagedKVCache(self.capacity), {}
        self.promised = {}  # for a sequence that has had a window, the shortest cut that must work

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.lists)))

    @rule()
    def add(self):
        self.lists[self.cache.add()] = []

    @precondition(lambda self: self.lists)
    @rule(data=st.data())
    def fork(self, data):
        parent, free = self.pick(data), self.cache.free_tokens
        child = self.cache.fork(parent)
        self.lists[child] = list(self.lists[parent])
        if parent in self.promised:
            self.promised[child] = self.promised[parent]
        assert self.cache.free_tokens == free

    @precondition(lambda self: self.lists)
    @rule(data=st.data())
    def free(self, data):
        sequence = self.pick(data)
        self.cache.free(sequence)
        del self.lists[sequence]

    @precondition(lambda self: self.lists)
    @rule(data=st.data(), back=lengths)
    def truncate(self, data, back):
        sequence = self.pick(data)
        n = max(0, len(self.lists[sequence]) - back)
        try:
            self.cache.truncate(sequence, n)
        except ValueError:
            assert n < self.promised[sequence]
        else:
            del self.lists[sequence][n:]

    @precondition(lambda self: self.lists)
    @rule(data=st.data(), seed=seeds, window=st.sampled_from([None, 40]))
    def attend(self, data, seed, window):
        ids = data.draw(st.lists(st.sampled_from(sorted(self.lists)), unique=True))
        counts = [data.draw(lengths) for _ in ids]
        q, k, v = (x[0] for x in random_inputs(seed, sum(counts), sum(counts), heads=2, group=2))
        mask, free = causal(window=window), self.cache.free_tokens
        try:
            out = self.cache.attend(q, k, v, ids, counts, mask=mask)
        except MemoryError:
            assert self.cache.free_tokens == free
            # A call that widens a window needs some of the pages that counted as free.
            assert free < sum(counts) + 2 * PAGE * len(ids) or (self.promised and window is None)
            return
        except ValueError:
            assert window is None and self.promised.keys() & ids
            return
        for sequence, count, end in zip(ids, counts, np.cumsum(counts), strict=True):
            own = np.s_[:, end - count : end]
            self.lists[sequence] += as_tokens(k[own], v[own])
            if count and window:
                earliest = len(self.lists[sequence]) - min(count, ROLLBACK)
                self.promised[sequence] = max(self.promised.get(sequence, 0), earliest)
            assert_same_bits(out[own], attend_to_list(q[own], self.lists[sequence], mask=mask))

    @invariant()
    def knows_its_lengths(self):
        assert len(self.cache) == len(self.lists)
        assert all(self.cache.length(s) == len(tokens) for s, tokens in self.lists.items())

    @invariant()
    def counts_the_room_that_a_new_count_finds(self):
        assert self.cache.free_tokens == pickle.loads(pickle.dumps(self.cache)).free_tokens

    def teardown(self):
        for sequence in self.lists:
            self.cache.free(sequence)
        assert self.cache.free_tokens == self.capacity


TestContiguous, TestPaged = ContiguousAgainstLists.TestCase, PagedAgainstLists.TestCase
TestContiguous.settings = TestPaged.settings = settings(max_examples=80, stateful_step_count=40)
