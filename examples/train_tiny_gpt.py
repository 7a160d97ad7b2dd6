"""Trains one small GPT twice on packed text: on causal_attention, and on SDPA with a dense mask.

    python examples/train_tiny_gpt.py

The documents are docstrings from Python's standard library, packed end to end. A token attends
only within its own document. The two losses should agree at every step.
"""

import builtins
import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from causal_attention import attention, causal

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

STEPS, BATCH, TOKENS = 50, 4, 256
WIDTH, HEADS, KV_HEADS, DIM = 64, 4, 2, 16


def fused(documents: Tensor) -> Attend:
    return partial(attention, mask=causal(documents=documents))


def dense(documents: Tensor) -> Attend:
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return partial(nn.functional.scaled_dot_product_attention, attn_mask=visible, enable_gqa=True)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        )
        self.project = nn.Linear(HEADS * DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        heads = self.qkv(x).unflatten(2, (-1, DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        x = x + self.project(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TinyGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(TOKENS, WIDTH))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor, attend: Attend) -> Tensor:
        x = self.embed(text) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return self.head(x)


def packed_batches() -> list[tuple[Tensor, Tensor]]:
    """(bytes, document ids) pairs, each (BATCH, TOKENS + 1)."""
    texts = [x.__doc__.encode() for x in vars(builtins).values() if callable(x) and x.__doc__]
    text = torch.tensor(list(b"".join(texts)))
    documents = torch.repeat_interleave(torch.tensor([len(t) for t in texts]))
    places = torch.randint(len(text) - TOKENS, (STEPS, BATCH, 1)) + torch.arange(TOKENS + 1)
    return [(text[place], documents[place]) for place in places]


def train(
    model: TinyGPT, batches: list[tuple[Tensor, Tensor]], method: Callable[[Tensor], Attend]
) -> list[float]:
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for text, documents in batches:
        logits = model(text[:, :-1], method(documents[:, :-1]))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    model, batches = TinyGPT(), packed_batches()
    runs = [train(copy.deepcopy(model), batches, method) for method in (fused, dense)]
    print("step  causal_attention     SDPA")
    for step, (ours, theirs) in enumerate(zip(*runs, strict=True), start=1):
        print(f"{step:4} {ours:17.5f} {theirs:8.5f}")


if __name__ == "__main__":
    main()
