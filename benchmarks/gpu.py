"""The Triton kernels beside SDPA's flash and cuDNN back ends and FlexAttention, in bfloat16."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from harness import OURS, check_agreement, milliseconds, print_table, race
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import causal_attention as ca

FLASH, CUDNN, FLEX = "SDPA flash", "SDPA cuDNN", "FlexAttention"
NAMES = (OURS, FLASH, CUDNN, FLEX)
DIMS = (64, 128)
# FlexAttention compiles anew for each case, so only plain attention gets the middle length.
LENGTHS = {
    "causal": (1024, 4096, 16384),
    "window": (1024, 16384),
    "documents": (1024, 16384),
    "softcap": (1024, 16384),
}
TOKENS, WIDTH = 16384, 2048  # batch x length and heads x dim in every training case
DECODES = ((1, 131072), (8, 32768), (64, 4096))  # batch and cached keys
SOFTCAP = 30.0
CALLS = 10  # between two waits for the device, so that launches overlap with work
TOLERANCE = 3e-2  # a few roundings of bfloat16

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and PyTorch finds none.")
    device = torch.device("cuda")
    print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}")
    for pattern, lengths in LENGTHS.items():
        shapes = [(TOKENS // n, WIDTH // dim, n, dim) for dim in DIMS for n in lengths]
        report_training(pattern, shapes, device)
    report_decode(DECODES, device, probe_bytes=2**31)


def report_training(pattern: str, shapes: Iterable[tuple[int, ...]], device: torch.device) -> None:
    forward_rows, both_rows = [], []
    for shape in shapes:
        *qkv, grad_out = (random(shape, device) for _ in range(4))
        qkv = [x.requires_grad_() for x in qkv]
        forward, both = {}, {}
        for name, attend in contestants(pattern, shape[2], device).items():
            forward[name] = functools.partial(attend, *qkv)
            both[name] = functools.partial(gradients, attend, qkv, grad_out)
        label = " x ".join(map(str, shape))
        forward_rows.append([label, *cells(compare(forward, device))])
        both_rows.append([label, *cells(compare(both, device))])
    header = ["Batch x heads x tokens x dim", *NAMES]
    print_table(f"{pattern}: forward, ms", header, forward_rows)
    print_table(f"{pattern}: forward and backward, ms", header, both_rows)


def report_decode(sizes: Iterable[tuple[int, int]], device: torch.device, probe_bytes: int) -> None:
    source = torch.zeros(probe_bytes // 4, device=device)
    bandwidth = probe_bytes / best_times({"read": source.sum}, device)["read"]
    rows = []
    for batch, keys in sizes:
        q = random((batch, 32, 1, 128), device)
        k, v = (random((batch, 8, keys, 128), device) for _ in range(2))
        attends = {OURS: ca.attention, **sdpa_contestants(enable_gqa=True)}
        times = compare(
            {name: functools.partial(f, q, k, v) for name, f in attends.items()}, device
        )
        share = (k.nbytes + v.nbytes) / times[OURS] / bandwidth
        rows.append([f"{batch} x {keys}", *cells(times)[:3], f"{share:.0%}"])
    title = f"decode: 32/8 heads of dim 128, ms; a plain sum reads {bandwidth / 1e9:,.0f} GB/s"
    print_table(title, ["Batch x keys", *NAMES[:3], "ours, of that bandwidth"], rows)


def contestants(pattern: str, tokens: int, device: torch.device) -> dict[str, Attend]:
    window = tokens // 8
    # Eleven documents of growing length, whose ends fall inside tiles.
    documents = (torch.arange(tokens, device=device) / tokens).sqrt().mul(11).int()
    options, visible = {
        "causal": ({}, lambda b, h, i, j: j <= i),
        "softcap": ({"softcap": SOFTCAP}, lambda b, h, i, j: j <= i),
        "window": (
            {"mask": ca.causal(window=window)},
            lambda b, h, i, j: (j <= i) & (i - j < window),
        ),
        "documents": (
            {"mask": ca.causal(documents=documents)},
            lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]),
        ),
    }[pattern]

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return SOFTCAP * torch.tanh(score / SOFTCAP)

    torch.compiler.reset()  # or it would reach its limit of recompilations and run uncompiled
    flex = functools.partial(
        torch.compile(flex_attention, dynamic=False) if device.type == "cuda" else flex_attention,
        score_mod=capped if pattern == "softcap" else None,
        block_mask=create_block_mask(visible, None, None, tokens, tokens, device),
    )
    sdpa = sdpa_contestants(is_causal=True) if pattern == "causal" else {}
    return {OURS: functools.partial(ca.attention, **options), **sdpa, FLEX: flex}


def sdpa_contestants(**options: bool) -> dict[str, Attend]:
    def attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    backends = {FLASH: SDPBackend.FLASH_ATTENTION, CUDNN: SDPBackend.CUDNN_ATTENTION}
    return {name: functools.partial(attend, backend) for name, backend in backends.items()}


def gradients(attend: Attend, qkv: list[Tensor], grad_out: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(attend(*qkv), qkv, grad_out)


def compare(calls: Mapping[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    """Seconds per call for those that run here, once they are seen to agree with ours."""
    results = {}
    for name, call in calls.items():
        try:
            result = call()
        except RuntimeError as error:
            if name == OURS:
                raise
            print(f"{name} does not run: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            results[name] = result if isinstance(result, tuple) else (result,)
    for index in range(len(results[OURS])):
        # The last head of the last batch row: all of them would take long to compare on the host.
        check_agreement({name: x[index][-1, -1] for name, x in results.items()}, TOLERANCE)
    return best_times({name: calls[name] for name in results}, device)


def best_times(calls: Mapping[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    def burst(call: Callable[[], Any]) -> None:
        for _ in range(CALLS):
            call()
        torch.get_device_module(device).synchronize()

    bursts = {name: functools.partial(burst, call) for name, call in calls.items()}
    return {name: time / CALLS for name, time in race(bursts, rounds=3, turn=0.02).items()}


def cells(times: Mapping[str, float]) -> list[str]:
    """Each time, and for the others its ratio to ours: above 1, ours is faster."""
    others = [
        f"{milliseconds(times[name])} ({times[name] / times[OURS]:.2f}x)" if name in times else "-"
        for name in NAMES[1:]
    ]
    return [milliseconds(times[OURS]), *others]


def random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


if __name__ == "__main__":
    main()
