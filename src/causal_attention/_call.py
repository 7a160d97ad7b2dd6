"""The values that make up a call, from the door (`_plan/`) down to the back ends."""

from typing import Any, NamedTuple

from ._arrays import Array, traceable
from ._masks import Bounds, lower

BLOCK_KEYS = 32


@traceable
class Options(NamedTuple):
    """Every option of `attention`, as given. The comments say what `make_plan` turns it into."""

    mask: Any = None  # a Mask
    scale: Any = None  # a float; under a tracer it may be an array, or stay None
    softcap: Any = None  # a float; 0 is off
    alibi: Any = None  # (batch or 1, heads), of q's framework as the next two are
    sinks: Any = None  # (heads,)
    bias: Any = None  # 4-D; axes of length 1 broadcast
    dropout: Any = 0.0  # a float
    seed: Any = None  # below 2**64, or an array that holds it
    precision: Any = None  # a level, for `_precision.in_force`


# The frameworks carry options across a tracer by kind, so they need not know each one.
NUMBER_OPTIONS = ("scale", "softcap", "dropout", "precision")
ARRAY_OPTIONS = ("sinks", "alibi", "bias")


class ScoreProgram(NamedTuple):
    """A function that the CPU kernel applies to each score, as csrc/score_program.hpp has it."""

    forward: Any  # NumPy int64 (instructions, 6)
    backward: Any  # likewise, or None
    tables: tuple[Any, ...]  # flat, and as wide as the sums
    gradients: tuple[Any, ...]  # for each table, float64 zeros or None


@traceable
class Plan(NamedTuple):
    """A checked call. It serves any q, k and v of the same shapes and types."""

    options: Options
    queries: int
    keys: int
    rank: int = 4  # of the caller's arrays; the back ends always see four axes
    weights_only: bool = False  # V is the identity, and is passed with width 0
    score_program: ScoreProgram | None = None

    def bounds(self) -> Bounds:
        return lower(self.options.mask, self.queries, self.keys)

    def with_options(self, **changes: Any) -> "Plan":
        return self._replace(options=self.options._replace(**changes))


class Placement(NamedTuple):
    """Where keys lie in a cache, when key j is not simply row j of K and V.

    Masks, ALiBi and the order of summation all go by j, so eviction and paging change no bit.
    """

    keys: int  # how many the mask speaks of
    kept: int = 0  # keys below this lie in their own row...
    dropped: int = 0  # ...and later ones this many rows earlier. The mask must hide the dropped.
    # int64: every sequence's pages, end to end. K and V are then (pages, KV heads, page size, dim).
    pages: Any = None
    page_starts: Any = None  # int64 (sequences + 1,), into `pages`
    # int64 (sequences + 1,). q is then (1, heads, all queries, dim), sequence after sequence.
    query_starts: Any = None


class Blocks(NamedTuple):
    """K or V as our caches hold it on the CPU. csrc/sources/key_blocks.hpp has the layout."""

    data: Any  # NumPy uint8 (slabs, KV heads, blocks, bytes)
    element: str
    dim: int

    @property
    def shape(self) -> tuple[int, ...]:
        slabs, heads, blocks, _ = self.data.shape
        return slabs, heads, blocks * BLOCK_KEYS, self.dim


class Source(NamedTuple):
    """K and V, as the back ends read them. Arrays or `Blocks`: each names its element type."""

    k: Array
    v: Array
    placement: Placement | None = None


class Gradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    sinks: Array = None
    bias: Array = None
