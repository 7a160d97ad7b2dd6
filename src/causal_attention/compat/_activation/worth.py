"""Which calls we serve faster than PyTorch. `benchmarks/activated.py` checks the choice."""

from typing import NamedTuple

import torch

from ..._torch_internals import cpu_capabilities

_DECODE_QUERIES = 4  # up to here, time goes by the bytes of K and V rather than by products
_NEVER = 2**62


class Least(NamedTuple):
    """The smallest call that pays for our Python. Work is the multiply-adds of one product."""

    work: int
    tokens: int  # on the shorter side; fewer leave our tiles mostly empty
    decode_work: int
    decode_keys: int = 0


# PyTorch's CPU kernel is at its best in float32, and widens the half types slowly.
_WIDE = Least(2**25, 160, 2**24, 2048)
FORWARD = {
    torch.float64: _WIDE,
    torch.float32: _WIDE,
    torch.float16: Least(2**22, 8, 2**18),
    torch.bfloat16: Least(2**24, 8, 2**19),
}
BACKWARD = {
    **dict.fromkeys((torch.float64, torch.float32), _WIDE._replace(decode_work=_NEVER)),
    **dict.fromkeys((torch.float16, torch.bfloat16), Least(2**21, 8, _NEVER)),
}
STEPS = Least(2**23, 64, _NEVER)  # against PyTorch's unfused steps, which are all in float32
LAYER = Least(2**24, 192, _NEVER)

# PyTorch multiplies a half type natively where the CPU can, and we widen it to float32. AVX-512's
# bfloat16 is too slow to make up for PyTorch's kernel on large calls; matrix units are not.
if cpu_capabilities().get("avx512_bf16"):
    FORWARD[torch.bfloat16] = _WIDE
    del BACKWARD[torch.bfloat16]
for _dtype, _features in (
    (torch.bfloat16, ("amx_bf16", "bf16")),
    (torch.float16, ("amx_fp16",)),
):
    if any(map(cpu_capabilities().get, _features)):
        FORWARD[_dtype] = _WIDE._replace(work=_NEVER)
        BACKWARD.pop(_dtype, None)


def is_worth_it(q_elements: int, queries: int, keys: int, least: Least | None) -> bool:
    if least is None:
        return False
    if queries <= _DECODE_QUERIES:
        return q_elements * keys >= least.decode_work and keys >= least.decode_keys
    return q_elements * keys >= least.work and min(queries, keys) >= least.tokens
