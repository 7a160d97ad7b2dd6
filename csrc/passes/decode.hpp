// The forward pass over one tile, for a block of very few rows. It is bound by memory, so K and V
// are read in place, a run at a time, while the next run is prefetched.
#pragma once

#include "passes/decode_keys.hpp"
#include "passes/decode_values.hpp"
#include "sources/key_runs.hpp"

namespace attention {

template <class T>
class Decoder {
 public:
  static constexpr int kMostRows = ScoreRows<T>::kMostRows;

  explicit Decoder(const Call& call)
      : call_(call),
        sum_stride_(padded<T>(call.value_dim())),
        queries_(padded<T>(call.dim()) * kMostRows + kLanes<T>),
        spare_(kRun * packed_stride<T>(std::max(call.dim(), call.value_dim()))),
        sums_(kMostRows * sum_stride_),
        tile_sums_(kMostRows * sum_stride_) {}

  ScoreRows<T>& scores() { return scores_; }

  void start(const BlockPlace& place, const T* panel_of_queries) {
    place_ = place;
    for (int column = 0; column < padded<T>(call_.dim()); ++column) {
      // Each store overruns into the next column's place. The panel's padding is 0 times the scale,
      // which may be NaN.
      store(queries_ + column * place.rows,
            column < call_.dim() ? load(panel_of_queries + column * kPanel<T>) : Vec<T>{});
    }
    fill(sums_.get(), place.rows * sum_stride_, T(0));
    fill(tile_sums_.get(), place.rows * sum_stride_, T(0));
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
      warm_tlb(runs_[tile_runs_].k, call_.source.k.strides[2], kWarmTiles * kKeyTile);
      warm_tlb(runs_[tile_runs_].v, call_.source.v.strides[2], kWarmTiles * kKeyTile);
    }
  }

  void score() {
    for (int index = 0; index < tile_runs_; ++index) {
      const KeyRun& run = runs_[index];
      RunPrefetch ahead = ahead_of(index);
      read<KeyProduct, 2 * kLanes<T>>(
          call_.source.k, run.k, run.count, [&](auto product, EvenRows keys, int first) {
            product.score(keys, queries_, scores_.at(0, run.begin + first), ahead);
          });
    }
  }

  void update_softmax(T* row_max, T* row_sum, T* rescale) {
    scores_.update_softmax(row_max, row_sum, rescale, ahead_of(tile_runs_));
  }

  // Sums the tile's values under the weights in `scores()`, hidden ones included.
  void weigh_values() {
    for (int index = 0; index < tile_runs_; ++index) {
      const KeyRun& run = runs_[index];
      RunPrefetch ahead = ahead_of(tile_runs_ + index);
      read<ValueProduct, 1>(call_.source.v, run.v, run.count,
                            [&](auto product, EvenRows values, int) {
                              product.add(values, scores_.at(0, run.begin), tile_sums_, ahead);
                            });
    }
  }

  Result<T, Into::overwrite> tile_sums() const { return {tile_sums_, sum_stride_}; }

  bool tile_sums_are_finite() const {
    return all_finite(tile_sums_.get(), place_.rows * sum_stride_);
  }

  void end_tile(const T* rescale) {
    for (int row = 0; row < place_.rows; ++row) {
      for (int i = row * sum_stride_, end = i + sum_stride_; i < end; i += kLanes<T>) {
        store(sums_ + i, fma(load(sums_ + i), splat(rescale[row]), load(tile_sums_ + i)));
        store(tile_sums_ + i, Vec<T>{});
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

  // Runs are read in the order: this tile's K, its V, the next tile's K.
  INLINE RunPrefetch ahead_of(int step) const {
    if (++step < tile_runs_) return {runs_[step].k, call_.source.k};
    step = std::min(step - tile_runs_, known_runs_ - 1);
    return step < tile_runs_ ? RunPrefetch(runs_[step].v, call_.source.v)
                             : RunPrefetch(runs_[step].k, call_.source.k);
  }

  // Calls use(product, rows, index of the first) on `count` rows, padded to a multiple of `Unit`.
  // They are read in place if they are whole vectors of a type that is worth code of its own.
  template <template <class, class, int> class Product, int Unit, class Use>
  INLINE void read(const Tensor& tensor, char* first, int count, Use use) {
    const auto use_as = [&]<class Element>(Element, EvenRows rows, int index) {
      with_constant<kMostRows>(place_.rows, [&](auto rows_of_q) {
        use(Product<T, Element, rows_of_q.value>(), rows, index);
      });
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
  BlockPlace place_{};
  KeyRun runs_[kKeyTile + 1];  // this tile's, then the first of the next
  int tile_runs_ = 0, known_runs_ = 0;
  ScoreRows<T> scores_;
  Buffer<T> queries_;           // [column][row]
  Buffer<T> spare_;             // for rows that cannot be read in place
  Buffer<T> sums_, tile_sums_;  // [row][column]
};

}  // namespace attention
