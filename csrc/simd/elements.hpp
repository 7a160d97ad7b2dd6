// Reads and writes the element types as vectors of the type that sums are kept in.
#pragma once

#include "call.hpp"
#include "simd/vectors.hpp"

namespace attention::ISA {

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

struct Int8 {};
struct Int4 {};  // two to a byte

template <class Element>
constexpr int kBits = std::is_same_v<Element, Int4> ? 4 : 8 * sizeof(Element);

// Calls action(Element()) for the C++ type of a floating `type`.
template <class Action>
INLINE auto with_element(Type type, Action action) {
  if (type == Type::float32) return action(float());
  if (type == Type::bfloat16) return action(BFloat());
  if (type == Type::float16) return action(Half());
  return action(double());
}

// The same, for any type that a cache may hold.
template <class Action>
INLINE auto with_stored_element(Type type, Action action) {
  if (type == Type::int8) return action(Int8());
  if (type == Type::int4) return action(Int4());
  return with_element(type, action);
}

template <class T>
using Words = Vec<T, std::uint32_t>;
template <class T>
using Shorts = Vec<T, std::uint16_t>;

template <class T>
INLINE Words<T> widen(Shorts<T> shorts) {
#if defined(ISA_AVX512)
  if constexpr (sizeof(T) == 4)
    return (Words<T>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)shorts);
#elif defined(ISA_AVX2)
  if constexpr (sizeof(T) == 4) return (Words<T>)_mm256_cvtepu16_epi32((__m128i)shorts);
#endif
  return __builtin_convertvector(shorts, Words<T>);
}

template <class T>
INLINE Vec<T, std::int32_t> load_bytes(const char* source) {
  using Wide = Vec<T, std::int32_t>;
#if defined(ISA_AVX512)
  if constexpr (sizeof(T) == 4)
    return (Wide)_mm512_maskz_cvtepi8_epi32(0xffff, read_bytes<__m128i>(source));
#elif defined(ISA_AVX2)
  if constexpr (sizeof(T) == 4)
    return (Wide)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_bytes<std::int64_t>(source)));
#elif defined(ISA_NEON)
  if constexpr (sizeof(T) == 4) {
    const int8x8_t bytes = vcreate_s8(read_bytes<std::uint32_t>(source));
    return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
  }
#endif
  return __builtin_convertvector(read_bytes<Vec<T, std::int8_t>>(source), Wide);
}

// The low or the high halves of a vector's worth of bytes.
template <class T>
INLINE Vec<T> load_nibbles(const char* source, bool high) {
  const auto bytes = load_bytes<T>(source);
  return __builtin_convertvector(high ? bytes >> 4 : decltype(bytes)((Words<T>)bytes << 28) >> 28,
                                 Vec<T>);
}

constexpr std::uint32_t kHalfRebias = (127 - 15) << 23;

template <class T>
INLINE Vec<T, float> from_half(Shorts<T> halves) {
#if defined(ISA_AVX512)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(ISA_AVX2)
  if constexpr (sizeof(T) == 4) return _mm256_cvtph_ps((__m128i)halves);
#elif defined(ISA_NEON)
  if constexpr (sizeof(T) == 4) return vcvt_f32_f16((float16x4_t)halves);
#endif
  using Signed = Vec<T, std::int32_t>;
  const Words<T> bits = widen<T>(halves);
  const Signed size = (Signed)(bits & 0x7fff);
  const Words<T> normal = ((Words<T>)size << 13) + kHalfRebias;
  const Words<T> subnormal = (Words<T>)(__builtin_convertvector(size, Vec<T, float>) * 0x1p-24f);
  const Words<T> result = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kHalfRebias;
  return (Vec<T, float>)(result | (bits & 0x8000) << 16);
}

INLINE Shorts<float> to_half(Vec<float> value) {
#if defined(ISA_AVX512)
  return (Shorts<float>)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(ISA_AVX2)
  return (Shorts<float>)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(ISA_NEON)
  return (Shorts<float>)vcvt_f16_f32(value);
#else
  using Word = Words<float>;
  const Vec<float> size = magnitude<float>(value);
  const Word bits = (Word)size;
  // At 0.5, a float's last bit is worth the smallest half, so the addition does the rounding.
  const Word subnormal = (Word)(size + 0.5f) - (Word)splat(0.5f);
  const Word normal = (bits - kHalfRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const Word special = size == size ? Word{} + 0x7c00 : Word{} + 0x7e00;
  const Word result = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(result | ((Word)value >> 16 & 0x8000), Shorts<float>);
#endif
}

INLINE Shorts<float> to_bfloat(Vec<float> value) {
  const Words<float> bits = (Words<float>)value;
  const Words<float> rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Shorts<float>);
}

