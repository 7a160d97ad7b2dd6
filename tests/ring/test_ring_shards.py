"""Who holds which tokens, and who computes what. Each `on_...` function runs on every rank."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ring_world import inputs
from torch.profiler import profile

from causal_attention import causal
from causal_attention._frameworks.torch import devices
from causal_attention.distributed import ring_attention, shard, unshard


def on_positions(tokens):
    return shard(torch.arange(tokens), axis=0).tolist()


def test_a_rank_holds_one_piece_from_each_end(worlds):
    assert worlds[2].run(on_positions, 8) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert worlds[3].run(on_positions, 8) == [[0, 1, 7], [2, 3, 6], [4, 5]]
    assert worlds[4].run(on_positions, 3) == [[0], [1], [2], []]


def on_round_trips():
    for tokens in range(4 * dist.get_world_size() + 2):
        x = torch.arange(6 * tokens).reshape(2, tokens, 3)
        assert torch.equal(unshard(shard(x)), x)
    x = torch.arange(2 * 11 * 3).reshape(2, 11, 3) % 5
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        for axis in (0, 1, -1):
            whole = unshard(shard(x.to(dtype), axis=axis), axis=axis)
            torch.testing.assert_close(whole, x.to(dtype), rtol=0, atol=0)


def test_unshard_undoes_shard_for_any_length_type_and_axis(world):
    world.run(on_round_trips)


def on_gradients():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    factors = torch.arange(1.0, 12)
    x = torch.zeros(11, requires_grad=True)
    ((rank + 1) * factors * unshard(shard(x, axis=0), axis=0)).sum().backward()
    own = torch.isin(torch.arange(11), shard(torch.arange(11), axis=0))
    assert torch.equal(x.grad, own * factors * sum(range(1, ranks + 1)))


def test_gradients_are_those_of_the_sum_of_all_ranks_losses(world):
    world.run(on_gradients)


def on_work(tokens, mask):
    """The visible query-key pairs of each kernel call, forward and backward."""
    shards = [shard(x).requires_grad_() for x in inputs(tokens, batch=1)]
    with (
        mock.patch.object(devices, "forward", wraps=devices.forward) as forward,
        mock.patch.object(devices, "backward", wraps=devices.backward) as backward,
    ):
        ring_attention(*shards, mask=mask).sum().backward()
    calls = [call.args[0] for call in forward.call_args_list + backward.call_args_list]
    return [int(p.options.mask.to_dense(p.queries, p.keys).sum()) for p in calls if p.queries]


def test_ranks_have_equal_causal_work(world):
    work = [sum(calls) for calls in world.run(on_work, 96, None)]
    assert work == [96 * 97 // world.ranks] * world.ranks


@pytest.mark.parametrize(
    "mask",
    [
        causal(),
        causal(window=5),
        causal(window=5, keep_first=2),
        causal(documents=np.arange(96) // 20),
        causal(valid=np.arange(96) >= 50, window=30, keep_first=4),
    ],
    ids=repr,
)
def test_pieces_that_nobody_sees_are_not_computed(world, mask):
    calls = [work for calls in world.run(on_work, 96, mask) for work in calls]
    assert min(calls) > 0
    assert sum(calls) == 2 * mask.to_dense(96, 96).sum()


def on_memory(tokens_per_rank):
    """The most bytes of tensors that the forward pass holds at once, in shards of K."""
    q, k, v = torch.zeros(3, 1, 1, tokens_per_rank, 128)
    with profile(profile_memory=True, acc_events=True) as recorded:
        ring_attention(q, k, v)
    events = recorded.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return np.cumsum([change for _, change in changes]).max() / k.nbytes


def test_a_rank_holds_two_blocks_however_many_ranks_there_are(world):
    # The output, half as much for one piece's result, and the visiting blocks of K and V.
    expected = 1.5 + 2 * min(world.ranks - 1, 2)
    for peak in world.run(on_memory, 512):
        assert expected <= peak < expected + 0.25
