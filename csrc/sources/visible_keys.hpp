// All arithmetic on which keys some queries can see: tiles are empty, full or partial.
#pragma once

#include <bit>
#include <limits>
#include <vector>

#include "simd/vectors.hpp"
#include "sources/tile_bits.hpp"

namespace attention::ISA {

// The order of summation, which gives a query the same bits on every path: keys are summed in a
// fixed order within a tile, tiles one by one within a segment, and segments are merged one by one.
// Both start at multiples of their size, whatever the mask, the queries and the threads.
constexpr int kDimRun = 256;      // a longer dot product is summed in such runs, for accuracy
constexpr int kKeyTile = 128;     // measured best; a panel of weights must stay in L1
constexpr int kSegmentTiles = 6;  // the share of a long row that one thread takes at a time

static_assert(kKeyTile == kMaskTile);

constexpr Index kNoTile = std::numeric_limits<Index>::max();

// The first tile of the next segment. After the last tile there are no more, so that gives 0.
constexpr Index end_of_segment(Index tile) {
  return tile == kNoTile ? 0 : (tile / kSegmentTiles + 1) * kSegmentTiles;
}

// Keys [begin, end) of one tile, counted from the tile's first.
struct TileKeys {
  Index tile = kNoTile;
  int begin = 0, end = 0;

  Index first_key() const { return tile * kKeyTile; }
  int count() const { return end - begin; }
  bool empty() const { return begin >= end; }
  int relative(Index key) const {
    return static_cast<int>(std::clamp<Index>(key - first_key(), 0, kKeyTile));
  }
};

// The least and greatest expiry in each tile. The greatest form a tree, so that stepping over any
// number of expired tiles takes logarithmic time.
class ExpiryIndex {
 public:
  ExpiryIndex(const Tensor& expiry, Index keys) {
    if (!expiry) return;
    rows_ = expiry.shape[0];
    leaves_ = std::bit_ceil<std::uint64_t>(ceil_div(keys, kKeyTile));
    least_.resize(rows_ * leaves_);
    greatest_.resize(rows_ * 2 * leaves_);
    for (Index row = 0; row < rows_; ++row) {
      Index* tree = &greatest_[row * 2 * leaves_];
      for (Index first = 0; first < keys; first += kKeyTile) {
        Index least = std::numeric_limits<Index>::max(), greatest = 0;
        for (Index key = first; key < std::min(first + kKeyTile, keys); ++key) {
          least = std::min(least, expiry.integer(row, key));
          greatest = std::max(greatest, expiry.integer(row, key));
        }
        least_[row * leaves_ + first / kKeyTile] = least;
        tree[leaves_ + first / kKeyTile] = greatest;
      }
      for (Index node = leaves_ - 1; node > 0; --node) {
        tree[node] = std::max(tree[2 * node], tree[2 * node + 1]);
      }
    }
  }

  bool any_expired(Index batch, Index tile, Index query) const {
    return rows_ && least_[row_of(batch) * leaves_ + tile] <= query;
  }

  // The first tile from `tile` on with a key that has not expired for `query`.
  Index next_live(Index batch, Index tile, Index query) const {
    if (!rows_) return tile;
    if (tile >= leaves_) return kNoTile;
    const Index* tree = &greatest_[row_of(batch) * 2 * leaves_];
    Index node = leaves_ + tile;
    while (tree[node] <= query) {
      node >>= std::countr_one<std::uint64_t>(node);  // up while it is a right child
      if (node++ == 0) return kNoTile;
    }
    while (node < leaves_) node = tree[2 * node] > query ? 2 * node : 2 * node + 1;
    return node - leaves_;
  }

 private:
  Index row_of(Index batch) const { return rows_ == 1 ? 0 : batch; }

  Index rows_ = 0, leaves_ = 0;
  std::vector<Index> least_, greatest_;
};

// The keys that any of some queries sees, and those that all see.
struct Span {
  Index any_begin = kNoTile, any_end = 0;
  Index all_begin = 0, all_end = kNoTile;

