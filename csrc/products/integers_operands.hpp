// What the micro-kernels of decode on an integer cache take and give.
#pragma once

#include "simd/pairs.hpp"
#include "sources/run_prefetch.hpp"
#include "tiles/multiply.hpp"

namespace attention::ISA {

constexpr int kMostSteps = 512;  // so many products of 32,767 and 128 stay below 2^31
constexpr int kFactorStride = kMostSteps + kCacheLine / 2;

// Row r stands for integers[r * kFactorStride + step] * units[r].
struct Factors {
  const std::uint16_t* integers;
  const float* units;

  INLINE Vec<Pair> pair(int row) const {
    return splat(read_bytes<Pair>(integers + row * kFactorStride));
  }
};

struct FloatSums {
  float* first;
  Index stride;
  bool adds;
};

// The scale of a group, from each of a vector's worth of rows.
INLINE Vec<float> load_group_scales(const char* first, Index stride) {
  Shorts<float> halves;
  UNROLL for (int i = 0; i < kWidth; ++i) halves[i] = read_bytes<std::uint16_t>(first + i * stride);
  return from_half<float>(halves);
}

// So many bytes of integers, and their share of the scales that lie among them.
template <Type Stored>
constexpr int with_scales(int bytes) {
  return is_grouped(Stored)
             ? ceil_div(bytes * group_bytes(Stored), group_bytes(Stored) - kGroupScaleBytes)
             : bytes;
}

INLINE void finish_sum(Vec<Pair> sum, Vec<float> unit, float* target, bool adds) {
  store(target,
        fma(__builtin_convertvector(sum, Vec<float>), unit, adds ? load(target) : Vec<float>{}));
}

}  // namespace attention::ISA
