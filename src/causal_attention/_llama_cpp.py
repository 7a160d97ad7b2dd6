"""The C library's host in llama.cpp, csrc/hosts/llama_cpp, as `Llama` and `--run` both use it."""

import ctypes

from ._library import shared_library
from ._precision import check_precision, get_precision, in_force
from ._usage import Totals

HOST = shared_library("causal_attention_llama_cpp")


class _Line(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("hash", "is_served", "calls", "nanoseconds")),
        ("text", ctypes.c_char * 96),
    )


class Tally(ctypes.Structure):
    """The host's counts, laid out as in tally.hpp."""

    _fields_ = (("lines", _Line * 256),)

    def read(self) -> Totals:
        totals = Totals.empty()
        for line in self.lines:
            if line.calls:
                text = line.text.decode(errors="replace")
                (totals.served if line.is_served else totals.passed_on)[text] += line.calls
                totals.nanoseconds[text] += line.nanoseconds
        return totals


def precision_number(name: str | None) -> int:
    """The C library's number. llama.cpp's cache is never float32, so "auto" is "high"."""
    name = get_precision() if name is None else name
    return in_force(check_precision("high" if name == "auto" else name))
