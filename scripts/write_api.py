"""Writes docs/api.md from the docstrings, so that it can be read with no site built.

With --check, it only fails if the page is out of date.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
OPENING = """# API reference

Every public name, with its corner cases. `help(name)` gives the same text: `make format` writes
this page from the docstrings. An array is one of NumPy, PyTorch or JAX."""
# For each module: where to start, and its names in reading order.
MODULES = {
    "": (
        "The guides are [masks](masks.md), [caches](generation.md) and [numerics](numerics.md).",
        "attention weights merge causal bidirectional Mask KVCache PagedKVCache usage "
        "set_precision get_precision set_num_threads get_num_threads get_include get_library",
    ),
    ".transformers": (
        "The guide is [Hugging Face models](transformers.md).",
        "enable register Cache",
    ),
    ".llama_cpp": ("The guide is [llama.cpp](llama-cpp.md).", "Llama"),
    ".compat": (
        "The guides are [existing code](migrating.md) and [score functions](flex.md). "
        "`dot_product_attention` and `flax_attention` need JAX, and the others PyTorch.",
        "activate _activation.Activation deactivate scaled_dot_product_attention flex_attention "
        "flash_attn_func flash_attn_qkvpacked_func flash_attn_kvpacked_func flash_attn_varlen_func "
        "flash_attn_varlen_qkvpacked_func flash_attn_varlen_kvpacked_func flash_attn_with_kvcache "
        "dot_product_attention flax_attention",
    ),
    ".distributed": (
        "The guide is [ring attention](distributed.md). It needs PyTorch.",
        "ring_attention shard unshard",
    ),
    ".learn": (
        "The guide is [learning and teaching](learning.md).",
        "check Report explain Explanation",
    ),
}
MADE_BY_FUNCTIONS = ("Activation", "Mask", "Report", "Explanation")
INTERNAL = ("of", "update", "max_cache_len")  # methods for our own code, or for transformers'
STARS = {"variadic positional": "*", "variadic keyword": "**"}


def signature(item: Any) -> str:
    words: list[str] = []
    for x in item.parameters:
        stars = STARS.get(x.kind.value, "")
        if x.kind.value == "keyword-only" and not any(word[0] == "*" for word in words):
            words.append("*")
        if x.name not in ("self", "cls"):
            words.append(stars + x.name + ("" if stars or x.default is None else f"={x.default}"))
    return f"({', '.join(words)})"


def paragraphs(item: Any) -> Iterator[str]:
    for section in item.docstring.parse("google", warnings=False, returns_named_value=False):
        if section.kind.value == "text":
            yield section.value
        elif section.kind.value in ("parameters", "attributes"):
            yield "\n".join(entry(x.name, x.description) for x in section.value)
        else:
            for x in section.value:
                kind = f" `{x.annotation}`" if section.kind.value == "raises" else ""
                yield f"{section.kind.value.title()}{kind}: {x.description}"


def entry(names: str, description: str) -> str:
    names = ", ".join(f"`{x.strip()}`" for x in names.split(","))
    return f"- {names}: {description}".replace("\n", "\n  ")


def describe(item: Any) -> Iterator[str]:
    yield f"### `{item.name}`"
    if item.name not in MADE_BY_FUNCTIONS:
        yield f"`{item.name}{signature(item)}`"
    yield from paragraphs(item)
    for name, member in item.members.items() if item.is_class else ():
        if not name.startswith("_") and member.docstring and name not in INTERNAL:
            yield f"**`{item.name}.{name}{signature(member) if member.is_function else ''}`**"
            yield from paragraphs(member)


def main() -> None:
    package = griffe.load("causal_attention", search_paths=[ROOT / "src"], allow_inspection=False)
    parts = [OPENING]
    for name, (guide, names) in MODULES.items():
        module = package[name[1:]] if name else package
        parts += [f"## `causal_attention{name}`", guide]
        parts += (part for public in names.split() for part in describe(module[public]))
    text = "\n\n".join(parts) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(text, "utf-8")
    elif PAGE.read_text("utf-8") != text:
        sys.exit("docs/api.md differs from the docstrings. Run `make format`.")


if __name__ == "__main__":
    main()
