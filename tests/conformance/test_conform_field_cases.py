"""Faults that attention kernels have had in the field, on inputs small enough to work by hand.

Unless a test says otherwise: one head, dim 8, four tokens, q = k = 0 and v[j] = j + 1.
"""

import math
import mmap

import pytest
import torch
from conformance_kit import (
    DEVICE,
    ROUNDING_UNITS,
    TRITON,
    assert_same_bits,
    differentiate,
    every_type,
    every_type_or,
    ours,
    random_incoming,
    random_qkv,
)

import causal_attention as ca

PLAIN = [1, 1.5, 2, 2.5]
PLAIN_GRAD_V = [25 / 12, 13 / 12, 7 / 12, 3 / 12]
FIRST_IS_PADDING = ca.causal(valid=[False, True, True, True])


def counting(dtype, queries=4, keys=4, dim=8, value_dim=None):
    q, k = (torch.zeros(tokens, dim, dtype=dtype, device=DEVICE) for tokens in (queries, keys))
    return q, k, torch.arange(1, keys + 1).to(q)[:, None].repeat(1, value_dim or dim)


def summed(q, k, v, **options):
    """The results, and the gradients of the sum of the output."""
    return differentiate(ours, q, k, v, [q.new_ones(()).expand(len(q), v.shape[1])], **options)


def assert_rows(found, expected):
    """Every element of row i is expected[i], to rounding. Zeros are exact."""
    expected = torch.tensor(expected, dtype=torch.float64).reshape(-1, *[1] * (found.ndim - 1))
    assert len(found) == len(expected)
    rtol = ROUNDING_UNITS * torch.finfo(found.dtype).eps
    torch.testing.assert_close(
        found.cpu().double(), expected.expand(found.shape), rtol=rtol, atol=0
    )


@every_type
def test_a_row_with_no_visible_key_gives_zero(dtype):
    found = summed(*counting(dtype), mask=FIRST_IS_PADDING)
    assert_rows(found["out"], [0, 2, 2.5, 3])
    assert_rows(found["lse"], [-math.inf, 0, math.log(2), math.log(3)])
    assert_rows(found["grad_v"], [0, 11 / 6, 5 / 6, 2 / 6])
    assert_rows(found["grad_q"], [0] * 4)


@every_type
def test_more_queries_than_keys(dtype):
    q, k, v = counting(dtype, keys=2)
    k[1] = 1
    found = summed(q, k, v)
    assert_rows(found["out"], [0, 0, 1, 1.5])
    assert_rows(found["grad_q"][:2], [0, 0])
    assert_rows(found["grad_q"][3:], [2 / math.sqrt(8)])
    assert_rows(found["grad_k"], [0, 0])
    assert_rows(found["grad_v"], [1.5, 0.5])


@every_type_or(torch.float16)
def test_whole_early_tiles_hidden(dtype):
    q, k, v = counting(dtype, 600, 600)
    found = summed(q, k, v, mask=ca.causal(window=2))
    assert_rows(found["out"], [1] + [row + 0.5 for row in range(1, 600)])
    assert_rows(found["grad_v"], [1.5] + [1] * 598 + [0.5])


@every_type
@pytest.mark.parametrize(("name", "special"), [("k", math.nan), ("v", math.nan), ("v", math.inf)])
def test_nan_in_the_future_is_hidden(name, special, dtype):
    q, k, v = counting(dtype)
    {"k": k, "v": v}[name][3] = special
    grad_out = torch.ones_like(q)
    grad_out[3] = 0
    found = differentiate(ours, q, k, v, [grad_out])
    assert_rows(found["out"][:3], PLAIN[:3])
    assert not found["out"][3].isfinite().any()
    assert_rows(found["grad_v"], [11 / 6, 5 / 6, 2 / 6, 0])
    assert_rows(found["grad_q"], [0] * 4)
    assert_rows(found["grad_k"], [0] * 4)


@every_type
def test_stale_cache_slots(dtype):
    q, k, v = counting(dtype, 1, 8)
    k[4:] = v[4:] = math.nan
    found = summed(q, k, v, mask=ca.causal(offset=3))
    assert_rows(found["out"], [2.5])
    assert_rows(found["grad_v"], [0.25] * 4 + [0] * 4)
    assert_rows(found["grad_q"], [0])


@every_type
@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_scores(sign, dtype):
    q, k, v = counting(dtype)
    huge = min(1e5, torch.finfo(dtype).max)
    found = summed(q + huge, k + sign * huge, v)
    assert_rows(found["out"], PLAIN)
    assert_rows(found["grad_v"], PLAIN_GRAD_V)


@every_type
def test_no_mask_constant_competes_with_low_scores(dtype):
    q, k, v = counting(dtype)
    found = summed(q + 4, k - 4, v, mask=FIRST_IS_PADDING)
    assert_rows(found["out"], [0, 2, 2.5, 3])
    assert_rows(found["grad_v"], [0, 11 / 6, 5 / 6, 2 / 6])


@every_type
@pytest.mark.parametrize(
    ("out", "grad_v"), [([2.5], [1 / 4] * 4), ([2, 2.5], [7 / 12] * 3 + [1 / 4])]
)
def test_the_last_query_stands_on_the_last_key(out, grad_v, dtype):
    found = summed(*counting(dtype, queries=len(out)))
    assert_rows(found["out"], out)
    assert_rows(found["grad_v"], grad_v)


