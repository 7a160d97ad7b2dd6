"""Inputs, the accuracy rule and other things that several test files need."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from causal_attention import Mask, _cpu
from causal_attention._frameworks.numpy import convert
from causal_attention._problem import check_options
from causal_attention._reference import attention_steps

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
TYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]

# Emulators and sanitizers run the same tests on fewer examples.
EFFORT = float(os.environ.get("TEST_EFFORT", "1"))

# Key tiles are 128 keys and segments 768.
EDGES = [1, 2, 7, 8, 9, 23, 24, 25, 63, 64, 65, 127, 128, 129, 200, 767, 768, 769, 1537]
seeds = st.integers(0, 2**32)
types = st.sampled_from(TYPES)


def examples(count):
    return max(3, round(count * EFFORT))


def shared_files(folder):
    files = sorted((SHARED_DATA / folder).glob("*.npz"))
    skip = pytest.mark.skip(reason=f"needs ../shared/data/{folder}, which is not in the project")
    return [pytest.param(f, id=f.stem) for f in files] or [pytest.param(None, marks=skip)]


def random_inputs(
    seed, queries, keys, dim=8, value_dim=None, *, batch=1, heads=1, group=1, dtype=np.float32
):
    rng = np.random.default_rng(seed)
    shapes = [
        (batch, heads * group, queries, dim),
        (batch, heads, keys, dim),
        (batch, heads, keys, value_dim or dim),
    ]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def random_bounds(seed, batch, queries, keys):
    """A Mask, and what it means, worked out from the definition."""
    rng = np.random.default_rng(seed)
    start = rng.integers(0, keys + 1, (batch, queries))
    stop = np.minimum(start + rng.integers(0, rng.integers(1, keys + 2), start.shape), keys)
    if rng.random() < 0.5:
        start, stop = np.sort(start), np.sort(stop)
    run = int(rng.choice([1, 50, 300]))  # long runs make whole tiles expire
    expiry = rng.integers(0, 2 * queries + 1, (batch, keys // run + 1)).repeat(run, 1)[:, :keys]
    i, j = np.arange(queries)[:, None], np.arange(keys)
    visible = (start[..., None] <= j) & (j < stop[..., None])
    if rng.random() < 0.3:
        return Mask.from_bounds(start, stop), visible[:, None]
    return Mask.from_bounds(start, stop, expiry), (visible & (i < expiry[:, None]))[:, None]


def assert_as_accurate(actual, exact, textbook, dtype, factor=2):
    """The largest error is `factor` times the textbook's, plus four units of rounding."""
    actual, textbook = np.asarray(actual).astype(float), np.asarray(textbook).astype(float)
    assert actual.shape == exact.shape
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    actual, exact, textbook = actual[finite], exact[finite], textbook[finite]
    # The float64 reference is its own textbook, so its rounding error has to be allowed for.
    units = 64 if dtype == np.float64 else 4
    rounding = units * float(ml_dtypes.finfo(dtype).eps) * np.abs(exact).max(initial=1)
    allowed = factor * np.abs(textbook - exact).max(initial=0) + rounding
    assert np.abs(actual - exact).max(initial=0) <= allowed


def assert_matches_reference(result, q, k, v, **options):
    out, lse = result
    exact = attention_steps(q, k, v, **options)
    textbook = attention_steps(q, k, v, dtype=q.dtype, **options)
    assert out.dtype == q.dtype
    assert lse.dtype == np.result_type(q.dtype, np.float32)
    assert_as_accurate(out, exact.output, textbook.output, q.dtype)
    assert_as_accurate(lse, exact.lse, textbook.lse, lse.dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), strict=True)


def kernel_gradients(q, k, v, grad_out, grad_lse=None, threads=2, **options):
    """(grad_q, grad_k, grad_v) straight from the CPU back end, which needs no framework."""
    problem, wide = check_options(q, k.shape[2], convert, **options), _cpu.sum_type(q)
    out, stats = np.empty(grad_out.shape, q.dtype), np.empty((*q.shape[:3], 2), wide)
    _cpu.forward(q, k, v, problem, out, None, stats, threads)
    grads = [np.full(x.shape, np.nan, t) for x, t in ((q, q.dtype), (k, wide), (v, wide))]
    _cpu.backward(q, k, v, problem, (out, stats), (grad_out, grad_lse), (*grads, None), threads)
    return grads


def run_python(source, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def python_output(source, **environment):
    result = run_python(source, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
