"""Solutions as learners write them. Each bug is an edit to the text of a right one."""

import re

NUMPY = """\
import numpy as np

def attention(q, k, v):
    n, d = q.shape
    scores = q @ k.T / np.sqrt(d)
    future = np.triu(np.ones((n, n)), 1)
    scores = np.where(future, -1e9, scores)
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights = powers / powers.sum(axis=1, keepdims=True)
    return weights @ v
"""

LISTS = """\
import math

def attention(q, k, v):
    n, d = len(q), len(q[0])
    out = []
    for i in range(n):
        scores = [sum(a * b for a, b in zip(q[i], key)) / math.sqrt(d) for key in k]
        scores = scores[: i + 1] + [-1e9] * (n - i - 1)
        powers = [math.exp(s - max(scores)) for s in scores]
        out += [[sum(p * row[c] for p, row in zip(powers, v)) / sum(powers) for c in range(d)]]
    return out
"""

TORCH = """\
import torch

def attention(q, k, v):
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    future = torch.ones(len(q), len(q)).triu(1).bool()
    weights = torch.softmax(scores.masked_fill(future, float("-inf")), dim=-1)
    return weights @ v
"""

HIDE = "np.where(future, -1e9, scores)"
SHIFT = " - scores.max(axis=1, keepdims=True)"

# name: (edits to NUMPY, the faulty step, words of the hint)
BUGS = {
    "no scale": ({" / np.sqrt(d)": ""}, 1, "scale is missing"),
    "divided by d": ({"np.sqrt(d)": "d"}, 1, "applied twice"),
    "sqrt(n)": ({"np.sqrt(d)": "np.sqrt(n)"}, 1, "n instead of d"),
    "scale multiplied": ({"/ np.sqrt(d)": "* np.sqrt(d)"}, 1, "scale was multiplied in"),
    "scale late": ({" / np.sqrt(d)": "", "@ v": "@ v / d**0.5"}, 1, "applied late"),
    "swapped": ({"q @ k.T": "k @ q.T"}, 1, "swapped"),
    "no transpose": ({"q @ k.T": "q @ k"}, 1, "K is not transposed"),
    "no mask": ({HIDE: "scores"}, 2, "mask is missing"),
    "triu(0)": ({"n)), 1)": "n)), 0)"}, 2, "hides the diagonal"),
    "triu(2)": ({"n)), 1)": "n)), 2)"}, 2, "shows the next token"),
    "tril": ({"triu(np.ones((n, n)), 1)": "tril(np.ones((n, n)), -1)"}, 2, "mask is transposed"),
    "inverted": ({HIDE: "np.where(future, scores, -1e9)"}, 2, "inverted"),
    "mask * -inf": ({HIDE: "scores + future * -np.inf"}, 2, "0 * -inf is NaN"),
    "-1e-9 set": ({"-1e9": "-1e-9"}, 2, "-1e-9"),
    "-1e-9 added": ({HIDE: "scores + future * -1e-9"}, 2, "-1e-9"),
    "+1e9": ({"-1e9": "1e9"}, 2, "wrong sign"),
    "zeros hidden": ({HIDE: "np.where(np.tril(scores) == 0, -1e9, scores)"}, 2, "score of 0"),
    "mask late": ({HIDE: "scores", "return weights": "return np.tril(weights)"}, 2, "after the"),
    "sum keepdims": ({"sum(axis=1, keepdims=True)": "sum(axis=1)"}, 3, "sums lack keepdims"),
    "max keepdims": ({"max(axis=1, keepdims=True)": "max(axis=1)"}, 3, "maxima lack keepdims"),
    "both keepdims": ({", keepdims=True": ""}, 3, "sums lack keepdims"),
    "axis=0": ({"axis=1": "axis=0"}, 3, "down each column"),
    "whole sum": ({"sum(axis=1, keepdims=True)": "sum()"}, 3, "whole matrix"),
    "no division": ({"return weights": "return powers"}, 3, "lacks its division"),
    "no softmax": ({"return weights": "return scores"}, 3, "softmax is missing"),
    "overflow": ({SHIFT: ""}, 3, "overflows"),
    "global max": ({SHIFT: " - scores.max()"}, 3, "overflows or underflows"),
    "weights.T": ({"weights @ v": "weights.T @ v"}, 4, "weights are transposed"),
    "K for V": ({"weights @ v": "weights @ k"}, 4, "by K, not by V"),
}


def edited(source, *edits):
    for edit in edits:
        for old, new in edit.items():
            assert old in source, old
            source = source.replace(old, new)
    return source


def with_bugs(*names):
    return edited(NUMPY, *(BUGS[name][0] for name in names))


def function(source):
    namespace = {"__name__": "solution"}
    exec(source, namespace)
    return namespace["attention"]


def blamed(text):
    found = re.search(r"The fault is in (.*)", text)
    return set(map(int, re.findall(r"step (\d)", found[1]))) if found else set()
