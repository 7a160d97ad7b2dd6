"""Other CPU attention kernels, each set up outside the timed call with its best settings.

Each takes (batch, heads, tokens, dim) NumPy arrays, with the last query on the last key, and
returns a `Peer` that reads them in the layout that it prefers.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# Neither library may report on this run.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from harness import OURS, THREADS, check_agreement
from openvino import opset13

onnxruntime.disable_telemetry_events()


class Peer(NamedTuple):
    call: Callable[[], Any]
    as_ours: Callable[[Any], Any] = lambda result: result


def checked(
    ours: Callable[[], Any], peers: dict[str, Peer], tolerance: float = 1e-4
) -> dict[str, Callable[[], Any]]:
    """The contestants of a race, once their results agree."""
    results = {name: peer.as_ours(peer.call()) for name, peer in peers.items()}
    check_agreement({OURS: ours()} | results, tolerance)
    return {OURS: ours} | {name: peer.call for name, peer in peers.items()}


def _visible(queries: int, keys: int) -> np.ndarray | None:
    """A mask, only where neither a causal flag nor its absence says the same."""
    return None if queries in (1, keys) else np.tri(queries, keys, keys - queries, dtype=bool)


def pytorch(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: Any = None, causal: bool = True
) -> Peer:
    queries, keys = q.shape[2], k.shape[2]
    visible = _visible(queries, keys) if visible is None else visible
    options = {
        "enable_gqa": q.shape[1] != k.shape[1],
        "is_causal": causal and visible is None and queries > 1,
    }
    if visible is not None:
        options["attn_mask"] = torch.from_numpy(np.where(visible, 0, -np.inf).astype(q.dtype))
    tensors = [torch.from_numpy(x) for x in (q, k, v)]
    return Peer(lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, **options))


def _session(node: Any, inputs: dict[str, np.ndarray]) -> Any:
    def described(name: str, like: np.ndarray, shape: Any) -> Any:
        element = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        return onnx.helper.make_tensor_value_info(name, element, shape)

    graph = onnx.helper.make_graph(
        [node],
        "attention",
        [described(name, x, x.shape) for name, x in inputs.items()],
        [described(name, inputs["q"], None) for name in node.output],
    )
    opsets = [onnx.helper.make_opsetid("", 24), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    # Its workers spin during a run, and stop after it instead of slowing the next contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = True) -> Peer:
    inputs = {"q": q, "k": k, "v": v}
    if (visible := _visible(q.shape[2], k.shape[2])) is not None:
        inputs["mask"] = np.where(visible, 0, -np.inf).astype(q.dtype)
    is_causal = int(causal and visible is None and q.shape[2] > 1)
    session = _session(
        onnx.helper.make_node("Attention", inputs, ["y"], is_causal=is_causal), inputs
    )
    return Peer(lambda: session.run(None, inputs)[0])


def onnx_grouped(q: np.ndarray, k: np.ndarray, v: np.ndarray, window: int = -1) -> Peer:
    """GroupQueryAttention, appending to its cache in place."""
    batch, heads, queries, dim = q.shape
    keys = k.shape[2]

    def new_tokens(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x[:, :, -queries:].swapaxes(1, 2)).reshape(batch, queries, -1)

    inputs = {"q": new_tokens(q), "k": new_tokens(k), "v": new_tokens(v)}
    inputs |= {"past_k": k.copy(), "past_v": v.copy()}
    inputs |= {"last": np.full(batch, keys - 1, np.int32), "total": np.array(keys, np.int32)}
    node = onnx.helper.make_node(
        "GroupQueryAttention", inputs, ["y", "present_k", "present_v"], domain="com.microsoft",
        num_heads=heads, kv_num_heads=k.shape[1], local_window_size=window,
    )  # fmt: skip
    session = _session(node, inputs)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in inputs.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("present_k", values["past_k"])
    binding.bind_ortvalue_output("present_v", values["past_v"])

    def as_ours(_: None) -> np.ndarray:
        assert values  # they own the memory that is bound
        return binding.get_outputs()[0].numpy().reshape(batch, queries, heads, dim).swapaxes(1, 2)

    return Peer(lambda: session.run_with_iobinding(binding), as_ours)


def openvino_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = True, products: str = "f32"
) -> Peer:
    inputs = [q, k, v]
    if (visible := _visible(q.shape[2], k.shape[2])) is not None:
        inputs.append(np.where(visible, 0, -np.inf).astype(q.dtype)[None, None])
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.shape[2] == 1:  # its operator has no grouped heads; this reads K and V once
        inputs[0] = q.reshape(*k.shape[:2], group, -1)
    elif group > 1:
        inputs[1:3] = k.repeat(group, 1), v.repeat(group, 1)
    parameters = [opset13.parameter(x.shape, x.dtype) for x in inputs]
    is_causal = causal and visible is None and q.shape[2] > 1
    node = opset13.scaled_dot_product_attention(*parameters, causal=is_causal)
    settings = {
        "INFERENCE_NUM_THREADS": THREADS,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": products,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contestants run on
    }
    model = openvino.Core().compile_model(openvino.Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()
    return Peer(lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def all_causal(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, Peer]:
    return {
        "PyTorch": pytorch(q, k, v),
        "ORT Attention": onnx_attention(q, k, v),
        "ORT GQA": onnx_grouped(q, k, v),
        "OpenVINO": openvino_attention(q, k, v),
    }


def all_bidirectional(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, Peer]:
    """For as many queries as keys."""
    makers = {"PyTorch": pytorch, "ORT Attention": onnx_attention, "OpenVINO": openvino_attention}
    return {name: make(q, k, v, causal=False) for name, make in makers.items()}
