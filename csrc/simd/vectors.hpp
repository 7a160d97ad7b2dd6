// Compiler vector types, and the few operations that differ between instruction sets.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#if defined(PORTABLE_LANES16)
#elif defined(__AVX512F__)
#define ISA_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ISA_AVX2
#elif defined(__aarch64__)
#define ISA_NEON
#include <arm_neon.h>
#endif
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "call.hpp"

namespace attention::ISA {

#if defined(ISA_AVX512) || defined(PORTABLE_LANES16)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(ISA_AVX2)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(ISA_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class Element, int Count>
struct VectorOf {
  typedef Element type __attribute__((vector_size(sizeof(Element) * Count)));
};

// T is always the type that sums are kept in: float or double.
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, class Element = T>
using Vec = typename VectorOf<Element, kLanes<T>>::type;
template <class T>
using Bits = Vec<T, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
constexpr int whole_vectors(int count) {
  return (count + kLanes<T> - 1) / kLanes<T>;
}
template <class T>
constexpr int padded(int count) {
  return whole_vectors<T>(count) * kLanes<T>;
}

// Typed, unlike memcpy, so that the compiler knows a store leaves indices and pointers alone.
template <class T>
struct Unaligned {
  typedef T type __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename Unaligned<T>::type*>(source);
}
template <class T>
INLINE void store(T* target, Vec<T> value) {
  *reinterpret_cast<typename Unaligned<T>::type*>(target) = value;
}

template <class T>
INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // unlike a sum, this keeps -0
}

template <class T>
INLINE void fill(T* target, std::int64_t count, T value) {  // whole vectors
  for (std::int64_t i = 0; i < count; i += kLanes<T>) store(target + i, splat(value));
}

// a * b + c, fused wherever the instruction set can.
template <class V>
INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = sizeof(a[0]) == 4;
#if defined(ISA_AVX512)
  if constexpr (single)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#elif defined(ISA_AVX2)
  if constexpr (single)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#elif defined(ISA_NEON)
  if constexpr (single)
    return vfmaq_f32(c, a, b);
  else
    return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// `fma` for a running sum. Left to itself, GCC moves sums between registers and spills some.
