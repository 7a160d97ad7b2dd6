import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from causal_attention import _precision, _threads

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# JAX's tests spend their time compiling programs that run once, on a few numbers.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _restore_settings():
    threads, precision = _threads._chosen, _precision.get_precision()
    yield
    _threads._chosen = threads
    _precision.set_precision(precision)  # which also gives XLA's host both
