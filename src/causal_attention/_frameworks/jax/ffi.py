"""Loads XLA's host, csrc/hosts/xla.cpp, and calls it through the foreign function interface."""

import contextlib
import ctypes
import os
from typing import Any

import jax

from ... import _precision, _threads, _usage
from ..._library import shared_library
from ..._versions import check_floor

check_floor("jax")

TARGET = "causal_attention"

Arrays = dict[str, Any]
_has_been_called = False


def on_host(results: Arrays, operands: Arrays, weights_only: bool) -> Arrays:
    """The results by name, from their shapes and types. Entries that are None are left out."""
    global _has_been_called
    _has_been_called = True
    if _host is None:
        raise ImportError(
            "JAX's arrays need a build of causal-attention that had jaxlib. Install a wheel, or "
            "install jax and scikit-build-core and then reinstall with pip's --no-build-isolation"
        )
    if jax.default_backend() != "cpu":
        raise ValueError(f"JAX runs on {jax.default_backend()}; expected the CPU for JAX arrays")
    results, operands = (
        {name: x for name, x in named.items() if x is not None} for named in (results, operands)
    )
    found = jax.ffi.ffi_call(TARGET, list(results.values()), vmap_method="sequential")(
        *operands.values(),
        operands=" ".join([*operands, ""]),
        results=" ".join([*results, ""]),
        output="weights" if weights_only else "values",
    )
    return dict(zip(results, found, strict=True))


def _wait_for_calls() -> None:
    """JAX returns from a call before it has run."""
    for array in jax.live_arrays() if _has_been_called else ():  # which starts JAX's back end
        with contextlib.suppress(RuntimeError):  # its owner will see the error
            array.block_until_ready()


def _count_calls(host: ctypes.CDLL) -> None:
    host.ca_xla_count.restype = ctypes.POINTER(_usage.Tally)
    tally = host.ca_xla_count(_usage.is_counting()).contents

    def read() -> _usage.Totals:
        _wait_for_calls()
        return tally.read()  # type: ignore[no-any-return]

    _usage.ROUTES.append(read)
    _usage.listeners.append(lambda: host.ca_xla_count(_usage.is_counting()))


def _load(path: str) -> ctypes.CDLL:
    host = ctypes.CDLL(path)

    precision = _precision.in_force(0)

    def push_settings() -> None:
        nonlocal precision
        if precision != (precision := _precision.in_force(0)):
            _wait_for_calls()  # they were made under the old one
        host.ca_xla_configure(_threads.get_num_threads(), precision)

    push_settings()
    _threads.listeners.append(push_settings)
    _precision.listeners.append(push_settings)
    _count_calls(host)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(host.ca_xla_handler), platform="cpu")
    return host


_path = shared_library("causal_attention_xla")
_host = _load(_path) if os.path.exists(_path) else None
