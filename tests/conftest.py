import gc
import os
import signal
from importlib import metadata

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
# XLA's older emitters halve that time again. It aborts on a flag that it does not know.
if any(x.version.startswith("0.10.") for x in metadata.distributions(name="jaxlib")):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

# With PyTorch, JAX and transformers loaded, each full garbage collection takes a second.
gc.set_threshold(50_000)

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _restore_settings():
    threads, precision = _threads._chosen, _precision.get_precision()
    yield
    _threads._chosen = threads
    _precision.set_precision(precision)  # which also gives XLA's host both
