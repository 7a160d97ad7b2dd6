"""The textbook for float64: in long double as the reference, and in float64 as the yardstick.

It uses no BLAS and no vectorised exp, whose rounding differs from one CPU to the next.
"""

import numpy as np

from causal_attention._backends import reference


def product(a, b):
    if a.dtype == b.dtype == np.longdouble != np.float64:  # no BLAS has it, and `dot` is quickest
        return np.array([list(map(np.dot, *heads)) for heads in zip(a, b, strict=True)])
    return np.einsum("bhij,bhjk->bhik", a, b)


def wide_textbook(dtype, q, k, v, incoming, visible, positions, scale=None, softcap=None,
                  alibi=None, sinks=None, bias=None, dropout=0.0, seed=None):  # fmt: skip
    """out, lse and the gradients, by name, as NumPy arrays."""

    def wide(tensor):
        return tensor.detach().cpu().double().numpy().astype(dtype)

    def rounded(function, x):
        return function(x.astype(np.longdouble)).astype(dtype)

    (batch, heads, _, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    q, k, v = wide(q), *(wide(x).repeat(heads // kv_heads, 1) for x in (k, v))
    scale = dim**-0.5 if scale is None else scale
    scores, slope = product(q, k.swapaxes(2, 3)) * scale, scale
    if softcap is not None:
        capped = rounded(np.tanh, scores / softcap)
        scores, slope = softcap * capped, scale * (1 - capped**2)
    if alibi is not None:
        distance = np.abs(positions[:, None, :, None] - np.arange(keys))
        scores = scores - wide(alibi)[..., None, None] * distance
    scores = np.where(visible[:, None], scores if bias is None else scores + wide(bias), -np.inf)

    sink = -np.inf if sinks is None else wide(sinks)[:, None, None]
    row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    shift = np.where(row_max == -np.inf, 0, row_max)
    powers, of_sink = rounded(np.exp, scores - shift), rounded(np.exp, sink - shift)
    total = np.where(row_max == -np.inf, 1, powers.sum(-1, keepdims=True) + of_sink)
    weights, gain = powers / total, 1
    if dropout:
        survivors = reference.dropout_survivors(dropout, seed, batch, heads, positions, keys)
        gain = survivors / (1 - dtype(dropout))
    out = product(weights * gain, v)

    def over_groups(x):
        return x.reshape(batch, kv_heads, heads // kv_heads, *x.shape[2:]).sum(2)

    grad_out, grad_lse = wide(incoming[0]), wide(incoming[1])[..., None] if incoming[1:] else 0
    delta = (grad_out * out).sum(-1, keepdims=True) - grad_lse
    grad_scores = weights * (product(grad_out, v.swapaxes(2, 3)) * gain - delta) * slope
    return {
        "out": out,
        "lse": (row_max + rounded(np.log, total))[..., 0],
        "grad_q": product(grad_scores, k),
        "grad_k": over_groups(product(grad_scores.swapaxes(2, 3), q)),
        "grad_v": over_groups(product((weights * gain).swapaxes(2, 3), grad_out)),
        "grad_sinks": -(of_sink / total * delta).sum((0, 2, 3)),
    }
