"""The C library's host in llama.cpp, csrc/hosts/llama_cpp, as `Llama` and `--run` both use it."""

from ._library import shared_library
from ._precision import check_precision, get_precision, in_force

HOST = shared_library("causal_attention_llama_cpp")


def precision_number(name: str | None) -> int:
    """The C library's number. llama.cpp's cache is never float32, so "auto" is "high"."""
    name = get_precision() if name is None else name
    return in_force(check_precision("high" if name == "auto" else name))
