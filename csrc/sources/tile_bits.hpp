// The part of a mask that bounds cannot say: a table of tiles that are empty, full or carry bits.
#pragma once

#include <bit>

#include "call.hpp"

namespace attention {

constexpr int kMaskTile = 128;  // queries and keys; TILE in _masks/tiles.py
constexpr Index kEmptyTile = 0, kFullTile = 1;

// Some of a tile's keys. Key j is bit j % 8 of byte j / 8.
struct KeySet {
  static_assert(std::endian::native == std::endian::little);
  std::uint64_t low = 0, high = 0;

  static KeySet between(int begin, int end) { return below(end) & ~below(begin); }

  KeySet operator&(KeySet other) const { return {low & other.low, high & other.high}; }
  KeySet operator|(KeySet other) const { return {low | other.low, high | other.high}; }
  KeySet operator~() const { return {~low, ~high}; }

  bool empty() const { return !(low | high); }
  int begin() const { return low ? std::countr_zero(low) : 64 + std::countr_zero(high); }
  int end() const { return high ? 128 - std::countl_zero(high) : 64 - std::countl_zero(low); }

 private:
  static KeySet below(int key) {
    const auto ones = [](int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; };
    return {ones(key), ones(std::max(key - 64, 0))};
  }
};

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
    return bounds_->tiles.get<Index>(batch_, head, query / kMaskTile, tile);
  }

  const Bounds* bounds_ = nullptr;
  Index batch_ = 0, first_head_ = 0, last_head_ = 0, first_query_ = 0, last_query_ = 0;
  mutable Index known_tile_ = -1;
  mutable Seen known_;
};

}  // namespace attention
