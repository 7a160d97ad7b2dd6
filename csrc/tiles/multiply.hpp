// The one matrix product behind prefill and backward:
//   result[row][vector] = sum over steps, in order, of scalars[row][step] * vectors[step][vector]
#pragma once

#include "sources/tile_prefetch.hpp"

namespace attention::ISA {

// A register tile is 3 vectors by 4 rows, or by 8 with 32 registers: 12 or 24 sums, 3 loaded
// vectors and one broadcast. Narrower tiles take more rows to keep the multiply-add units busy.
constexpr int kTileVectors = 3;
constexpr int tile_rows(int vectors) { return kRegisters == 32 || vectors == 1 ? 8 : 12 / vectors; }

// Fewer instructions a step, which counts when the core is shared with another thread.
constexpr int kUnroll = kRegisters == 32 ? 2 : 4;
// The multiply-adds of vectors that go with one step of a prefetch.
constexpr int kWorkPerPrefetch = kUnroll * kTileVectors * tile_rows(kTileVectors);

// A stride is an Index, or this where it is known when compiling, which saves the inner loop work.
template <int Count>
using Fixed = std::integral_constant<int, Count>;

template <class T, class RowStride, class StepStride>
struct Scalars {
  using Value = T;
  const T* data;
  [[no_unique_address]] RowStride row_stride;
  [[no_unique_address]] StepStride step_stride;

  INLINE Scalars from_row(Index row) const {
    return {data + row * row_stride, row_stride, step_stride};
  }
  INLINE T operator[](Index row) const { return data[row * row_stride]; }
  INLINE void next_step() { data += step_stride; }
};

template <class T, class Stride = Index>
struct PackedVectors {
  const T* data;
  [[no_unique_address]] Stride stride = {};

  INLINE PackedVectors from_vector(int vector) const { return {data + vector * kLanes<T>, stride}; }
  INLINE Vec<T> operator[](int vector) const { return load(data + vector * kLanes<T>); }
  INLINE void next_step() { data += stride; }
};

// What becomes of a sum. `rescale` adds to what was there times a factor for each lane.
enum class Into { overwrite, add, rescale };

template <class T, Into How, class Stride = Index>
struct Result {
  T* data;
  [[no_unique_address]] Stride stride = {};
  const T* factors = nullptr;

  INLINE Result from(Index row, int vector) const {
    const Index factor = How == Into::rescale ? vector * kLanes<T> : 0;
    return {data + row * stride + vector * kLanes<T>, stride, factors + factor};
  }

  // Sums that a tile adds to are in L2 by then.
  template <int Rows, int Vectors>
  INLINE void warm() const {
    if (How == Into::overwrite) return;
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int at = 0; at < Vectors * kVectorBytes; at += kCacheLine)
          __builtin_prefetch(data + row * stride + at / sizeof(T));
    }
  }

  INLINE void finish(Index row, Index vector, Vec<T> sum) const {
    T* target = data + row * stride + vector * kLanes<T>;
    if (How == Into::add) sum += load(target);
    if (How == Into::rescale) sum = fma(load(target), load(factors + vector * kLanes<T>), sum);

    store(target, sum);
  }
};

// 0 * NaN is NaN, so where a hidden operand may not be finite its pair is left out instead. Such
// pairs carry this weight, which is harmless in a plain product and which exp never gives.
template <class T>
constexpr T kHiddenWeight = T(-0.0);

enum class Skip { nothing, hidden_scalars, hidden_vectors };

template <Skip Which, class T>
INLINE Vec<T> add_term(Vec<T> sum, Vec<T> scalar, Vec<T> vector) {
  if constexpr (Which == Skip::nothing) return fma_in_place(scalar, vector, sum);
  const Bits<T> weight = (Bits<T>)(Which == Skip::hidden_scalars ? scalar : vector);
  return weight == (Bits<T>)splat(kHiddenWeight<T>) ? sum : fma(scalar, vector, sum);
}

