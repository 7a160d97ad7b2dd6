// Prefetches rows a piece at a time, spread evenly over the arithmetic on earlier ones. The CPU
// drops prefetches that come in bursts.
#pragma once

#include "simd/packing.hpp"
#include "sources/visible_keys.hpp"

namespace attention::ISA {

class TilePrefetch {
 public:
  // What a product's inner loop carries, in registers.
  struct Cursor {
    const Index* pieces;
    Index place, pace;  // in fixed point

    INLINE void step() {
      const char* piece = reinterpret_cast<const char*>(pieces[place >> kPoint]);
      UNROLL for (int at = 0; at < kPiece; at += kCacheLine) __builtin_prefetch(piece + at);
      place += pace;
    }
  };

  TilePrefetch() : room_(0), pieces_(1) { clear(); }

  // With room for a tile of K and V, and as many more rows of their length.
  TilePrefetch(const Call& call, int more_rows)
      : room_(std::max(call.dim(), call.value_dim()) * size_of(call.q.type) / kPiece + 1),
        pieces_((room_ *= std::min<Index>(2 * kKeyTile, 2 * call.source.keys) + more_rows) +
                kLanes<Index>) {
    clear();
  }

  void clear() {
    count_ = place_ = pace_ = 0;
    pieces_[0] = reinterpret_cast<std::intptr_t>(this);
  }

  void line_up(const char* first, Index bytes) {
    const Index count = std::min(ceil_div(bytes, kPiece), room_ - count_);
    Index* const pieces = pieces_ + count_;
    Vec<Index> some;
    UNROLL for (int i = 0; i < kLanes<Index>; ++i) some[i] = i * kPiece;
    some += reinterpret_cast<std::intptr_t>(first);
    for (Index i = 0; i < count; i += kLanes<Index>, some += kLanes<Index> * kPiece)
      store(pieces + i, some);
    count_ += count;
  }

  // `count` rows of `tensor`, from `first` on.
  void line_up(const char* first, Index count, const Tensor& tensor) {
    if (!tensor.has_dense_rows()) return;
    const Index bytes = tensor.row_bytes();
    if (tensor.strides[2] == bytes) return line_up(first, count * bytes);
    for (Index row = 0; row < count; ++row) {
      const char* start = first + row * tensor.strides[2];
      const Index skew = reinterpret_cast<std::uintptr_t>(start) % kCacheLine;
      line_up(start - skew, bytes + skew);
    }
  }

  // To be done a little before this many steps.
  void spread_over(Index steps) {
    pace_ = std::min((count_ << kPoint) / (steps * 7 / 8 + 1) + 1, Index{1} << kPoint);
  }

  bool is_done() const { return place_ >> kPoint >= count_; }

  // For the next `steps`, over which it stays within the pieces.
  INLINE Cursor take(int steps) {
    const Index last = (count_ << kPoint) - 1;
    const Cursor cursor{pieces_, place_,
                        place_ + steps * pace_ <= last ? pace_ : (last - place_) / (steps + 1)};
    place_ += steps * pace_;
    return cursor;
  }

 private:
  static constexpr int kPiece = 2 * kCacheLine, kPoint = 16;

  Index room_;
  Buffer<Index> pieces_;  // addresses, written a vector at a time
  Index count_, place_, pace_;
};

}  // namespace attention::ISA
