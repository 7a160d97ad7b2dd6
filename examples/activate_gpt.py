"""A GPT written on plain SDPA trains on our kernel after one line.

python examples/activate_gpt.py
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from causal_attention import compat

WIDTH, HEADS, TOKENS = 128, 2, 1024


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(1, TOKENS, 3, HEADS, -1).transpose(1, 3).unbind(2)
        mixed = scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))


activation = compat.activate()

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(256, WIDTH), Block(), Block(), nn.Linear(WIDTH, 256))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
text = torch.tensor(list(nn.Module.__doc__.encode()[: TOKENS + 1]))
for step in range(10):
    loss = cross_entropy(model(text[None, :-1])[0], text[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.2f}")
print(f"served {activation.served} calls")
