// Decode's micro-kernel for a K of plain rows. Keys are transposed in registers to lie across the
// lanes, so that each score is summed column by column, as in prefill.
#pragma once

#include "sources/run_prefetch.hpp"
#include "tiles/score_rows.hpp"

namespace attention::ISA {

// Whether two vectors of keys fit in the registers beside the sums of so many rows.
template <class T>
constexpr bool two_vectors_fit(int rows) {
  return rows <= kRegisters / 4 && 2 * (rows + kQuad<T>) < kRegisters;
}

// Failing that, two rows share each broadcast of q. An odd count is then slower than one row more.
template <class T>
constexpr bool goes_in_pairs(int rows) {
  return kVectorBytes < kCacheLine && kQuad<T> == 4 && !two_vectors_fit<T>(rows);
}

template <class T, class Element, int Count>
class ByKey {
 public:
  // `queries` is [column][Count]. The keys are a multiple of two vectors.
  static NOINLINE void score(const EvenRows& given, const T* queries, T* scores,
                             RunPrefetch& shared) {
    const EvenRows keys = given;
    RunPrefetch ahead = shared;  // copies stay in registers
    for (int key = 0; key < keys.count; key += kVectors * kLanes<T>) {
      for (int first = 0; first < keys.columns; first += kDimRun) {
        Vec<T> sums[kVectors][Count];
        UNROLL for (int i = 0; i < kVectors * Count; ++i) sums[i / Count][i % Count] = Vec<T>{};
        const char* column = keys.first + key * keys.stride + first * sizeof(Element);
        const T* query = queries + first * Count;
        const T* const end = query + std::min(kDimRun, keys.columns - first) * Count;
        const auto add_columns = [&]<int Quads>(Fixed<Quads>) INLINE_LAMBDA {
          for (; query + Quads * kQuad<T> * Count <= end;
               query += Quads * kQuad<T> * Count, column += Quads * kQuad<T> * sizeof(Element)) {
            UNROLL for (int v = 0; v < kVectors; v += kTogether) {
              UNROLL for (int quad = 0; quad < Quads; ++quad) {
                if ((v / kTogether * Quads + quad) % (kVectors / kTogether) == 0)
                  ahead.keep_up<Element, kVectors * kLanes<T> * kQuad<T>>();
                const char* vector =
                    column + v * kLanes<T> * keys.stride + quad * kQuad<T> * sizeof(Element);
                // Opaque, or the broadcasts are kept, and the sums spilled.
                const T* fresh = opaque(query + quad * kQuad<T> * Count);
                if constexpr (kInPairs) {
                  add_quad_in_pairs(sums[v], vector, keys.stride, fresh);
                } else {
                  add_quad(sums + v, vector, keys.stride, fresh);
                }
              }
            }
          }
        };
        // Rows a page apart share a set of L1, which holds the lines of only eight keys.
        if constexpr (kInSquares) {
          for (; query < end; query += kLanes<T> * Count, column += kLanes<T> * sizeof(Element)) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              add_square(sums[v], column + v * kLanes<T> * keys.stride, keys.stride, opaque(query),
                         ahead);
            }
          }
        } else {
          if (kTogether < kVectors && keys.stride % 4096 == 0) add_columns(Fixed<4>());
          add_columns(Fixed<1>());
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kInPairs) part_pairs(sums[v]);
          UNROLL for (int row = 0; row < Count; ++row) {
            T* target = scores + row * ScoreRows<T>::kStride + key + v * kLanes<T>;
            store(target, first ? load(target) + sums[v][row] : sums[v][row]);
          }
        }
      }
    }
    shared = ahead;
  }

 private:
  // With vectors as long as a line, each key's line is loaded whole, and once.
  static constexpr bool kInSquares = kVectorBytes == kCacheLine;
  // A sum takes a term only every four cycles, so few rows need two vectors of keys in flight.
  static constexpr int kVectors = Count <= kRegisters / 4 ? 2 : 1;
  static constexpr int kTogether = two_vectors_fit<T>(Count) ? 2 : 1;  // share each broadcast of q
  static constexpr bool kInPairs = goes_in_pairs<T>(Count);
  static_assert(!kInPairs || Count % 2 == 0);

  static INLINE void add_quad(Vec<T> (*sums)[Count], const char* keys, Index stride,
                              const T* query) {
    Vec<T> columns[kTogether][kQuad<T>];
    UNROLL for (int v = 0; v < kTogether; ++v) {
      load_quads<T, Element>(columns[v], keys + v * kLanes<T> * stride, stride);
      transpose_quads<T>(columns[v]);
    }
    UNROLL for (int i = 0; i < kQuad<T>; ++i) {
      UNROLL for (int row = 0; row < Count; ++row) {
        const Vec<T> factor = splat(query[i * Count + row]);
        UNROLL for (int v = 0; v < kTogether; ++v) {
          sums[v][row] = fma_in_place(columns[v][i], factor, sums[v][row]);
        }
      }
    }
  }

  static INLINE void add_square(Vec<T> (&sums)[Count], const char* keys, Index stride,
                                const T* query, RunPrefetch& ahead) {
    Vec<T> square[kLanes<T>];
    UNROLL for (int i = 0; i < kLanes<T>; ++i, keys = opaque(keys + stride)) {
      square[i] = load_as<T, Element>(keys);
    }
    ahead.keep_up<Element, kLanes<T> * kLanes<T> / 2>();
    transpose<T>(square);
    ahead.keep_up<Element, kLanes<T> * kLanes<T> / 2>();
    UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      UNROLL for (int row = 0; row < Count; ++row) {
        sums[row] = fma(square[i], splat(query[i * Count + row]), sums[row]);
      }
    }
  }

  // Each quad of a sum is two keys by two rows: keys 0 and 1 in sums[row], 2 and 3 in the next.
  static INLINE void add_quad_in_pairs(Vec<T> (&sums)[Count], const char* keys, Index stride,
                                       const T* query) {
    Vec<T> quads[4];
    load_quads<T, Element>(quads, keys, stride);
    const auto add_column = [&]<int I>(Fixed<I>) INLINE_LAMBDA {
      const Vec<T> early = two_of_each<I, I, T>(quads[0], quads[1]);
      const Vec<T> late = two_of_each<I, I, T>(quads[2], quads[3]);
      UNROLL for (int row = 0; row < Count; row += 2) {
        const Vec<T> factors = (Vec<T>)splat(read_bytes<double>(query + I * Count + row));
        sums[row] = fma_in_place(early, factors, sums[row]);
        sums[row + 1] = fma_in_place(late, factors, sums[row + 1]);
      }
    };
    add_column(Fixed<0>()), add_column(Fixed<1>()), add_column(Fixed<2>()), add_column(Fixed<3>());
  }

  static INLINE void part_pairs(Vec<T> (&sums)[Count]) {
    UNROLL for (int row = 0; row < Count; row += 2) {
      const Vec<T> early = sums[row], late = sums[row + 1];
      sums[row] = two_of_each<0, 2, T>(early, late);
      sums[row + 1] = two_of_each<1, 3, T>(early, late);
    }
  }
};

}  // namespace attention::ISA
