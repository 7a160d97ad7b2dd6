"""The interpreter of score functions, against PyTorch's own operations. Sanitizers run it too."""

import math

import numpy as np
import pytest
import torch
from dropin_flex import assert_matches, learned, leaves
from hypothesis import given, settings
from hypothesis import strategies as st
from support import examples, instruction_set, needs
from torch.nn import functional as F

from causal_attention import set_num_threads
from causal_attention._library import INSTRUCTION_SETS
from causal_attention.compat import flex_attention

TABLE, GRID, ONE = learned(4, 300), learned(2, 4, 150), learned()
IDS = torch.arange(150) * 7 % 11

# Each is smooth or bounded on what it may be given, so that float32 can match float64.
INTEGERS = st.recursive(
    st.sampled_from(["b", "h", "i", "j", "(i - j)", "IDS[j]", "(i * 0 + 3)"]),
    lambda x: st.builds(
        str.format,
        st.sampled_from([
            "({} + {})", "({} - {})", "({} * {} % 97)", "({} // 3)", "({} // 4)", "({} % -5)",
            "({} // (({}).abs() + 1))", "torch.div({}, -7, rounding_mode='trunc')", "abs({})",
            "torch.fmod({}, 6)", "({} & {})", "({} ^ {})", "(~{} | 5)", "({} >> 1)", "(5 - {})",
            "torch.minimum({}, {})", "({}).clamp(-9, 20)", "torch.where({} <= {}, 2, -3)",
            "({} != {}).long()", "({} * 50).to(torch.int8).long()", "({} / 8).round().long()",
            "(({} > 2) & ~({} >= 9)).int()", "(({} % 5) ** 2 << 1)", "({}).sign()",
        ]),
        x, x,
    ),
    max_leaves=4,
)  # fmt: skip
FLOATS = st.recursive(
    st.just("s")
    | st.sampled_from(["ONE", "GRID[b, h, j]", "TABLE[h, i - j]"])
    | st.builds("TABLE[h, {} % 300]".format, INTEGERS)
    | st.builds("({} % 9 / 4)".format, INTEGERS),
    lambda x: st.builds(
        str.format,
        st.sampled_from([
            "({} + {})", "({} - {})", "({} * ({}).tanh())", "({} / (2 + ({}).cos()))", "(1 - {})",
            "torch.sin({})", "({}).sigmoid()", "torch.exp(-({}) ** 2)", "(({}).square() + 1).log()",
            "(({}) ** 2).log1p()", "(({}) ** 2 + 1).rsqrt()", "(({}) ** 2 + 1) ** 0.3", "-({})",
            "F.softplus({})", "F.logsigmoid({})", "F.silu({})", "F.gelu({})", "torch.erf({})",
            "2 ** ({}).tanh()", "torch.atan({})", "({}).tanh().expm1()", "({}).tanh().sinh()",
            "torch.where(i > j - 60, {}, {})", "({}).masked_fill(IDS[j] == 3, 0.5)",
            "torch.lerp(s * 0 + {}, s * 0 + {}, 0.25)", "torch.add({}, {}, alpha=2)",
        ]),
        x, x,
    ),
    max_leaves=5,
)  # fmt: skip


@settings(max_examples=examples(80))
@given(FLOATS, st.sampled_from([1, 37]), st.sampled_from([1, 4]), st.sampled_from(INSTRUCTION_SETS),
       st.sampled_from([torch.float32, torch.float64]))  # fmt: skip
def test_any_function_matches_the_dense_reference(text, queries, kv_heads, build, dtype):
    score_mod = eval(f"lambda s, b, h, i, j: s / 2 + {text}")
    inputs = leaves(queries=queries, kv_heads=kv_heads, dtype=dtype)
    with instruction_set(build):
        assert_matches(inputs, score_mod, captured=(TABLE, GRID, ONE), within=1e-4)


def values_of(function, x):
    """With one key, lse is the score."""
    ones = torch.ones(1, 1, len(x), 1, dtype=x.dtype)
    score_mod = lambda s, b, h, i, j: function(x[i])  # noqa: E731
    return flex_attention(ones, ones[:, :, :1], ones[:, :, :1], score_mod, return_lse=True)[1][0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        *(getattr(torch, name) for name in (
            "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "tanh", "sigmoid",
            "sin", "cos", "floor", "ceil", "round", "trunc", "abs", "relu", "reciprocal", "cosh",
        )),
        F.leaky_relu, F.softplus, lambda x: x % 0.75, lambda x: x // -2, lambda x: x.clamp(min=-1),
        lambda x: x.bfloat16(), lambda x: x.half(), lambda x: x**-2, lambda x: x.isfinite(),
        lambda x: torch.maximum(x, 1 - x), lambda x: x.where(x > 1, -x),
    ],
)  # fmt: skip
def test_each_function_over_its_whole_range(function, dtype):
    sizes = torch.cat([torch.logspace(-12, 12, 193), torch.arange(9) / 2, torch.tensor([88.5])])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan, math.inf])]).to(dtype)
    found, expected = values_of(function, x), function(x).to(dtype)
    expected = expected.masked_fill(expected == math.inf, math.nan)  # as softmax makes of it
    is_periodic = function in (torch.sin, torch.cos)
    eps = torch.finfo(dtype).eps
    close = {"rtol": 16 * eps, "atol": eps if is_periodic else 1e-37, "equal_nan": True}
    if dtype == torch.float64:
        close["rtol"] *= 8  # exp of up to 700
    torch.testing.assert_close(found, expected, **close)


