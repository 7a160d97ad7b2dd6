"""`generate` on a real model: the time for a token."""

import copy
import math
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from harness import SETTLE, milliseconds, print_table
from models import MODEL

from causal_attention.transformers import Cache, register

NEW_TOKENS = 12
ROUNDS = 5
OURS = {"ours, float32": None, "ours, int8": "int8", "ours, int4": "int4"}


def prose(tokens: int, model: str = MODEL) -> torch.Tensor:
    """From Python's own language reference, which every installation has."""
    names = ("objects", "execmodel", "types", "specialnames")
    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in names))
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    return torch.tensor([ids[:tokens]])


def contestants(model: Any, batch: int, tokens: int) -> dict[str, Callable[[], Any]]:
    """Each generates from a cache that holds the prompt, and returns the tokens and the seconds."""
    prompt, filled = prose(tokens), transformers.DynamicCache(config=model.config)
    model.set_attn_implementation("causal_attention")
    model(prompt[:, :-1], past_key_values=filled, logits_to_keep=1)
    filled.batch_repeat_interleave(batch)

    def contestant(implementation: str, empty: Any) -> Callable[[], Any]:
        def run() -> tuple[torch.Tensor, float]:
            model.set_attn_implementation(implementation)
            cache = copy.deepcopy(empty)
            for index, layer in enumerate(filled.layers):
                cache.update(layer.keys, layer.values, index)
            options = {
                "max_new_tokens": NEW_TOKENS,
                "min_new_tokens": NEW_TOKENS,
                "do_sample": False,
            }
            time.sleep(SETTLE)
            start = time.perf_counter()
            found = model.generate(prompt.expand(batch, -1), past_key_values=cache, **options)
            return found, (time.perf_counter() - start) / NEW_TOKENS

        return run

    static = transformers.StaticCache(config=model.config, max_cache_len=tokens + NEW_TOKENS)
    return {
        "sdpa": contestant("sdpa", transformers.DynamicCache(config=model.config)),
        "sdpa, static cache": contestant("sdpa", static),
        **{
            name: contestant("causal_attention", Cache(model.config, dtype=x))
            for name, x in OURS.items()
        },
    }


def speed(model: Any) -> None:
    cases = {(1, 16): ROUNDS, (1, 8000): ROUNDS, (8, 4000): 2}
    runs = {case: contestants(model, *case) for case in cases}
    best = {case: dict.fromkeys(runs[case], math.inf) for case in cases}
    for turn in range(ROUNDS):
        for case in (case for case, rounds in cases.items() if turn < rounds):
            found = {}
            for name, run in runs[case].items():
                found[name], seconds = run()
                best[case][name] = min(best[case][name], seconds)
            assert torch.equal(found["ours, float32"], found["sdpa"]), "the tokens differ"
    rows = [
        [
            f"{batch} x {tokens:,}",
            *(f"{milliseconds(x)} ({times['sdpa'] / x:.2f}x)" for x in times.values()),
        ]
        for (batch, tokens), times in best.items()
    ]
    title = (
        "A step of generate, ms (targets: 1.5x and with int8 1.8x at 8,000; 2.5x with int8 for 8)"
    )
    print_table(title, ["Batch x context", *best[1, 16]], rows)
    growth = best[1, 8000]["ours, int8"] / best[1, 16]["ours, int8"]
    print(f"\nWith int8, a token at 8,000 costs {growth:.2f}x one at 16 (target: 1.15x)")


def main() -> None:
    register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()
    with torch.no_grad():
        speed(model)
