// The inner loops of decode, over rows of K and V that are read where they lie. Keys, then value
// columns, take the lanes; each sum still runs over the same terms in the same order as in prefill.
#pragma once

#include "read_ahead.hpp"
#include "score_rows.hpp"

namespace attention {

// Rows of `columns` Elements, a whole number of vectors, that start `stride` bytes apart.
struct EvenRows {
  const char* first;
  Index stride;
  int count, columns;
};

template <class T, class Element, int Count>
class DecodeProducts {
 public:
  // `queries` is [column][Count]. The keys are a multiple of two vectors.
  static NOINLINE void score(EvenRows keys, const T* queries, T* scores, ReadAhead& shared) {
    ReadAhead ahead = shared;
    for (int key = 0; key < keys.count; key += kKeyVectors * kLanes<T>) {
      for (int first = 0; first < keys.columns; first += kDimRun) {
        Vec<T> sums[kKeyVectors][Count];
        UNROLL for (int i = 0; i < kKeyVectors * Count; ++i) sums[i / Count][i % Count] = Vec<T>{};
        const char* column = keys.first + key * keys.stride + first * sizeof(Element);
        const T* query = queries + first * Count;
        const T* const end = query + std::min(kDimRun, keys.columns - first) * Count;
        for (; query < end; query += kQuad<T> * Count, column += kQuad<T> * sizeof(Element)) {
          ahead.keep_up<kKeyVectors * kLanes<T> * kQuad<T> * sizeof(Element)>();
          UNROLL for (int v = 0; v < kKeyVectors; v += kVectorsTogether) {
            add_columns(sums + v, column + v * kLanes<T> * keys.stride, keys.stride, query);
          }
        }
        UNROLL for (int i = 0; i < kKeyVectors * Count; ++i) {
          const int v = i / Count, row = i % Count;
          T* target = scores + row * kScoreStride + key + v * kLanes<T>;
          store(target, first ? load(target) + sums[v][row] : sums[v][row]);
        }
      }
    }
    shared = ahead;
  }

  // Carries on `sums`, which is [row][values.columns].
  static NOINLINE void add_values(EvenRows values, const T* weights, T* sums, ReadAhead& shared) {
    ReadAhead ahead = shared;
    add_value_columns<kValueVectors>(values, 0, weights, sums, ahead);
  }

 private:
  static constexpr int kScoreStride = ScoreRows<T>::kStride;
  // A sum takes a term only every four cycles, so about eight are kept in flight.
  static constexpr int kKeyVectors = Count <= 4 || kRegisters == 32 ? 2 : 1;
  static constexpr int kValueVectors = std::bit_floor(std::min(8u, kRegisters * 3u / 4 / Count));
  // Vectors of keys share each broadcast if their columns fit in the registers beside the sums.
  static constexpr int kVectorsTogether = 2 * (Count + kQuad<T>) < kRegisters ? kKeyVectors : 1;

  // Transposes a quad of columns in registers, and adds its terms.
  static INLINE void add_columns(Vec<T> (*sums)[Count], const char* keys, Index stride,
                                 const T* query) {
    keep_apart(query);
    Vec<T> columns[kVectorsTogether][kQuad<T>];
    UNROLL for (int v = 0; v < kVectorsTogether; ++v) {
      UNROLL for (int i = 0; i < kQuad<T>; ++i) {
        columns[v][i] =
            load_quads_as<T, Element>(keys + (v * kLanes<T> + i) * stride, kQuad<T> * stride);
      }
      transpose_quads<T>(columns[v]);
    }
    UNROLL for (int i = 0; i < kQuad<T>; ++i) {
      UNROLL for (int row = 0; row < Count; ++row) {
        const Vec<T> factor = splat(query[i * Count + row]);
        UNROLL for (int v = 0; v < kVectorsTogether; ++v) {
          sums[v][row] = fma(columns[v][i], factor, sums[v][row]);
        }
      }
    }
  }

  template <class Pointer>
  static INLINE void keep_apart(Pointer& p) {
    asm volatile("" : "+r"(p));
  }

  // `Vectors` at a time from `column` on, and then what is left in narrower strips.
  template <int Vectors>
  static INLINE void add_value_columns(EvenRows values, int column, const T* weights, T* sums,
                                       ReadAhead& ahead) {
    constexpr int kBytes = Vectors * kLanes<T> * sizeof(Element);
    constexpr int kUnroll =
        Vectors == kValueVectors ? std::clamp(4 * kCacheLine / kBytes, 1, 4) : 1;
    for (; column + Vectors * kLanes<T> <= values.columns; column += Vectors * kLanes<T>) {
      Vec<T> strip[Count][Vectors];
      const auto each_sum = [&](auto action) INLINE_LAMBDA {
        UNROLL for (int row = 0; row < Count; ++row) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            action(strip[row][v], sums + row * values.columns + column + v * kLanes<T>);
          }
        }
      };
      each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { sum = load(place); });
      const char* value = values.first + column * sizeof(Element);
      const T *weight = weights, *const end = weights + values.count;
      for (const T* last = end - values.count % kUnroll; weight < last;) {
        ahead.keep_up<kUnroll * kBytes>();
        UNROLL for (int i = 0; i < kUnroll; ++i, value += values.stride)
            add_value(strip, value, weight++);
      }
      for (; kUnroll > 1 && weight < end; value += values.stride) add_value(strip, value, weight++);
      each_sum([](Vec<T>& sum, T* place) INLINE_LAMBDA { store(place, sum); });
    }
    if constexpr (Vectors > 1) add_value_columns<Vectors / 2>(values, column, weights, sums, ahead);
  }

  // Whichever are fewer, weights or vectors, wait in registers for the others.
  template <int Vectors>
  static INLINE void add_value(Vec<T> (&strip)[Count][Vectors], const char* value,
                               const T* weight) {
    const auto term = [&](int row, int v) INLINE_LAMBDA {
      const Vec<T> vector = load_as<T, Element>(value + v * kLanes<T> * sizeof(Element));
      strip[row][v] = fma(splat(weight[row * kScoreStride]), vector, strip[row][v]);
    };
    UNROLL for (int i = 0; i < Count * Vectors; ++i) {
      Count < Vectors ? term(i % Count, i / Count) : term(i / Vectors, i % Vectors);
    }
  }
};

}  // namespace attention
