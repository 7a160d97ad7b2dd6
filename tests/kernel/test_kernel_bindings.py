"""No mistake in Python may make the kernel reach out of bounds."""

import numpy as np
import pytest
from support import random_inputs

from causal_attention._backends import cpu
from causal_attention._library import kernel, share_nothing
from causal_attention._plan import Blocks, Gradients, Options, Placement, Source, make_plan


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def integers(*values):
    return np.array(values, np.int64)


def call(pass_name, **changes):
    """A sound call of 4 queries on 6 keys, but for `changes`."""
    q, k, v = random_inputs(0, 4, 6, group=2)
    plan = make_plan(q, k, v, Options())
    parts = {
        **plan.options._asdict(), **plan.bounds()._asdict(), "q": q, "k": k, "v": v,
        "placement": None, "out": zeros(1, 2, 4, 8), "lse": None, "stats": zeros(1, 2, 4, 2),
        "grad_out": q, "grad_lse": None, "grad_q": q.copy(), "grad_k": k.copy(),
        "grad_v": v.copy(), "grad_sinks": None, "grad_bias": None, **changes,
    }  # fmt: skip

    def pick(*names):
        return tuple(parts[name] for name in names)

    bounds = type(plan.bounds())(*pick(*plan.bounds()._fields))
    plan = plan._replace(options=Options(*pick(*Options._fields)))
    first = plan, bounds, parts["q"], Source(*pick("k", "v", "placement"))
    if pass_name == "forward":
        return kernel.forward(*first, pick("out", "lse", "stats"), 2, None, share_nothing, 0)
    gradients = pick(*(f"grad_{name}" for name in Gradients._fields))
    rest = pick("out", "stats"), pick("grad_out", "grad_lse"), gradients
    return kernel.backward(*first, *rest, 2, None, share_nothing, 0)


V_BLOCKS = Blocks(zeros(1, 1, 1, 32 * (8 + 2), dtype=np.uint8), "int8", 8)
K_BLOCKS = V_BLOCKS._replace(data=zeros(1, 1, 1, 32 * (8 + 2 + 1) + 8 * 2, dtype=np.uint8))
SPELLED_OUT = dict.fromkeys(("start", "stop", "position"), zeros(1, 4, dtype=np.int64))
REFUSAL = "expected|kernel|read-only|missing|place|rise|needs|no such|laid out|has no|takes no"
INPUTS = [
    {"q": zeros(2, 4, 8)},
    {"q": zeros(1, 2, 4, 8, dtype=np.int32)},
    {"q": zeros(1, 2, 4, 8, dtype=">f4")},
    {"k": zeros(1, 1, 6, 8, dtype=np.uint16)},
    {"k": zeros(1, 1, 6, 8, dtype=np.int64)},
    {"k": zeros(1, 1, 6, 7)},
    {"k": zeros(1, 0, 6, 8), "v": zeros(1, 0, 6, 8)},
    {"k": zeros(0, 1, 6, 8), "v": zeros(0, 1, 6, 8)},
    {"k": [[1.0]]},
    {"v": zeros(1, 1, 5, 8)},
    {"v": None},
    {"k": zeros(1, 1, 6, 8, dtype=np.int8)},
    {"k": K_BLOCKS},
    {"k": K_BLOCKS._replace(element="float32"), "v": V_BLOCKS},
    {"k": K_BLOCKS, "v": V_BLOCKS._replace(dim=9)},
    {"k": K_BLOCKS, "v": V_BLOCKS, "placement": Placement(33)},
    {"k": K_BLOCKS, "v": V_BLOCKS, "placement": Placement(6, 0, 3)},
    {**SPELLED_OUT, "start": zeros(1, 4)},
    {**SPELLED_OUT, "stop": zeros(1, 3, dtype=np.int64)},
    {**SPELLED_OUT, "position": zeros(2, 4, dtype=np.int64)},
    {"expiry": zeros(1, 5, dtype=np.int64)},
    {"alibi": zeros(1, 3)},
    {"sinks": zeros(1)},
    {"bias": zeros(1, 1, 4, 5)},
    {"out": zeros(1, 2, 3, 8)},
    {"stats": zeros(1, 2, 4, 2, dtype=np.float16)},
    {"placement": Placement(7)},
    {"placement": Placement(9, 7, 5)},
    {"placement": Placement(6, pages=integers(1), page_starts=integers(0, 1))},
    {"placement": Placement(7, pages=integers(0), page_starts=integers(0, 1)), "stop": 4},
    {"placement": Placement(6, pages=integers(0), page_starts=integers(0, 2))},
    {"placement": Placement(6, pages=integers(0))},
    {"placement": Placement(6, query_starts=integers(0, 5))},
    {"placement": Placement(6, query_starts=integers(0, 2, 4))},
]
FORWARD = [
    {"out": zeros(1, 2, 4, 8, dtype=np.float16)},
    {"out": zeros(1, 2, 8, 4).swapaxes(-1, -2)},
    {"out": np.broadcast_to(zeros(8), (1, 2, 4, 8))},
    {"lse": zeros(1, 2, 3)},
]
BACKWARD = [
    {"grad_out": zeros(1, 2, 4, 7)},
    {"grad_lse": zeros(1, 2, 4, dtype=np.float16)},
    {"grad_k": zeros(1, 1, 5, 8)},
    {"grad_v": zeros(1, 1, 6, 16)[..., ::2]},
    {"grad_sinks": zeros(2)},
    {"bias": zeros(1, 1, 4, 6), "grad_bias": zeros(1, 1, 4, 5)},
]


@pytest.mark.parametrize(
    ("pass_name", "mistakes"), [("forward", INPUTS + FORWARD), ("backward", INPUTS + BACKWARD)]
)
def test_an_array_that_does_not_match_the_call_is_refused(pass_name, mistakes):
    call(pass_name)
    for changes in mistakes:
        with pytest.raises((TypeError, ValueError), match=REFUSAL):
            call(pass_name, **changes)


def test_tokens_move_only_within_a_cache():
    source, tokens = Source(K_BLOCKS, V_BLOCKS, Placement(32)), zeros(1, 1, 4, 8)
    cpu.transfer(source, tokens, tokens, 28, True, 1)
    for k, first_keys in [(tokens, 29), (tokens, -1), (tokens, integers(0, 0)),
                          (tokens[..., :7], 0), (zeros(2, 1, 4, 8), 0),
                          (tokens.astype(np.float16), 0)]:  # fmt: skip
        with pytest.raises(ValueError, match="expected"):
            cpu.transfer(source, k, tokens, first_keys, False, 1)
