// Micro-kernels for a few rows of 16-bit integers times stored 8-bit or 4-bit ones. Each
// multiply-add takes two steps of a sum, and the sums are exact.
#pragma once

#include "products/integers_operands.hpp"

namespace attention::ISA {

constexpr int kMostKernelRows = kRegisters == 32 ? 8 : 6;  // two vectors of sums each
constexpr int kLeastColumns = 2 * kWidth;
constexpr float kMostFactor = 32767;

inline bool multiplies_integers() { return true; }

// `by_key` meets the columns of a group out of order. This is the one that it meets at `place`.
constexpr int column_at(int place, Type type) {
  if (type == Type::q8_0) return place / 4 * 4 + place % 2 * 2 + place % 4 / 2;
  if (type != Type::q4_0) return place;
  const int word = place % 32 / 8, nibble = place % 8 / 2;
  return place / 32 * 32 + 4 * word + place % 2 * 2 + nibble / 2 + nibble % 2 * 16;
}

template <Type Stored, int Rows, bool Vnni>
class IntegerKernel {
 public:
  // The matrix has a row for each step, and its columns lie across the lanes: V, or a block of K.
  // With an odd count of rows it reads one more, whose factor must be 0.
  static NOINLINE void by_step(const EvenRows& given, const Factors& all, const FloatSums& sums,
                               RunPrefetch& shared) {
    const EvenRows matrix = given;
    RunPrefetch ahead = shared;  // copies stay in registers
    for (int column = 0; column < matrix.columns; column += 2 * kWidth) {
      Vec<Pair> strip[Rows][2] = {};
      Factors factors = all;
      const char* source = matrix.first + column * kBitsEach / 8;
      const auto two_steps = [&]() INLINE_LAMBDA {
        Vec<Pair> vectors[2] = {};
        if constexpr (kBitsEach == 8) {
          load_byte_pairs(source, source + matrix.stride, vectors);
        } else {
          const Vec<Pair> bytes = as_signed(load_high_byte_pairs(source, source + matrix.stride));
          vectors[0] = field_of_each_half<4, 2>(bytes),
          vectors[1] = field_of_each_half<4, 3>(bytes);
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Vec<Pair> pair = factors.pair(row);
          UNROLL for (int v = 0; v < 2; ++v) {
            strip[row][v] = add_pair_products<Vnni>(strip[row][v], pair, vectors + v);
          }
        }
        source += 2 * matrix.stride, factors.integers += 2;
      };
      int steps = matrix.count;
      for (; steps >= 8; steps -= 8) {
        ahead.keep_up_bytes<with_scales<Stored>(8 * 2 * kWidth * kBitsEach / 8)>();
        UNROLL for (int i = 0; i < 4; ++i) two_steps();
      }
      for (; steps > 0; steps -= 2) two_steps();
      // In 4 bits, the second vector is from the second half of the columns.
      const int first = kBitsEach == 8 ? column : column / 2;
      const int apart = kBitsEach == 8 ? kWidth : matrix.columns / 2;
      UNROLL for (int row = 0; row < Rows; ++row) {
        if constexpr (kBitsEach == 8) put_lanes_in_order(strip[row]);
        UNROLL for (int v = 0; v < 2; ++v) {
          finish_sum(strip[row][v], splat(all.units[row]),
                     sums.first + row * sums.stride + first + v * apart, sums.adds);
        }
      }
    }
    shared = ahead;
  }

  // The matrix has a row for each key, in groups. They are transposed in registers, four bytes at
  // a time, so that the keys lie across the lanes.
  static NOINLINE void by_key(const EvenRows& given, const Factors& all, const FloatSums& sums,
                              RunPrefetch& shared) {
    const EvenRows keys = given;
    RunPrefetch ahead = shared;
    for (int key = 0; key < keys.count; key += kWidth) {
      Factors factors = all;
      const char* group = keys.first + key * keys.stride;
      for (int column = 0; column < keys.columns;
           column += kGroupColumns, group += group_bytes(Stored)) {
        Vec<Pair> dots[Rows] = {};
        UNROLL for (int at = 0; at < kGroupColumns * kBitsEach / 8; at += 16) {
          ahead.keep_up_bytes<with_scales<Stored>(16 * kWidth)>();
          Vec<float> words[4];
          load_quads<float, float>(words, group + kGroupScaleBytes + at, keys.stride);
          transpose_quads<float>(words);
          UNROLL for (int word = 0; word < 4; ++word) {
            const Vec<Pair> fields = as_signed((Vec<Pair>)words[word]);
            const auto add_field = [&]<int Field>(Fixed<Field>) INLINE_LAMBDA {
              const Vec<Pair> vector = field_of_each_half<kBitsEach, Field>(fields);
              UNROLL for (int row = 0; row < Rows; ++row) {
                dots[row] = add_pair_products<Vnni>(dots[row], factors.pair(row), &vector);
              }
              factors.integers += 2;
            };
            add_field(Fixed<0>()), add_field(Fixed<1>());
            if constexpr (kBitsEach == 4) add_field(Fixed<2>()), add_field(Fixed<3>());
          }
        }
        const Vec<float> scales = load_group_scales(group, keys.stride);
        UNROLL for (int row = 0; row < Rows; ++row) {
          finish_sum(dots[row], scales * all.units[row], sums.first + row * sums.stride + key,
                     column);
        }
      }
    }
    shared = ahead;
  }

 private:
  static constexpr int kBitsEach = bits_of(Stored);

  // q4_0 holds each integer plus 8.
  static INLINE Vec<Pair> as_signed(Vec<Pair> nibbles) {
    return Stored == Type::q4_0 ? nibbles ^ static_cast<Pair>(0x88888888) : nibbles;
  }
};

}  // namespace attention::ISA
