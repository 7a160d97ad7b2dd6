"""The one door to the kernel. Everything above calls `make_plan` and `run`, and nothing below."""

from .._call import Gradients, Options, Placement, Plan, Source
from .._frameworks import load_jax, load_torch
from .._frameworks import of as framework_of
from .plan import make_plan, read_inputs, seeded
from .run import differentiate_part, reads_in_place, run, run_part, run_weights, to_rank

__all__ = [
    "Gradients",
    "Options",
    "Placement",
    "Plan",
    "Source",
    "differentiate_part",
    "framework_of",
    "load_jax",
    "load_torch",
    "make_plan",
    "read_inputs",
    "reads_in_place",
    "run",
    "run_part",
    "run_weights",
    "seeded",
    "to_rank",
]
