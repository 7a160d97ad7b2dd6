"""The oldest versions that we run beside, and the features that need newer ones.

Versions are read from the modules themselves, which takes far less time than their metadata.
"""

import importlib
import sys

FLOORS = {"numpy": "1.26", "torch": "2.6", "transformers": "4.57", "jax": "0.5"}

# For each feature: its name in an error, and the package and version that it needs.
FEATURES = {
    "activate": ("compat.activate()", "torch", "2.9"),
    "continuous batching": ("continuous batching (generate_batch)", "transformers", "5.25"),
    "recurrent layers": ("a Cache for a model with recurrent layers", "transformers", "5.5"),
    "cache keyword": ("cache= in place of past_key_values=", "transformers", "5.24"),
}


def at_least(package: str, version: str) -> bool:
    """By the first two numbers, so that a nightly build counts as its release."""
    return _numbers(_installed(package)) >= _numbers(version)


def is_supported(package: str) -> bool:
    """Whether the package is imported, and no older than its floor."""
    return sys.modules.get(package) is not None and at_least(package, FLOORS[package])


def check_floor(package: str) -> None:
    _check("causal-attention", package, FLOORS[package])


def has(feature: str) -> bool:
    return at_least(*FEATURES[feature][1:])


def require(feature: str) -> None:
    _check(*FEATURES[feature])


def _check(subject: str, package: str, version: str) -> None:
    if not at_least(package, version):
        found = _installed(package)
        raise ImportError(f"{subject} needs {package} {version} or later; found {found}")


def _numbers(version: str) -> list[int]:
    parts = version.split(".")[:2]
    return [int(x.removesuffix(x.lstrip("0123456789")) or 0) for x in parts]


def _installed(package: str) -> str:
    return str(importlib.import_module(package).__version__)