template <class T, class Element>
INLINE Vec<T> load_as(const char* source) {
  if constexpr (std::is_same_v<Element, Int8>) {
    return __builtin_convertvector(load_bytes<T>(source), Vec<T>);
  } else if constexpr (std::is_same_v<Element, Half>) {
    return __builtin_convertvector(from_half<T>(read_bytes<Shorts<T>>(source)), Vec<T>);
  } else if constexpr (std::is_same_v<Element, BFloat>) {
    const Words<T> bits = widen<T>(read_bytes<Shorts<T>>(source)) << 16;
    return __builtin_convertvector((Vec<T, float>)bits, Vec<T>);
  } else if constexpr (sizeof(Element) > sizeof(T)) {
    // A finite bias stays finite, or it would hide its key.
    const auto wide = read_bytes<Vec<T, Element>>(source);
    const Vec<T> narrow = __builtin_convertvector(wide, Vec<T>);
    const Vec<T> largest = splat(std::numeric_limits<T>::max());
    const Vec<T> zero_if_finite = __builtin_convertvector(wide - wide, Vec<T>);
    return zero_if_finite == 0 ? max(-largest, min(largest, narrow)) : narrow;
  } else {
    return __builtin_convertvector(read_bytes<Vec<T, Element>>(source), Vec<T>);
  }
}

// A vector whose 16-byte quads lie `offset` bytes after each of `starts`: most of a transpose's
// work across quads, done by the loads.
template <class T, class Element>
INLINE Vec<T> load_quads_as(const char* const* starts, Index offset) {
  constexpr int quads = kLanes<T> / kQuad<T>, bytes = kQuad<T> * sizeof(Element);
#if defined(ISA_AVX2)
  if constexpr (bytes == 16) {
    const auto quad = [&](int i) INLINE_LAMBDA { return read_bytes<__m128>(starts[i] + offset); };
    return (Vec<T>)_mm256_set_m128(quad(1), quad(0));
  }
  if constexpr (sizeof(T) == 4 && std::is_same_v<Element, BFloat>) {
    // Nothing but the loads crosses a quad.
    const auto quad = [&](int i) INLINE_LAMBDA {
      return _mm256_set1_epi64x(read_bytes<std::int64_t>(starts[i] + offset));
    };
    return (Vec<T>)_mm256_unpacklo_epi16(__m256i{}, _mm256_blend_epi32(quad(0), quad(1), 0xf0));
  }
#endif
  typename VectorOf<double, quads * bytes / 8>::type words = {};
  UNROLL for (int i = 0; i < quads * bytes / 8; ++i) {
    words[i] = read_bytes<double>(starts[i / (bytes / 8)] + offset + i % (bytes / 8) * 8);
  }
  return load_as<T, Element>(reinterpret_cast<const char*>(&words));
}

// Quad q of quads[i] is from key q * kQuad + i.
template <class T, class Element>
INLINE void load_quads(Vec<T>* quads, const char* keys, Index stride) {
  const char* starts[kLanes<T> / kQuad<T>];
  UNROLL for (int q = 0; q < kLanes<T> / kQuad<T>; ++q) starts[q] =
      opaque(keys + q * kQuad<T> * stride);
  UNROLL for (int i = 0; i < kQuad<T>; ++i) {
    quads[i] = load_quads_as<T, Element>(starts, i * stride);
  }
}

template <class T, class Element>
INLINE void store_as(char* target, Vec<T> value) {
  const auto converted = [&]() INLINE_LAMBDA {
    if constexpr (std::is_same_v<Element, Half>)
      return to_half(value);
    else if constexpr (std::is_same_v<Element, BFloat>)
      return to_bfloat(value);
    else
      return value;
  }();
  std::memcpy(target, &converted, sizeof converted);
}

// Up to one vector of elements that lie `stride` bytes apart; the other lanes are 0.
template <class T, class Element>
NOINLINE Vec<T> gather_as(const char* source, Index stride, int count) {
  char elements[kLanes<T> * sizeof(Element)] = {};
  for (int i = 0; i < std::min(count, kLanes<T>); ++i) {
    std::memcpy(elements + i * sizeof(Element), source + i * stride, sizeof(Element));
  }
  return load_as<T, Element>(elements);
}

template <class T, class... Indices>
T scalar_at(const Tensor& tensor, Indices... indices) {
  return with_element(tensor.type, [&]<class Element>(Element) -> T {
    return gather_as<T, Element>(tensor.at(indices...), 0, 1)[0];
  });
}

}  // namespace attention::ISA
