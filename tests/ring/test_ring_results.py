"""Ranks together give what one process gives. Each `on_...` function runs on every rank."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ring_world import inputs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from causal_attention import Mask, attention, causal
from causal_attention.distributed import ring_attention, shard, unshard

TOKENS = 203
KEY = np.arange(TOKENS)
DOCUMENTS = np.stack([KEY // 37, KEY >= 150])
VALID = np.stack([(KEY >= 60) & (KEY % 7 != 0), KEY < 90])
SLOPES = [0.5, 0.1, 0.02, 0.0]
SINKS = [1.0, -2.0, 4.0, -np.inf]
START, STOP, EXPIRY = np.random.default_rng(0).integers(0, TOKENS + 1, (3, 2, TOKENS))
PAIRS = np.random.default_rng(1).random((len(SLOPES), TOKENS, TOKENS)) < 0.5

OPTIONS = {
    "plain": {},
    "window": {"mask": causal(window=20)},
    "kept keys": {"mask": causal(window=9, keep_first=60)},
    "kept keys and padding": {"mask": causal(window=9, keep_first=70, valid=VALID)},
    "kept keys of documents": {
        "mask": causal(window=9, keep_first=3, documents=DOCUMENTS, valid=VALID)
    },
    "chunks": {"mask": causal(chunk=45, valid=VALID)},
    "prefix": {"mask": causal(prefix=[120, 3])},
    "prefix and window": {"mask": causal(prefix=[70, 3], window=30)},
    "documents": {"mask": causal(documents=DOCUMENTS)},
    "padding": {"mask": causal(valid=VALID)},
    "nothing visible": {"mask": causal(valid=KEY < 0)},
    "only sinks visible": {"mask": causal(offset=-TOKENS), "sinks": SINKS},
    "negative offset": {"mask": causal(offset=-70), "alibi": SLOPES},
    "farthest offset": {"mask": causal(offset=2**60)},
    "offset per row": {"mask": causal(offset=[30, -30]), "alibi": SLOPES},
    "not causal": {"mask": Mask.from_bounds(0, TOKENS), "alibi": [SLOPES, SLOPES[::-1]]},
    "any bounds": {"mask": Mask.from_bounds(START, STOP, EXPIRY)},
    "tiles by head": {"mask": causal() & Mask.from_dense(PAIRS), "alibi": SLOPES},
    "softcap": {"softcap": 1.5, "scale": -0.7},
    "sinks": {"sinks": SINKS},
    "all together": {
        "mask": causal(window=50, documents=DOCUMENTS, valid=VALID),
        "softcap": 3.0,
        "alibi": SLOPES,
        "sinks": SINKS,
    },
}


def differentiate(function, tensors, incoming, options):
    """[out, lse, grad_q, grad_k, grad_v], then grad_sinks if there are sinks."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    if "sinks" in options:
        leaves.append(torch.tensor(options["sinks"], dtype=torch.float64, requires_grad=True))
        options = options | {"sinks": leaves[-1]}
    results = function(*leaves[:3], return_lse=True, **options)
    incoming = [grad.to(result.dtype) for grad, result in zip(incoming, results, strict=True)]
    return [*(x.detach() for x in results), *torch.autograd.grad(results, leaves, incoming)]


def incoming_gradients(q, v):
    """Exact in every type."""
    generator = torch.Generator().manual_seed(1)
    shapes = (*q.shape[:-1], v.shape[-1]), q.shape[:-1]
    return [torch.randint(-8, 9, shape, generator=generator) / 4 for shape in shapes]


def in_one_process(tensors, options):
    return differentiate(attention, tensors, incoming_gradients(tensors[0], tensors[2]), options)


def in_the_ring(tensors, options, group=None, function=ring_attention, arrange=lambda x: x):
    grad_out, grad_lse = incoming_gradients(tensors[0], tensors[2])
    incoming = shard(grad_out, group), shard(grad_lse, group, axis=-1)
    shards = [arrange(shard(x, group)) for x in tensors]
    results = differentiate(function, shards, incoming, options | {"group": group})
    for grad_sinks in results[5:]:
        dist.all_reduce(grad_sinks, group=group)
    axes = zip(results, (-2, -1, -2, -2, -2), strict=False)
    return [unshard(x, group, axis=axis) for x, axis in axes] + results[5:]


