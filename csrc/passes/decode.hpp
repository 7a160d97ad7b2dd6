// The forward pass over one tile, for a block of very few rows. It is bound by memory, so K and V
// are read in place, a run at a time, while the next run is prefetched.
#pragma once

#include "sources/key_runs.hpp"
#include "tiles/key_product.hpp"
#include "tiles/row_product.hpp"

namespace attention {

template <class T>
class Decoder {
 public:
  static constexpr int kMostRows = ScoreRows<T>::kMostRows;

  explicit Decoder(const Call& call)
      : call_(call),
        sum_stride_(padded<T>(call.value_dim())),
        key_format_(call.source.k, true),
        value_format_(call.source.v, false),
        queries_(ceil_div(call.dim(), kDimRun) * kQueryRun),
        spare_(kRun * packed_stride<T>(std::max(call.dim(), call.value_dim()))),
        sums_(kMostRows * sum_stride_),
        tile_sums_(kMostRows * sum_stride_) {}

  ScoreRows<T>& scores() { return scores_; }

  // Other blocks are rare, and go the way of many rows.
  bool can_read() const {
    const Type k = key_format_.type(), v = value_format_.type();
    if (!in_blocks()) return true;
    return is_native(k) && is_native(v) &&
           call_.value_dim() % (kLanes<T> * (v == Type::int4 ? 2 : 1)) == 0;
  }

  void start(const BlockPlace& place, const T* panel_of_queries) {
    place_ = place;
    const int rows = rounded(place.rows);
    scores_.clear(rows);
    if (in_blocks())
      multiply_keys_ = product_for(key_format_), multiply_values_ = product_for(value_format_);
    for (int row = 0; row < rows && in_blocks(); ++row) {
      for (int column = 0; column < call_.dim(); ++column) {
        queries_[column / kDimRun * kQueryRun + row * ScoreRows<T>::kStride + column % kDimRun] =
            panel_of_queries[column * kPanel<T> + row];
      }
    }
    for (int column = 0; column < padded<T>(call_.dim()) && !in_blocks(); ++column) {
      // Each store overruns into the next column's place. The panel's padding is 0 times the scale,
      // which may be NaN.
      store(queries_ + column * rows,
            column < call_.dim() ? load(panel_of_queries + column * kPanel<T>) : Vec<T>{});
    }
    fill(sums_.get(), place.rows * sum_stride_, T(0));
  }

  // Moves to `keys`, and finds `next` too, for prefetching.
  void move_to(TileKeys keys, TileKeys next) {
    scores_.move_to(place_.rows, keys);
    known_runs_ = 0;
    const auto note = [&](KeyRun run) { runs_[known_runs_++] = run; };
    for_each_run<kRun>(call_, place_, keys, note);
    tile_runs_ = known_runs_;
    next.end = std::min(next.end, next.begin + 1);  // one run
    for_each_run<kRun>(call_, place_, next, note);
    if (keys.tile % kWarmTiles == 0 && known_runs_ > tile_runs_ && !call_.source.pages) {
      const int steps = kWarmTiles * kKeyTile / (in_blocks() ? kBlockKeys : 1);
      warm_tlb(runs_[tile_runs_].k, call_.source.k.strides[2], steps);
      warm_tlb(runs_[tile_runs_].v, call_.source.v.strides[2], steps);
    }
  }

  int runs() const { return tile_runs_; }

  // Runs are read in the order: this tile's K, its V, the next tile's K. Each brings the rows of so
  // many heads, from this one on.
  INLINE RunPrefetch ahead_of(int step, int heads = 1) const {
    const Source& source = call_.source;
    if (++step < tile_runs_) return {runs_[step].k, source.k, heads};
    step = std::min(step - tile_runs_, known_runs_ - 1);
    return step < tile_runs_ ? RunPrefetch(runs_[step].v, source.v, heads)
                             : RunPrefetch(runs_[step].k, source.k, heads);
  }

  INLINE void score(int index, RunPrefetch& ahead) {
    const KeyRun& run = runs_[index];
    if (in_blocks()) return score_block(run, ahead);
    read<KeyProduct, 2 * kLanes<T>>(
        call_.source.k, run.k, run.count, [&](auto product, const EvenRows& keys, int first) {
          product.score(keys, queries_, scores_.at(0, run.begin + first), ahead);
        });
  }

  // Sums a run's values under the weights in `scores()`, hidden ones included.
  INLINE void weigh_values(int index, RunPrefetch& ahead) {
    const KeyRun& run = runs_[index];
    const RowSums<T> sums{tile_sums_, sum_stride_,
                          index ? RowSums<T>::carry_on : RowSums<T>::overwrite};
    const T* weights = scores_.at(0, run.begin);
    if (in_blocks()) {
      const int lane = run.begin % kBlockKeys;
      if (is_quantised(value_format_.type()))
        scores_.scale_block(run.begin - lane, value_format_.scales(run.v));
      return multiply_values_(value_format_.rows(run.v, lane, run.count), weights, sums, ahead);
    }
    read<RowProduct, 1>(call_.source.v, run.v, run.count,
                        [&](auto product, const EvenRows& values, int) {
                          product.multiply(values, weights, sums, ahead);
                        });
  }

  Result<T, Into::overwrite> tile_sums() const { return {tile_sums_, sum_stride_}; }

  bool tile_sums_are_finite() const {
    return all_finite(tile_sums_.get(), sum_stride_, place_.rows, sum_stride_);
  }