template <class V>
INLINE V fma_in_place(V a, V b, V sum) {
#if defined(ISA_AVX2) || defined(ISA_AVX512)
  if constexpr (sizeof(a[0]) == 4) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Hides where a value came from, so that the compiler neither reuses loads through it nor spends a
// register on each offset from it.
template <class Value>
INLINE Value opaque(Value value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps the compiler from regrouping the sums that made a vector with those that use it.
template <class V>
INLINE V settled(V x) {
#if defined(ISA_AVX2) || defined(ISA_AVX512)
  asm("" : "+v"(x));
#endif
  return x;
}

// These two give NaN when `b` is NaN.
template <class V>
INLINE V max(V a, V b) {
  [[maybe_unused]] constexpr bool single = sizeof(a[0]) == 4;
#if defined(ISA_AVX2)
  if constexpr (single) return _mm256_max_ps(a, b);
#elif defined(ISA_AVX512)
  if constexpr (single) return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(ISA_NEON)
  if constexpr (single) return vmaxq_f32(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
INLINE V min(V a, V b) {
#if defined(ISA_AVX2)
  if constexpr (sizeof(a[0]) == 4) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class T>
INLINE Vec<T> magnitude(Vec<T> value) {
  return (Vec<T>)((Bits<T>)value & ~(Bits<T>)splat(T(-0.0)));
}

template <class V>
INLINE V square_root(V x) {
#if defined(ISA_AVX512)
  if constexpr (sizeof x[0] == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(ISA_AVX2)
  if constexpr (sizeof x[0] == 4) return _mm256_sqrt_ps(x);
#endif
  UNROLL for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

template <class T>
INLINE bool any(Bits<T> lanes) {
#if defined(ISA_AVX512)
  return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#elif defined(ISA_AVX2)
  return !_mm256_testz_si256((__m256i)lanes, (__m256i)lanes);
#endif
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lanes[lane]) return true;
  }
  return false;
}

template <class T>
INLINE bool all_finite(const T* values, int columns, int rows, int stride) {  // whole vectors
  if (columns == stride) columns *= std::exchange(rows, 1);
  Bits<T> not_finite = {};
  for (; rows > 0; --rows, values += stride) {
    _Pragma("GCC unroll 4") for (int i = 0; i < columns; i += kLanes<T>) {
      not_finite |= (Bits<T>)(load(values + i) - load(values + i));
    }
  }
  return !any<T>(not_finite);
}

// Lane i of the result is lane pick(i) of `a` followed by `b`.
template <auto pick, class T, int... Lane>
INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(Lane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{pick(Lane)...});
#endif
}

template <class T, int First, int Second>
constexpr unsigned two_from_each_quad(int lane) {
  return lane / 4 * 4 + (lane % 2 ? Second : First) + lane % 4 / 2 * kLanes<T>;
}

// Each four lanes become a[First], a[Second], b[First], b[Second] of the same four.
template <int First, int Second, class T>
INLINE Vec<T> two_of_each(Vec<T> a, Vec<T> b) {
  return shuffle<two_from_each_quad<T, First, Second>, T>(
      a, b, std::make_integer_sequence<int, kLanes<T>>());
}

// In each four lanes: the sums of neighbouring lanes of `a`, and then of `b`.
template <class T>
INLINE Vec<T> pair_sums(Vec<T> a, Vec<T> b) {
  if constexpr (kLanes<T> == 2) {
    return Vec<T>{a[0] + a[1], b[0] + b[1]};
  } else {
    return two_of_each<0, 2, T>(a, b) + two_of_each<1, 3, T>(a, b);
  }
}

// The lane patterns of a transpose. Shuffles within 16 bytes are the cheap ones everywhere.
template <class T>
constexpr int kQuad = 16 / sizeof(T);
template <class T, int Half>
constexpr unsigned zip_within_quads(int lane) {
  return lane / kQuad<T> * kQuad<T> + Half * kQuad<T> / 2 + lane % kQuad<T> / 2 +
         lane % 2 * kLanes<T>;
}
template <class T, int Span, int Half>
constexpr unsigned swap_spans(int lane) {
  return (lane & Span ? kLanes<T> + lane - Span : lane) + Half * Span;
}

// Transposes each square of 16 bytes in `rows[0 .. kQuad)`.
template <class T>
INLINE void transpose_quads(Vec<T>* rows) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
  constexpr int half = kQuad<T> / 2;
  UNROLL for (int round = 1; round < kQuad<T>; round *= 2) {
    Vec<T> zipped[kQuad<T>];
    UNROLL for (int i = 0; i < half; ++i) {
      zipped[2 * i] = shuffle<zip_within_quads<T, 0>, T>(rows[i], rows[i + half], lanes);
      zipped[2 * i + 1] = shuffle<zip_within_quads<T, 1>, T>(rows[i], rows[i + half], lanes);
    }
    UNROLL for (int i = 0; i < kQuad<T>; ++i) rows[i] = zipped[i];
  }
}

template <class T, int Span = kQuad<T>>
INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  if constexpr (Span < kLanes<T>) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
    UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      if (i & Span) continue;
      const Vec<T> a = rows[i], b = rows[i | Span];
      rows[i] = shuffle<swap_spans<T, Span, 0>, T>(a, b, lanes);
      rows[i | Span] = shuffle<swap_spans<T, Span, 1>, T>(a, b, lanes);
    }
    transpose<T, 2 * Span>(rows);
  } else {
    UNROLL for (int i = 0; i < kLanes<T>; i += kQuad<T>) transpose_quads<T>(rows + i);
  }
}

// Calls action(std::integral_constant<int, count>) for a count from 1 to Most.
template <int Most, class Action>
INLINE void with_constant(int count, Action action) {
  if constexpr (Most > 0) {
    if (count == Most) return action(std::integral_constant<int, Most>());
    with_constant<Most - 1>(count, action);
  }
}

}  // namespace attention::ISA
