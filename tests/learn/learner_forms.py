"""Right solutions in the forms that learners use. All spell three steps alike, for `FAULTS`."""

from learner_code import edited

HEADER = """\
import math
import numpy as np

def softmax(x, axis):
    if not isinstance(x, np.ndarray):
        return x.softmax(axis)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
"""

FUNCTIONS = {
    "numpy batch": """
def attention(Q, K, V):
    _, n, d = Q.shape
    scores = Q @ K.transpose(0, 2, 1) / math.sqrt(d)
    hidden = np.where(np.tri(n), scores, -1e9)
    return softmax(hidden, -1) @ V
""",
    "mask to add": """
def attention(Q, K, V, mask):
    n, d = Q.shape
    scores = Q @ K.T / math.sqrt(d)
    hidden = scores + mask
    return softmax(hidden, -1) @ V
""",
    "optional mask that keeps": """
def attention(Q, K, V, mask=None):
    n, d = Q.shape
    scores = Q @ K.T / math.sqrt(d)
    hidden = scores if mask is None else np.where(mask == 0, -1e9, scores)
    weights = softmax(hidden, -1)
    return weights @ V, weights
""",
    "mask of ones that hides": """
def attention(keys, values, queries, look_ahead_mask, d_k):
    n, d = len(keys), d_k
    scores = queries @ keys.T / math.sqrt(d)
    hidden = scores + look_ahead_mask * -1e9
    weights = softmax(hidden, -1)
    return scores, weights, weights @ values
""",
    "flag and dropout": """
def attention(q, k, v, attn_mask=None, dropout_p=0.1, *, is_causal=False, scale=None):
    assert not dropout_p
    n, d = q.shape
    scores = q @ k.T * (scale or 1 / math.sqrt(d))
    hidden = np.where(np.tri(n), scores, -1e9) if is_causal else scores
    if attn_mask is not None:
        hidden += attn_mask
    return {"scores": scores, "output": softmax(hidden, -1) @ v}
""",
    "flat lists and a buffer": """
def attention(Q, K, V, output, M, d):
    n = M
    q, k, v = (np.array([x[i * d : i * d + d] for i in range(n)], float) for x in (Q, K, V))
    assert isinstance(Q[0], float)
    scores = q @ k.T / math.sqrt(d)
    hidden = np.where(np.tri(n), scores, -1e9)
    output[:] = (softmax(hidden, -1) @ v).ravel().tolist()
""",
    "x and weights": """
def attention(X, W_q, W_k, W_v):
    n, d = len(X), W_k.shape[1]
    scores = (X @ W_q) @ (X @ W_k).T / math.sqrt(d)
    hidden = np.where(np.tri(n), scores, -1e9)
    return softmax(hidden, -1) @ X @ W_v
""",
    "heads and an output matrix": """
def attention(x, w_q, w_k, w_v, w_o, num_heads, mask=None):
    b, n, width = x.shape
    d = width // num_heads
    q, k, v = ((x @ w.T).reshape(b, n, num_heads, d).swapaxes(1, 2) for w in (w_q, w_k, w_v))
    scores = q @ k.swapaxes(2, 3) / math.sqrt(d)
    hidden = scores if mask is None else np.where(mask[:, None], scores, -1e9)
    return (softmax(hidden, -1) @ v).swapaxes(1, 2).reshape(b, n, width) @ w_o.T
""",
    "weights for each head": """
def attention(x, w_q, w_k, w_v):
    n, outputs = len(x), []
    for a, b, c in zip(w_q, w_k, w_v):
        d = b.shape[-1]
        scores = (x @ a) @ (x @ b).T / math.sqrt(d)
        hidden = np.where(np.tri(n), scores, -1e9)
        outputs.append(softmax(hidden, -1) @ x @ c)
    return np.concatenate(outputs, axis=-1)
""",
    "tokens before heads": """
def attention(q, k, v):
    _, n, _, d = q.shape
    scores = np.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(d)
    hidden = np.where(np.tri(n), scores, -np.inf)
    return np.einsum("bhij,bjhd->bihd", softmax(hidden, -1), v)
""",
    "numpy class": """
class attention:
    def __init__(self, d_model, d_k):
        self.W_q, self.W_k, self.W_v = np.ones((3, d_model, d_k))
        self.b_v = np.ones(d_k)

    def forward(self, x):
        n, d = len(x), self.W_q.shape[1]
        scores = (x @ self.W_q) @ (x @ self.W_k).T / math.sqrt(d)
        hidden = np.where(np.tri(n), scores, -1e9)
        return softmax(hidden, -1) @ (x @ self.W_v + self.b_v)
""",
}

