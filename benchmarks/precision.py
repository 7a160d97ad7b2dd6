"""`precision="high"`: its speed and its error."""

import math
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
import peers
import torch
import transformers
from generation import prose
from harness import OURS, as_float64, check_agreement, milliseconds, print_table, race
from models import MODEL
from prefill import REAL_DATA
from shapes import HEADLINE, Shape
from torch.nn.functional import scaled_dot_product_attention

from causal_attention import attention, set_precision
from causal_attention.transformers import register

high = partial(attention, precision="high")
pytorch = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def speed() -> None:
    rows, ratios = [], []
    for shape in HEADLINE[1:]:
        inputs = shape.inputs()
        halves = [torch.from_numpy(x).bfloat16() for x in inputs]
        others = peers.checked(partial(attention, *inputs), peers.all_causal(*inputs))
        own = {
            "high": partial(high, *inputs),
            "our half": partial(high, *halves),
            "their half": partial(pytorch, *halves),
        }
        check_agreement({OURS: others[OURS](), "high": own["high"]()}, 1e-3)
        check_agreement({OURS: own["our half"](), "PyTorch": own["their half"]()}, 2e-2)
        times = race(others | own, rounds=5)
        ratios.append(min(times[name] for name in others if name != OURS) / times["high"])
        gains = times[OURS] / times["high"], ratios[-1], times["their half"] / times["our half"]
        rows.append([shape, milliseconds(times["high"]), *(f"{gain:.2f}x" for gain in gains)])
    header = ["Shape", "ms", "Over our exact", "Over the fastest peer", "bfloat16, over PyTorch's"]
    print_table(
        "High precision (targets: 1.3x, with VNNI 1.5x; 2.5x on average; 1.5x)", header, rows
    )
    print(f"\nGeometric mean over the fastest peer: {statistics.geometric_mean(ratios):.2f}x")


def errors() -> None:
    cases = {"random": (Shape(1, 4, 4, 2048, 64).inputs(), None)}
    for path in sorted(REAL_DATA.glob("*.npz")):
        with np.load(path) as file:
            cases[path.stem] = [file[name] for name in "qkv"], float(file["scale"])
    rows = []
    for name, (inputs, scale) in cases.items():

        def result(function: Any, dtype: Any, inputs: Any = inputs, scale: Any = scale) -> Any:
            return as_float64(
                function(*(torch.from_numpy(x).to(dtype) for x in inputs), scale=scale)
            )

        exact = result(pytorch, torch.float64)
        ways = (
            (attention, torch.float32),
            (high, torch.float32),
            (pytorch, torch.float16),
            (high, torch.bfloat16),
            (pytorch, torch.bfloat16),
        )
        found = (np.linalg.norm(result(*way) - exact) / np.linalg.norm(exact) for way in ways)
        rows.append([name, *(f"{error:.2e}" for error in found)])
    header = ["Input", "highest", "high", "PyTorch float16", "high, bfloat16", "PyTorch bfloat16"]
    print_table("Relative RMS error", header, rows)


@torch.no_grad()
def whole_model() -> None:
    register()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()
    ids = prose(8000)
    ways = {"sdpa": "sdpa", "highest": "causal_attention", "high": "causal_attention"}
    best, perplexity = dict.fromkeys(ways, math.inf), {}
    for _ in range(2):
        for name, implementation in ways.items():
            model.set_attn_implementation(implementation)
            set_precision("high" if name == "high" else "highest")
            start = time.perf_counter()
            states = model.model(ids, use_cache=False).last_hidden_state[0]
            best[name] = min(best[name], time.perf_counter() - start)
            if name not in perplexity:
                loss = torch.nn.functional.cross_entropy(model.lm_head(states[:-1]), ids[0, 1:])
                perplexity[name] = math.exp(loss)
    set_precision("highest")
    rows = [
        [x, milliseconds(best[x]), f"{best['sdpa'] / best[x]:.2f}x", f"{perplexity[x]:.4f}"]
        for x in ways
    ]
    title = "A prompt of 8,000 tokens (targets: 1.5x sdpa, 1.1x highest, perplexity within 0.1%)"
    print_table(title, ["Attention", "ms", "Speed-up", "Perplexity"], rows)


def main() -> None:
    speed()
    errors()
    whole_model()
