"""What goes wrong on one rank is an error on all. Each `on_...` function runs on every rank."""

import datetime
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ring_world import World, inputs

from causal_attention import attention, causal
from causal_attention._frameworks.torch import devices
from causal_attention.distributed import ring_attention, shard, unshard

TOKENS = 24
KEY = np.arange(TOKENS)

# How the last rank's arguments differ, and what every rank must then say.
MISTAKES = {
    "heads": (
        lambda q, **_: {"q": q[:, :2], "sinks": [0, 0]},
        ValueError,
        r"q is .*\(2, 2, tokens, 8\) on rank",
    ),
    "value dim": (lambda v, **_: {"v": v[..., :3]}, ValueError, "v is .* on rank . but"),
    "type": (lambda k, **_: {"k": k.half()}, ValueError, "k is cpu float16 .* but cpu float64"),
    "length": (lambda q, **_: {"q": q[:, :, :1]}, ValueError, r"q has \[.*\] tokens.*shard\(\)"),
    "window": (lambda **_: {"mask": causal(window=3)}, ValueError, r"mask is causal\(window=3\)"),
    "padding": (lambda **_: {"mask": causal(valid=KEY != 6)}, ValueError, "mask is .*checksum"),
    "scale": (lambda **_: {"scale": 2}, ValueError, "scale is 2.0 on rank"),
    "softcap": (lambda **_: {"softcap": 2}, ValueError, "softcap is 2.0 on rank . but None"),
    "alibi": (lambda **_: {"alibi": [1] * 4}, ValueError, "alibi is .* but None"),
    "sinks": (lambda **_: {"sinks": [0, 0, 0, 1]}, ValueError, "sinks is .*checksum"),
    "gradient": (lambda q, **_: {"q": q.requires_grad_()}, ValueError, "gradient is True on rank"),
    "no tensor": (lambda **_: {"q": None}, TypeError, "q is a NoneType; expected a PyTorch"),
    "numpy": (lambda k, **_: {"k": k.numpy()}, TypeError, "k is a ndarray; expected a PyTorch"),
    "device": (lambda q, **_: {"q": q.to("meta")}, ValueError, "q is on meta"),
    "bad dim": (lambda k, **_: {"k": k[..., :3]}, ValueError, "k has dim 3; expected q's dim"),
    "bad scale": (lambda **_: {"scale": np.nan}, ValueError, "scale is nan"),
    "long error": (lambda **_: {"scale": "\U0001f600" * 5000}, TypeError, "scale is '\U0001f600"),
    "dense mask": (lambda **_: {"mask": torch.ones(3)}, TypeError, "mask is a Tensor"),
    "bias": (lambda **_: {"bias": torch.ones(1)}, ValueError, "bias is given; expected None"),
    "dropout": (lambda **_: {"dropout": 0.1}, ValueError, "dropout is 0.1; expected 0"),
    "learned alibi": (
        lambda **_: {"alibi": torch.ones(4, requires_grad=True)},
        ValueError,
        "alibi needs a gradient",
    ),
}


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def shards():
    return [shard(x) for x in inputs(TOKENS)]


def assert_ring_still_works():
    torch.testing.assert_close(unshard(ring_attention(*shards())), attention(*inputs(TOKENS)))


def on_mistake(name):
    change, kind, message = MISTAKES[name]
    arguments = dict(zip("qkv", shards(), strict=True), mask=causal(valid=KEY != 5), sinks=[0] * 4)
    if is_last():
        arguments |= change(**arguments)
    with pytest.raises(kind, match=message):
        ring_attention(**arguments)
    assert_ring_still_works()


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_mistake_is_an_error_on_every_rank(world, name):
    world.run(on_mistake, name)


def on_sharded_mask():
    q, k, v = shards()
    with pytest.raises(ValueError, match=r"expected 24, one per key.*whole sequence"):
        ring_attention(q, k, v, mask=causal(valid=[True] * k.shape[2]))
    assert_ring_still_works()


def test_a_mask_for_one_shard_is_refused(world):
    world.run(on_sharded_mask)


def on_different_calls():
    q, k, v = shards()
    with pytest.raises(ValueError, match=r"the call is unshard on rank . but ring_attention"):
        unshard(q) if is_last() else ring_attention(q, k, v)
    loss = ring_attention(q.requires_grad_(), k, v).sum()
    with pytest.raises(ValueError, match=r"ring_attention on rank . but the backward pass"):
        ring_attention(q, k, v) if is_last() else loss.backward(retain_graph=True)
    for total in (loss, unshard(q).sum()):
        with pytest.raises(ValueError, match="create_graph is True"):
            torch.autograd.grad(total, q, create_graph=is_last())
    assert_ring_still_works()


def test_ranks_at_different_points_all_raise(world):
    world.run(on_different_calls)


def on_unshard_mistakes():
    x = shards()[0]
    for wrong, axis, kind, message in [
        (x.float(), -2, ValueError, "x is cpu float32"),
        (x[:, :, :1], -2, ValueError, r"x has \[.*\] tokens"),
        (x, 1, ValueError, "axis is 1 on rank"),
        (x, 4, ValueError, "axis is 4; expected"),
        (x, 1.0, TypeError, "axis is 1.0; expected an integer"),
        ([1], -2, TypeError, "x is a list"),
    ]:
        with pytest.raises(kind, match=message):
            unshard(wrong, axis=axis) if is_last() else unshard(x)
    assert_ring_still_works()


def test_unshard_raises_on_every_rank(world):
    world.run(on_unshard_mistakes)


def test_a_launched_process_must_start_its_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*inputs(4))


def on_lost_rank(stage, fate):
    assert_ring_still_works()  # so that a slow start on a busy machine cannot use up the timeout
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    q, k, v = (x.requires_grad_() for x in shards())
    loss = ring_attention(q, k, v, group=group).sum()
    dist.barrier()
    if is_last():
        kernel = getattr(devices, stage)

        def fail(plan, q, *rest, **options):
            if q.numel():
                os._exit(1) if fate == "dies" else threading.Event().wait()
            return kernel(plan, q, *rest, **options)

        mock.patch.object(devices, stage, fail).start()
    with pytest.raises(RuntimeError) as caught:
        if stage == "backward":
            loss.backward()
        # A rank may already hold all it needs from the lost one, and then learns at its next call.
        unshard(ring_attention(q, k, v, group=group), group)
    return str(caught.value)


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_rank_is_an_error_on_the_others(tmp_path, stage, fate):
    world = World(3, tmp_path)
    try:
        messages = world.run(on_lost_rank, stage, fate, ranks=[0, 1])
    finally:
        world.stop()
    assert all(
        any(word in m.lower() for word in ("timed out", "timeout", "clos", "reset", "pipe"))
        for m in messages
    ), messages


def on_backward_in_another_order():
    calls = [ring_attention(*(x.requires_grad_() for x in shards())) for _ in range(2)]
    with pytest.raises(ValueError, match=r"the forward call is number \d+ on rank"):
        calls[is_last()].sum().backward()
    return True


def test_backward_passes_in_different_orders_are_an_error_on_every_rank(worlds):
    assert worlds[2].run(on_backward_in_another_order) == [True, True]