@every_type
def test_a_window_counts_the_query_itself(dtype):
    found = summed(*counting(dtype), mask=ca.causal(window=2))
    assert_rows(found["out"], [1, 1.5, 2.5, 3.5])
    assert_rows(found["grad_v"], [1.5, 1, 1, 0.5])


@every_type
@pytest.mark.parametrize("cut", [0, 1])
def test_merging_parts_that_may_be_empty(cut, dtype):
    def in_parts(q, k, v):
        return ca.merge([ours(q, k[:cut], v[:cut]), ours(q, k[cut:], v[cut:])])

    q, k, v = counting(dtype, queries=1)
    found = differentiate(in_parts, q, k, v, [torch.ones_like(q)])
    assert_rows(found["out"], [2.5])
    assert_rows(found["lse"], [math.log(4)])
    assert_rows(found["grad_v"], [0.25] * 4)
    assert_rows(found["grad_q"], [0])


@every_type
def test_merging_only_empty_parts(dtype):
    q, k, v = counting(dtype, 1, 0)
    found = differentiate(lambda q, k, v: ca.merge([ours(q, k, v)] * 2), q, k, v, [q + 1])
    assert_rows(found["out"], [0])
    assert_rows(found["lse"], [-math.inf])
    assert_rows(found["grad_q"], [0])


@every_type
def test_a_sink_takes_its_share(dtype):
    q, k, v = counting(dtype)
    found = summed(q, k, v, sinks=q.new_zeros(1))
    assert_rows(found["out"], [0.5, 1, 1.5, 2])
    assert_rows(found["grad_v"], [77 / 60, 47 / 60, 27 / 60, 12 / 60])
    assert_rows(found["grad_sinks"], [-8 * (0.5 / 2 + 1 / 3 + 1.5 / 4 + 2 / 5)])


def off_by_one_element(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {  # PyTorch has no reversed views and no read-only tensors
    "token-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "transposed": lambda x: x.mT.contiguous().mT,
    "step 2": lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)[:, :, ::2, ::2],
    "broadcast batch": lambda x: x[:1].expand_as(x),
    "broadcast tokens": lambda x: x[:, :, :1].expand_as(x),
    "broadcast columns": lambda x: x[..., :1].expand_as(x),
    "unaligned": off_by_one_element,
}


@every_type_or(torch.float16)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_what_contiguous_copies_give(layout, dtype):
    q, k, v = random_qkv(9, 70, dtype, batch=2)
    views = [LAYOUTS[layout](x) for x in (q, k, v, random_incoming(q, v)[0])]
    copies = [x.clone(memory_format=torch.contiguous_format) for x in views]
    found, expected = (differentiate(ours, *x[:3], x[3:]) for x in (views, copies))
    for name, result in found.items():
        if TRITON:  # it compiles a kernel per layout, which may sum in another order
            rounding = ROUNDING_UNITS * torch.finfo(dtype).eps * max(result.abs().max().item(), 1)
            torch.testing.assert_close(result, expected[name], rtol=0, atol=rounding)
        else:
            assert_same_bits(result, expected[name], name)


@every_type
def test_offsets_past_32_bits(dtype):
    stride = 2**30
    elements = 2 * stride + 24
    if DEVICE == "cpu":
        try:  # only the pages that are touched take memory
            flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
            memory = torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags), dtype=dtype)
        except OSError:
            pytest.skip("this machine refuses so large a mapping")
    elif torch.cuda.mem_get_info()[0] > 2 * elements * dtype.itemsize:
        memory = torch.empty(elements, dtype=dtype, device=DEVICE)
    else:
        pytest.skip("too little free GPU memory")
    views = [memory.as_strided((3, 8), (stride, 1), first) for first in (0, 8, 16)]
    for view, values in zip(views, counting(dtype, 3, 3), strict=True):
        view.copy_(values)
    found = summed(*views)
    assert_rows(found["out"], [1, 1.5, 2])
    assert_rows(found["grad_v"], [11 / 6, 5 / 6, 2 / 6])


@every_type
@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (7, 7), (80, 80), (576, 576), (8, 4)])
def test_head_sizes_off_the_usual_list(dim, value_dim, dtype):
    q, k, v = counting(dtype, dim=dim, value_dim=value_dim)
    if TRITON and dim > 256:
        with pytest.raises(ValueError, match=r"q has dim 576.*at most 256"):
            ca.attention(q, k, v)
        return
    found = summed(q, k, v)
    assert_rows(found["out"], PLAIN)
    assert_rows(found["grad_v"], PLAIN_GRAD_V)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 8), (4, 8), (3, 8)], "4 keys but v has 3 values"),
        ([(2, 4, 8), (0, 4, 8), (0, 4, 8)], "0 KV heads"),
        ([(3, 4, 8), (2, 4, 8), (2, 4, 8)], "3 heads.*2 KV heads"),
    ],
)
def test_shapes_that_disagree_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        ca.attention(*(torch.zeros(shape, device=DEVICE) for shape in shapes))


@every_type
def test_packed_documents_do_not_see_each_other(dtype):
    found = summed(*counting(dtype), mask=ca.causal(documents=[0, 0, 1, 1]))
    assert_rows(found["out"], [1, 1.5, 3, 3.5])
    assert_rows(found["grad_v"], [1.5, 0.5, 1.5, 0.5])