  void end_tile(const T* rescale) {
    for (int row = 0; row < place_.rows; ++row) {
      for (int i = row * sum_stride_, end = i + sum_stride_; i < end; i += kLanes<T>) {
        store(sums_ + i, fma(load(sums_ + i), splat(rescale[row]), load(tile_sums_ + i)));
      }
    }
  }

  // Hands the segment's sums over in a panel's layout, and starts afresh.
  void end_segment(T* values) {
    for (int column = 0; column < sum_stride_; column += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = i < place_.rows ? load(sums_ + i * sum_stride_ + column) : Vec<T>{};
      }
      transpose<T>(square);
      UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        store(values + (column + i) * kPanel<T>, square[i]);
      }
    }
    fill(sums_.get(), place_.rows * sum_stride_, T(0));
  }

 private:
  static constexpr int kRun = RunPrefetch::kRows;
  static constexpr int kWarmTiles = 4;  // measured best
  static constexpr int kQueryRun = kMostRows * ScoreRows<T>::kStride;
  static_assert(kRun == kBlockKeys);

  bool in_blocks() const { return call_.source.k.in_blocks(); }

  // Whether a type is worth code of its own.
  static constexpr bool is_native(Type type) { return (sizeof(T) == 8) == (type == Type::float64); }

  // Each count of rows is code of its own, so past 8 there are only a few. Spare rows go unused.
  static constexpr int rounded(int rows) { return rows <= 8 ? rows : (rows + 3) / 4 * 4; }

  template <class Action>
  INLINE void with_rows(Action action) const {
    with_constant<kMostRows>(place_.rows, [&](auto rows) { action(Fixed<rounded(rows.value)>()); });
  }

  using Multiply = decltype(&RowProduct<T, T, 1>::multiply);

  Multiply product_for(const BlockFormat& format) const {
    Multiply found = nullptr;
    format.with_element([&]<class Element>(Element) {
      if constexpr ((sizeof(T) == 8) == (sizeof(Element) == 8)) {
        with_rows([&](auto count) { found = RowProduct<T, Element, count.value>::multiply; });
      }
    });
    return found;
  }

  // All its keys, since they lie across the lanes.
  void score_block(const KeyRun& run, RunPrefetch& ahead) {
    const int first_key = run.begin / kBlockKeys * kBlockKeys;
    for (int first = 0; first < call_.dim(); first += kDimRun) {
      const EvenRows keys = key_format_.rows(run.k, first, std::min(kDimRun, call_.dim() - first));
      const RowSums<T> sums{scores_.at(0, first_key), ScoreRows<T>::kStride,
                            first ? RowSums<T>::add : RowSums<T>::overwrite};
      multiply_keys_(keys, queries_ + first / kDimRun * kQueryRun, sums, ahead);
    }
    if (is_quantised(key_format_.type())) scores_.scale_block(first_key, key_format_.scales(run.k));
  }

  // Calls use(product, rows, index of the first) on `count` rows, padded to a multiple of `Unit`.
  // They are read in place if they are whole vectors of a type that is worth code of its own.
  template <template <class, class, int> class Product, int Unit, class Use>
  INLINE void read(const Tensor& tensor, char* first, int count, Use use) {
    const auto use_as = [&]<class Element>(Element, const EvenRows& rows, int index) {
      with_rows([&](auto rows_of_q) { use(Product<T, Element, rows_of_q.value>(), rows, index); });
    };
    const int columns = static_cast<int>(tensor.shape[3]);
    int done = 0;
    if (tensor.strides[3] == size_of(tensor.type) && columns % kLanes<T> == 0) {
      with_element(tensor.type, [&]<class Element>(Element element) {
        if constexpr (sizeof(T) == 8 ? sizeof(Element) == 8 : sizeof(Element) <= 4) {
          done = count / Unit * Unit;
          use_as(element, {first, tensor.strides[2], done, columns}, 0);
        }
      });
    }
    if (done < count) {
      use_as(T(), pack(tensor, first + done * tensor.strides[2], count - done, Unit), done);
    }
  }

  NOINLINE EvenRows pack(const Tensor& tensor, char* first, int count, int unit) {
    const int columns = static_cast<int>(tensor.shape[3]), stride = packed_stride<T>(columns);
    const int padded_count = static_cast<int>(ceil_div(count, unit)) * unit;
    char* starts[kRun];
    for (int row = 0; row < count; ++row) starts[row] = first + row * tensor.strides[2];
    pack_rows({starts, count, tensor, columns}, spare_.get(), stride);
    fill(spare_ + count * stride, (padded_count - count) * stride, T(0));
    return {reinterpret_cast<const char*>(spare_.get()), stride * Index{sizeof(T)}, padded_count,
            padded<T>(columns)};
  }

  const Call& call_;
  int sum_stride_;
  BlockFormat key_format_, value_format_;
  Multiply multiply_keys_ = nullptr, multiply_values_ = nullptr;
  BlockPlace place_{};
  KeyRun runs_[kKeyTile + 1];  // this tile's, then the first of the next
  int tile_runs_ = 0, known_runs_ = 0;
  ScoreRows<T> scores_;
  Buffer<T> queries_;           // [column][row], or for blocks [run of columns][row][column]
  Buffer<T> spare_;             // for rows that cannot be read in place
  Buffer<T> sums_, tile_sums_;  // [row][column]
};

}  // namespace attention
