// Narrow integers in 32-bit lanes: mostly two of 16 bits, which x86 multiplies twice as fast as
// floats.
#pragma once

#include "runtime/processor.hpp"
#include "simd/elements.hpp"

namespace attention::ISA {

using Pair = std::int32_t;
constexpr int kWidth = kLanes<Pair>;
using HalfLanes = VectorOf<std::int16_t, 2 * kWidth>::type;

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

// In AVX-512 without VNNI, a multiply and its add share the two units that floats have. Pairs then
// gain only on stored integers, which they need not widen. NEON's widening multiplies take as many
// instructions as its float ones.
inline bool pairs_are_faster() {
#if defined(ISA_AVX512) || defined(ISA_NEON)
  return has_vnni();
#elif defined(ISA_AVX2)
  return has_vnni() || !processor().one_integer_multiplier;
#else
  return true;
#endif
}

// The nearest integers to `x * factor`, which must fit.
INLINE Shorts<float> round_to_shorts(Vec<float> x, Vec<float> factor) {
  return __builtin_convertvector((Words<float>)fma(x, factor, splat(0x1.8p23f)), Shorts<float>);
}

INLINE Vec<Pair> lane_numbers() {
  Vec<Pair> numbers = {};
  UNROLL for (int i = 0; i < kWidth; ++i) numbers[i] = i;
  return numbers;
}

template <int Span>
constexpr unsigned across(int lane) {
  return lane ^ Span;
}

// All lanes joined by `join`, in every lane.
template <int Span = kWidth / 2, class V, class Join>
INLINE V across_lanes(V x, Join join) {
  constexpr auto lanes = std::make_integer_sequence<int, kWidth>();
  x = join(x, (V)shuffle<across<Span>, Pair>((Vec<Pair>)x, (Vec<Pair>)x, lanes));
  if constexpr (Span > 1) return across_lanes<Span / 2>(x, join);
  return x;
}

// Each 16 bits hold signed integers of `Bits`. This is one of them, counted from the lowest.
template <int Bits, int Field>
INLINE Vec<Pair> field_of_each_half(Vec<Pair> x) {
  using Unsigned = VectorOf<std::uint16_t, 2 * kWidth>::type;
  return (Vec<Pair>)((HalfLanes)((Unsigned)x << (16 - Bits * (Field + 1))) >> (16 - Bits));
}

// Lane i is the pair (low[i], high[i]), with each byte in the upper half of its 16 bits.
INLINE Vec<Pair> load_high_byte_pairs(const char* low, const char* high) {
#if defined(ISA_AVX2)
  const auto spread = [](const char* bytes) INLINE_LAMBDA {
    return _mm256_set1_epi64x(read_bytes<std::int64_t>(bytes));
  };
  const __m256i order =
      _mm256_setr_epi8(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7,  //
                       8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15);
  return (Vec<Pair>)_mm256_shuffle_epi8(_mm256_unpacklo_epi8(spread(low), spread(high)), order);
#else
  return (Vec<Pair>)(((Words<float>)load_bytes<float>(low) << 8 & 0xffff) |
                     (Words<float>)load_bytes<float>(high) << 24);
#endif
}

// Two vectors of the pairs (low[i], high[i]). Their lanes are out of order, in the way that
// x86's unpacking leaves them, until `put_lanes_in_order`.
INLINE void load_byte_pairs(const char* low, const char* high, Vec<Pair> (&pairs)[2]) {
#if defined(ISA_AVX512)
  const __m512i a = _mm512_cvtepi8_epi16(read_bytes<__m256i>(low)),
                b = _mm512_cvtepi8_epi16(read_bytes<__m256i>(high));
  pairs[0] = (Vec<Pair>)_mm512_unpacklo_epi16(a, b),
  pairs[1] = (Vec<Pair>)_mm512_unpackhi_epi16(a, b);
#elif defined(ISA_AVX2)
  const __m256i a = _mm256_cvtepi8_epi16(read_bytes<__m128i>(low)),
                b = _mm256_cvtepi8_epi16(read_bytes<__m128i>(high));
  pairs[0] = (Vec<Pair>)_mm256_unpacklo_epi16(a, b),
  pairs[1] = (Vec<Pair>)_mm256_unpackhi_epi16(a, b);
#else
  pairs[0] = pairs[1] = Vec<Pair>{};
  UNROLL for (int i = 0; i < 2 * kWidth; ++i) {
    const auto half = [&](const char* bytes)
                          INLINE_LAMBDA { return static_cast<std::int8_t>(bytes[i]); };
    pairs[i / 4 % 2][i / 8 * 4 + i % 4] = half(high) * 65536 | (half(low) & 0xffff);
  }
#endif
}

template <int Vector>
constexpr unsigned zip_quads(int lane) {
  const int i = Vector * kWidth + lane;
  return i / 4 % 2 * kWidth + i / 8 * 4 + i % 4;
}

INLINE void put_lanes_in_order(Vec<Pair> (&sums)[2]) {
  constexpr auto lanes = std::make_integer_sequence<int, kWidth>();
  const Vec<Pair> a = sums[0], b = sums[1];
  sums[0] = shuffle<zip_quads<0>, Pair>(a, b, lanes),
  sums[1] = shuffle<zip_quads<1>, Pair>(a, b, lanes);
}

// sum + a.low * b.low + a.high * b.high. With `InMemory`, `*b` takes no register.
template <bool Vnni, bool InMemory = false>
INLINE Vec<Pair> add_pair_products(Vec<Pair> sum, Vec<Pair> a, const Vec<Pair>* b) {
#if defined(ISA_AVX512)
  if constexpr (Vnni) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(*b));
  } else {
    Vec<Pair> products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(*b));
  }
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

#if defined(ISA_NEON)
// The library is built for any Arm CPU, so the assembler must be told of a later instruction.
#if defined(__clang__)
#define ARM_EXTENSION(name) ".arch_extension " name "\n"
#else
#define ARM_EXTENSION(name) ".arch armv8.2-a+" name "\n"
#endif

// In each lane, sum + its four signed bytes times those of one word of `words`.
template <int Word>
INLINE Vec<Pair> add_byte_products(Vec<Pair> sum, Vec<Pair> bytes, Vec<Pair> words) {
  asm(ARM_EXTENSION("dotprod") "sdot %0.4s, %1.16b, %2.4b[%3]"
      : "+w"(sum)
      : "w"(bytes), "w"(words), "i"(Word));
  return sum;
}
#endif

}  // namespace attention::ISA