  INLINE void include(Index start, Index stop, Index kept) {
    include({start < stop ? start : kNoTile, start < stop || kept ? stop : 0, start, stop});
  }
  INLINE void include(const Span& more) {
    any_begin = std::min(any_begin, more.any_begin), any_end = std::max(any_end, more.any_end);
    all_begin = std::max(all_begin, more.all_begin), all_end = std::min(all_end, more.all_end);
  }
};

// What a few neighbouring queries see, from the extremes of their bounds.
class VisibleKeys {
 public:
  VisibleKeys() = default;
  VisibleKeys(const ExpiryIndex& expiry, Index batch, Index kept, Index first_query,
              Index last_query)
      : expiry_(&expiry),
        batch_(batch),
        kept_(kept),
        first_query_(first_query),
        last_query_(last_query) {}

  void include(const Span& more) { span_.include(more); }
  void narrow_to(const TileBits& bits) { bits_ = bits; }
  const TileBits& bits() const { return bits_; }

  // The first tile from `tile` on that is not empty.
  Index next_tile(Index tile) const { return bits_ ? next_with_bits(tile) : next_in_bounds(tile); }

  // The part of a tile that is worth computing.
  TileKeys keys_in(Index tile) const {
    TileKeys keys{tile};
    if (next_in_bounds(tile) != tile) return keys;
    keys.begin = keys.relative(kept_) ? 0 : keys.relative(span_.any_begin);
    keys.end = keys.relative(span_.any_end);
    if (keys.relative(span_.any_begin) == kKeyTile)
      keys.end = std::min(keys.end, keys.relative(kept_));
    return bits_ ? spanning(keys, true) : keys;
  }

  // Of `keys`, the span in which some query's bit is clear.
  TileKeys with_a_clear_bit(TileKeys keys) const {
    return bits_ ? spanning(keys, false) : TileKeys{keys.tile};
  }

  // Of `keys`, those that some query's start hides, and those that some query's stop hides.
  TileKeys before_a_start(TileKeys keys) const {
    return {keys.tile, std::max(keys.begin, keys.relative(kept_)),
            std::min(keys.end, keys.relative(span_.all_begin))};
  }
  TileKeys past_a_stop(TileKeys keys) const {
    return {keys.tile, std::max(keys.begin, keys.relative(span_.all_end)), keys.end};
  }
  bool any_expired(TileKeys keys) const {
    return expiry_->any_expired(batch_, keys.tile, last_query_);
  }
  bool is_partial(TileKeys keys) const {
    return !before_a_start(keys).empty() || !past_a_stop(keys).empty() || any_expired(keys) ||
           !with_a_clear_bit(keys).empty();
  }

 private:
  // The span of `keys` in which some query's bit is `value`. Out of line, for other masks' sake.
  NOINLINE TileKeys spanning(TileKeys keys, bool value) const {
    const TileBits::Seen& seen = bits_.in(keys.tile);
    const KeySet some =
        (value ? seen.by_any : ~seen.by_all) & KeySet::between(keys.begin, keys.end);
    return some.empty() ? TileKeys{keys.tile} : TileKeys{keys.tile, some.begin(), some.end()};
  }

  Index next_in_bounds(Index tile) const {
    for (;;) {
      if (tile * kKeyTile >= kept_) tile = std::max(tile, span_.any_begin / kKeyTile);
      if (tile >= ceil_div(span_.any_end, kKeyTile)) return kNoTile;
      const Index live = expiry_->next_live(batch_, tile, first_query_);
      if (live == tile || live == kNoTile) return live;
      tile = live;
    }
  }

  // A block asks again after each tile that any of its panels sees, so the last gap is remembered.
  NOINLINE Index next_with_bits(Index tile) const {
    if (gap_begin_ <= tile && tile <= gap_end_) return gap_end_;
    gap_begin_ = tile;
    while ((tile = next_in_bounds(tile)) != kNoTile && keys_in(tile).empty()) ++tile;
    return gap_end_ = tile;
  }

  const ExpiryIndex* expiry_ = nullptr;
  Index batch_ = 0, kept_ = 0, first_query_ = 0, last_query_ = 0;
  Span span_;
  TileBits bits_;
  mutable Index gap_begin_ = 0, gap_end_ = -1;
};

}  // namespace attention::ISA
