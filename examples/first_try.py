"""A first try, with two mistakes left in it. Find them with:

causal-attention --test examples/first_try.py:attention
"""

import numpy as np


def attention(q, k, v):
    n = len(q)
    scores = q @ k.T
    future = np.triu(np.ones((n, n), dtype=bool), k=2)
    masked = np.where(future, -1e9, scores)
    powers = np.exp(masked - masked.max(axis=1, keepdims=True))
    weights = powers / powers.sum(axis=1, keepdims=True)
    return weights @ v
