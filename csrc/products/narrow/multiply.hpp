// The micro-kernel of the narrow products.
//
// F::with_dot(action) calls action(Dot()) for the instruction that this CPU has, and
// Dot::add<Row, Vector>(sum, scalars, vectors) adds the products of one word of each.
#pragma once

#include "products/narrow/rounded.hpp"

namespace attention::ISA {

// Operands are padded to whole vectors of rows, so one height of register tile serves them all.
constexpr int kNarrowRows = std::min(tile_rows(kTileVectors), kWidth);

// Vectors [first, end) of a right operand.
struct VectorSpan {
  int first, end;
};

// The floats that a product makes, [row][lane]. A score adds its lane's term to the product; a sum
// is multiplied by that term, and then takes the product.
template <bool IsSum>
struct NarrowResult {
  float* data;
  Index stride;
  const float* lane_terms;  // null for 1, in a sum
};

template <int Count, class Action>
INLINE void for_each_constant(Action action) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      INLINE_LAMBDA { (action(Fixed<I>()), ...); }(std::make_integer_sequence<int, Count>());
}

template <class Dot, int Vectors, class F, Side Right, bool IsSum>
NOINLINE void narrow_tiles(const Rounded<F, Side::left>& left, int rows,
                           const Rounded<F, Right>& right, int lane, NarrowResult<IsSum> result,
                           TilePrefetch& prefetch) {
  constexpr bool kHasTerms = !F::kIsFloat && (Right == Side::weights || F::offset(Right));
  alignas(kCacheLine) float units[Vectors * kWidth], lacks[Vectors * kWidth],
      terms[Vectors * kWidth];
  UNROLL for (int at = 0; at < Vectors * kWidth; at += kWidth) {
    store(units + at, load(right.units() + lane + at));
    if (kHasTerms) store(lacks + at, load(right.terms() + lane + at));
    store(terms + at, result.lane_terms ? load(result.lane_terms + lane + at) : splat(1.0f));
  }
  for (int row = 0; row < rows; row += kNarrowRows) {
    const Packed *scalars = left.at(row), *vectors = right.at(lane);
    float* const target = result.data + row * result.stride + lane;
    if (IsSum)
      Result<float, Into::add>{target, result.stride}.template warm<kNarrowRows, Vectors>();
    Vec<Packed> sums[kNarrowRows][Vectors];
    UNROLL for (int i = 0; i < kNarrowRows * Vectors; ++i) sums[i / Vectors][i % Vectors] =
        Vec<Packed>{};
    const auto step = [&]() INLINE_LAMBDA {
      for_each_constant<kNarrowRows * Vectors>([&](auto i) INLINE_LAMBDA {
        constexpr int r = i.value / Vectors, v = i.value % Vectors;
        sums[r][v] = Dot::template add<r, v>(sums[r][v], scalars, vectors);
      });
      scalars += left.kStrip, vectors += right.kStrip;
    };
    int count = left.words();
    if (!prefetch.is_done()) {
      for (auto cursor = prefetch.take(count / kUnroll); count >= kUnroll; count -= kUnroll) {
        cursor.step();
        UNROLL for (int i = 0; i < kUnroll; ++i) step();
      }
    }
    for (; count >= kUnroll; count -= kUnroll) {
      UNROLL for (int i = 0; i < kUnroll; ++i) step();
    }
    for (; count > 0; --count) step();

    const float *const row_units = left.units() + row, *const row_sums = left.terms() + row;
    UNROLL for (int r = 0; r < kNarrowRows; ++r) {
      const Vec<float> unit = splat(row_units[r]), row_sum = splat(kHasTerms ? row_sums[r] : 0);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* const cell = target + r * result.stride + v * kWidth;
        Vec<float> x =
            F::kIsFloat ? (Vec<float>)sums[r][v] : __builtin_convertvector(sums[r][v], Vec<float>);
        if (kHasTerms) x = fma(row_sum, load(lacks + v * kWidth), x);
        const Vec<float> term = load(terms + v * kWidth);
        store(cell, fma(x * load(units + v * kWidth), unit, IsSum ? load(cell) * term : term));
      }
    }
  }
}

// result[row][lane] for so many lanes of `left`, which are its rows.
template <class F, Side Right, bool IsSum>
void multiply_narrow(const Rounded<F, Side::left>& left, int rows, const Rounded<F, Right>& right,
                     VectorSpan span, NarrowResult<IsSum> result, TilePrefetch& prefetch) {
  F::with_dot([&]<class Dot>(Dot) {
    for (int vector = span.first, width; vector < span.end; vector += width) {
      width = std::min(span.end - vector, kTileVectors - vector % kTileVectors);
      with_constant<kTileVectors>(width, [&](auto vectors) {
        narrow_tiles<Dot, vectors.value>(left, rows, right, vector * kWidth, result, prefetch);
      });
    }
  });
}

}  // namespace attention::ISA
