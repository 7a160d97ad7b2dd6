"""The one door to the kernel. Everything above calls `make_plan` and `run`, and nothing below."""

from .._call import BLOCK_KEYS, Blocks, Gradients, Options, Placement, Plan, ScoreProgram, Source
from .._frameworks import load_jax, load_torch, own_steps
from .._frameworks import named as framework_named
from .._frameworks import of as framework_of
from .plan import make_plan, read_inputs, seeded
from .reuse import run_plain
from .run import (
    differentiate_part,
    fetch_tokens,
    reads_in_place,
    run,
    run_part,
    run_weights,
    store_tokens,
    to_rank,
)

__all__ = [
    "BLOCK_KEYS",
    "Blocks",
    "Gradients",
    "Options",
    "Placement",
    "Plan",
    "ScoreProgram",
    "Source",
    "differentiate_part",
    "fetch_tokens",
    "framework_named",
    "framework_of",
    "load_jax",
    "load_torch",
    "make_plan",
    "own_steps",
    "read_inputs",
    "reads_in_place",
    "run",
    "run_part",
    "run_plain",
    "run_weights",
    "seeded",
    "store_tokens",
    "to_rank",
]
