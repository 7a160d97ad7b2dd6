// Prefetches a run of rows at the pace at which an earlier run is read. Decode is bound by how many
// cache misses are in flight: a burst overflows the CPU's queue of them, and a pause drains it.
#pragma once

#include "call.hpp"
#include "simd/packing.hpp"

namespace attention::ISA {

constexpr int kRunKeys = 32;  // a run in use and one on its way fill L1 at dim 128
static_assert(kRunKeys == kBlockKeys);

// Asks for a line in each page of `count` rows. Misses in the TLB overlap when they come together.
inline void warm_tlb(const char* first_row, Index stride, int count) {
  constexpr Index kPageBytes = 4096, kMostPages = 128;  // rows that lie far apart would flood it
  for (Index at = 0; at < std::min(count * stride, kMostPages * kPageBytes); at += kPageBytes) {
    __builtin_prefetch(first_row + at);
  }
}

class RunPrefetch {
 public:
  // The two halves of the run go side by side, which is faster than one stream or four.
  RunPrefetch(const char* first_row, const Stored& stored, int heads) : next_(first_row) {
    stride_ = stored.strides[2];
    apart_ = stored.in_blocks() ? stored.matrix_bytes / 2 : kRunKeys / 2 * stride_;
    row_bytes_ = stored.row_bytes() * heads;
    if (row_bytes_ == stride_ || stored.in_blocks()) row_bytes_ = stride_ = apart_;
    // Scales and a centre come after all that `keep_up` is told of.
    for (Index at = stored.block_bytes - 1; at >= stored.matrix_bytes; at -= kCacheLine)
      __builtin_prefetch(first_row + at);
    row_end_ = first_row + row_bytes_;
  }

  // Fetches as much as the caller has just read.
  template <class Element, int Count>
  INLINE void keep_up() {
    keep_up_bytes<Count * kBits<Element> / 8, kPace<Element>>();
  }

  template <int Bytes, int Pace = kCacheLine>
  INLINE void keep_up_bytes() {
    constexpr int kBytesEach = (Bytes + 1) / 2;
    const char* const other = opaque(next_ + apart_);
    UNROLL for (int at = 0; at < kBytesEach; at += Pace) {
      __builtin_prefetch(next_ + at);
      __builtin_prefetch(other + at);
    }
    next_ = opaque(next_ + kBytesEach);
    if (next_ >= row_end_) [[unlikely]] {
      // A row that starts within a line ends in one more.
      __builtin_prefetch(row_end_ - 1);
      __builtin_prefetch(row_end_ - 1 + apart_);
      row_end_ += stride_;
      next_ = row_end_ - row_bytes_;
    }
  }

 private:
  // Three requests a line: Zen 3 then streams from memory a quarter faster than with one, for about
  // 5% on a cached K and V. Half types are nearer the arithmetic bound, and gain nothing.
  template <class Element>
  static constexpr int kPace = sizeof(Element) <= 2 ? kCacheLine : kCacheLine / 3 + 1;

  const char *next_, *row_end_;
  Index apart_, stride_, row_bytes_;
};

// Calls use(part, prefetch) for each part of the rows. Later parts find the run in L1. Each asks
// for the next run again, in case a request was dropped.
template <class Part, class Use>
INLINE void share_prefetch(const Part* parts, int count, RunPrefetch& ahead, Use use) {
  for (int i = 0; i < count - 1; ++i) {
    RunPrefetch copy = ahead;
    use(parts[i], copy);
  }
  use(parts[count - 1], ahead);
}

}  // namespace attention::ISA
