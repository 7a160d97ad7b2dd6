// Elementwise functions over their whole range, for users' score functions.
#pragma once

#include "simd/math.hpp"

namespace attention::ISA {

template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Integers = Vec<T, Integer<T>>;

template <class T, class Function, class... Rest>
INLINE Vec<T> lane_by_lane(Function function, Vec<T> x, Rest... rest) {
  for (int i = 0; i < kLanes<T>; ++i) x[i] = function(x[i], rest[i]...);
  return x;
}

// Ties go to even.
template <class T>
INLINE Vec<T> nearest_whole(Vec<T> x) {
  const Vec<T> whole = splat(1 / std::numeric_limits<T>::epsilon());
  const Vec<T> shift = x < 0 ? -whole : whole;
  return magnitude<T>(x) < whole ? x + shift - shift : x;
}

template <class T>
INLINE Vec<T> floor_of(Vec<T> x) {
  const Vec<T> nearest = nearest_whole<T>(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class T>
INLINE Vec<T> exp_of(Vec<T> x) {
  constexpr T kHalfway = kExponentBias<T> / 2;  // past it, the power is taken in two steps
  const auto is_large = x > kHalfway;
  const Vec<T> most = splat(T(1.9) * kHalfway);
  const Vec<T> rest = exp<T>(is_large ? min(most, x) - kHalfway : x);
  return is_large ? rest * std::exp(kHalfway) : rest;
}

// Whole powers come out exact, as the edges of buckets expect.
template <class T>
INLINE Vec<T> exp2_of(Vec<T> x) {
  const Vec<T> limit = splat(T(kExponentBias<T>));
  const Vec<T> within[] = {max(-limit, min(limit, x))};
  const SplitExponential<T, 1> e(within, 1, Exponential<T>::kSeries);
  const Vec<T> found = fma(e.series[0], e.fraction[0], splat(T(1))) * e.power[0];
  return x > limit ? found * exp_of<T>((x - limit) * std::numbers::ln2_v<T>) : found;
}

// With x = 2^e (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s). Within one unit of rounding.
template <class T, bool InBase2 = false>
INLINE Vec<T> log_of(Vec<T> x) {
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1, kTerms = sizeof(T) == 4 ? 5 : 11;
  constexpr T kLn2High = 0x1.62ep-1, kLn2Low = std::numbers::ln2_v<long double> - kLn2High;
  const auto least = (Bits<T>)splat(1 / std::numbers::sqrt2_v<T>);
  const Integers<T> power = (Integers<T>)((Bits<T>)x - least) >> kMantissa;
  const Vec<T> f = (Vec<T>)((Bits<T>)x - ((Bits<T>)power << kMantissa)) - 1;
  const Vec<T> e = __builtin_convertvector(power, Vec<T>), s = f / (2 + f), square = s * s;
  Vec<T> series = {};
  UNROLL for (int i = kTerms; i > 0; --i) series = (series + T(2) / (2 * i + 1)) * square;
  const Vec<T> half = f * f / 2;
  const Vec<T> found =
      InBase2 ? fma(f - (half - s * (half + series)), splat(std::numbers::log2e_v<T>), e)
              : fma(e, splat(kLn2High), f - (half - fma(s, half + series, e * kLn2Low)));
  const Vec<T> special = x == 0  ? splat(-kInfinity<T>)
                         : x < 0 ? splat(std::numeric_limits<T>::quiet_NaN())
                                 : x;
  return ((x > 0) & (x < kInfinity<T>)) ? found : special;
}

template <class T>
INLINE Vec<T> log1p_of(Vec<T> x) {
  const Vec<T> sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_of<T>(sum) + (lost == lost ? lost : Vec<T>{});
}

// sin(x + quarters * pi / 2), for 0 or 1 quarters. Floats are reduced in doubles.
template <class T>
INLINE Vec<T> sine_of(Vec<T> x, int quarters) {
  const auto slowly = [=](T y) { return quarters ? std::cos(y) : std::sin(y); };
  if (sizeof(T) == 8) return lane_by_lane<T>(slowly, x);
  using Wide = Vec<T, double>;
  const Vec<T> turns = nearest_whole<T>(x * std::numbers::inv_pi_v<T> + T(0.5) * quarters);
  const Wide whole = __builtin_convertvector(turns - T(0.5) * quarters, Wide) * std::numbers::pi;
  const Vec<T> rest = __builtin_convertvector(__builtin_convertvector(x, Wide) - whole, Vec<T>);
  Vec<T> series = splat(T(1));
  UNROLL for (int i = 14; i > 0; i -= 2) series =
      fma(series, rest * rest * (T(-1) / (i * (i + 1))), splat(T(1)));
  const Vec<T> found = floor_of<T>(turns / 2) == turns / 2 ? rest * series : -rest * series;
  const auto is_large = magnitude<T>(x) > T(1e6);
  return any<T>((Bits<T>)is_large) ? (is_large ? lane_by_lane<T>(slowly, x) : found) : found;
}

}  // namespace attention::ISA
