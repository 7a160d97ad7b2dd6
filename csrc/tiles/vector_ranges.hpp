// At the edge of a mask, a panel's vectors see different keys. Leaving out what a whole vector
// cannot see only leaves out zeros, so no bit changes.
#pragma once

#include "tiles/multiply.hpp"

namespace attention::ISA {

// Vector v takes keys [edges[v], edges[vectors + v]), counted from the first. The edges ascend.
struct VectorRanges {
  int vectors;
  int edges[2 * kTileVectors];
  int skipped = 0;  // vectors before these, which take no part; only if it is flat

  int keys() const { return edges[2 * vectors - 1]; }
  bool is_flat() const { return edges[vectors - 1] == 0 && edges[vectors] == keys(); }

  // Calls use(first key, keys, first vector, vectors) for each stretch of keys that the same
  // vectors take.
  template <class Use>
  INLINE void for_each(Use use) const {
    for (int i = 0; i < 2 * vectors - 1; ++i) {
      const int first = std::max(i + 1 - vectors, 0), count = edges[i + 1] - edges[i];
      if (count) use(edges[i], count, skipped + first, std::min(i + 1, vectors) - first);
    }
  }

  // As a register tile's steps.
  template <int Vectors, int Stretch = 0, class Run>
  INLINE void take(Run run) const {
    run(Fixed<std::max(Stretch + 1 - Vectors, 0)>(), Fixed<std::min(Stretch + 1, Vectors)>(),
        edges[Stretch + 1] - edges[Stretch]);
    if constexpr (Stretch < 2 * Vectors - 2) take<Vectors, Stretch + 1>(run);
  }
};

// A product with a row for each key. Cells outside the ranges keep what they held.
template <class Left, class Right, class Target>
void multiply_by_key(const VectorRanges& ranges, int steps, Left scalars, Right vectors,
                     Target result, TilePrefetch& prefetch) {
  ranges.for_each([&](int key, int keys, int vector, int width) {
    multiply({keys, width, steps}, scalars.from_row(key), vectors.from_vector(vector),
             result.from(key, vector), prefetch);
  });
}

// A product with a step for each key. Outside the ranges, the vectors must hold zeros.
template <class Left, class Right, class Target>
void multiply_over_keys(const VectorRanges& ranges, int rows, Left scalars, Right vectors,
                        Target result, TilePrefetch& prefetch) {
  int done = 0;
  with_constant<kTileVectors>(ranges.is_flat() ? 0 : ranges.vectors, [&](auto width) {
    if constexpr (constexpr int Rows = tile_rows(width.value); width.value > 1) {
      done = rows / Rows * Rows;
      register_tiles<Rows, width.value, Skip::nothing>(scalars, 0, done, vectors, 0, ranges, result,
                                                       prefetch);
    }
  });
  if (done == rows) return;
  multiply({rows - done, ranges.vectors, ranges.keys()}, scalars.from_row(done),
           vectors.from_vector(ranges.skipped), result.from(done, ranges.skipped), prefetch);
}

}  // namespace attention::ISA
