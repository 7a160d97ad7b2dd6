"""Which tokens a rank holds: of 2 x ranks pieces, the r-th from each end.

Under a causal mask an early piece sees few keys and a late one many, so each rank has equal work.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    first: int  # in the whole sequence
    first_in_shard: int
    length: int

    @property
    def in_whole(self) -> slice:
        return slice(self.first, self.first + self.length)

    @property
    def in_shard(self) -> slice:
        return slice(self.first_in_shard, self.first_in_shard + self.length)


class Zigzag(NamedTuple):
    tokens: int
    ranks: int

    @classmethod
    def of_shards(cls, lengths: Sequence[int], name: str) -> "Zigzag":
        """The layout depends on the total alone, so the shards' lengths are enough to find it."""
        layout = cls(sum(lengths), len(lengths))
        expected = [layout.length(rank) for rank in range(layout.ranks)]
        if list(lengths) != expected:
            raise ValueError(
                f"{name} has {list(lengths)} tokens, rank by rank; expected {expected}, "
                f"as shard() deals {layout.tokens} tokens"
            )
        return layout

    def pieces(self, rank: int) -> tuple[Piece, Piece]:
        """The early piece and the late one. Either may be empty."""
        early = self._piece(rank, 0)
        return early, self._piece(2 * self.ranks - 1 - rank, early.length)

    def length(self, rank: int) -> int:
        return sum(piece.length for piece in self.pieces(rank))

    def _piece(self, index: int, first_in_shard: int) -> Piece:
        length, longer = divmod(self.tokens, 2 * self.ranks)
        return Piece(index * length + min(index, longer), first_in_shard, length + (index < longer))
