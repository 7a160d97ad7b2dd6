"""Compiles the kernels that a call would launch, for a GPU that need not be present.

Run as a script, it prints each kernel's shared memory, registers and spills.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import causal_attention as ca
from causal_attention._backends import triton as back_end
from causal_attention._backends.triton import configs, launch
from causal_attention._frameworks.torch import devices

# sm_80's configs also serve sm_86 and sm_89, whose limit is the one given.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
BATCH = 8


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    spills_among_full_tiles: int  # instructions in the first loop that multiplies
    ptx: str


class _Target(NamedTuple):
    """As much of a Triton driver as compiling needs."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one cache of kernels per device

    def get_current_stream(self, device: int) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def compile_call(
    capability: int,
    dtype: torch.dtype,
    dim: int,
    *,
    queries: int = 1024,
    keys: int = 1024,
    group: int = 4,
    kv_heads: int = 2,
    backward: bool = True,
    kv_type: torch.dtype | None = None,
    **options: Any,
) -> list[Compiled]:
    """The kernels behind `attention` on such inputs. Nothing is launched."""
    kernels = []

    def compile_only(kernel: Any, grid: Any, arguments: Any, call: Any, config: Any) -> None:
        kernels.append(
            kernel.warmup(*arguments, *call, config, grid=grid, **launch.compile_options(config))
        )

    q = torch.empty(BATCH, kv_heads * group, queries, dim, dtype=dtype, requires_grad=backward)
    k = torch.empty(BATCH, kv_heads, keys, dim, dtype=kv_type or dtype)
    with (
        mock.patch.object(type(triton.runtime.driver), "active", _Target(capability)),
        mock.patch.object(devices, "BACKEND", "triton"),
        mock.patch.object(back_end, "_check_supported"),
        mock.patch.object(configs, "describe", return_value=configs.Device(132, capability == 90)),
        mock.patch.object(launch, "_launch", compile_only),
    ):
        out = ca.attention(q, k, k, **options)
        if backward:
            out.backward(torch.empty_like(out))
    return [_measure(kernel) for kernel in kernels]


def _measure(kernel: Any) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    products = (loop for loop in _loops(dump) if re.search("MMA|FFMA", loop))
    spills = len(re.findall(r"\b(?:LDL|STL)\b", next(products, "")))
    return Compiled(
        kernel.name, kernel.metadata.shared, registers, stack, spills, kernel.asm["ptx"]
    )


def _loops(dump: str) -> Iterator[str]:
    """The machine code between each backward branch and its target."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*?);", dump)}
    for end, text in code.items():
        if (branch := re.search(r"BRA.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
            yield "\n".join(code[at] for at in code if int(branch[1], 16) <= at <= end)


def main() -> None:
    print("Shared KiB / registers / spilled bytes in bfloat16: forward, grad_q, grad_k and grad_v")
    for capability in SHARED_BYTES:
        for dim in (64, 128, 256):
            cells = [
                f"{kernel.shared_bytes // 1024} / {kernel.registers} / {kernel.spilled_bytes}"
                for kernel in compile_call(capability, torch.bfloat16, dim)
            ]
            print(f"| sm_{capability} | {dim} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
