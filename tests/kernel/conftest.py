"""These tests need only NumPy, so they also run on Arm, at 16 lanes and under sanitizers."""

import pytest
from support import instruction_set

from causal_attention._library import INSTRUCTION_SETS


@pytest.fixture(autouse=True, scope="module", params=INSTRUCTION_SETS)
def build(request):
    with instruction_set(request.param):
        yield request.param