// The sizes of a product. There is at least one step.
struct Extent {
  int rows, vectors, steps;
};

// `steps` is their number, or VectorRanges.
template <int Rows, int Vectors, Skip Which, class Left, class Right, class Steps, class Target>
INLINE void register_tile(Left scalars, Right vectors, const Steps& steps, Target result,
                          TilePrefetch& prefetch) {
  using T = typename Left::Value;
  Vec<T> sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec<T>{};
  }
  const auto step = [&]<int First, int End>(Fixed<First>, Fixed<End>) INLINE_LAMBDA {
    Vec<T> loaded[Vectors];
    UNROLL for (int v = First; v < End; ++v) loaded[v] = vectors[v];
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> scalar = splat(scalars[r]);
      UNROLL for (int v = First; v < End; ++v) {
        sums[r][v] = add_term<Which, T>(sums[r][v], scalar, loaded[v]);
      }
    }
    scalars.next_step();
    vectors.next_step();
  };
  const auto run = [&](auto first, auto end, int count) INLINE_LAMBDA {
    if constexpr (Which == Skip::nothing && Rows == tile_rows(Vectors)) {
      if (count && !prefetch.is_done()) {
        for (auto cursor = prefetch.take(count / kUnroll); count >= kUnroll; count -= kUnroll) {
          cursor.step();
          UNROLL for (int i = 0; i < kUnroll; ++i) step(first, end);
        }
      }
      for (; end - first == Vectors && count >= kUnroll; count -= kUnroll) {
        UNROLL for (int i = 0; i < kUnroll; ++i) step(first, end);
      }
    }
    for (; count > 0; --count) step(first, end);
  };
  result.template warm<Rows, Vectors>();
  if constexpr (std::is_same_v<Steps, int>) {
    run(Fixed<0>(), Fixed<Vectors>(), steps);
  } else {
    steps.template take<Vectors>(run);
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) result.finish(r, v, sums[r][v]);
  }
}

// Register tiles over rows [row, end) of the vectors from `vector` on.
template <int Rows, int Vectors, Skip Which, class Left, class Right, class Steps, class Target>
NOINLINE void register_tiles(Left scalars, int row, int end, Right vectors, int vector, Steps steps,
                             Target result, TilePrefetch& prefetch) {
  vectors = vectors.from_vector(vector);
  for (; row < end; row += Rows) {
    register_tile<Rows, Vectors, Which>(scalars.from_row(row), vectors, steps,
                                        result.from(row, vector), prefetch);
  }
}

// How many of the vectors left to take next; 2 + 2 beats 3 + 1.
constexpr int next_width(int vectors) { return vectors == 4 ? 2 : std::min(vectors, kTileVectors); }

template <Skip Which = Skip::nothing, class Left, class Right, class Target>
void multiply(Extent extent, Left scalars, Right vectors, Target result, TilePrefetch& prefetch) {
  constexpr bool plain = Which == Skip::nothing;  // the others are rare, so they get few shapes
  for (int vector = 0, width; vector < extent.vectors; vector += width) {
    width = plain ? next_width(extent.vectors - vector) : 1;
    with_constant<plain ? kTileVectors : 1>(width, [&](auto columns) {
      constexpr int Vectors = decltype(columns)::value, Rows = plain ? tile_rows(Vectors) : 4;
      const auto run = [&](auto rows, int begin, int end) {
        register_tiles<decltype(rows)::value, Vectors, Which>(scalars, begin, end, vectors, vector,
                                                              extent.steps, result, prefetch);
      };
      const int whole = extent.rows / Rows * Rows;
      if (whole) run(std::integral_constant<int, Rows>(), 0, whole);
      with_constant<Rows - 1>(extent.rows - whole,
                              [&](auto rows) { run(rows, whole, extent.rows); });
    });
  }
}

}  // namespace attention::ISA
