"""What a kernel is compiled for: tile sizes, warps and pipeline depth.

The sizes are fixed rather than autotuned, so that a call gives the same bits in every process.
They were chosen from the compiler's shared-memory and spill figures, not from timings.
"""

import functools
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from ..._call import Plan
from ..._precision import allows_tf32

INTERPRETED = bool(triton.knobs.runtime.interpret)
MAX_DIM = 256  # the most at which the sums of one tile fit in registers

Stage = Literal["forward", "grad_q", "grad_kv"]


class Device(NamedTuple):
    processors: int
    is_hopper: bool


class Config(NamedTuple):
    row_tile: int
    key_tile: int
    warps: int
    stages: int
    group: int  # query heads per KV head
    dim: int
    value_dim: int
    padded_dim: int
    padded_value_dim: int
    scale_late: bool  # scores stay unscaled until the exponential, which saves a multiplication
    fast_tanh: bool  # the hardware's, good to 11 bits: enough for a half-precision result
    products: str  # of float32 inputs: "ieee" or "tf32"


# Widest padded dim -> (row tile, key tile, warps, stages). Registers bound the tiles and shared
# memory the stages. A grad_q row tile is a multiple of grad_kv's, which reads what it wrote.
_Sizes = dict[Stage, dict[int, tuple[int, int, int, int]]]

_HOPPER: _Sizes = {
    "forward": {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 8, 3)},
    "grad_q": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 8, 2)},
    "grad_kv": {64: (64, 64, 4, 3), 128: (32, 128, 8, 3), 256: (32, 32, 8, 2)},
}
# Within the 99 KiB of the smallest cards since Ampere.
_AMPERE: _Sizes = {
    "forward": {64: (128, 64, 8, 3), 128: (128, 32, 8, 3), 256: (64, 32, 8, 2)},
    "grad_q": {64: (128, 32, 8, 3), 128: (64, 32, 8, 3), 256: (32, 32, 8, 2)},
    "grad_kv": {64: (32, 128, 8, 3), 128: (32, 64, 8, 3), 256: (32, 32, 8, 2)},
}
# Exact float32 products do not run on tensor cores, and keep their operands in registers.
_FLOAT32: _Sizes = {
    "forward": {64: (64, 32, 8, 2), 128: (32, 16, 8, 2), 256: (16, 16, 8, 2)},
    "grad_q": {64: (64, 32, 8, 2), 128: (32, 16, 8, 2), 256: (16, 16, 8, 1)},
    "grad_kv": {64: (32, 64, 8, 2), 128: (16, 32, 8, 2), 256: (16, 16, 8, 1)},
}


@functools.cache
def describe(device: torch.device) -> Device:
    """Refuses a GPU that the kernels are not written for."""
    if device.type != "cuda":
        return Device(132, is_hopper=True)  # the interpreter follows an H100's configs
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        kind = "AMD" if torch.version.hip else f"sm_{properties.major}{properties.minor}"
        raise ValueError(
            f"q is on {device}, {properties.name} ({kind}); expected an NVIDIA GPU of Ampere "
            "(sm_80) or later. Move the tensors to the CPU, or use PyTorch's own attention"
        )
    return Device(properties.multi_processor_count, properties.major == 9)


def choose(stage: Stage, q: Tensor, v: Tensor, plan: Plan) -> Config:
    is_half = q.dtype != torch.float32
    group = q.shape[1] // v.shape[1]
    dims = q.shape[3], v.shape[3]
    padded = padded_length(dims[0]), padded_length(dims[1])
    sizes = (_HOPPER if describe(q.device).is_hopper else _AMPERE) if is_half else _FLOAT32
    row_tile, key_tile, warps, stages = sizes[stage][max(64, *padded)]

    if plan.options.bias is not None:  # its tiles share the memory and registers of K's and V's
        row_tile, key_tile, stages = min(row_tile, 64), min(key_tile, 32), min(stages, 2)
    rows = padded_length(q.shape[2] * group)
    if stage == "forward" and rows < row_tile:  # decode
        row_tile, warps = rows, 4 if is_half and rows * max(padded) <= 64 * 128 else 8

    only_scaled = (
        not plan.options.softcap and plan.options.alibi is None and plan.options.bias is None
    )
    scale_late = stage == "forward" and only_scaled and 1e-30 < plan.options.scale < 1e30
    fast_tanh = is_half and not INTERPRETED
    products = "tf32" if not is_half and allows_tf32(plan.options.precision) else "ieee"
    return Config(
        row_tile, key_tile, warps, stages, group, *dims, *padded, scale_late, fast_tanh, products
    )


def padded_length(length: int) -> int:
    """A power of two, and no less than the side of a tensor-core product."""
    return max(16, 1 << (length - 1).bit_length())