def test_integers_beyond_32_bits_and_doubles_keep_their_values():
    times = 2**40 + torch.arange(150) * 2**33
    sums = (1e9 + torch.arange(150).double() / 7).requires_grad_()
    assert_matches(leaves(), lambda s, b, h, i, j: s - (times[i] - times[j]).abs() // 2**35)
    assert_matches(leaves(), lambda s, b, h, i, j: s + (i * 40_000) * (j * 40_000) % 7)
    assert_matches(leaves(), lambda s, b, h, i, j: s + (sums[i] - sums[j]).sin(), captured=[sums])


def test_a_tensor_may_be_indexed_an_axis_at_a_time():
    inputs = leaves(kv_heads=4)
    found = flex_attention(*inputs, lambda s, b, h, i, j: s + GRID[b][h][j] + GRID[1, h][-2])
    expected = flex_attention(*inputs, lambda s, b, h, i, j: s + GRID[b, h, j] + GRID[1, h, -2])
    assert torch.equal(found, expected)


def test_a_change_in_place_is_followed():
    def score_mod(s, b, h, i, j):
        changed = s * 1
        changed += TABLE[h, j]
        changed.mul_(2)
        return changed

    assert_matches(leaves(), score_mod, captured=[TABLE])


@pytest.mark.parametrize("index", ["j + 151", "-151 - j - i", "j * 10**9", "(s * 1e3).long()"])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match=r"shape \(4, 300\) out of range"):
        flex_attention(*leaves(kv_heads=4), eval(f"lambda s, b, h, i, j: s + TABLE[h, {index}]"))


def test_an_integer_division_by_zero_raises():
    with pytest.raises(IndexError, match="divides an integer by zero"):
        flex_attention(*leaves(kv_heads=4), lambda s, b, h, i, j: s + i // j)


def test_gradients_have_the_same_bits_on_any_threads():
    inputs = leaves(queries=300, dim=32)

    def gradients(threads):
        set_num_threads(threads)
        score_mod = lambda s, b, h, i, j: s * ONE + TABLE[h, (i - j) // 2]  # noqa: E731
        out = flex_attention(*inputs, score_mod, enable_gqa=True)
        return torch.autograd.grad(out.square().sum(), [*inputs, TABLE, ONE])

    first = gradients(1)
    assert all(all(map(torch.equal, gradients(threads), first)) for threads in (2, 5))


@pytest.mark.parametrize("queries", [1, 37])
def test_minus_infinity_hides_nan(queries):
    def score_mod(s, b, h, i, j):
        return torch.where((j % 5 == 0) | (i == 3), -math.inf, s * TABLE[h, j])

    def results():
        out = flex_attention(*inputs, score_mod, enable_gqa=True)
        return out, *torch.autograd.grad(out.square().sum(), [*inputs, TABLE])

    inputs = leaves(queries=queries)
    assert_matches(inputs, score_mod, captured=[TABLE])
    clean = results()
    inputs[1].data[:, :, ::5] = inputs[2].data[:, :, ::5] = math.nan
    assert all(map(torch.equal, results(), clean))


TENTHS, BYTES, TIMES = torch.arange(150) % 5 / 10, (IDS * 51).to(torch.uint8), 2**40 + IDS
HALVES = TENTHS.bfloat16()


def counts_in_place(s, b, h, i, j):
    offset = torch.zeros((), dtype=torch.long)
    for _ in range(3):
        s = s + (i - j == offset)
        offset += 2
    return s


def changes_an_alias(s, b, h, i, j):
    total = s * 1
    alias = total.to(s.dtype)
    alias += j / 50
    return total


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + (TENTHS[j] <= 0.1) + (TENTHS[j] == 0.3) + TIMES[j] % 3,
        lambda s, b, h, i, j: s + (HALVES[j] > 0.1) + (BYTES[j] == -1),
        lambda s, b, h, i, j: s + ((1 << (i - j)) > 0) + (100 >> (i - j)) / 50,
        lambda s, b, h, i, j: s + (j + 900).double().log10().floor(),
        pytest.param(
            lambda s, b, h, i, j: s + torch.atan2(ONE * (i - j), (i - j) * 1.0),
            marks=needs("torch", "2.13"),  # an older one has NaN for its own gradient
        ),
        lambda s, b, h, i, j: s * np.float32(0.5) + (i - j < np.int64(5)) + TABLE[np.int64(1), j],
        lambda s, b, h, i, j: torch.max(s.where(condition=i > j, other=0.5), other=-s),
        lambda s, b, h, i, j: s + TABLE.type_as(s)[h, j],
        counts_in_place,
        changes_an_alias,
    ],
)
@pytest.mark.parametrize("queries", [1, 37])
def test_corners_of_pytorchs_meaning(score_mod, queries):
    assert_matches(leaves(queries=queries), score_mod, captured=[TABLE, ONE])
