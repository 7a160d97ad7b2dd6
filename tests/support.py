"""Inputs, the accuracy rule and other things that several test files need."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from causal_attention import Mask, _versions
from causal_attention._backends import cpu
from causal_attention._backends.reference import attention_steps
from causal_attention._library import INSTRUCTION_SET, kernel
from causal_attention._plan import Gradients, Options, Source, make_plan

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
TYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]

# Emulators and sanitizers run the same tests on fewer examples.
EFFORT = float(os.environ.get("TEST_EFFORT", "1"))

# Key tiles are 128 keys and segments 768.
EDGES = [1, 2, 7, 8, 9, 23, 24, 25, 63, 64, 65, 127, 128, 129, 200, 767, 768, 769, 1537]
seeds = st.integers(0, 2**32)
types = st.sampled_from(TYPES)

# For `run_python`.
PRELUDE = """
import os, threading, numpy as np, causal_attention as ca
x = np.random.default_rng(0).standard_normal((4, 300, 32), np.float32)
endless = np.broadcast_to(x[0, 0], (3_000_000, 32))  # hours of work
"""


def has(package, version):
    """The wheels are tested with no framework at all."""
    return importlib.util.find_spec(package) is not None and _versions.at_least(package, version)


def needs(*needed):
    """Skips a test of one of `_versions.FEATURES`, or of what came with (package, version)."""
    package, version = _versions.FEATURES[needed[0]][1:] if len(needed) == 1 else needed
    return pytest.mark.skipif(not has(package, version), reason=f"needs {package} {version}")


def skip_before(package, version):
    """As `needs`, for some of a test's cases."""
    if not has(package, version):
        pytest.skip(f"needs {package} {version}")


def jax_x64(enabled=True):
    jax = importlib.import_module("jax")
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)


@contextlib.contextmanager
def instruction_set(name):
    kernel.use_instruction_set(name)
    try:
        yield
    finally:
        kernel.use_instruction_set(INSTRUCTION_SET)


@contextlib.contextmanager
def narrow_products():
    """Also where they gain nothing. A CPU that lacks their instruction runs a model of it."""
    kernel.narrow_anyway(True)
    try:
        yield
    finally:
        kernel.narrow_anyway(False)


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


def assert_as_accurate(actual, exact, textbook, dtype, factor=2, by_row=False):
    """The largest error is `factor` times the textbook's, plus four units of rounding.

    `by_row` holds each row to that on its own, since a long row's values are small.
    """
    actual, textbook = np.asarray(actual).astype(float), np.asarray(textbook).astype(float)
    assert actual.shape == exact.shape
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    actual, exact, textbook = (np.where(finite, x, 0) for x in (actual, exact, textbook))

    def largest(x):
        return np.abs(x).max(-1 if by_row else None, initial=0)

    # The float64 reference is its own textbook, so its rounding error has to be allowed for.
    units = 64 if dtype == np.float64 else 4
    # Terms that cancel leave their rounding behind, but only that of the type they are summed in.
    of_sums = np.finfo(np.promote_types(dtype, np.float32)).eps * np.abs(exact).max(initial=1)
    rounding = np.maximum(float(ml_dtypes.finfo(dtype).eps) * largest(exact), of_sums)
    assert np.all(largest(actual - exact) <= factor * largest(textbook - exact) + units * rounding)


def assert_matches_reference(result, q, k, v, **options):
    out, lse = result
    exact = attention_steps(q, k, v, **options)
    textbook = attention_steps(q, k, v, dtype=q.dtype, **options)
    assert out.dtype == q.dtype
    assert lse.dtype == np.result_type(q.dtype, np.float32)
    assert_as_accurate(out, exact.output, textbook.output, q.dtype, by_row=q.itemsize == 2)
    assert_as_accurate(lse, exact.lse, textbook.lse, lse.dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), strict=True)


def kernel_gradients(q, k, v, grad_out, grad_lse=None, threads=2, learns_bias=False, **options):
    """The gradients of q, k, v and perhaps bias, from the CPU back end and no framework."""
    call = make_plan(q, k, v, Options(**options)), q, Source(k, v)
    wide = np.promote_types(q.dtype, np.float32)
    out, stats = np.empty(grad_out.shape, q.dtype), np.empty((*q.shape[:3], 2), wide)
    cpu.forward(*call, (out, None, stats), threads)
    grads = [np.full(x.shape, np.nan, t) for x, t in ((q, q.dtype), (k, wide), (v, wide))]
    for_bias = np.full(call[0].options.bias.shape, np.nan, wide) if learns_bias else None
    cpu.backward(
        *call, (out, stats), (grad_out, grad_lse), Gradients(*grads, bias=for_bias), threads
    )
    return [*grads, for_bias] if learns_bias else grads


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


def peak_growth(setup, work):
    """By how many MiB `work` raises the resident memory of a fresh process after `setup`. Linux."""
    measured = """
def _kibibytes(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0])
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")  # restarts the peak, which a child would inherit
_before = _kibibytes("VmRSS")
{work}
print((_kibibytes("VmHWM") - _before) / 1024)
"""
    return float(
        python_output(textwrap.dedent(setup) + measured.format(work=textwrap.dedent(work)))
    )
