"""What a smaller cache costs in quality, on three real models."""

import math
from typing import Any

import torch
import transformers
from generation import prose
from harness import print_table
from models import MODEL

from causal_attention.transformers import Cache, register

TOKENS = 1024
MODELS = {
    "Pythia-160M": "EleutherAI/pythia-160m",
    "SmolLM2-135M": MODEL,
    "GPT-2": "openai-community/gpt2",
}
TARGETS = (
    "int8 0.02, 0.0001 and 0.0001, with Pythia's perplexity within 2%; int4 any, 0.027 and 0.02"
)


class AsLlamaCpp(transformers.DynamicCache):
    """Rounds as llama.cpp's q8_0 (127 levels) and q4_0 (-8) do, for heads of dim 64.

    It applies a Hadamard transform, and then each 32 elements share a half-precision scale.
    """

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels, self.rotation = levels, torch.ones(1, 1) / 8
        while len(self.rotation) < 64:
            self.rotation = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), self.rotation)

    def update(self, k: torch.Tensor, v: torch.Tensor, *rest: Any, **more: Any) -> Any:
        def rounded(x: torch.Tensor) -> torch.Tensor:
            groups = (x @ self.rotation).unflatten(-1, (-1, 32))
            scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / self.levels
            integers = (groups / scale).round().clamp(max=7 if self.levels == -8 else 127)
            return (integers * scale.half().float()).flatten(-2) @ self.rotation

        return super().update(rounded(k), rounded(v), *rest, **more)


def costs(name: str) -> dict[str, str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", attn_implementation="causal_attention"
    ).eval()
    ids = prose(TOKENS, name)

    def predictions(cache: Any) -> tuple[torch.Tensor, float]:
        found = model(ids, cache=cache).logits[0].log_softmax(-1)
        return found, math.exp(-found[:-1].gather(1, ids[0, 1:, None]).mean())

    types = {x: x for x in ("float16", "bfloat16", "int8", "int4")}
    caches = {
        label: Cache(model.config, dtype=dtype)
        for label, dtype in (types | {"int8 K, int4 V": ("int8", "int4")}).items()
    } | {"llama.cpp's q8_0": AsLlamaCpp(127), "llama.cpp's q4_0": AsLlamaCpp(-8)}
    exact, exact_perplexity = predictions(Cache(model.config))
    cells = {"float32: perplexity": f"{exact_perplexity:.2f}"}
    for label, cache in caches.items():
        found, perplexity = predictions(cache)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        cells[label] = f"{divergence:.2g} ({perplexity / exact_perplexity - 1:+.1%})"
    return cells


def main() -> None:
    register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        columns = [costs(name) for name in MODELS.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    title = (
        f"KL divergence, and the change in perplexity, on {TOKENS:,} tokens (targets: {TARGETS})"
    )
    print_table(title, ["Cache", *MODELS], rows)
