"""A whole language model, with our attention and with transformers' `sdpa`: time and memory.

python benchmarks/models.py [--tokens 4096] [--types float32 bfloat16]
"""

import argparse
import ctypes
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from harness import (
    OURS,
    SETTLE,
    THREADS,
    check_agreement,
    cpu_name,
    milliseconds,
    print_table,
    race,
)

from causal_attention.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPLEMENTATIONS = {OURS: "causal_attention", "sdpa": "sdpa"}
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.15}  # of the logits, after 30 layers of rounding
# Without bfloat16 instructions, one long prompt in that type can take a minute.
LONG_ROUNDS = {"float32": 3, "bfloat16": 1}


class Case(NamedTuple):
    name: str
    run: Callable[[], Any]
    is_long: bool = False


def cases(model: Any, tokens: int) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator)
    rows = ids.view(2, -1)
    padding = torch.ones_like(rows)
    padding[1, : tokens // 4] = 0

    def logits(ids: torch.Tensor, **options: Any) -> Any:
        return model(ids, logits_to_keep=1, **options).logits

    def decode_step(length: int) -> Case:
        cache = transformers.DynamicCache(config=model.config)
        model.set_attn_implementation(IMPLEMENTATIONS[OURS])
        logits(ids[:, :length], cache=cache)

        def step() -> Any:
            result = logits(ids[:, :1], cache=cache)
            cache.crop(-1)
            return result

        return Case(f"decode step at {length:,}", step)

    yield Case("prompt of 16", lambda: logits(ids[:, :16]))
    yield Case(f"prompt of {tokens:,}", lambda: logits(ids), is_long=True)
    name = f"2 x {tokens // 2:,}, one row half padding"
    yield Case(name, lambda: logits(rows, attention_mask=padding), is_long=True)
    yield decode_step(16)


def resident_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def first_run(run: Callable[[], Any]) -> tuple[Any, float, str]:
    """The result, the seconds, and the most resident memory that the call adds (Linux, glibc)."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
        before = resident_megabytes("VmRSS")
    except (OSError, AttributeError):
        before = None
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    return (
        result,
        seconds,
        "?" if before is None else f"{resident_megabytes('VmHWM') - before:,.0f}",
    )


def measure(model: Any, case: Case, type_name: str) -> list[str]:
    def using(implementation: str) -> Callable[[], Any]:
        def run() -> Any:
            # `set_attn_implementation` walks every module, which would show in a decode step.
            model.config._attn_implementation = implementation
            return case.run()

        return run

    contestants = {name: using(value) for name, value in IMPLEMENTATIONS.items()}
    results, best, memory = {}, {}, {}
    for name, run in contestants.items():
        time.sleep(SETTLE)
        results[name], best[name], memory[name] = first_run(run)
    check_agreement(results, TOLERANCE[type_name])
    if case.is_long:  # these need no warming up, so the first run counts as a round
        for _ in range(LONG_ROUNDS[type_name] - 1):
            for name, run in contestants.items():
                best[name] = min(best[name], first_run(run)[1])
    else:
        best = race(contestants, rounds=7, turn=0.3)
    speedup = f"{best['sdpa'] / best[OURS]:.2f}x"
    return [case.name, *map(milliseconds, best.values()), speedup, *memory.values()]


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="a multiple of 4, at least 16")
    parser.add_argument("--types", nargs="+", choices=list(TOLERANCE), default=["float32"])
    parser.add_argument("--threads", type=int, default=THREADS)
    options = parser.parse_args(arguments)
    if options.tokens < 16 or options.tokens % 4:
        parser.error(f"--tokens is {options.tokens}; expected a multiple of 4, at least 16")

    register()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    header = ["Case", "ours (ms)", "sdpa (ms)", "Speed-up", "ours (peak MB)", "sdpa (peak MB)"]
    for type_name in options.types:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=type_name).eval()
        with torch.inference_mode():
            model(torch.zeros(1, 16, dtype=torch.long))  # maps the weights in, for both alike
            rows = [measure(model, case, type_name) for case in cases(model, options.tokens)]
        title = f"{MODEL}, {type_name}, {options.threads} threads of {cpu_name()}"
        print_table(title, header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
