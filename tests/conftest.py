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

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    monkeypatch.setattr(_threads, "_chosen", _threads._chosen)
    monkeypatch.setattr(_precision, "_setting", "highest")