WITH_TORCH = {
    "bmm": """
def attention(Q, K, V):
    _, n, d = Q.shape
    scores = torch.bmm(Q, K.transpose(1, 2)) / math.sqrt(d)
    hidden = scores.masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf)
    return torch.bmm(softmax(hidden, -1), V)
""",
    "four axes and a mask that hides": """
def attention(query, key, value, mask=None, dropout=None):
    _, _, n, d = query.shape
    scores = torch.matmul(query, key.transpose(2, 3)) / math.sqrt(d)
    hidden = scores if mask is None else scores.masked_fill(mask, -1e9)
    weights = softmax(hidden, -1)
    return weights @ value, weights
""",
    "buffer": """
def attention(Q: torch.Tensor, K, V, output, M: int, d: int):
    n = M
    scores = Q @ K.t() / math.sqrt(d)
    hidden = scores + torch.full((n, n), -math.inf).triu(1)
    output.copy_(softmax(hidden, -1) @ V)
""",
    "one head": """
class Head(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(32, head_size) for _ in range(3))
        self.register_buffer("tril", torch.ones(8, 8).tril())
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        B, n, C = x.shape
        k, q = self.key(x), self.query(x)
        d = k.shape[-1]
        scores = q @ k.transpose(-2, -1) / math.sqrt(d)
        hidden = scores.masked_fill(self.tril[:n, :n] == 0, -math.inf)
        return self.dropout(softmax(hidden, -1)) @ self.value(x)

attention = Head(6)
""",
    "fused": """
class attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.n_head = config.n_head

    def forward(self, x):
        B, n, C = x.shape
        d = C // self.n_head
        k, q, v = self.c_attn(x).split(C, dim=2)
        k, q, v = (y.view(B, n, self.n_head, d).transpose(1, 2) for y in (k, q, v))
        scores = q @ k.transpose(-2, -1) / math.sqrt(d)
        hidden = scores.masked_fill(torch.ones(n, n).tril() == 0, -math.inf)
        y = softmax(hidden, -1) @ v
        return self.c_proj(y.transpose(1, 2).reshape(B, n, C))
""",
    "fused head by head": """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x, mask):
        B, n, d = *x.shape[:2], 2
        q, k, v = self.first(x).view(B, n, 3, 3 * d).transpose(1, 2).chunk(3, dim=-1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(d)
        hidden = scores.masked_fill(~mask, -math.inf)
        return self.last((softmax(hidden, -1) @ v).transpose(1, 2).flatten(2))

attention = Attention()
""",
    "grouped heads and three inputs": """
class attention(nn.Module):
    def __init__(self, d_model, num_heads, num_kv_heads):
        super().__init__()
        self.num_heads, self.d_k = num_heads, d_model // num_heads
        self.W_q, self.W_o = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.W_k, self.W_v = (nn.Linear(d_model, num_kv_heads * self.d_k) for _ in range(2))

    def forward(self, query, key, value, mask=None):
        n, d = query.shape[1], self.d_k
        q, k, v = self.W_q(query), self.W_k(key), self.W_v(value)
        q, k, v = (y.unflatten(2, (-1, d)).transpose(1, 2) for y in (q, k, v))
        k, v = (y.repeat_interleave(self.num_heads // y.shape[1], 1) for y in (k, v))
        scores = q @ k.transpose(-2, -1) / math.sqrt(d)
        hidden = scores if mask is None else scores.masked_fill(mask == 0, -1e9)
        return self.W_o((softmax(hidden, -1) @ v).transpose(1, 2).flatten(2))
""",
    "parameters, no batch and a wider V": """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.W_query, self.W_key = (nn.Parameter(torch.ones(7, 2)) for _ in range(2))
        self.W_value = nn.Parameter(torch.ones(7, 3))

    def forward(self, x):
        n, d = len(x), 2
        scores = (x @ self.W_query) @ (x @ self.W_key).T / math.sqrt(d)
        hidden = scores.masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf)
        return softmax(hidden, -1) @ x @ self.W_value

attention = Attention()
""",
}
WITH_TORCH["a list of heads"] = (
    WITH_TORCH["one head"]
    + """
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.proj = nn.ModuleList(Head(3) for _ in range(2)), nn.Linear(6, 32)

    def forward(self, x):
        return self.proj(torch.cat([head(x) for head in self.heads], dim=-1))

attention = Heads()
"""
)

# name: (edit, the faulty step)
FAULTS = {
    "ignores its mask": ({"softmax(hidden, -1)": "softmax(scores, -1)"}, 2),
    "scales by n": ({"math.sqrt(d)": "math.sqrt(n)"}, 1),
    "scales by another size": ({"math.sqrt(d)": "math.sqrt(3 * d)"}, 1),
    "softmax by column": ({"softmax(hidden, -1)": "softmax(hidden, -2)"}, 3),
}


def source(form, *edits):
    imports = "import torch\nfrom torch import nn\n" * (form in WITH_TORCH)
    return imports + HEADER + edited((FUNCTIONS | WITH_TORCH)[form], *edits)
