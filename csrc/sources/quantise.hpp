// From a token's floats to its integers and scale. Saved caches depend on the rotation: keep it.
#pragma once

#include <bit>
#include <cmath>

#include "simd/elements.hpp"

namespace attention::ISA {

// The levels of a Hadamard transform from `span` up to `span * Radix`, in registers.
template <int Stride, int Radix, class T>
INLINE void butterflies(T* first, int size, int span) {
  const int taken = (Radix - 1) * span;
  for (int i = 0; i < size; i = (i + taken + 1) & ~taken) {
    Vec<T> x[Radix];
    UNROLL for (int r = 0; r < Radix; ++r) x[r] = load(first + (i + r * span) * Stride);
    UNROLL for (int half = 1; half < Radix; half *= 2) {
      UNROLL for (int r = 0; r < Radix; ++r) {
        if (r & half) continue;
        const Vec<T> a = x[r], b = x[r | half];
        x[r] = a + b, x[r | half] = a - b;
      }
    }
    UNROLL for (int r = 0; r < Radix; ++r) store(first + (i + r * span) * Stride, x[r]);
  }
}

// An orthogonal map of one vector of rows, held as [column][Stride]. It spreads a few large
// channels over all, so that one scale suits a whole row: signs, then a Hadamard transform, on the
// first 2^n columns and, if the dim is no power of two, again on the last 2^n.
template <int Stride, class T>
NOINLINE void rotate(T* cells, int dim, bool back = false) {
  constexpr int kLevels = kRegisters == 32 ? 4 : 3;
  const int size = static_cast<int>(std::bit_floor<unsigned>(dim));
  const T norm = 1 / std::sqrt(static_cast<T>(size)), factors[] = {norm, -norm};
  const auto weigh = [&](T* first) {
    for (unsigned i = 0; i < static_cast<unsigned>(size); ++i) {
      // The Rudin-Shapiro signs, whose own transform is flat.
      store(first + i * Stride, load(first + i * Stride) * factors[std::popcount(i & i >> 1) % 2]);
    }
  };
  for (int stage = 0; stage < (size < dim ? 2 : 1); ++stage) {
    T* const first = cells + (stage != back ? dim - size : 0) * Stride;
    if (!back) weigh(first);
    for (int span = 1; span < size; span <<= kLevels) {
      with_constant<kLevels>(std::min(std::countr_zero<unsigned>(size / span), kLevels),
                             [&](auto levels) INLINE_LAMBDA {
                               butterflies<Stride, 1 << levels.value>(first, size, span);
                             });
    }
    if (back) weigh(first);
  }
}

struct Quantised {
  Shorts<float> scales;
  Vec<float> error;  // the length of what rounding loses
};

// Turns one vector of rotated rows into integers, which may take their place. A row that is not
// finite gets a NaN scale. Nothing is fused, so every build stores the same bits.
template <int Stride>
NOINLINE Quantised quantise(const float* cells, float* integers, int dim, Type type) {
  using V = Vec<float>;
  const float most = type == Type::int8 ? 127 : 7;
  V peak = {}, spoilt = {};
  for (int i = 0; i < dim; ++i) {
    const V x = load(cells + i * Stride);
    peak = magnitude<float>(x) > magnitude<float>(peak) ? x : peak;
    spoilt += x - x;
  }
  const auto inverse_of = [](V scale) { return scale == 0 ? scale : 1 / scale; };
  const auto nearest = [&](V x) INLINE_LAMBDA {
    return min(splat(most), max(splat(-most - 1), x)) + 0x1.8p23f - 0x1.8p23f;
  };
  // Which level the largest element lands on. Past the last it is clipped, and the others gain.
  static constexpr float kInt8[] = {-129, -128, -127, -126, -125, -124, -123, -122};
  static constexpr float kInt4[] = {-7,    -7.4f, -7.8f, -8.2f, -8.6f, -9,
                                    -9.4f, -9.8f, 6.8f,  7.2f,  7.6f,  8};
  V best = {}, least_error = splat(kInfinity<float>);
  const auto consider = [&](float level) {
    const V scale = (V)(widen<float>(to_bfloat(peak / level)) << 16), inverse = inverse_of(scale);
    V error = {};
    for (int i = 0; i < dim; ++i) {
      const V exact = load(cells + i * Stride) * inverse, miss = nearest(exact) - exact;
      error += miss * miss;
    }
    error *= scale / peak * (scale / peak);  // relative to the peak, so that it cannot overflow
    best = error < least_error ? scale : best;
    least_error = error < least_error ? error : least_error;
  };
  if (type == Type::int8) std::for_each(std::begin(kInt8), std::end(kInt8), consider);
  if (type == Type::int4) std::for_each(std::begin(kInt4), std::end(kInt4), consider);

  const V inverse = inverse_of(best);
  for (int i = 0; i < dim; ++i) {
    store(integers + i * Stride, spoilt == 0 ? nearest(load(cells + i * Stride) * inverse) : V{});
  }
  // Beside a huge centre a key is lost in the subtraction, and what is left may round exactly.
  constexpr float kFloatError = 0x1p-20f;
  V error;
  for (int i = 0; i < kLanes<float>; ++i)
    error[i] = peak[i] ? (std::sqrt(least_error[i]) + kFloatError) * std::abs(peak[i]) : 0;
  const V none = splat(std::numeric_limits<float>::quiet_NaN());
  return {to_bfloat(spoilt == 0 ? best : none), spoilt == 0 ? error : none};
}

}  // namespace attention::ISA
