// Prefetches the next key tile a row at a time, spread evenly over the arithmetic on this one.
#pragma once

#include "simd.hpp"
#include "tile_ranges.hpp"

namespace attention {

class Lookahead {
 public:
  // Starts over. The pace is set by how many ticks the last tile took.
  void restart() {
    if (ticks_ > 0) pace_ = std::min<Index>(kMostPace, 2 * kKeyTile * kRow * 9 / 8 / ticks_ + 1);
    ticks_ = credit_ = next_ = count_ = 0;
  }

  void add(const char* row, int bytes) { rows_[count_++] = {row, row + bytes}; }

  INLINE void tick() {
    ++ticks_;
    for (credit_ += pace_; credit_ >= kRow && next_ < count_; credit_ -= kRow) {
      const auto [begin, end] = rows_[next_++];
      for (const char* line = begin; line < end; line += kCacheLine) __builtin_prefetch(line, 0, 2);
    }
  }

 private:
  static constexpr int kRow = 256;  // the credit that one row takes
  static constexpr int kMostPace = 4 * kRow;

  struct Span {
    const char *begin, *end;
  };
  Span rows_[2 * kKeyTile];
  int count_ = 0, next_ = 0;
  Index pace_ = kRow / 2, credit_ = 0, ticks_ = 0;
};

}  // namespace attention
