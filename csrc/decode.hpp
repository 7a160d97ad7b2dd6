// The two products for a block whose rows fit in one vector.
//
// Keys, then value columns, take the lanes instead. Each sum still runs over the same terms in the
// same order as in prefill. K and V are read in place, since this path is bound by memory.
#pragma once

#include "score_tile.hpp"

namespace attention {

template <class T>
class Decoder {
 public:
  static constexpr int kMostRows = std::min(kLanes<T>, 8);

  explicit Decoder(const Call& call)
      : call_(call),
        key_stride_(packed_stride<T>(call.dim())),
        sum_stride_(packed_stride<T>(call.value_dim())),
        spare_keys_(kKeysAtOnce * key_stride_),
        sums_(kLanes<T> * sum_stride_),
        tile_sums_(kMostRows * sum_stride_) {}

  void start(int rows) {
    rows_ = rows;
    fill(tile_sums_.get(), rows * sum_stride_, T(0));
    fill(sums_.get(), kLanes<T> * sum_stride_, T(0));
  }

  void score(KeyTile<T>& tile, TileKeys keys, const T* queries, Tile<T>& scores,
             Lookahead& lookahead) {
    const Index stride = call_.k.strides[2];
    for (int key = keys.begin; key < keys.end; key += kKeysAtOnce) {
      tile.prefetch_rows(key - keys.begin + kKeysAhead, std::min(kKeysAtOnce, keys.end - key),
                         lookahead);
      const Rows rows = tile.key_rows(key, std::min(key + kKeysAtOnce, keys.end));
      const auto score_from = [&]<class Element>(Element, const void* first, Index apart) {
        with_constant<kMostRows>(rows_, [&](auto count) {
          score_keys<count.value, Element>(static_cast<const char*>(first), apart, queries,
                                           scores.at(key), lookahead);
        });
      };
      const auto in_place = [&](auto element) { score_from(element, rows.starts[0], stride); };
      if (evenly_spaced(rows, stride) && read_in_place(rows, in_place)) continue;
      pack_rows(rows, spare_keys_.get(), key_stride_);
      const int filled = rows.count * key_stride_;
      fill(spare_keys_ + filled, kKeysAtOnce * key_stride_ - filled, T(0));
      score_from(T(), spare_keys_, key_stride_ * sizeof(T));
    }
  }

  void add_values(KeyTile<T>& tile, TileKeys keys, ScoreTile<T>& weights, const T* rescale,
                  Lookahead& lookahead) {
    const int vectors = whole_vectors<T>(call_.value_dim());
    const Result<T, Into::resume> result{tile_sums_, sum_stride_};
    // A few keys at a time, so that V passes through L1 once.
    const auto add_in_place = [&]<class Element>(Element) {
      for (int key = keys.begin; key < keys.end; key += kValuesAtOnce) {
        const Rows values = tile.value_rows(key, std::min(key + kValuesAtOnce, keys.end));
        tile.prefetch_rows(keys.count() + key - keys.begin + kKeysAhead, values.count, lookahead);
        multiply_few_rows({rows_, vectors, values.count}, weights.by_lane(key),
                          VectorsInPlace<T, Element>{values.starts}, result, lookahead);
      }
    };
    if (weights.hides_any() ||
        !read_in_place(tile.value_rows(keys.begin, keys.end), add_in_place)) {
      const bool careful = !tile.pack_values() && weights.hides_any();
      if (careful) weights.hide(weights, kHiddenWeight<T>);
      multiply_visible<Skip::hidden_scalars>(careful, Extent{rows_, vectors, keys.count()},
                                             weights.by_lane(keys.begin),
                                             tile.value_vectors(keys.begin), result, lookahead);
    }
    for (int row = 0; row < rows_; ++row) {
      for (int i = row * sum_stride_, end = i + call_.value_dim(); i < end; i += kLanes<T>) {
        store(sums_ + i, fma(load(sums_ + i), splat(rescale[row]), load(tile_sums_ + i)));
        store(tile_sums_ + i, Vec<T>{});
      }
    }
  }

  // Hands the segment's sums over in a panel's layout, and starts afresh.
  void end_segment(T* values) {
    for (int column = 0; column < call_.value_dim(); column += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = load(sums_ + i * sum_stride_ + column);
      store_transposed(square, values + column * kPanel<T>);
    }
    fill(sums_.get(), rows_ * sum_stride_, T(0));
  }

