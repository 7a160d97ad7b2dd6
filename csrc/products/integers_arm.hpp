// integers_kernels.hpp for Arm, which multiplies bytes four to a lane but 16-bit integers no faster
// than floats. So each factor is split into a high and a low byte, with a sum for each.
#pragma once

#include "products/integers_operands.hpp"

namespace attention::ISA {

constexpr int kMostKernelRows = 3;        // eight vectors of sums each
constexpr int kLeastColumns = 32;         // 16 bytes of a row, in 4 bits
constexpr float kMostFactor = 127 * 256;  // so that a negative low byte leaves room in the high one

constexpr int column_at(int place, Type) { return place; }

inline bool multiplies_integers() { return processor().arm_dot; }

template <Type Stored, int Rows, bool>
class IntegerKernel {
 public:
  // It reads up to three rows more than the matrix has, with factors of 0.
  static NOINLINE void by_step(const EvenRows& given, const Factors& factors, const FloatSums& sums,
                               RunPrefetch& shared) {
    const EvenRows matrix = given;
    const Split split(factors, matrix.count);
    RunPrefetch ahead = shared;
    const int row_bytes = matrix.columns * kBitsEach / 8;
    for (int column = 0; column < matrix.columns; column += 16) {
      Sums strip[Rows][4] = {};
      const char* source = matrix.first + column % row_bytes;
      const bool is_high = column >= row_bytes;
      for (int step = 0; step < matrix.count; step += 4, source += 4 * matrix.stride) {
        ahead.keep_up_bytes<with_scales<Stored>(4 * 16 * kBitsEach / 8)>();
        int8x16_t rows[4];
        UNROLL for (int i = 0; i < 4; ++i) rows[i] = bytes_at(source + i * matrix.stride, is_high);
        const int8x16x2_t even = vzipq_s8(rows[0], rows[2]), odd = vzipq_s8(rows[1], rows[3]);
        UNROLL for (int half = 0; half < 2; ++half) {
          const int8x16x2_t words = vzipq_s8(even.val[half], odd.val[half]);
          UNROLL for (int i = 0; i < 2 * Rows; ++i) {
            strip[i / 2][2 * half + i % 2].add((Vec<Pair>)words.val[i % 2], split.at(i / 2, step));
          }
        }
      }
      UNROLL for (int i = 0; i < 4 * Rows; ++i) {
        strip[i / 4][i % 4].finish(splat(factors.units[i / 4]),
                                   sums.first + i / 4 * sums.stride + column + i % 4 * kWidth,
                                   sums.adds);
      }
    }
    shared = ahead;
  }

  static NOINLINE void by_key(const EvenRows& given, const Factors& factors, const FloatSums& sums,
                              RunPrefetch& shared) {
    const EvenRows keys = given;
    const Split split(factors, keys.columns);
    RunPrefetch ahead = shared;
    for (int key = 0; key < keys.count; key += kWidth) {
      const char* group = keys.first + key * keys.stride;
      for (int column = 0; column < keys.columns;
           column += kGroupColumns, group += group_bytes(Stored)) {
        Sums dots[Rows] = {};
        ahead.keep_up_bytes<kWidth * group_bytes(Stored)>();
        UNROLL for (int half = 0; half < 2; ++half) {
          const char* first = group + kGroupScaleBytes + (kBitsEach == 8 ? 16 * half : 0);
          Vec<float> words[4];
          UNROLL for (int i = 0; i < 4; ++i) words[i] =
              (Vec<float>)bytes_at(first + i * keys.stride, half);
          transpose_quads<float>(words);
          UNROLL for (int i = 0; i < 4 * Rows; ++i) {
            dots[i % Rows].add((Vec<Pair>)words[i / Rows],
                               split.at(i % Rows, column + 16 * half + i / Rows * 4));
          }
        }
        const Vec<float> scales = load_group_scales(group, keys.stride);
        UNROLL for (int row = 0; row < Rows; ++row) {
          dots[row].finish(scales * factors.units[row], sums.first + row * sums.stride + key,
                           column);
        }
      }
    }
    shared = ahead;
  }

 private:
  static constexpr int kBitsEach = bits_of(Stored);

  // For each four steps, their low bytes and then their high ones.
  class Split {
   public:
    Split(const Factors& factors, int steps) {
      const uint16x4_t places = {0, 1, 2, 3};
      for (int row = 0; row < Rows; ++row) {
        for (int step = 0; step < steps; step += 4) {
          uint16x4_t x = vld1_u16(factors.integers + row * kFactorStride + step);
          x &= (uint16x4_t)(places < std::uint16_t(steps - step));
          const uint8x8_t bytes = (uint8x8_t)((x + 128) ^ 128);
          vst1_u8(bytes_[row] + 2 * step, vtbl1_u8(bytes, uint8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
        }
      }
    }

    INLINE Vec<Pair> at(int row, int step) const {
      return (Vec<Pair>)vcombine_u8(vld1_u8(bytes_[row] + 2 * step), uint8x8_t{});
    }

   private:
    std::uint8_t bytes_[Rows][2 * kMostSteps];
  };

  struct Sums {
    Vec<Pair> low, high;

    INLINE void add(Vec<Pair> stored, Vec<Pair> factors) {
      low = add_byte_products<0>(low, stored, factors);
      high = add_byte_products<1>(high, stored, factors);
    }

    INLINE void finish(Vec<float> unit, float* target, bool adds) const {
      finish_sum(high * 256 + low, kBitsEach == 8 ? unit : unit / 16, target, adds);
    }
  };

  // In 4 bits, the low or the high halves, times 16. q4_0 holds each plus 8.
  static INLINE int8x16_t bytes_at(const char* source, bool is_high) {
    const auto bytes = read_bytes<uint8x16_t>(source);
    if (kBitsEach == 8) return (int8x16_t)bytes;
    const uint8x16_t nibbles = vshlq_u8(bytes, vdupq_n_s8(is_high ? 0 : 4)) & 0xf0;
    return (int8x16_t)(Stored == Type::q4_0 ? nibbles ^ 0x80 : nibbles);
  }
};

}  // namespace attention::ISA
