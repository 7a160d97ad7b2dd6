"""llama.cpp with its own attention and with ours: python benchmarks/whole_llama.py MODEL.gguf

docs/llama-cpp.md says how to build llama.cpp and make the file.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from harness import OURS, THREADS, cpu_name, print_table

import causal_attention
from causal_attention._library import INSTRUCTION_SET, kernel
from causal_attention.llama_cpp import Llama

ON, OFF, HIGHEST = (
    "llama.cpp, flash attention on",
    "llama.cpp, flash attention off",
    "ours, highest",
)
MEDIUM = "ours, medium"
FLOOR = "ours, less the time in attention"
TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}
BATCH, STEPS, REQUESTS = 512, 32, 4


class Setting(NamedTuple):
    who: str
    cache: str = "f16"

    def load(self, path: str, context: int, **options: object) -> llama_cpp.Llama:
        # Without flash attention, llama.cpp cannot read a quantised V.
        v = "f16" if self.who == OFF and self.cache.startswith("q") else self.cache
        options |= {"type_k": TYPES[self.cache], "type_v": TYPES[v], "verbose": False}
        options |= {"n_ctx": context, "n_threads": THREADS, "n_threads_batch": THREADS}
        if self.who in (ON, OFF):
            return llama_cpp.Llama(path, flash_attn=self.who == ON, **options)
        return Llama(
            path, precision={HIGHEST: "highest", MEDIUM: "medium"}.get(self.who), **options
        )


def tokens_of(path: str, count: int) -> list[int]:
    """Of this project's manual."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = b"".join(page.read_bytes() for page in pages)[: 8 * count]
    return llama_cpp.Llama(path, vocab_only=True, verbose=False).tokenize(text)[:count]


def timed(model: llama_cpp.Llama, tokens: list[int]) -> np.ndarray:
    """The seconds in all, and those outside our kernel."""
    with causal_attention.usage() as seen:
        start = time.perf_counter()
        model.eval(tokens)
        seconds = time.perf_counter() - start
    assert not seen.passed_on and bool(seen.served) == isinstance(model, Llama), seen
    return np.array([seconds, seconds - seen.kernel_seconds])


def timed_token(model: llama_cpp.Llama, tokens: list[int]) -> np.ndarray:
    return np.median([timed(model, [token]) for token in tokens], axis=0)


def print_times(title: str, times: dict[Setting, list[np.ndarray]]) -> None:
    """Each run has the prompt's seconds and a token's. The peer is llama.cpp's best in a column."""
    best = {setting: np.min(runs, axis=0) for setting, runs in times.items()}
    rows = {setting: time[:, 0] for setting, time in best.items()}
    rows[Setting(FLOOR)] = best[Setting(OURS)][:, 1]
    theirs = {setting: time for setting, time in rows.items() if setting.who in (ON, OFF)}
    f16 = np.min([time for setting, time in theirs.items() if setting.cache == "f16"], axis=0)
    of_any = np.nanmin(list(theirs.values()), axis=0)
    cells = []
    for setting, time_ in rows.items():
        gain = (f16 if setting.cache == "f16" else of_any) / time_
        row = [f"{time_[0]:.3g}", f"{gain[0]:.2f}x", f"{time_[1] * 1e3:.3g}", f"{gain[1]:.2f}x"]
        cells.append([*setting, *("" if "nan" in cell else cell for cell in row)])
    print_table(title, ["Attention", "Cache", "Prompt, s", "Gain", "A token, ms", "Gain"], cells)


def long(options: argparse.Namespace) -> None:
    """The models take turns at each batch and few tokens, as a shared host's speed drifts."""
    tokens = tokens_of(options.model, options.tokens + STEPS)
    prompt, rest = tokens[:-STEPS], tokens[-STEPS:]
    settings = [Setting(who, cache) for cache in options.caches for who in (OURS, ON, OFF)]
    settings += [Setting(MEDIUM)] * options.medium
    models = {setting: setting.load(options.model, len(tokens)) for setting in settings}
    # On a quantised cache, its flash attention would take minutes. It is given our cache.
    spared = [Setting(ON, cache) for cache in options.caches if cache != "f16"]
    reading = {setting: np.zeros(2) for setting in settings if setting not in spared}
    for first in range(0, len(prompt), BATCH):
        for setting in reading:
            reading[setting] += timed(models[setting], prompt[first : first + BATCH])
    for setting in spared:
        models[setting].load_state(models[setting._replace(who=OURS)].save_state())
        reading[setting] = np.full(2, np.nan)
    steps = defaultdict(list)
    for first in range(0, STEPS, 4):
        for setting, model in models.items():
            steps[setting].append(timed_token(model, rest[first : first + 4]))
    times = {x: [np.array([reading[x], np.median(steps[x], axis=0)])] for x in settings}
    print_times(f"{options.tokens:,} tokens", times)


