// Prefetches rows a piece at a time, spread over the arithmetic on earlier ones. The CPU drops
// prefetches that come in bursts.
#pragma once

#include "simd/packing.hpp"
#include "sources/tile_ranges.hpp"

namespace attention {

class TilePrefetch {
 public:
  explicit TilePrefetch(const Call& call)
      : pieces_(kKeyTile * (pieces_per_row(call.source.k) + pieces_per_row(call.source.v))) {}

  // Drops what is left. The pace of `tick` follows from how many the last rows had.
  void restart() {
    if (ticks_) pace_ = static_cast<int>(std::clamp<Index>(ceil_div(end_ - pieces_, ticks_), 1, 8));
    next_ = end_ = pieces_;
    ticks_ = 0;
  }

  // Takes up to a tile of K and one of V.
  void line_up(const Rows& rows) {
    if (rows.count <= 0 || rows.stride() != size_of(rows.tensor.type)) return;
    const Index bytes = rows.columns * rows.stride();
    const bool one_run = rows.starts[rows.count - 1] - rows.starts[0] == (rows.count - 1) * bytes;
    const Index run_bytes = one_run ? rows.count * bytes : bytes;
    const char** end = end_;
    for (int run = 0; run < (one_run ? 1 : rows.count); ++run) {
      const char* start = rows.starts[run];
      for (Index at = 0; at < run_bytes; at += kPiece) *end++ = start + at;
    }
    end_ = end;
  }

  void line_up(const char* block, Index bytes) {
    for (Index at = 0; at < bytes; at += kPiece) *end_++ = block + at;
  }

  // Once for each register tile.
  INLINE void tick() {
    ++ticks_;
    for (int i = 0; i < pace_ && next_ != end_; ++i) fetch_piece();
  }

 private:
  static constexpr int kPiece = 4 * kCacheLine;

  static Index pieces_per_row(const Tensor& tensor) {
    return tensor.shape[3] * bits_of(tensor.type) / 8 / kPiece + 2;
  }

  INLINE void fetch_piece() {
    const char* piece = *next_++;
    // Twice a line, for the reason given in run_prefetch.hpp.
    UNROLL for (int at = 0; at < kPiece; at += kCacheLine / 2) __builtin_prefetch(piece + at);
  }

  Buffer<const char*> pieces_;
  const char **next_ = pieces_, **end_ = pieces_;
  Index ticks_ = 0;
  int pace_ = 1;
};

}  // namespace attention
