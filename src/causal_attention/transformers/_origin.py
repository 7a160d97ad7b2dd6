"""Which model made a cache. docs/generation.md describes this part of a file."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Origin = dict[str, Any]  # as in JSON. What is not known is left out

_SIZES = {
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "hidden_size": "hidden_size",
}
_BASES = ("rope_theta", "rotary_emb_base", "rope_local_base_freq")
_TYPES = ("float32", "bfloat16", "float16")
_SAMPLES = 64  # from each parameter
_STEP = 2_654_435_761  # a prime, so that the samples fall in all rows and columns


def describe_config(config: Any) -> Origin:
    """In terms that stay the same from one release of transformers to the next."""
    sizes = {name: x for key, name in _SIZES.items() if type(x := vars(config).get(key)) is int}
    found: Origin = {"family": config.model_type, **sizes}
    if "heads" not in found and type(heads := getattr(config, "num_attention_heads", None)) is int:
        found["heads"] = heads  # the config has a name of its own for it
    rotary = [x for x in vars(config).items() if x[0].startswith(("rope_", "rotary_"))]
    if bases := sorted({float(x) for name, x in _leaves(rotary) if name in _BASES and x}):
        factors = {float(x) for name, x in _leaves(rotary) if name == "factor" and x}
        found |= {"rotary_bases": bases, "rotary_factors": sorted(factors - {1.0})}
    return found


def describe_model(model: Any) -> Origin:
    found = describe_config(model.config.get_text_config(decoder=True))
    # Releases of transformers differ in how they hold experts, and adapters rename parameters.
    named = model.base_model.named_parameters()
    weights = [x.detach() for name, x in named if "experts" not in name and x.numel()]
    plain = [x for x in weights if type(x) is Tensor and x.dtype.itemsize > 1]
    if plain and not any(x.is_meta for x in weights):  # offloaded weights cannot be read
        samples = torch.stack([_sample(x) for x in plain])
        digests = {name: _digest(samples, name) for name in _TYPES}
        found["weights"] = {"dtype": str(model.dtype).removeprefix("torch."), **digests}
    return found


def check_same(saved: Origin, found: Origin, subject: str) -> None:
    for name in (x for x in found if x in saved):
        if name == "weights":
            # The same weights in a narrower type are the same model.
            ours, theirs = found[name], saved[name]
            types = {"float32", ours["dtype"], theirs.get("dtype")}.intersection(_TYPES)
            if any(ours[x] == theirs.get(x) for x in types):
                continue
            cause = "other weights"
        elif saved[name] == found[name]:
            continue
        else:
            cause = f"the {name.replace('_', ' ')} {saved[name]!r}, and not {found[name]!r}"
        raise ValueError(
            f"{subject} was made by a model with {cause}. "
            "Use the model that made it, or fill a new Cache with this one"
        )


def _leaves(items: Any) -> Iterator[tuple[str, Any]]:
    for name, value in items:
        if isinstance(value, dict):
            yield from _leaves(value.items())
        elif isinstance(value, (list, tuple)):
            yield from _leaves((name, x) for x in value)
        else:
            yield name, value


def _sample(weight: Tensor) -> Tensor:
    places = torch.arange(_SAMPLES, device=weight.device) * _STEP % weight.numel()
    return weight.take(places).float().cpu()


def _digest(samples: Tensor, type_name: str) -> str:
    rows = samples.to(getattr(torch, type_name)).float().numpy().astype("<f4")
    return hashlib.sha256(b"".join(sorted(row.tobytes() for row in rows))).hexdigest()[:16]
