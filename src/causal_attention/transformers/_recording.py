"""Whether the caller wants the weights. GPT-2 and others keep that from their layers."""

import contextlib
import importlib
import sys

import torch

from ._older import HAS_COLLECTOR

_MODULE, _NAME = "transformers.utils.output_capturing", "_active_collector"
_collector = None
with contextlib.suppress(ImportError, AttributeError):
    _collector = getattr(importlib.import_module(_MODULE), _NAME)
_IS_LOST = _collector is None and HAS_COLLECTOR


def check_weights_can_be_recorded() -> None:
    if _IS_LOST:
        raise ImportError(
            f"output_attentions needs {_MODULE}.{_NAME}, which this transformers lacks. "
            'Upgrade causal-attention, or use attn_implementation="eager"'
        )


def records_weights() -> bool:
    """For the attention function to call."""
    if torch.compiler.is_compiling():
        return False
    if _collector is None:  # then only the layer that has called it knows
        return sys._getframe(2).f_locals.get("output_attentions") is True
    recorded = _collector.get()
    return any(name.endswith("attentions") for name in recorded) if recorded else False
