"""Masks. Only this folder knows what one holds; the rest of the package uses the names below.

tensors.py      PyTorch's dense masks, as a `Mask`
in_graph.py     a `Mask` as a dense tensor, by operators that a graph can hold
derived.py      masks made from other masks
operands.py     a `Mask` on its way across a tracer
blocks.py       FlexAttention's `BlockMask`, as a `Mask`
mask.py         `Mask` and its makers
rules.py        a function of indices, evaluated piece by piece
pairwise.py     the check that such a function did not mix pairs
bounds.py       the lowering to the one form that kernels know
pytree.py       a mask as JAX takes it apart
tiles.py        what bounds cannot say, as tiles of bits
sequences.py    packed sequences
pattern.py      what a mask was asked for, checked
namespace.py    the arrays that the lowering runs on
drawing.py      its picture in a notebook
"""

from .blocks import BlockTables, from_blocks, is_block_mask, read_block_mask
from .bounds import Bounds, as_arrays, visible_to, visible_within
from .derived import (
    after_hidden_keys,
    fingerprint,
    first_real_keys,
    goes_by_position,
    part_of,
    placed,
    placed_last,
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
    check_is_mask,
    lower,
    lower_traced,
)
from .namespace import Namespace
from .operands import ARRAYS, from_operands, to_operands
from .pattern import SIZES
from .sequences import read_edges
from .tiles import EMPTY, FULL, TILE

__all__ = [
    "ARRAYS",
    "EMPTY",
    "EVERY_KEY",
    "FULL",
    "PLAIN_CAUSAL",
    "SIZES",
    "TILE",
    "TOP_LEFT_CAUSAL",
    "BlockTables",
    "Bounds",
    "Mask",
    "Namespace",
    "after_hidden_keys",
    "as_arrays",
    "bidirectional",
    "causal",
    "check_fit",
    "check_is_mask",
    "dense_in_graph",
    "fingerprint",
    "first_real_keys",
    "from_blocks",
    "from_operands",
    "goes_by_position",
    "is_block_mask",
    "lower",
    "lower_traced",
    "part_of",
    "placed",
    "placed_last",
    "read_block_mask",
    "read_edges",
    "to_operands",
    "visible_to",
    "visible_within",
    "window_of",
    "with_padding",
    "within_sequences",
    "within_window",
]
