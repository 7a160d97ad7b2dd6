"""Threads that the caller lends, and how work is shared among many."""

import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_library import (
    ALL,
    INVALID,
    OK,
    STOPPED,
    Array,
    CountingThreads,
    Run,
    Stop,
    Team,
    Threads,
    backward,
    call_for,
    describe,
    forward,
    library,
    message,
)
from support import assert_same_bits, random_inputs

ALONE = Threads(count=1)
SHAPES = {"prefill": (300, 300), "decode": (1, 9000)}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", [lambda n: range(n)[::-1], lambda n: [1], lambda n: []])
def test_lent_threads_may_run_in_any_order_or_not_at_all(shape, order):
    q, k, v = random_inputs(0, *SHAPES[shape], 32, heads=3)
    counts = []

    def run(_, count, job, argument):
        counts.append(count)
        for thread in order(count):
            job(argument, thread)

    threads = Threads(count=4, run=Run(run))
    assert_same_bits(forward(q, k, v, threads), forward(q, k, v, ALONE))
    for found, expected in zip(*(backward(q, k, v, q, x) for x in (threads, ALONE)), strict=True):
        assert_same_bits(found, expected)
    assert min(counts) > 1


def as_team(call, team, count=3):
    threads = Threads(count=count, team=ctypes.pointer(team))
    with ThreadPoolExecutor(count) as pool:
        each = [
            pool.submit(lambda: (library.ca_forward(call, threads), message())) for _ in "x" * count
        ]
        return [future.result() for future in each]


def test_a_team_serves_call_after_call_and_all_hear_of_a_refusal():
    team = Team()
    for shape in [*SHAPES.values(), (1, 1)] * 2:
        q, k, v = random_inputs(0, *shape, 32, heads=3)
        assert set(as_team(call_for(q, k, v, window=-1), team)) == {
            (INVALID, f"window is -1; expected 0 to {ALL}")
        }
        call = call_for(q, k, v, mask=np.random.default_rng(0).random((1, 3, *shape)) < 0.9)
        assert [status for status, _ in as_team(call, team)] == [OK] * 3
        assert_same_bits(call.given["out"], forward(q, k, v, ALONE, mask=call.given["mask"]))


def test_a_team_must_share_its_lowered_mask():
    dense, threads = np.ones((1, 1, 2, 2), bool), Threads(count=2, team=ctypes.pointer(Team()))
    each = Array(), Array()
    assert [library.ca_lower_mask(describe(dense), x, threads) for x in each] == [OK, INVALID]
    assert message().startswith("lowered differs among the team's threads")
    library.ca_free_mask(each[0])


@pytest.mark.skipif(sys.platform != "linux", reason="calls the C library's fesetround")
def test_the_callers_rounding_mode_changes_no_bit_and_holds_in_its_callbacks():
    libm, seen = ctypes.CDLL("libm.so.6"), set()
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    q, k, v = random_inputs(0, 300, 300, 48, heads=3, dtype=np.float64)
    sinks = q[0, :, :1, :1, None]

    def note(*_):
        seen.add(float(len(q)) + 2.0**-60 > 1)
        return 0

    threads = Threads(count=2, run=Run(note), stop=Stop(note))
    expected = backward(q, k, v, q, ALONE, ["sinks"], sinks=sinks)
    libm.fesetround(upward)
    try:
        found = backward(q, k, v, q, threads, ["sinks"], sinks=sinks)
    finally:
        libm.fesetround(0)
    assert seen == {True}
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("count", [1, 2])
def test_stop_ends_a_call_that_would_take_days(count):
    endless = np.broadcast_to(np.float32(1), (1, 1, 2**40, 8))
    asked = []
    threads = Threads(count=count, stop=Stop(lambda _: asked.append(1) or len(asked) > 20))
    assert library.ca_forward(call_for(endless[:, :, :192], endless, endless), threads) == STOPPED
    assert len(asked) <= 20 + count


@pytest.mark.parametrize("heads", [1, 8])
def test_one_long_sequence_among_short_ones_is_shared_by_32_threads(heads):
    keys = np.array([65536] + [256] * 63)
    q = np.ones((64, heads, 1, 8), np.float32)
    k = np.broadcast_to(np.float32(1), (64, heads, 65536, 8))
    call = call_for(q, k, k, key_counts=keys)
    unwritten = [(heads, 63 * heads)]

    def keys_read():
        rows = np.isnan(call.given["out"][:, :, 0, 0])
        unwritten.append((rows[0].sum(), rows[1:].sum()))
        if unwritten[-2] == (0, 0):
            return 16  # the caller is only waiting
        return 256 if unwritten[-1][1] < unwritten[-2][1] else 768  # a short sequence, or a segment

    machine = CountingThreads(32, keys_read)
    assert library.ca_forward(call, machine.threads) == OK
    assert (call.given["out"] == 1).all()
    assert keys.sum() * heads / machine.time >= 24


def test_token_major_decode_is_shared_by_heads():
    q, k, v = random_inputs(0, 1, 700, 64, heads=12)
    k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v))
    machine = CountingThreads(32)
    assert_same_bits(forward(q, k, v, machine.threads), forward(q, k, v, ALONE))
    assert machine.asked_for >= 6


def test_a_long_prompt_is_shared_by_96_threads():
    q, k, v = random_inputs(0, 4096, 4096, 4, heads=8)
    alone, machine = CountingThreads(1), CountingThreads(96)
    assert_same_bits(forward(q, k, v, machine.threads), forward(q, k, v, alone.threads))
    assert machine.pieces / machine.time >= 72


@pytest.mark.parametrize("field", ["mask", "bias"])
def test_work_follows_the_visible_tiles(field):
    q, k, v = random_inputs(0, 1536, 1536)

    def tiles_visited(blocks):
        dense = np.where(blocks, 0, -np.inf).repeat(128, 0).repeat(128, 1)[None, None]
        machine = CountingThreads(1)
        backward(q, k, v, q, machine.threads, ahead=ALL, **{field: dense})
        return machine.pieces

    cross = np.eye(12) + np.eye(12)[::-1]
    assert tiles_visited(cross) < tiles_visited(np.ones((12, 12))) / 2.5
