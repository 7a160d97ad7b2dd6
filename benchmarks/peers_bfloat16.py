"""Other CPU attention kernels on bfloat16 tensors. Two take part only where they are installed.

zentorch: pip install --no-deps "zentorch==2.13.*" deprecated wrapt
ggml:     run under scripts/test-llama-cpp.sh, which says where its libraries are
"""

import contextlib
import ctypes
import os
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import peers
import torch
from harness import THREADS
from peers import Peer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

GGML_TYPES = {torch.float32: 0, torch.float16: 1}


def zentorch_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Peer:
    import zentorch  # noqa: F401

    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return Peer(lambda: torch.ops.zentorch.zentorch_sdpa(q, k, v, is_causal=causal)[0])


class GgmlMemory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def ggml_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Peer:
    """With q in float32, as it must be, and K and V in float16, which it reads fastest."""
    library = ctypes.CDLL(os.path.join(os.environ["LLAMA_CPP_LIB_PATH"], "libggml-cpu.so"))

    def call(name: str, *arguments: Any) -> c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def tensor(x: Tensor) -> c_void_p:
        made = call("new_tensor_4d", context, GGML_TYPES[x.dtype], *map(c_int64, x.shape[::-1]))
        ctypes.memmove(call("get_data", made), x.data_ptr(), x.nbytes)
        return made

    batch, heads, tokens, dim = q.shape
    context = call("init", GgmlMemory(8 * q.nbytes + 4 * tokens**2 + (1 << 28), None, False))
    mask = tensor(torch.full((1, 1, tokens, tokens), -torch.inf).triu(1).half()) if causal else None
    inputs = tensor(q.float()), tensor(k.half()), tensor(v.half())
    node = call("flash_attn_ext", context, *inputs, mask, *map(c_float, (dim**-0.5, 0, 0)))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, node)

    def as_ours(_: Any) -> Tensor:
        out = torch.empty(batch, tokens, heads, dim)
        ctypes.memmove(out.data_ptr(), call("get_data", node), out.nbytes)
        return out.transpose(1, 2)

    return Peer(lambda: call("graph_compute_with_ctx", context, graph, c_int(THREADS)), as_ours)


def available(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Peer]:
    floats = [x.float().numpy() for x in (q, k, v)]
    found = {
        "PyTorch": Peer(
            lambda: scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        ),
        "OpenVINO": peers.openvino_attention(*floats, causal, "bf16"),
    }
    with contextlib.suppress(ImportError, RuntimeError):  # it refuses a CPU without BF16
        peer = zentorch_attention(q, k, v, causal)
        peer.call()
        found["zentorch"] = peer
    if "LLAMA_CPP_LIB_PATH" in os.environ:
        found["ggml"] = ggml_attention(q, k, v, causal)
    return found
