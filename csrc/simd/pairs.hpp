// Two 16-bit integers in each 32-bit lane, which x86 multiplies twice as fast as floats.
#pragma once

#include "runtime/processor.hpp"
#include "simd/elements.hpp"

namespace attention::ISA {

using Pair = std::int32_t;

#if defined(ISA_AVX2) || defined(ISA_AVX512)
constexpr bool kMayHaveVnni = true;

// It is a matter of one instruction, which gives the same bits, so it needs no build of its own.
inline bool has_vnni() {
  return kVectorBytes == 64 ? processor().avx512_vnni : processor().avx_vnni;
}
#else
constexpr bool kMayHaveVnni = false;
inline bool has_vnni() { return false; }
#endif

// NEON's widening multiplies take as many instructions as its float ones. So does AVX-512 without
// VNNI, where a multiply and its add share the two units that floats have.
inline bool pairs_are_faster() {
#if defined(ISA_NEON)
  return false;
#elif defined(ISA_AVX512)
  return has_vnni();
#else
  return true;
#endif
}

// The nearest integers to `low * low_factor` and `high * high_factor`, which must fit.
INLINE Vec<Pair> round_to_pairs(Vec<float> low, Vec<float> low_factor, Vec<float> high,
                                Vec<float> high_factor) {
  const Vec<float> rounder = splat(0x1.8p23f);  // leaves the integer in the lowest bits
  const auto first = (Words<float>)fma(low, low_factor, rounder);
  const auto second = (Words<float>)fma(high, high_factor, rounder) << 16;
#if defined(ISA_AVX2)
  return (Vec<Pair>)_mm256_blend_epi16((__m256i)first, (__m256i)second, 0xaa);
#else
  return (Vec<Pair>)((first & 0xffff) | second);
#endif
}

// sum + a.low * b.low + a.high * b.high. With `InMemory`, `*b` takes no register.
template <bool Vnni, bool InMemory = false>
INLINE Vec<Pair> add_pair_products(Vec<Pair> sum, Vec<Pair> a, const Vec<Pair>* b) {
#if defined(ISA_AVX512)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(*b));
  return sum;
#elif defined(ISA_AVX2)
  Vec<Pair> products;
  if constexpr (Vnni) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(*b));
  } else if constexpr (InMemory) {
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "m"(*b));
  } else {
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(*b));
  }
  return sum;
#elif defined(__x86_64__) && !defined(PORTABLE_LANES16)
  return (Vec<Pair>)_mm_add_epi32((__m128i)sum, _mm_madd_epi16((__m128i)a, (__m128i)*b));
#else
  const auto low = [](Vec<Pair> x)
                       INLINE_LAMBDA { return (Vec<Pair>)((Words<float>)x << 16) >> 16; };
  return (Vec<Pair>)((Words<float>)sum + (Words<float>)(low(a) * low(*b)) +
                     (Words<float>)((a >> 16) * (*b >> 16)));
#endif
}

}  // namespace attention::ISA