def compare(tensors, options, **how):
    actual, expected = in_the_ring(tensors, options, **how), in_one_process(tensors, options)
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def on_options(name):
    compare(inputs(TOKENS), OPTIONS[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_one_process_forward_and_backward(world, name):
    world.run(on_options, name)


def on_lengths(queries, keys):
    compare(inputs(queries, keys), {"alibi": SLOPES, "sinks": SINKS})
    compare(inputs(queries, keys), {"mask": causal(valid=np.arange(keys) % 3 != 1)})


@pytest.mark.parametrize(
    "lengths",
    [*((n, n) for n in (0, 1, 2, 3, 5, 7, 9, 24, 700)), (3, 50), (50, 3), (0, 9), (9, 0)],
    ids=str,
)
def test_any_lengths_work(world, lengths):
    world.run(on_lengths, *lengths)


def on_shapes():
    q, k, v = inputs(29)
    compare([q[0], k[0], v[0]], {})
    compare([q[0, 0], k[0, 0], v[0, 0]], {})
    compare(inputs(29, kv_heads=1), {})
    compare(inputs(29, batch=0), {})
    compare([q, k, v], {}, arrange=lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))


def test_any_shapes_and_strides_work(world):
    world.run(on_shapes)


def on_narrow_types(q_type, kv_type):
    q, k, v = inputs(TOKENS, dtype=kv_type)
    tensors = [q.to(q_type), k, v]
    exact = in_one_process([x.double() for x in tensors], {})
    in_ring, in_one = in_the_ring(tensors, {}), in_one_process(tensors, {})
    # Rounded once, like one process: a rounding at each step would move most elements. The other
    # gradients read the rounded output in some rows, and which rows depends on the pieces.
    for out_or_grad_v in (0, 4):
        ours, alone = in_ring[out_or_grad_v], in_one[out_or_grad_v]
        assert ours.itemsize > 2 or (ours != alone).double().mean() < 0.02
    for ours, alone, truth in zip(in_ring, in_one, exact, strict=True):
        assert ours.dtype == alone.dtype
        rounding = 4 * torch.finfo(torch.float32).eps * truth.abs().max()
        assert (ours - truth).abs().max() <= 2 * (alone - truth).abs().max() + rounding


@pytest.mark.parametrize(
    "types",
    [
        (torch.float32,) * 2,
        (torch.float16,) * 2,
        (torch.bfloat16,) * 2,
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_narrow_types_are_as_accurate_as_in_one_process(world, types):
    world.run(on_narrow_types, *types)


def on_huge_scores():
    q, k, v = inputs(40, dtype=torch.float32)
    for sign in (1, -1):
        tensors = [torch.full_like(q, sign * 2.0**14), torch.full_like(k, 2.0**14), v]
        out, _, _, _, grad_v = in_the_ring(tensors, {})
        # Equal scores make each output a mean, though adding log(keys) to one changes nothing.
        means = v.cumsum(2) / torch.arange(1, 41)[:, None]
        assert_close(out, means.repeat_interleave(2, 1))
        assert_close(grad_v, in_one_process(tensors, {})[4])


def test_huge_scores_keep_their_row_sums(world):
    world.run(on_huge_scores)


def on_nan():
    q, k, v = inputs(TOKENS)
    options = {"mask": causal(valid=VALID)}
    clean = in_the_ring([q, k, v], options)
    padding = torch.from_numpy(~VALID)[:, None, :, None]
    spoiled = [q, k.masked_fill(padding, np.inf), v.masked_fill(padding, np.nan)]
    assert_close(in_the_ring(spoiled, options), clean, rtol=0, atol=0)

    k[:, :, 100] = np.nan
    out = in_the_ring([q, k, v], {"mask": causal(window=60)})[0]
    assert torch.equal(out.isnan().all(-1)[0, 0], torch.from_numpy((KEY >= 100) & (KEY < 160)))
    assert torch.equal(out.isnan().all(-1), out.isnan().any(-1))


def test_nan_shows_only_where_it_is_visible(world):
    world.run(on_nan)


def on_subgroups():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    parity = dist.get_rank() % 2
    compare(inputs(30 + parity), {"sinks": SINKS}, group=groups[parity])
    with pytest.raises(TypeError, match="expected None or a ProcessGroup that this rank belongs"):
        shard(torch.zeros(4, 4), groups[1 - parity])


def test_subgroups_are_separate_rings(worlds):
    worlds[4].run(on_subgroups)


def on_checkpoint_and_autocast():
    def checkpointed(*tensors, **options):
        return checkpoint(ring_attention, *tensors, use_reentrant=False, **options)

    compare(inputs(31), {"sinks": SINKS}, function=checkpointed)
    shards = [shard(x) for x in inputs(31, dtype=torch.float32)]
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        out = ring_attention(*shards)
    assert_close(out, ring_attention(*(x.bfloat16() for x in shards)), rtol=0, atol=0)


def test_checkpointing_and_autocast_work(world):
    world.run(on_checkpoint_and_autocast)


def on_compile():
    @torch.compile(backend="eager")
    def compiled(q, k, v, documents):
        mask = causal(documents=documents)
        return unshard(ring_attention(shard(q), shard(k), shard(v), mask=mask))

    tensors, documents = inputs(TOKENS), torch.from_numpy(DOCUMENTS)
    expected = attention(*tensors, mask=causal(documents=documents))
    assert_close(compiled(*tensors, documents), expected, rtol=1e-12, atol=1e-12)


def test_a_compiled_function_may_call_the_ring(worlds):
    worlds[2].run(on_compile)


def test_a_process_without_a_group_is_a_ring_of_one():
    compare(inputs(TOKENS), OPTIONS["documents"])
