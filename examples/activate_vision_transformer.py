"""A vision transformer from PyTorch's own layers gives the same scores on our kernel.

python examples/activate_vision_transformer.py
"""

import torch
from torch import nn

from causal_attention import compat

torch.manual_seed(0)
patches = nn.Conv2d(3, 192, kernel_size=16, stride=16)
places = torch.randn(24 * 24, 192)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 3, 768, batch_first=True), 4).eval()
head = nn.Linear(192, 10)


@torch.inference_mode()
def classify(images: torch.Tensor) -> torch.Tensor:
    return head(encoder(patches(images).flatten(2).mT + places).mean(1))


images = torch.rand(2, 3, 384, 384)
with compat.activate() as activation:
    scores = classify(images)
torch.testing.assert_close(scores, classify(images))
print(f"classes {scores.argmax(1).tolist()}; served {activation.served} calls")