 private:
  static constexpr int kKeysAtOnce = 2 * kLanes<T>;
  // The rows in use and those being prefetched must fit in L1 together: 16 KiB at dim 128.
  static constexpr int kValuesAtOnce = 16, kKeysAhead = std::max(kKeysAtOnce, kValuesAtOnce);

  static bool evenly_spaced(const Rows& rows, Index stride) {
    if (rows.count < kKeysAtOnce) return false;
    bool even = true;
    UNROLL for (int i = 1; i < kKeysAtOnce; ++i) even &=
        rows.starts[i] - rows.starts[i - 1] == stride;
    return even;
  }

  // Calls read(Element()) if the rows are whole vectors of a type worth its own code.
  template <class Read>
  static bool read_in_place(const Rows& rows, Read read) {
    if (rows.vector_columns<T>() != rows.columns) return false;
    return with_element(rows.tensor.type, [&]<class Element>(Element element) {
      constexpr bool common = sizeof(T) == 8 ? sizeof(Element) == 8 : sizeof(Element) <= 4;
      if constexpr (common) read(element);
      return common;
    });
  }

  static INLINE void store_transposed(Vec<T> (&square)[kLanes<T>], T* target, bool add = false) {
    transpose<T>(square);
    UNROLL for (int i = 0; i < kLanes<T>; ++i, target += kPanel<T>)
        store(target, add ? load(target) + square[i] : square[i]);
  }

  // The scores of kKeysAtOnce keys, which are transposed in registers a few columns at a time.
  template <int Count, class Element>
  NOINLINE void score_keys(const char* keys, Index stride, const T* queries, T* scores,
                           Lookahead& lookahead) const {
    // A sum takes a term only every four cycles, so few rows need two vectors of keys in flight.
    constexpr int Vectors = Count <= 4 || kRegisters == 32 ? 2 : 1;
    for (int key = 0; key < kKeysAtOnce; key += Vectors * kLanes<T>) {
      for (int first = 0; first < call_.dim(); first += kDimRun) {
        Vec<T> sums[Vectors][Count];
        UNROLL for (int i = 0; i < Vectors * Count; ++i) sums[i / Count][i % Count] = Vec<T>{};
        const char* column = keys + key * stride + first * sizeof(Element);
        const T* query = queries + first * kPanel<T>;
        for (int left = std::min(kDimRun, call_.dim() - first); left > 0; left -= kQuad<T>) {
          constexpr int bytes = Vectors * kLanes<T> * kQuad<T> * sizeof(Element);
          if (bytes >= Lookahead::kPiece || left * bytes / kQuad<T> % Lookahead::kPiece == 0) {
            lookahead.keep_up<bytes>();
          }
          UNROLL for (int v = 0; v < Vectors; ++v) {
            add_columns<Element>(sums[v], column + v * kLanes<T> * stride, stride, query);
          }
          column += kQuad<T> * sizeof(Element);
          query += kQuad<T> * kPanel<T>;
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
          Vec<T> square[kLanes<T>];
          UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = i < Count ? sums[v][i] : Vec<T>{};
          store_transposed(square, scores + (key + v * kLanes<T>)*kPanel<T>, first > 0);
        }
      }
    }
  }

  template <class Element, int Count>
  static INLINE void add_columns(Vec<T> (&sums)[Count], const char* keys, Index stride,
                                 const T* query) {
    // Or the compiler keeps these broadcasts for the next vector of keys, and spills the sums.
    if (kRegisters == 16) asm volatile("" : "+r"(query));
    Vec<T> columns[kQuad<T>];
    UNROLL for (int i = 0; i < kQuad<T>; ++i) {
      columns[i] = load_quads_as<T, Element>(keys + i * stride, kQuad<T> * stride);
    }
    transpose_quads<T>(columns);
    UNROLL for (int i = 0; i < kQuad<T>; ++i) {
      UNROLL for (int row = 0; row < Count; ++row) {
        sums[row] = fma(columns[i], splat(query[i * kPanel<T> + row]), sums[row]);
      }
    }
  }

  const Call& call_;
  int rows_ = 0, key_stride_, sum_stride_;
  Buffer<T> spare_keys_;        // for those that cannot be read in place
  Buffer<T> sums_, tile_sums_;  // [row][column]
};

}  // namespace attention
