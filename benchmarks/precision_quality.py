"""What the narrow products cost in quality, on real models.

They run on any CPU here: one that lacks their instruction computes the same integers more slowly.
"""

import math
from typing import Any

import torch
import transformers
from cache_quality import MODELS
from generation import prose
from harness import print_table
from models import MODEL

from causal_attention import set_precision
from causal_attention._library import kernel
from causal_attention.transformers import enable

NAMES = ("highest", "high", "medium")
SCORED = 1024  # the last tokens of a text
FACT, QUESTION = " The code of the blue door is 48213. ", " The code of the blue door is 48213"


def predictions(model: Any, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    found = {}
    for name in NAMES:
        set_precision(name)
        logits = model(ids, logits_to_keep=SCORED, use_cache=False).logits[0]
        found[name] = logits.double().log_softmax(-1)
    return found


def divergences(found: dict[str, torch.Tensor]) -> list[str]:
    exact = found["highest"]
    return [f"{(exact.exp() * (exact - found[x])).sum(-1).mean():.1e}" for x in NAMES[1:]]


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kernel.narrow_anyway(True)

    def load(name: str) -> Any:
        return enable(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"))

    rows = [
        [label, SCORED, *divergences(predictions(load(name), prose(SCORED, name)))]
        for label, name in MODELS.items()
    ]
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(MODEL), prose(7970)
    fact, question = (tokenizer(x, return_tensors="pt").input_ids for x in (FACT, QUESTION))
    ids = torch.cat([text[:, :3000], fact, text[:, 3000:], question], 1)
    found = predictions(load(MODEL), ids)
    rows.append(["SmolLM2-135M", ids.shape[1], *divergences(found)])
    title = 'KL divergence from "highest" (targets for "medium": Pythia 0.03, the others 0.0004)'
    print_table(title, ["Model", "Tokens", *NAMES[1:]], rows)

    digits = ids[0, -5:]
    rows = [
        [
            name,
            tokenizer.decode(x[-6:-1].argmax(1)),
            f"{math.exp(x[range(-6, -1), digits].sum()):.3f}",
        ]
        for name, x in found.items()
    ]
    print_table("A code from 5,000 tokens earlier", ["Precision", "Answer", "Probability"], rows)
