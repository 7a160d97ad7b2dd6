// The one matrix product behind every kernel:
//   result[row][vector] = sum over steps, in order, of scalars[row][step] * vectors[step][vector]
#pragma once

#include "elements.hpp"
#include "lookahead.hpp"

namespace attention {

// A register tile is 3 vectors by 4 rows, or by 8 with 32 registers: 12 or 24 sums, 3 loaded
// vectors and one broadcast. Narrower tiles take more rows to keep the multiply-add units busy.
constexpr int kTileVectors = 3;
constexpr int tile_rows(int vectors) { return kRegisters == 32 || vectors == 1 ? 8 : 12 / vectors; }

template <class T>
struct Scalars {
  const T* data;
  Index row_stride, step_stride;
};

template <class T>
struct PackedVectors {
  const T* data;
  Index stride;
  INLINE Vec<T> operator()(Index step, Index vector) const {
    return load(data + step * stride + vector * kLanes<T>);
  }
};

// Rows of the caller's array, read where they lie.
template <class T, class Element>
struct VectorsInPlace {
  char* const* rows;
  INLINE Vec<T> operator()(Index step, Index vector) const {
    return load_as<T, Element>(rows[step] + vector * (kLanes<T> * sizeof(Element)));
  }
};

// What becomes of a finished sum. The last two first multiply what was there by a factor.
enum class Into { overwrite, add, rescale_lanes, rescale_rows };

template <class T, Into How>
struct Result {
  T* data;
  Index stride;
  const T* factors = nullptr;

  INLINE void operator()(Index row, Index vector, Vec<T> sum) const {
    T* target = data + row * stride + vector * kLanes<T>;
    if (How == Into::add) sum += load(target);
    if (How == Into::rescale_lanes)
      sum = fma(load(target), load(factors + vector * kLanes<T>), sum);
    if (How == Into::rescale_rows) sum = fma(load(target), splat(factors[row]), sum);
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
  if constexpr (Which == Skip::nothing) return fma(scalar, vector, sum);
  const Bits<T> weight = (Bits<T>)(Which == Skip::hidden_scalars ? scalar : vector);
  return weight == (Bits<T>)splat(kHiddenWeight<T>) ? sum : fma(scalar, vector, sum);
}

template <int Rows, int Vectors, Skip Which, bool Streaming, class T, class Source, class Target>
INLINE void register_tile(Scalars<T> scalars, int row, Source vectors, int vector, int steps,
                          Target result, Lookahead& lookahead) {
  Vec<T> sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec<T>{};
  }
  const T* column = scalars.data + row * scalars.row_stride;
  Index step = 0;
  do {
    lookahead.tick();
    const Index stop = Streaming ? std::min<Index>(step + 8, steps) : steps;
    do {
      Vec<T> loaded[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = vectors(step, vector + v);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec<T> scalar = splat(column[r * scalars.row_stride]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = add_term<Which, T>(sums[r][v], scalar, loaded[v]);
        }
      }
      column += scalars.step_stride;
    } while (++step < stop);
  } while (Streaming && step < steps);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) result(row + r, vector + v, sums[r][v]);
  }
}

template <int Rows, int Vectors, Skip Which, bool Streaming, class T, class Source, class Target>
NOINLINE void register_tiles(Scalars<T> scalars, int row, int end, Source vectors, int vector,
                             int steps, Target result, Lookahead& lookahead) {
  for (; row < end; row += Rows) {
    register_tile<Rows, Vectors, Which, Streaming>(scalars, row, vectors, vector, steps, result,
                                                   lookahead);
  }
}

// How many of the vectors left to take next; 2 + 2 beats 3 + 1.
constexpr int next_width(int vectors) { return vectors == 4 ? 2 : std::min(vectors, kTileVectors); }

// The sizes of a product. There is at least one step.
struct Extent {
  int rows, vectors, steps;
};

// `Streaming` is for a product that waits on memory, and prefetches every few steps.
template <Skip Which = Skip::nothing, bool Streaming = false, class T, class Source, class Target>
void multiply(Extent extent, Scalars<T> scalars, Source vectors, Target result,
              Lookahead& lookahead) {
  constexpr bool plain = Which == Skip::nothing;  // the others are rare, so they get few shapes
  for (int vector = 0, width; vector < extent.vectors; vector += width) {
    width = plain ? next_width(extent.vectors - vector) : 1;
    with_constant<plain ? kTileVectors : 1>(width, [&](auto columns) {
      constexpr int Vectors = decltype(columns)::value, Rows = plain ? tile_rows(Vectors) : 4;
      const auto run = [&](auto rows, int begin, int end) {
        register_tiles<decltype(rows)::value, Vectors, Which, Streaming>(
            scalars, begin, end, vectors, vector, extent.steps, result, lookahead);
      };
      const int whole = extent.rows / Rows * Rows;
      if (whole) run(std::integral_constant<int, Rows>(), 0, whole);
      with_constant<Rows - 1>(extent.rows - whole,
                              [&](auto rows) { run(rows, whole, extent.rows); });
    });
  }
}

// `multiply`, leaving hidden pairs out if `careful`.
template <Skip Which, class... Arguments>
void multiply_visible(bool careful, Arguments&&... arguments) {
  if (careful) return multiply<Which>(arguments...);
  multiply(arguments...);
}

}  // namespace attention
