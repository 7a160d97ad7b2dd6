"""Trains one attention layer on a sequence spread over the ranks.

torchrun --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1 examples/ring_attention.py
"""

import os

import torch
import torch.distributed as dist

from causal_attention import attention, causal
from causal_attention.distributed import ring_attention, shard

TOKENS, VOCABULARY, HEADS, DIM, STEPS = 1001, 32, 4, 16, 5


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, HEADS * DIM)
        self.project = torch.nn.Linear(HEADS * DIM, 3 * HEADS * DIM)
        self.sinks = torch.nn.Parameter(torch.zeros(HEADS))
        self.predict = torch.nn.Linear(HEADS * DIM, VOCABULARY)

    def forward(self, ids, targets, mask, attend):
        """These tokens' share of the mean loss over the whole sequence."""
        x = self.embed(ids)
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, DIM)).permute(1, 2, 0, 3)
        x = x + attend(q, k, v, mask=mask, sinks=self.sinks).transpose(0, 1).flatten(1)
        return torch.nn.functional.cross_entropy(self.predict(x), targets, reduction="sum") / TOKENS


def main():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    torch.manual_seed(0)  # every rank starts from the same weights
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    text = torch.arange(TOKENS + 1, device=device) % VOCABULARY
    mask = causal(documents=torch.arange(TOKENS) // 400)  # in whole-sequence positions
    # Shift before sharding: a shard's next token may be on another rank.
    ids, targets = shard(text[:-1], axis=0), shard(text[1:], axis=0)

    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(ids, targets, mask, ring_attention)
        loss.backward()
        for share in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(share)
        if dist.get_rank() == 0:
            with torch.no_grad():  # only to compare; a real sequence would not fit
                alone = model(text[:-1], text[1:], mask, attention)
            print(f"step {step}: loss {loss.item():.6f}, in one process {alone.item():.6f}")
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
