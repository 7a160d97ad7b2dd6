"""The back end under test, textbook attention with gradients, and the accuracy rule.

The suite tests the CPU kernel by default, Triton's interpreter with
`CAUSAL_ATTENTION_BACKEND=triton TRITON_INTERPRET=1`, and the GPU where there is one.
"""

import os

import numpy as np
import pytest
import torch
from conformance_wide import wide_textbook

import causal_attention as ca
from causal_attention._backends import reference

INTERPRETED = os.environ.get("CAUSAL_ATTENTION_BACKEND", "").lower() == "triton" and (
    os.environ.get("TRITON_INTERPRET") == "1"
)
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
TRITON = INTERPRETED or DEVICE == "cuda"

DTYPES = [torch.float32, torch.float16]
DTYPES += [] if INTERPRETED else [torch.bfloat16]
DTYPES += [] if TRITON else [torch.float64]

ROUNDING_UNITS = 4
FORWARD_FACTOR, GRADIENT_FACTOR = 2, 3


def type_id(dtype):
    return str(dtype).removeprefix("torch.")


every_type = pytest.mark.parametrize("dtype", DTYPES, ids=type_id)
# Triton's plans differ between float32 and the half types; the CPU's tiles do not.
both_widths = pytest.mark.parametrize("dtype", DTYPES[:2], ids=type_id)


def sized(full, interpreted):
    return interpreted if INTERPRETED else full


def every_type_or(interpreted):
    """For long lists of cases, which the interpreter has time to run in one type only."""
    return pytest.mark.parametrize("dtype", sized(DTYPES, [interpreted]), ids=type_id)


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).to(DEVICE)


def random_qkv(queries, keys, dtype, *, batch=1, heads=2, kv_heads=1, dim=16, value_dim=None):
    return (
        normal(batch, heads, queries, dim, dtype=dtype, seed=1),
        normal(batch, kv_heads, keys, dim, dtype=dtype, seed=2),
        normal(batch, kv_heads, keys, value_dim or dim, dtype=dtype, seed=3),
    )


def random_incoming(q, v):
    """Gradients for (out, lse)."""
    grad_out = normal(*q.shape[:-1], v.shape[-1], dtype=q.dtype, seed=4)
    return grad_out, normal(*q.shape[:-1], dtype=q.dtype, seed=5)


def differentiate(function, q, k, v, incoming, **options):
    """out, lse and every gradient of `function`, by name. `incoming` may leave out lse's."""
    leaves = {"q": q, "k": k, "v": v, "sinks": options.get("sinks")}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    out, lse = function(**(options | leaves))
    results = [out, lse][: len(incoming)]
    incoming = [grad.to(result) for grad, result in zip(incoming, results, strict=True)]
    grads = torch.autograd.grad(results, list(leaves.values()), incoming, allow_unused=True)
    named = {f"grad_{name}": x for name, x in zip(leaves, grads, strict=True) if x is not None}
    return {"out": out.detach(), "lse": lse.detach(), **named}


def ours(q, k, v, **options):
    return ca.attention(q, k, v, return_lse=True, **options)


def textbook(q, k, v, *, visible, positions, rounding, scale=None, softcap=None, alibi=None,
             sinks=None, bias=None, dropout=0.0, seed=None):  # fmt: skip
    """Dense attention on the host, with every step and its gradient rounded to `rounding`."""
    wide = torch.float64 if rounding == torch.float64 else torch.float32

    def rounded(x):
        return x.to(rounding).to(wide)

    batch, heads, _, dim = q.shape
    keys = k.shape[2]
    k, v = (rounded(x).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = rounded(rounded(rounded(q) @ k.mT) * (dim**-0.5 if scale is None else scale))
    if softcap is not None:
        scores = rounded(softcap * torch.tanh(scores / softcap))
    if alibi is not None:
        distance = torch.from_numpy(np.abs(positions[:, None, :, None] - np.arange(keys)))
        scores = rounded(scores - alibi[..., None, None].to(wide) * distance)
    if bias is not None:
        scores = rounded(scores + bias.to(wide))
    scores = scores.masked_fill(~torch.from_numpy(visible.copy())[:, None], -torch.inf)
    if sinks is not None:
        sink_column = sinks.to(wide)[:, None, None].expand(*q.shape[:3], 1)
        scores = torch.cat([scores, sink_column], -1)

    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = rounded(scores.softmax(-1)).masked_fill(is_empty, 0)[..., :keys]
    if dropout:
        survivors = reference.dropout_survivors(dropout, seed, batch, heads, positions, keys)
        weights = rounded(weights * torch.from_numpy(survivors) / (1 - dropout))
    return rounded(weights @ v), scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)


