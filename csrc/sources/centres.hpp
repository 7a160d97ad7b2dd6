// Many models' keys share a large offset, which softmax ignores and rounding does not. So a block
// of integer keys has a centre, and a key that is `centred` holds only what is left of it. Its
// score is q . centre + q . rest.
#pragma once

#include "sources/key_blocks.hpp"

namespace attention::ISA {

// q . centre for a vector of rows, whose q is [column][Stride]. Prefill and decode share it, and so
// get the same bits.
template <int Stride, class T>
INLINE Vec<T> dot_with_centre(const T* queries, const T* centre, int dim) {
  constexpr int kChains = 8;  // a sum takes a term only every four cycles
  Vec<T> sums[kChains] = {};
  int column = 0;
  for (; column + kChains <= dim; column += kChains) {
    UNROLL for (int i = 0; i < kChains; ++i) {
      sums[i] = fma(load(queries + (column + i) * Stride), splat(centre[column + i]), sums[i]);
    }
  }
  for (; column < dim; ++column)
    sums[0] = fma(load(queries + column * Stride), splat(centre[column]), sums[0]);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// One block's, widened.
template <class T>
class Centre {
 public:
  explicit Centre(const BlockFormat& format)
      : format_(format), columns_(format.has_centre() ? padded<T>(format.dim()) : 0) {}

  INLINE void move_to(char* block) {
    const char* const stored = format_.centre(block);
    T* const columns = columns_;
    for (int column = 0, dim = format_.dim(); column < dim; column += kLanes<T>)
      store(columns + column, load_as<T, BFloat>(stored + 2 * column));
    centred_ = format_.centred(block);
  }

  const char* centred() const { return centred_; }  // a byte for each key

  template <int Stride>
  INLINE Vec<T> dot(const T* queries) const {
    return dot_with_centre<Stride>(queries, columns_.get(), format_.dim());
  }

 private:
  BlockFormat format_;
  Buffer<T> columns_;
  const char* centred_ = nullptr;
};

}  // namespace attention::ISA
