// Decode in the type of the sums, with the same bits as prefill. K and V are widened as they load.
#pragma once

#include "products/floats_by_key.hpp"
#include "products/floats_by_row.hpp"

namespace attention::ISA {

// The two for a type of element and up to a vector's worth of rows.
template <class T>
struct MicroKernels {
  decltype(&ByKey<T, T, 1>::score) score = nullptr;
  decltype(&ByRow<T, T, 1>::multiply) multiply = nullptr;

  // Whether a type is worth code of its own.
  static constexpr bool serve(Type type) { return (sizeof(T) == 8) == (type == Type::float64); }

  // Each count of rows is code of its own, so past 8 there are only a few. Spare rows go unused.
  static constexpr int rows_to_multiply(int rows) { return rows <= 8 ? rows : (rows + 3) / 4 * 4; }
  static constexpr int rows_to_score(int rows) {
    return rows_to_multiply(rows + (goes_in_pairs<T>(rows) ? rows % 2 : 0));
  }

  template <class Element>
  static MicroKernels of(int rows) {
    MicroKernels found;
    if constexpr ((sizeof(T) == 8) == (sizeof(Element) == 8)) {
      with_constant<kLanes<T>>(rows, [&](auto count) {
        found.multiply = ByRow<T, Element, rows_to_multiply(count.value)>::multiply;
        if constexpr (kBits<Element> > 8)  // integers lie only in blocks
          found.score = ByKey<T, Element, rows_to_score(count.value)>::score;
      });
    }
    return found;
  }

  static MicroKernels of(Type type, int rows) {
    return with_stored_element(type, [&]<class Element>(Element) { return of<Element>(rows); });
  }
};

template <class T>
class FloatDecodeProduct {
 public:
  using Sum = T;

  // Other caches are rare, and are left to prefill.
  static bool serves(const Call& call, const BlockPlace&) {
    const Type k = call.source.k.type, v = call.source.v.type;
    if (!call.source.k.in_blocks()) return true;
    return Kernels::serve(k) && Kernels::serve(v) &&
           call.value_dim() % (kLanes<T> * (v == Type::int4 ? 2 : 1)) == 0;
  }

  FloatDecodeProduct(const Call& call, ScoreRows<T>& scores, Result<T, Into::overwrite> sums)
      : call_(call),
        scores_(scores),
        sums_(sums),
        key_format_(call.source.k, true),
        value_format_(call.source.v, false),
        centre_(key_format_),
        queries_(ceil_div(call.dim(), kDimRun) * kQueryRun),
        spare_(kRunKeys * packed_stride<T>(std::max(call.dim(), call.value_dim()))) {}

  void take_queries(int all_rows, const T* queries) {
    panel_of_queries_ = queries;
    part_count_ = 0;
    for (int first = 0; first < all_rows; first += kLanes<T>) {
      const int rows = std::min(all_rows - first, kLanes<T>);
      const int with_spares = Kernels::rows_to_score(rows);
      parts_[part_count_++] = {
          first, lay_out(queries, first, with_spares), Kernels::of(key_format_.type(), rows),
          Kernels::of(value_format_.type(), rows), Kernels::template of<T>(rows)};
      scores_.clear(first, with_spares);
    }
  }

