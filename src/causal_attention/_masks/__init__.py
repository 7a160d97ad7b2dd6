"""Masks. Only this folder knows what one holds; the rest of the package uses the names below.

tensors.py      PyTorch's dense masks, as a `Mask`
in_graph.py     a `Mask` as a dense tensor, by operators that a graph can hold
derived.py      masks made from other masks
mask.py         `Mask` and its makers
bounds.py       the lowering to the one form that kernels know
sequences.py    packed sequences
pattern.py      what a mask was asked for, checked
drawing.py      its picture in a notebook
"""

from .bounds import Bounds, as_arrays
from .derived import (
    fingerprint,
    goes_by_position,
    part_of,
    placed,
    sees,
    window_of,
    with_padding,
    within_sequences,
    within_window,
)
from .in_graph import dense_in_graph
from .mask import (
    EVERY_KEY,
    PLAIN_CAUSAL,
    TOP_LEFT_CAUSAL,
    Mask,
    bidirectional,
    causal,
    check_fit,
    from_operands,
    lower,
    to_operands,
)
from .pattern import ARRAYS, SIZES
from .sequences import read_edges

__all__ = [
    "ARRAYS",
    "EVERY_KEY",
    "PLAIN_CAUSAL",
    "SIZES",
    "TOP_LEFT_CAUSAL",
    "Bounds",
    "Mask",
    "as_arrays",
    "bidirectional",
    "causal",
    "check_fit",
    "dense_in_graph",
    "fingerprint",
    "from_operands",
    "goes_by_position",
    "lower",
    "part_of",
    "placed",
    "read_edges",
    "sees",
    "to_operands",
    "window_of",
    "with_padding",
    "within_sequences",
    "within_window",
]
