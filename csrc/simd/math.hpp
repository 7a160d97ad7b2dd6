// exp and tanh on vectors. Each works on several at once, step by step, to hide their latency.
#pragma once

#include <array>
#include <numbers>

#include "simd/vectors.hpp"

namespace attention::ISA {

constexpr int kBatch = 4;  // three live vectors each, within 16 registers
template <class T>
using Batch = Vec<T>[kBatch];

// In pairs, so that a running sum waits for one addition and not for four.
template <class V>
INLINE V sum_of(const V (&x)[kBatch]) {
  return settled((x[0] + x[1]) + (x[2] + x[3]));
}

// Coefficients of (2^f - 1) / f, lowest first.
template <class T, int Terms>
constexpr std::array<T, Terms> taylor_series() {
  std::array<T, Terms> series{};
  long double term = 1;
  for (int i = 0; i < Terms; ++i) {
    term *= std::numbers::ln2_v<long double> / (i + 1);
    series[i] = static_cast<T>(term);
  }
  return series;
}

template <class T>
struct Exponential;
template <>
struct Exponential<float> {
  // Minimax fits on [-1/2, 1/2]: of 2^f, and of 2^f - 1, each to about 1e-7 of its own size.
  static constexpr std::array<float, 5> kSeries = {0.693147f, 0.24022242f, 0.055507336f,
                                                   0.009671513f, 0.0013264727f};
  static constexpr std::array<float, 6> kSeriesNearZero = {
      0.6931472f, 0.24022649f, 0.055503573f, 0.009618238f, 0.0013390735f, 0.00015403512f};
};
template <>
struct Exponential<double> {
  static constexpr auto kSeries = taylor_series<double, 13>();
  static constexpr auto kSeriesNearZero = kSeries;
};

template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

// Writes e^(x * rate / log2(e)) as power * (1 + fraction * series).
template <class T, int Count>
struct SplitExponential {
  Vec<T> power[Count], fraction[Count], series[Count];

  template <std::size_t Terms>
  INLINE SplitExponential(const Vec<T> (&x)[Count], T rate, const std::array<T, Terms>& terms) {
    constexpr int mantissa_bits = std::numeric_limits<T>::digits - 1;
    // Adding this rounds to an integer and leaves it, biased, in the lowest bits.
    const Vec<T> rounder = splat(T(1.5) * (std::int64_t{1} << mantissa_bits) + kExponentBias<T>);
    UNROLL for (int i = 0; i < Count; ++i) power[i] = fma(x[i], splat(rate), rounder);
    UNROLL for (int i = 0; i < Count; ++i) fraction[i] = fma(x[i], splat(rate), rounder - power[i]);
    UNROLL for (int i = 0; i < Count; ++i) {
      power[i] = (Vec<T>)((Bits<T>)power[i] << mantissa_bits);
      series[i] = splat(terms[Terms - 1]);
    }
    UNROLL for (int term = Terms - 2; term >= 0; --term) {
      UNROLL for (int i = 0; i < Count; ++i) {
        series[i] = fma(series[i], fraction[i], splat(terms[term]));
      }
    }
  }
};

// exp(x - shift) for x <= shift. Exactly 1 at 0, exactly 0 at -inf and where it would be subnormal,
// and NaN at NaN.
template <class T, int Count>
INLINE void exp_in_place(Vec<T> (&x)[Count], Vec<T> shift) {
  const Vec<T> underflow = splat(-kExponentBias<T> * std::numbers::ln2_v<T>);
  UNROLL for (int i = 0; i < Count; ++i) x[i] = max(underflow, x[i] - shift);
  const SplitExponential<T, Count> e(x, std::numbers::log2e_v<T>, Exponential<T>::kSeries);
  UNROLL for (int i = 0; i < Count; ++i) x[i] = fma(e.series[i], e.fraction[i], splat(T(1)));
  UNROLL for (int i = 0; i < Count; ++i) x[i] *= e.power[i];
}

// Likewise, for weights that are about to be rounded. With 2, 3 or 4 terms it errs by up to 2e-3,
// 9e-5 or 3e-6. With 0, and where the instructions lack, it is exact.
template <int Terms, class T, int Count>
INLINE void rough_exp_in_place(Vec<T> (&x)[Count], Vec<T> shift) {
#if defined(ISA_AVX512)
  if constexpr (Terms > 0) {
    // Minimax fits of (2^f - 1) / f on [0, 1].
    constexpr float kSeries[][4] = {{0.6659648f, 0.3299255f},
                                    {0.69511664f, 0.22764568f, 0.077066414f},
                                    {0.69304484f, 0.24128018f, 0.052242532f, 0.0134266475f}};
    Vec<T> f[Count], series[Count];
    UNROLL for (int i = 0; i < Count; ++i) x[i] = (x[i] - shift) * std::numbers::log2e_v<T>;
    UNROLL for (int i = 0; i < Count; ++i) {
      f[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      series[i] = splat(kSeries[Terms - 2][Terms - 1]);
    }
    UNROLL for (int term = Terms - 2; term >= -1; --term) {
      const Vec<T> coefficient = splat(term < 0 ? 1 : kSeries[Terms - 2][term]);
      UNROLL for (int i = 0; i < Count; ++i) series[i] = fma(series[i], f[i], coefficient);
    }
    UNROLL for (int i = 0; i < Count; ++i) x[i] = _mm512_maskz_scalef_ps(0xffff, series[i], x[i]);
    return;
  }
#endif
  exp_in_place<T>(x, shift);
}

template <class T>
INLINE Vec<T> exp(Vec<T> x) {
  Vec<T> one[1] = {x};
  exp_in_place<T>(one, Vec<T>{});
  return one[0];
}

// tanh(x / cap), through expm1 so that it stays accurate near 0, where the cap magnifies errors.
template <class T, int Count>
INLINE void tanh_in_place(Vec<T> (&x)[Count], T cap) {
  const Vec<T> saturated = splat(20 * cap);
  UNROLL for (int i = 0; i < Count; ++i) x[i] = max(-saturated, min(saturated, x[i]));
  const T rate = 2 * std::numbers::log2e_v<T> / cap;
  const SplitExponential<T, Count> e(x, rate, Exponential<T>::kSeriesNearZero);
  UNROLL for (int i = 0; i < Count; ++i) {
    x[i] = fma(e.series[i], e.fraction[i] * e.power[i], e.power[i] - T(1));
  }
  UNROLL for (int i = 0; i < Count; ++i) x[i] /= x[i] + T(2);
}

}  // namespace attention::ISA