  INLINE void score(const KeyRun& run, RunPrefetch& ahead) {
    if (in_blocks()) return score_block(run, ahead);
    read(call_.source.k, run.k, run.count, 2 * kLanes<T>,
         [&](const EvenRows& keys, int key, bool packed) INLINE_LAMBDA {
           for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
             (packed ? part.of_packed : part.of_keys)
                 .score(keys, part.queries, scores_.at(part.first, run.begin + key), own);
           });
         });
  }

  INLINE void weigh_values(const KeyRun& run, bool is_first, RunPrefetch& ahead) {
    const auto weigh = [&](const EvenRows& values, int, bool packed) INLINE_LAMBDA {
      for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
        const RowSums<T> sums{sums_.data + part.first * sums_.stride,
                              static_cast<int>(sums_.stride),
                              is_first ? RowSums<T>::overwrite : RowSums<T>::carry_on};
        (packed ? part.of_packed : part.of_values)
            .multiply(values, scores_.at(part.first, run.begin), sums, own);
      });
    };
    if (!in_blocks()) return read(call_.source.v, run.v, run.count, 1, weigh);
    const int lane = run.begin % kBlockKeys;
    if (is_quantised(value_format_.type()))
      scores_.scale_block(run.begin - lane, value_format_.scales(run.v));
    weigh(value_format_.rows(run.v, lane, run.count), 0, false);
  }

  // Rare, so it takes its memory only when it runs.
  NOINLINE void weigh_visible_values(const BlockPlace& place, ScoreTile<T>& weights) {
    if (!tile_) tile_ = std::make_unique<KeyTile<T>>(call_);
    const TileKeys keys = weights.keys();
    tile_->move_to(place, keys);
    TilePrefetch nothing;
    multiply<Skip::hidden_scalars>({place.rows, whole_vectors<T>(call_.value_dim()), keys.count()},
                                   weights.by_lane(keys.begin), tile_->values().vectors(keys.begin),
                                   sums_, nothing);
  }

 private:
  using Kernels = MicroKernels<T>;
  static constexpr int kQueryRun = ScoreRows<T>::kMostRows * ScoreRows<T>::kStride;

  bool in_blocks() const { return call_.source.k.in_blocks(); }

  // As many rows as a micro-kernel has registers for.
  struct Part {
    int first;
    const T* queries;
    Kernels of_keys, of_values, of_packed;
  };

  // Lays a part's queries out as its micro-kernel for K wants them.
  const T* lay_out(const T* panel, int first, int rows) {
    if (in_blocks()) {
      for (int row = first; row < first + rows; ++row) {
        for (int column = 0; column < call_.dim(); ++column) {
          queries_[column / kDimRun * kQueryRun + row * ScoreRows<T>::kStride + column % kDimRun] =
              panel[column * kPanel<T> + row];
        }
      }
      return queries_ + first * ScoreRows<T>::kStride;
    }
    T* const queries = queries_ + first * padded<T>(call_.dim());
    for (int column = 0; column < padded<T>(call_.dim()); ++column) {
      // Each store overruns into the next column's place. The panel's padding is 0 times the scale,
      // which may be NaN.
      store(queries + column * rows,
            column < call_.dim() ? load(panel + column * kPanel<T> + first) : Vec<T>{});
    }
    return queries;
  }

  template <class Use>
  INLINE void for_each_part(RunPrefetch& ahead, Use use) const {
    share_prefetch(parts_, part_count_, ahead, use);
  }

  // All its keys, since they lie across the lanes.
  void score_block(const KeyRun& run, RunPrefetch& ahead) {
    const int first_key = run.begin / kBlockKeys * kBlockKeys;
    for (int first = 0; first < call_.dim(); first += kDimRun) {
      const EvenRows keys = key_format_.rows(run.k, first, std::min(kDimRun, call_.dim() - first));
      for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
        const RowSums<T> sums{scores_.at(part.first, first_key), ScoreRows<T>::kStride,
                              first ? RowSums<T>::add : RowSums<T>::overwrite};
        part.of_keys.multiply(keys, part.queries + first / kDimRun * kQueryRun, sums, own);
      });
    }
    if (!is_quantised(key_format_.type())) return;
    centre_.move_to(run.k);
    scores_.scale_block(first_key, key_format_.scales(run.k));
    scores_.add_centre(first_key, centre_, panel_of_queries_);
  }

  // Calls use(rows, index of the first, whether packed) on `count` rows, padded to a multiple of
  // `unit`.
  template <class Use>
  INLINE void read(const Tensor& tensor, char* first, int count, int unit, Use use) {
    const int columns = static_cast<int>(tensor.shape[3]);
    const bool in_place = is_float(tensor.type) && Kernels::serve(tensor.type) &&
                          tensor.strides[3] == size_of(tensor.type) && columns % kLanes<T> == 0;
    const int done = in_place ? count / unit * unit : 0;
    if (done) use({first, tensor.strides[2], done, columns}, 0, false);
    if (done < count)
      use(pack(tensor, first + done * tensor.strides[2], count - done, unit), done, true);
  }

  NOINLINE EvenRows pack(const Tensor& tensor, char* first, int count, int unit) {
    const int columns = static_cast<int>(tensor.shape[3]), stride = packed_stride<T>(columns);
    const int padded_count = static_cast<int>(ceil_div(count, unit)) * unit;
    char* starts[kRunKeys];
    for (int row = 0; row < count; ++row) starts[row] = first + row * tensor.strides[2];
    pack_rows({starts, count, tensor, columns}, spare_.get(), stride);
    fill(spare_ + count * stride, (padded_count - count) * stride, T(0));
    return {reinterpret_cast<const char*>(spare_.get()), stride * Index{sizeof(T)}, padded_count,
            padded<T>(columns)};
  }

  const Call& call_;
  ScoreRows<T>& scores_;
  Result<T, Into::overwrite> sums_;
  BlockFormat key_format_, value_format_;
  Centre<T> centre_;
  const T* panel_of_queries_ = nullptr;
  Part parts_[kTileVectors];
  int part_count_ = 0;
  Buffer<T> queries_;  // [part][column][row], or for blocks [run of columns][row][column]
  Buffer<T> spare_;    // for rows that cannot be read in place
  std::unique_ptr<KeyTile<T>> tile_;
};

}  // namespace attention::ISA
