// Decode's product with V. Columns lie across the lanes, and each is summed key by key, as in
// prefill.
#pragma once

#include "sources/run_prefetch.hpp"
#include "tiles/score_rows.hpp"

namespace attention {

template <class T, class Element, int Count>
class ValueProduct {
 public:
  // Carries on `sums`, which is [row][values.columns].
  static NOINLINE void add(EvenRows values, const T* weights, T* sums, RunPrefetch ahead) {
    add_strips<kVectors>(values, 0, weights, sums, ahead);
  }

 private:
  static constexpr int kMostSums = kRegisters * 3 / 4;
  // Rows that leave room for only one vector each go in two passes, which takes fewer loads.
  static constexpr int kPasses = 2 * Count > kMostSums ? 2 : 1;
  static constexpr int kRows = ceil_div(Count, kPasses);
  static constexpr int kVectors =
      kMostSums / kRows == 3 ? 3 : std::bit_floor<unsigned>(std::min(8, kMostSums / kRows));

  // Strips of `Vectors` from `column` on, and then narrower ones; 2 + 2 beats 3 + 1.
  template <int Vectors>
  static INLINE void add_strips(EvenRows values, int column, const T* weights, T* sums,
                                RunPrefetch& ahead) {
    for (int left = (values.columns - column) / kLanes<T>;
         left >= Vectors && (Vectors != 3 || left != 4);
         left -= Vectors, column += Vectors * kLanes<T>) {
      add_strip<kRows, Vectors>(values, column, weights, sums, ahead);
      if constexpr (kPasses == 2) {
        add_strip<Count - kRows, Vectors>(values, column, weights + kRows * ScoreRows<T>::kStride,
                                          sums + kRows * values.columns, ahead);
      }
    }
    if constexpr (Vectors > 1) add_strips<(Vectors + 1) / 2>(values, column, weights, sums, ahead);
  }

  template <int Rows, int Vectors>
  static INLINE void add_strip(EvenRows values, int column, const T* weights, T* sums,
                               RunPrefetch& ahead) {
    constexpr int kBytes = kLanes<T> * sizeof(Element);
    constexpr int kUnroll = Vectors == 1 ? 1 : Vectors * kBytes >= 4 * kCacheLine ? 2 : 4;
    Vec<T> strip[Rows][Vectors];
    const auto each_sum = [&](auto action) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
        const int row = i / Vectors, v = i % Vectors;
        action(strip[row][v], sums + row * values.columns + column + v * kLanes<T>);
      }
    };
    const char* value = values.first + column * sizeof(Element);
    const auto step = [&]() INLINE_LAMBDA {
      UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
        // Whichever are fewer, weights or vectors, wait in registers for the others.
        const int row = Rows < Vectors ? i % Rows : i / Vectors;
        const int v = Rows < Vectors ? i / Rows : i % Vectors;
        strip[row][v] = fma_in_place(splat(weights[row * ScoreRows<T>::kStride]),
                                     load_as<T, Element>(value + v * kBytes), strip[row][v]);
      }
      value += values.stride;
      ++weights;
    };
    each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { sum = load(place); });
    int steps = values.count;
    for (; steps >= kUnroll; steps -= kUnroll) {
      ahead.keep_up<Element, kUnroll * Vectors * kLanes<T> / kPasses>();
      UNROLL for (int i = 0; i < kUnroll; ++i) step();
    }
    for (; kUnroll > 1 && steps > 0; --steps) step();
    each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { store(place, sum); });
  }
};

}  // namespace attention
