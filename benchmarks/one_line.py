"""What `enable` and `activate()` give whole models, loaded the usual way.

The last two need `sentence-transformers` and `diffusers`, and are left out without them.
"""

import contextlib
import copy
import importlib.util
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from generation import prose
from harness import OURS, check_agreement, milliseconds, print_table, race
from models import MODEL

from causal_attention import compat
from causal_attention.transformers import enable

TOKENS, NEW_TOKENS, ROUNDS = 4000, 24, 2
ACTIVATED = "activate(), as under --run"


class Clock(transformers.StoppingCriteria):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)


def generation(rounds: int = ROUNDS) -> None:
    plain, prompt = transformers.AutoModelForCausalLM.from_pretrained(MODEL), prose(TOKENS)
    models = {"sdpa": plain, "enable": enable(copy.deepcopy(plain)), ACTIVATED: plain}
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, model in models.items():
            with compat.activate() if name == ACTIVATED else contextlib.nullcontext():
                count, clock = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}, Clock()
                model.generate(prompt, stopping_criteria=[clock], do_sample=False, **count)
            first, *later = np.diff(clock.times)
            runs[name].append([first, np.median(later)])
    best = {name: np.min(times, 0) for name, times in runs.items()}
    rows = [
        [
            name,
            *(
                f"{milliseconds(x)} ({y / x:.2f}x)"
                for x, y in zip(times, best["sdpa"], strict=True)
            ),
        ]
        for name, times in best.items()
    ]
    print_table(
        f"generate in {plain.dtype} at {TOKENS:,} tokens, ms (targets for enable: 1.8x and 2.5x "
        "with AVX-512, 1.3x and 1.5x with AVX2)",
        ["Attention", "The first token", "A later one"],
        rows,
    )


def others() -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """(name, model, a use of it)."""
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound, count = torch.randn(1, 80, 3000), {"max_new_tokens": 32, "min_new_tokens": 32}
    yield "Whisper tiny: 30 s of sound, 32 tokens", whisper, lambda x: x.generate(sound, **count)
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        texts = [text[: 40 * (index + 1)] for index, text in enumerate(list(topics.values())[:32])]
        yield "all-MiniLM-L6-v2: 32 texts of up to 256 tokens", embedder, lambda x: x.encode(texts)
    if importlib.util.find_spec("diffusers"):
        from diffusers import DiTTransformer2DModel

        dit = DiTTransformer2DModel(6, 64, num_layers=4, sample_size=64).eval()
        image, step = torch.randn(1, 4, 64, 64), torch.tensor([1])
        yield "A random DiT: 4 layers, 1,024 patches", dit, lambda x: x(image, step, step).sample


@torch.no_grad()
def other_models() -> None:
    rows = []
    for name, model, use in others():

        def activated(use: Any = use, model: Any = model) -> Any:
            with compat.activate():
                return use(model)

        calls = {"plain": lambda use=use, model=model: use(model), OURS: activated}
        with contextlib.suppress(TypeError):  # it holds no transformers model
            enabled = enable(copy.deepcopy(model))
            calls["enable"] = lambda use=use, model=enabled: use(model)
        check_agreement({who: call() for who, call in calls.items()}, 1e-3)
        times = race(calls, rounds=5)
        gains = [
            f"{times['plain'] / times[x]:.2f}x" if x in times else "" for x in ("enable", OURS)
        ]
        rows.append([name, milliseconds(times["plain"]), *gains])
    print_table("Other models, in float32", ["Model", "ms", "enable", "activate()"], rows)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    generation()
    other_models()
