"""Which calls we serve faster than PyTorch. `benchmarks/activated.py` checks the choice."""

import torch
from torch import Tensor

from ..._older_torch import cpu_capabilities

_LEAST_WORK = 2**16  # multiply-adds of one product; a smaller call takes less time than our Python
_LEAST_ROWS = 16  # of a KV head. With fewer, time goes by the bytes of K and V

# On a CPU with these, PyTorch multiplies that type faster than we can.
_MATRIX_UNITS = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
_THEIRS = {dtype for dtype, unit in _MATRIX_UNITS.items() if cpu_capabilities().get(unit)}


def reason_to_pass_on(q: Tensor, keys: float) -> str | None:
    if q.numel() * keys < _LEAST_WORK:
        return "too small to gain"
    if q.dtype in _THEIRS and q.shape[-2] >= _LEAST_ROWS:
        return "PyTorch uses this CPU's AMX"
    return None