def short(options: argparse.Namespace) -> None:
    tokens = tokens_of(options.model, 16 + 4)
    models = {Setting(who): Setting(who).load(options.model, 512) for who in (OURS, ON, OFF)}
    times = defaultdict(list)
    for _ in range(20 * options.rounds):
        for setting, model in models.items():
            model.reset()
            prompt = timed(model, tokens[:16])
            times[setting].append(np.array([prompt, timed_token(model, tokens[16:])]))
    print_times("16 tokens", times)


def log_probabilities(setting: Setting, path: str, tokens: list[int]) -> np.ndarray:
    """Of the last tokens of a prompt, and as many single ones."""
    model = setting.load(path, len(tokens), logits_all=True)
    model.eval(tokens[: -4 * STEPS])
    for token in tokens[-4 * STEPS :]:
        model.eval([token])
    logits = model.scores[len(tokens) - 8 * STEPS : len(tokens)].astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def accuracy(options: argparse.Namespace) -> None:
    """Quantised weights round the activations, which drowns a 16-bit cache's error: use float32."""
    tokens, rows = tokens_of(options.model, min(options.tokens, 1024)), []
    kernel.narrow_anyway(True)  # so that "high" rounds, also where it would gain nothing
    exact = log_probabilities(Setting(OFF, "f32"), options.model, tokens)
    for cache in options.caches:
        found = (
            log_probabilities(Setting(who, cache), options.model, tokens)
            for who in (ON, OURS, HIGHEST)
        )
        divergences = [(np.exp(exact) * (exact - each)).sum(axis=1).mean() for each in found]
        rows.append([cache, *(f"{divergence:.2e}" for divergence in divergences)])
    kernel.narrow_anyway(False)
    print_table("KL divergence from a float32 cache", ["Cache", ON, OURS, HIGHEST], rows)


def serve(command: list[str], prompts: list[list[int]]) -> list[float]:
    """Seconds to read all the prompts, and then to generate after all of them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, **body: object) -> None:
        data = json.dumps(body).encode() if body else None
        opener.open(f"http://127.0.0.1:{port}/{path}", data).close()

    def all_at_once(count: int) -> float:
        def complete(slot: int) -> None:
            options = {"temperature": 0, "ignore_eos": True, "id_slot": slot}
            ask("completion", prompt=prompts[slot], n_predict=count, **options)

        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(complete, range(len(prompts))))
        return time.perf_counter() - start

    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            return [all_at_once(1), all_at_once(2 * STEPS)]
        finally:
            process.send_signal(signal.SIGTERM)


def server(options: argparse.Namespace) -> None:
    """The requests share the tokens equally. A slot keeps its prompt for the second request."""
    each = options.tokens // REQUESTS
    prompts = np.reshape(tokens_of(options.model, each * REQUESTS), (REQUESTS, each)).tolist()
    context = options.tokens + 4 * STEPS * REQUESTS
    plain = [options.server, "-m", options.model, "-t", str(THREADS), "-c", str(context)]
    plain += ["--cache-ram", "0"]  # or idle slots are moved out of the cache
    commands = {
        OURS: [sys.executable, "-m", "causal_attention", "--run", *plain],
        ON: plain,
        OFF: [*plain, "-fa", "off"],
    }
    runs = [[serve(each, prompts) for each in commands.values()] for _ in range(options.rounds)]
    best = np.min(runs, axis=0)
    rows = [
        [who, f"{a:.3g}", f"{x:.2f}x", f"{REQUESTS * 2 * STEPS / b:.0f}", f"{y:.2f}x"]
        for who, (a, b), (x, y) in zip(commands, best, best[1:].min(axis=0) / best, strict=True)
    ]
    title = f"llama-server, {REQUESTS} requests of {each:,} tokens at once"
    print_table(title, ["Attention", "Prompts, s", "Gain", "Tokens a second", "Gain"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (long, short, server, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tokens", type=int, default=7900)
    parser.add_argument("--rounds", type=int, default=2, help="of short and server")
    parser.add_argument("--caches", nargs="*", choices=TYPES, default=["q8_0"], help="besides f16")
    parser.add_argument("--medium", action="store_true", help="in long (target: 3.2x with VNNI)")
    built = os.path.join(os.environ.get("LLAMA_CPP_LIB_PATH", ""), "llama-server")
    parser.add_argument("--server", default=built)
    options = parser.parse_args()
    options.caches = list(dict.fromkeys(["f16", *options.caches]))
    print(f"## {Path(options.model).name}\n\n{cpu_name()}, {INSTRUCTION_SET}, {THREADS} threads")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
