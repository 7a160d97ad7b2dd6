"""The problem sizes that the CPU benchmarks share."""

from typing import Any, NamedTuple

import numpy as np


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.heads}/{self.kv_heads} x {self.tokens:,} x {self.dim}"

    def inputs(self, queries: int | None = None, dtype: Any = np.float32) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        sizes = [(self.heads, queries or self.tokens)] + [(self.kv_heads, self.tokens)] * 2
        return [
            rng.standard_normal((self.batch, *size, self.dim), np.float32).astype(dtype, copy=False)
            for size in sizes
        ]

    def operations(self, queries: int | None = None) -> float:
        """Useful work: 4 * dim for each visible pair."""
        queries = queries or self.tokens
        pairs = queries * self.tokens - queries * (queries - 1) / 2
        return 4 * self.dim * pairs * self.batch * self.heads


HEADLINE = [
    Shape(8, 12, 12, 128, 64),
    Shape(1, 12, 12, 1024, 64),
    Shape(1, 32, 8, 2048, 128),
    Shape(1, 4, 4, 8192, 64),
]
LONG = HEADLINE[3]
ENCODERS = [Shape(1, 12, 12, 197, 64), Shape(1, 12, 12, 512, 64), Shape(1, 6, 6, 1500, 64)]
