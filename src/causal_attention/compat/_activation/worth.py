"""Which calls we serve faster than PyTorch. `benchmarks/activated.py` checks the choice."""

import torch
from torch import Tensor

from ..._older_torch import cpu_capabilities

# Multiply-adds of one product. A smaller call takes less time than our Python, of which there is
# more with a mask or a gradient.
_LEAST_WORK, _DEARER = 2**16, 64
_LEAST_ROWS = 16  # of a KV head. With fewer, time goes by the bytes of K and V

# On a CPU with these, PyTorch multiplies that type faster than we can.
_MATRIX_UNITS = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
_THEIRS = {dtype for dtype, unit in _MATRIX_UNITS.items() if cpu_capabilities().get(unit)}


def reason_to_pass_on(q: Tensor, keys: float, mask: Tensor | None = None) -> str | None:
    # PyTorch's time goes by the bytes where queries are few, and is longer in half types.
    work = q.numel() * keys * (4 if q.shape[-2] < 4 else 1) * (4 if q.itemsize == 2 else 1)
    if work < _LEAST_WORK * (_DEARER if mask is not None or q.requires_grad else 1):
        return "too small to gain"
    if q.dtype in _THEIRS and q.shape[-2] >= _LEAST_ROWS:
        return "PyTorch uses this CPU's AMX"
    return None
