// Decode's micro-kernel for a few rows times a matrix that is read where it lies: V, or a block of
// K. The matrix's columns lie across the lanes, and each is summed step by step, as in prefill.
#pragma once

#include "sources/run_prefetch.hpp"
#include "tiles/score_rows.hpp"

namespace attention::ISA {

template <class T>
struct RowSums {
  enum Way { overwrite, carry_on, add };

  T* first;
  int stride;
  Way way;
};

template <class T, class Element, int Count>
class ByRow {
 public:
  // `rows` is [Count][ScoreRows::kStride]. The matrix's columns are whole vectors, or in int4
  // pairs.
  static NOINLINE void multiply(const EvenRows& matrix, const T* rows, const RowSums<T>& sums,
                                RunPrefetch& shared) {
    RunPrefetch ahead = shared;  // a copy stays in registers
    add_strips<kMostLoads>(matrix, 0, rows, sums, ahead);
    shared = ahead;
  }

 private:
  static constexpr int kPerLoad = kBits<Element> == 4 ? 2 : 1;  // vectors from one load
  static constexpr int kLoadBytes = kLanes<T> * sizeof(Element);
  static constexpr int kMostSums = kRegisters * 3 / 4;
  // Rows that leave room for only one vector each go in two passes, which takes fewer loads.
  static constexpr int kPasses = 2 * Count > kMostSums ? 2 : 1;
  static constexpr int kRows = ceil_div(Count, kPasses);
  static constexpr int kMostLoads =
      (kMostSums / kRows == 3 ? 3 : std::bit_floor<unsigned>(std::min(8, kMostSums / kRows))) /
      kPerLoad;

  // Strips of `Loads` from `column` on, and then narrower ones; 2 + 2 beats 3 + 1.
  template <int Loads>
  static INLINE void add_strips(EvenRows matrix, int column, const T* rows, RowSums<T> sums,
                                RunPrefetch& ahead) {
    for (int left = (matrix.columns / kPerLoad - column) / kLanes<T>;
         left >= Loads && (Loads != 3 || left != 4); left -= Loads, column += Loads * kLanes<T>) {
      add_strip<kRows, Loads>(matrix, column, rows, sums, ahead);
      if constexpr (kPasses == 2) {
        add_strip<Count - kRows, Loads>(matrix, column, rows + kRows * ScoreRows<T>::kStride,
                                        {sums.first + kRows * sums.stride, sums.stride, sums.way},
                                        ahead);
      }
    }
    if constexpr (Loads > 1) add_strips<(Loads + 1) / 2>(matrix, column, rows, sums, ahead);
  }

  template <int Rows, int Loads>
  static INLINE void add_strip(EvenRows matrix, int column, const T* rows, RowSums<T> sums,
                               RunPrefetch& ahead) {
    constexpr int kVectors = Loads * kPerLoad;
    constexpr int kUnroll = kVectors == 1                          ? 1
                            : Loads * kLoadBytes >= 4 * kCacheLine ? 2
                            : sizeof(Element) == 1                 ? 8
                                                                   : 4;
    Vec<T> strip[Rows][kVectors];
    const auto each_sum = [&](auto action) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        const int half = v % kPerLoad * matrix.columns / 2;
        action(strip[row][v],
               sums.first + row * sums.stride + half + column + v / kPerLoad * kLanes<T>);
      }
    };
    const char* source = matrix.first + column * sizeof(Element);
    const auto vector = [&](int v) INLINE_LAMBDA {
      if constexpr (kPerLoad == 2) {
        return load_nibbles<T>(source + v / 2 * kLoadBytes, v % 2);
      } else {
        return load_as<T, Element>(source + v * kLoadBytes);
      }
    };
    const auto step = [&]() INLINE_LAMBDA {
      UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
        // Whichever are fewer, scalars or vectors, wait in registers for the others.
        const int row = Rows < kVectors ? i % Rows : i / kVectors;
        const int v = Rows < kVectors ? i / Rows : i % kVectors;
        strip[row][v] =
            fma_in_place(splat(rows[row * ScoreRows<T>::kStride]), vector(v), strip[row][v]);
      }
      source += matrix.stride;
      ++rows;
    };
    if (sums.way == RowSums<T>::carry_on) {
      each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { sum = load(place); });
    } else {
      each_sum([](Vec<T>& sum, T*) INLINE_LAMBDA { sum = Vec<T>{}; });
    }
    int steps = matrix.count;
    for (; steps >= kUnroll; steps -= kUnroll) {
      ahead.keep_up<Element, kUnroll * kVectors * kLanes<T> / kPasses>();
      UNROLL for (int i = 0; i < kUnroll; ++i) step();
    }
    for (; kUnroll > 1 && steps > 0; --steps) step();
    if (sums.way == RowSums<T>::add) {
      each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { sum = load(place) + sum; });
    }
    each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { store(place, sum); });
  }
};

}  // namespace attention::ISA
