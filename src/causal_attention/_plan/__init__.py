"""The one door to the kernel. Everything above calls `make_plan` and `run`, and nothing below."""

from .._call import MAX_DIM, Gradients, Options, Placement, Plan, Source
from .._frameworks import load_torch
from .._frameworks import of as framework_of
from .checks import check_arrays, check_no_wider
from .plan import make_plan, read_inputs, seeded
from .run import differentiate_part, reads_in_place, run, run_part, run_weights, to_rank

__all__ = [
    "MAX_DIM",
    "Gradients",
    "Options",
    "Placement",
    "Plan",
    "Source",
    "check_arrays",
    "check_no_wider",
    "differentiate_part",
    "framework_of",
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
