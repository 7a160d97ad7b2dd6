// Reads a mask's table of tiles.
#pragma once

#include "key_set.hpp"

namespace attention::ISA {

// What the table shows to a run of queries in a few heads.
class TileBits {
 public:
  struct Seen {
    KeySet by_any, by_all;
  };

  TileBits() = default;
  TileBits(const Bounds& bounds, Index batch, Index first_head, Index last_head, Index first_query,
           Index last_query)
      : bounds_(&bounds),
        batch_(batch),
        first_head_(first_head),
        last_head_(bounds.differ_by_head() ? last_head : first_head),
        first_query_(first_query),
        last_query_(last_query) {}

  explicit operator bool() const { return bounds_; }

  // The bytes of one query's KeySet.
  const char* row(Index head, Index query, Index tile) const {
    return bounds_->bits.at(kind(head, query, tile), query % kMaskTile);
  }

  // Each step of a pass asks about the same tile in turn.
  const Seen& in(Index tile) const {
    if (tile == known_tile_) return known_;
    Seen seen{{}, ~KeySet{}};
    for (Index head = first_head_; head <= last_head_; ++head) {
      for (Index query = first_query_, end; query <= last_query_; query = end) {
        end = std::min(last_query_ + 1, (query / kMaskTile + 1) * kMaskTile);
        const Index found = kind(head, query, tile), first = query % kMaskTile;
        const Index rows = found == kEmptyTile || found == kFullTile ? 1 : end - query;
        for (Index i = first; i < first + rows; ++i) {
          const KeySet keys = bounds_->bits.get<KeySet>(found, i);
          seen = {seen.by_any | keys, seen.by_all & keys};
        }
      }
    }
    known_tile_ = tile;
    return known_ = seen;
  }

 private:
  Index kind(Index head, Index query, Index tile) const {
    return bounds_->tiles.integer(batch_, head, query / kMaskTile, tile);
  }

  const Bounds* bounds_ = nullptr;
  Index batch_ = 0, first_head_ = 0, last_head_ = 0, first_query_ = 0, last_query_ = 0;
  mutable Index known_tile_ = -1;
  mutable Seen known_;
};

}  // namespace attention::ISA