def check_against_textbook(q, k, v, *, mask=None, visible=None, offset=None, incoming=None,
                           function=ours, backward=True, **options):  # fmt: skip
    """Holds `function`'s results and gradients to the accuracy rule, and returns them.

    `visible` is booleans (batch or 1, queries, keys), written without the library; causal if None.
    """
    queries, keys = q.shape[2], k.shape[2]
    positions = np.arange(queries) + np.reshape(
        keys - queries if offset is None else offset, (-1, 1)
    )
    if visible is None:
        visible = np.arange(keys) <= positions[..., None]
    incoming = incoming or random_incoming(q, v)

    def run(function, q, k, v, **options):
        if backward:
            return differentiate(function, q, k, v, incoming, **options)
        return dict(zip(("out", "lse"), function(q, k, v, **options), strict=True))

    def dense(rounding):
        given = {"q": q, "k": k, "v": v, **options}
        given = {name: x.cpu().double() if torch.is_tensor(x) else x for name, x in given.items()}
        return run(textbook, **given, visible=visible, positions=positions, rounding=rounding)

    found = run(function, q, k, v, mask=mask, **options)
    assert found["out"].dtype == q.dtype
    assert found["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    if q.dtype == torch.float64:
        exact, yardstick = (
            wide_textbook(dtype, q, k, v, incoming, visible, positions, **options)
            for dtype in (np.longdouble, np.float64)
        )
    else:
        exact, yardstick = dense(torch.float64), dense(q.dtype)
    for name, result in found.items():
        factor = GRADIENT_FACTOR if name.startswith("grad") else FORWARD_FACTOR
        allowed = factor * largest_error(yardstick[name], exact[name])
        coarsest = max(torch.finfo(dtype).eps for dtype in (q.dtype, result.dtype))
        magnitude = largest_error(np.nan_to_num(widened(exact[name]), False, 0, 0, 0), 0)
        # Terms that cancel leave their rounding behind, but only that of the sums' type.
        of_sums = torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
        allowed += ROUNDING_UNITS * max(coarsest * magnitude, of_sums * max(magnitude, 1))
        assert result.shape == exact[name].shape, name
        error = largest_error(result, exact[name])
        assert error <= allowed < np.inf, f"{name} errs by {error:.3g}; {allowed:.3g} is allowed"
    if q.itemsize == 2 and found["out"].numel():
        check_each_row(found["out"], exact["out"], yardstick["out"])
    return found


def check_each_row(found, exact, yardstick):
    """In a half type, what the first rows are allowed exceeds the values of a long row."""
    # One element may cancel to nothing by chance, so a narrow row is judged with its neighbours.
    reach = 15 // exact.shape[-1]

    def largest(x):
        rows = x.abs().amax(-1).flatten(0, 1)
        return torch.nn.functional.max_pool1d(rows, 2 * reach + 1, 1, reach)

    error, textbook_error = (largest(x.cpu().double() - exact) for x in (found, yardstick))
    rounding = torch.finfo(found.dtype).eps * largest(exact) + torch.finfo(torch.float32).eps
    allowed = FORWARD_FACTOR * textbook_error + ROUNDING_UNITS * rounding
    assert (error <= allowed).all(), "a row errs"


def largest_error(found, exact):
    """Equal infinities count as 0, and NaN gives NaN."""
    found, exact = widened(found), widened(exact)
    with np.errstate(invalid="ignore"):
        return float(np.abs(np.where(found == exact, 0, found - exact)).max(initial=0))


def widened(x):
    return x.detach().cpu().double().numpy().copy() if torch.is_tensor(x) else np.array(x)


def assert_same_bits(found, expected, name=""):
    assert not expected.isnan().any(), name
    assert torch.equal(found, expected), name
