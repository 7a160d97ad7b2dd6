"""Planning and running in one step, with the plans of recent plain calls kept for the next.

Checking a small call would take longer than computing it.
"""

from collections.abc import Callable
from typing import Any

from .. import _frameworks
from .._arrays import Array
from .._call import Options, Source
from .._masks import Mask
from .plan import make_plan, read_inputs
from .run import run

_MOST_PLANS = 64

_plans: dict[Any, Callable[[Array, Array, Array], Array]] = {}


def run_plain(q: Array, k: Array, v: Array, mask: Any, scale: Any) -> Array:
    """The output for no other options than these."""
    framework, form = _frameworks.of(q, k, v), None
    if (scale is None or type(scale) is float) and (mask is None or type(mask) is Mask):
        form = framework.plain_form(q, k, v)
    if form is not None and (replay := _plans.get((form, mask, scale))) is not None:
        return replay(q, k, v)

    given = q, k, v
    q, k, v = read_inputs(q, k, v)
    plan = make_plan(q, k, v, Options(mask, scale))
    is_as_given = (
        form is not None and plan.rank == 4 and q is given[0] and k is given[1] and v is given[2]
    )
    if is_as_given and isinstance(plan.bounds().start, int):  # a mask's arrays are not kept alive
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[form, mask, scale] = framework.replay(plan, q, v)
    return run(plan, q, Source(k, v))
