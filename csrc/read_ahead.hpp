// Prefetches a run of rows at the pace at which an earlier run is read. Decode is bound by how many
// cache misses are in flight: a burst of prefetches overflows the CPU's queue, and a pause drains
// it.
#pragma once

#include "call.hpp"
#include "simd.hpp"

namespace attention {

// Rows of `columns` elements, a whole number of vectors, that start `stride` bytes apart.
struct EvenRows {
  const char* first;
  Index stride;
  int count, columns;
};

class ReadAhead {
 public:
  static constexpr int kRows = 32;  // a run in use and one on its way fill L1 at dim 128

  // The two halves of the run go side by side, since the CPU's own prefetcher helps in each page.
  ReadAhead(const char* first_row, const Tensor& tensor)
      : next_(first_row), apart_(kRows / 2 * tensor.strides[2]), stride_(tensor.strides[2]) {
    row_bytes_ = tensor.shape[3] * size_of(tensor.type);
    if (row_bytes_ == stride_) row_bytes_ = stride_ = apart_;
    row_end_ = first_row + row_bytes_;
  }

  // Fetches as much as the caller has just read.
  template <int Bytes>
  INLINE void keep_up() {
    UNROLL for (int at = 0; at < Bytes / 2; at += kPace) {
      __builtin_prefetch(next_ + at);
      __builtin_prefetch(next_ + at + apart_);
    }
    next_ += Bytes / 2;
    if (next_ >= row_end_) [[unlikely]] {
      row_end_ += stride_;
      next_ = row_end_ - row_bytes_;
    }
  }

 private:
  // Three requests a line: on Zen 3, repeats draw in the CPU's own prefetcher, which is a quarter
  // faster from memory. A fourth costs more on a cached K and V than it gains.
  static constexpr int kPace = kCacheLine / 3 + 1;

  const char *next_, *row_end_;
  Index apart_, stride_, row_bytes_;
};

}  // namespace attention
