"""A Flax model trains on our kernel, with the losses that Flax's own attention gives.

python examples/flax_model.py
"""

from collections.abc import Callable

import jax
import optax
from flax import nnx

from causal_attention.compat import flax_attention


class Model(nnx.Module):
    def __init__(self, attention_fn: Callable, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, 64, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, 64, attention_fn=attention_fn, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.embed(text)
        return self.embed.attend(x + self.attend(x, is_causal=True, decode=False))


@nnx.jit
def train(model: Model, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
    def loss(model: Model) -> jax.Array:
        logits = model(text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


text = jax.numpy.array([list(__doc__.encode())])
for function in (flax_attention, nnx.dot_product_attention):
    model = Model(function, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    print(*(f"{train(model, optimizer, text):.3f}" for _ in range(5)))
