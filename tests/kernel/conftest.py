"""These tests need only NumPy, so they also run on Arm, at 16 lanes and under sanitizers."""

import pytest

from causal_attention._backends import cpu


@pytest.fixture(autouse=True, scope="module", params=cpu.RUNNABLE_BUILDS)
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "kernel", cpu.load_build(request.param))
        yield request.param
