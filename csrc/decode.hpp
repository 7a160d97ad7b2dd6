// The two products for a block with too few rows to fill a vector.
//
// Keys, then value columns, take the lanes instead. Each sum still runs over the same terms in the
// same order as in prefill, and V is read in place, since this path is bound by memory.
#pragma once

#include "score_tile.hpp"

namespace attention {

template <class T>
class Decoder {
 public:
  static constexpr int kMostRows = kLanes<T> - 1;

  explicit Decoder(const Call& call)
      : call_(call),
        query_stride_(packed_stride<T>(call.dim())),
        sum_stride_(packed_stride<T>(call.value_dim())),
        queries_(kLanes<T> * query_stride_),
        transposed_keys_(1, call.dim()),
        scores_(kLanes<T> * kScoreStride),
        sums_(kLanes<T> * sum_stride_) {}

  void start(const Panel<T>& panel) {
    rows_ = panel.rows;
    pack_rows(PanelRows<T>(panel, call_.q).whole(), queries_.get(), query_stride_);
    for (int row = 0; row < rows_; ++row) {
      scale_in_place(queries_ + row * query_stride_, call_.dim(), static_cast<T>(call_.scale));
    }
    fill(scores_.get(), kLanes<T> * kScoreStride, T(0));
    fill(sums_.get(), kLanes<T> * sum_stride_, T(0));
  }

  void score(const KeyTile<T>& tile, TileKeys keys, Tile<T>& scores, Lookahead& lookahead) {
    for (int key = keys.begin; key < keys.end; key += kPanel<T>) {
      const Rows some = tile.key_rows(key, std::min(key + kPanel<T>, keys.end));
      const int vectors = whole_vectors<T>(some.count);
      pack_transposed<kPanel<T>>(some, transposed_keys_[0], lookahead);
      multiply<Skip::nothing, true>({rows_, vectors, call_.dim()},
                                    Scalars<T>{queries_, query_stride_, 1},
                                    PackedVectors<T>{transposed_keys_[0], kPanel<T>},
                                    Result<T, Into::overwrite>{scores_, kScoreStride}, lookahead);
      rows_to_lanes(scores_, kScoreStride, some.count, scores.at(key));
    }
  }

  void add_values(KeyTile<T>& tile, TileKeys keys, ScoreTile<T>& weights, const T* rescale,
                  Lookahead& lookahead) {
    const Extent extent{rows_, whole_vectors<T>(call_.value_dim()), keys.count()};
    const Result<T, Into::rescale_rows> result{sums_, sum_stride_, rescale};
    const Rows values = tile.value_rows(keys.begin, keys.end);
    if constexpr (std::is_same_v<T, float>) {
      if (!weights.hides_any() && values.vector_columns<T>() == values.columns) {
        return with_element(call_.v.type, [&]<class Element>(Element) {
          if constexpr (sizeof(Element) <= sizeof(T)) {
            multiply<Skip::nothing, true>(extent, weights.by_lane(keys.begin),
                                          VectorsInPlace<T, Element>{values.starts}, result,
                                          lookahead);
          }
        });
      }
    }
    const bool careful = !tile.pack_values() && weights.hides_any();
    if (careful) weights.hide(weights, kHiddenWeight<T>);
    multiply_visible<Skip::hidden_scalars>(careful, extent, weights.by_lane(keys.begin),
                                           tile.value_vectors(keys.begin), result, lookahead);
  }

  // Hands the segment's sums over in a panel's layout, and starts afresh.
  void end_segment(T* values) {
    rows_to_lanes(sums_, sum_stride_, call_.value_dim(), values);
    fill(sums_.get(), rows_ * sum_stride_, T(0));
  }

 private:
  static constexpr int kScoreStride = kPanel<T>;

  static void rows_to_lanes(const T* source, int stride, int columns, T* target) {
    for (int column = 0; column < columns; column += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = load(source + i * stride + column);
      transpose<T>(square);
      UNROLL for (int i = 0; i < kLanes<T>; ++i)
          store(target + (column + i) * kPanel<T>, square[i]);
    }
  }

  const Call& call_;
  int rows_ = 0, query_stride_, sum_stride_;
  Buffer<T> queries_;
  PanelArrays<T> transposed_keys_;
  Buffer<T> scores_, sums_;
};

}  // namespace attention
