"""The narrow products: their speed, and their error on one layer."""

from functools import partial
from typing import Any

import numpy as np
import peers
import peers_bfloat16
import torch
from any_mask import training
from harness import OURS, as_float64, check_agreement, milliseconds, print_table, race
from machine import limit_of
from prefill import REAL_DATA
from shapes import ENCODERS, HEADLINE, Shape
from torch.nn.functional import scaled_dot_product_attention

from causal_attention import attention, bidirectional
from causal_attention._library import kernel

NAMES = ("highest", "high", "medium")
pytorch = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def halves(shape: Shape) -> list[torch.Tensor]:
    return [torch.from_numpy(x).bfloat16() for x in shape.inputs()]


def products() -> None:
    rows = []
    for shape in HEADLINE[1:]:
        calls = {name: partial(attention, *shape.inputs(), precision=name) for name in NAMES}
        results, ran = {}, {}
        for name, call in calls.items():
            results[name], ran[name] = call(), kernel.products_run()[0]
        check_agreement({OURS: results["highest"]} | results, 2e-2)
        limits = {product: limit_of(product) for product in ran.values()}
        times = race(calls | limits, rounds=5)
        rows.append([shape])
        for name, product in ran.items():
            share = shape.operations() / times[name] / (limits[product]() / times[product])
            gain = times["highest"] / times[name]
            rows[-1].append(f"{milliseconds(times[name])} ({gain:.2f}x, {share:.0%} of {product})")
    title = 'ms, speed-up and share of the product\'s limit (target: "medium" 2.5x with VNNI)'
    print_table(title, ["Shape", *NAMES], rows)


def half_types() -> None:
    rows = []
    for shape in [*HEADLINE[1:], ENCODERS[-1]]:
        inputs, causal = halves(shape), shape in HEADLINE
        ours = partial(attention, *inputs, mask=None if causal else bidirectional())
        times = race(peers.checked(ours, peers_bfloat16.available(*inputs, causal), 3e-2), rounds=3)
        best = min(time for name, time in times.items() if name != OURS)
        name = f"{shape}{'' if causal else ', encoder'}"
        rows.append([name, *map(milliseconds, times.values()), f"{best / times[OURS]:.2f}x"])
    title = "bfloat16 by default, ms (targets: 1.3x with VNNI, 1.5x with AVX2)"
    print_table(title, ["Shape", *times, "Speed-up"], rows)


def backward() -> None:
    rows = []
    for shape in HEADLINE[1:]:
        calls = {
            name: training(partial(attention, precision=precision), *halves(shape))
            for name, precision in ((OURS, "auto"), ("highest", "highest"))
        }
        check_agreement({name: call() for name, call in calls.items()}, 2e-2)
        times = race(calls, rounds=3)
        gain = f"{times['highest'] / times[OURS]:.2f}x"
        rows.append([shape, *map(milliseconds, times.values()), gain])
    title = "bfloat16, forward plus backward, ms (targets: 1.45x with VNNI, 1.2x with AVX2)"
    print_table(title, ["Shape", "auto", "highest", "Speed-up"], rows)


def errors() -> None:
    cases = {"random": (Shape(1, 4, 4, 2048, 64).inputs(), None)}
    for path in sorted(REAL_DATA.glob("*.npz")):
        with np.load(path) as file:
            cases[path.stem] = [file[name] for name in "qkv"], float(file["scale"])
    ways = {name: (partial(attention, precision=name), torch.float32) for name in NAMES}
    ways |= {f"PyTorch {x}": (pytorch, getattr(torch, x)) for x in ("float16", "bfloat16")}
    rows = []
    kernel.narrow_anyway(True)
    for name, (inputs, scale) in cases.items():

        def result(function: Any, dtype: Any, inputs: Any = inputs, scale: Any = scale) -> Any:
            tensors = (torch.from_numpy(x).to(dtype) for x in inputs)
            return as_float64(function(*tensors, scale=scale))

        exact = result(pytorch, torch.float64)
        found = (np.linalg.norm(result(*x) - exact) / np.linalg.norm(exact) for x in ways.values())
        rows.append([name, *(f"{error:.1e}" for error in found)])
    kernel.narrow_anyway(False)
    print_table("Relative RMS error", ["Input", *ways], rows)


def main() -> None:
    products()
    half_types()
    backward()
    errors()
