"""Each product's own tile. A new product needs a row here."""

from typing import NamedTuple

import numpy as np
import pytest
from support import assert_same_bits, kernel_gradients, random_inputs

from causal_attention import attention, bidirectional
from causal_attention._backends.reference import attention_steps
from causal_attention._library import kernel


class Case(NamedTuple):
    dtype: type
    precision: str
    queries: tuple[int, ...]  # that it serves
    error: float


CASES = {
    "float64": Case(np.float64, "highest", (1, 7, 50), 2e-15),
    "float32": Case(np.float32, "highest", (1, 7, 50), 1e-6),
    "int16": Case(np.float32, "high", (192, 203), 4e-4),
}


@pytest.mark.parametrize("keys", [1, 77, 128])
@pytest.mark.parametrize("dim", [33, 64])
@pytest.mark.parametrize("name", kernel.products())
def test_one_tile(name, keys, dim, build):
    dtype, precision, counts, allowed = CASES[name]
    for queries in counts:
        q, k, v = random_inputs(0, queries, keys, dim, dtype=dtype)
        found = attention(q, k, v, mask=bidirectional(), precision=precision)
        if name == "int16" and build in ("neon", "avx512") and kernel.products_run() != [name]:
            pytest.skip("floats are as fast on this CPU")
        assert kernel.products_run() == [name]
        exact = attention_steps(q, k, v, visible=np.ones((queries, keys), bool)).output
        assert np.linalg.norm(found - exact) <= allowed * np.linalg.norm(exact)


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_values_whose_sum_would_overflow_give_their_mean(queries, precision):
    q, k, v = random_inputs(0, queries, 2000, 32, heads=2)
    small = np.abs(v) + 1
    huge = small * np.float32([1, 2**125])[:, None, None]
    found, expected = (attention(q / 100, k, x, precision=precision) for x in (huge, small))
    assert_same_bits(found[:, 0], expected[:, 0])
    np.testing.assert_allclose(
        found[:, 1] / 2**125, expected[:, 1], rtol=1e-3 if precision == "high" else 1e-5
    )


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (1, 1, 1, 1), (2, 1, 512, 1), (1, 4, 1, 512)])
def test_a_broadcast_bias_gets_every_share_of_its_gradient(shape):
    q, k, v = random_inputs(0, 512, 512, 32, batch=2, heads=4)
    options = {"mask": bidirectional(), "bias": np.ones(shape, np.float32), "learns_bias": True}
    ones = np.ones(q.shape[:3], np.float32)
    found = [kernel_gradients(q, k, v, 0 * q, ones, n, **options)[3] for n in (1, 2, 5)]
    np.testing.assert_allclose(found[0].sum(3), ones.size / np.prod(shape[:3]), rtol=1e-5)
    assert_same_bits(found[1], found[0])
    assert_same_bits(found[2], found[0])
