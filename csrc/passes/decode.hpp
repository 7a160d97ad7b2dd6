// The forward pass over one tile, for a block of very few rows. It is bound by memory, so K and V
// are read in place, a run at a time, while the next run is prefetched.
#pragma once

#include "sources/key_runs.hpp"
#include "tiles/decode_products.hpp"

namespace attention {

template <class T>
class Decoder {
 public:
  // Past this a panel is faster, though it pays for its empty lanes and for unpacking blocks.
  static int most_rows(const Call& call) {
    return kLanes<T> * (call.source.k.in_blocks() ? 5 : 3) / 2;
  }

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
    return Products::serve(k) && Products::serve(v) &&
           call_.value_dim() % (kLanes<T> * (v == Type::int4 ? 2 : 1)) == 0;
  }

  void start(const BlockPlace& place, const T* panel_of_queries) {
    place_ = place;
    part_count_ = 0;
    for (int first = 0; first < place.rows; first += kLanes<T>) {
      const int rows = std::min(place.rows - first, kLanes<T>);
      const int with_spares = Products::rows_to_score(rows);
      parts_[part_count_++] = {first, take_queries(panel_of_queries, first, with_spares),
                               Products::of(key_format_.type(), rows),
                               Products::of(value_format_.type(), rows),
                               Products::template of<T>(rows)};
      scores_.clear(first, with_spares);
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
    read(call_.source.k, run.k, run.count, 2 * kLanes<T>,
         [&](const EvenRows& keys, int key, bool packed) INLINE_LAMBDA {
           for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
             (packed ? part.of_packed : part.of_keys)
                 .score(keys, part.queries, scores_.at(part.first, run.begin + key), own);
           });
         });
  }

  // Sums a run's values under the weights in `scores()`, hidden ones included.
  INLINE void weigh_values(int index, RunPrefetch& ahead) {
    const KeyRun& run = runs_[index];
    const auto weigh = [&](const EvenRows& values, int, bool packed) INLINE_LAMBDA {
      for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
        const RowSums<T> sums{tile_sums_ + part.first * sum_stride_, sum_stride_,
                              index ? RowSums<T>::carry_on : RowSums<T>::overwrite};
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
    for (int row = 0; row < place_.rows; row += kLanes<T>) {
      for (int column = 0; column < sum_stride_; column += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          square[i] =
              row + i < place_.rows ? load(sums_ + (row + i) * sum_stride_ + column) : Vec<T>{};
        }
        transpose<T>(square);
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          store(values + (column + i) * kPanel<T> + row, square[i]);
        }
      }
    }
    fill(sums_.get(), place_.rows * sum_stride_, T(0));
  }

 private:
  using Products = DecodeProducts<T>;
  static constexpr int kMostRows = ScoreRows<T>::kMostRows;
  static constexpr int kRun = RunPrefetch::kRows;
  static constexpr int kWarmTiles = 4;  // measured best
  static constexpr int kQueryRun = kMostRows * ScoreRows<T>::kStride;
  static_assert(kRun == kBlockKeys);

  bool in_blocks() const { return call_.source.k.in_blocks(); }

  // As many rows as a product has registers for.
  struct Part {
    int first;
    const T* queries;
    Products of_keys, of_values, of_packed;
  };

  // Lays a part's queries out as its product with K wants them.
  const T* take_queries(const T* panel, int first, int rows) {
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

  // Later parts find the run in L1. Each asks for the next again, in case a request was dropped.
  template <class Use>
  INLINE void for_each_part(RunPrefetch& ahead, Use use) const {
    for (int i = 0; i < part_count_ - 1; ++i) {
      RunPrefetch copy = ahead;
      use(parts_[i], copy);
    }
    use(parts_[part_count_ - 1], ahead);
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
    if (is_quantised(key_format_.type())) scores_.scale_block(first_key, key_format_.scales(run.k));
  }

  // Calls use(rows, index of the first, whether packed) on `count` rows, padded to a multiple of
  // `unit`.
  template <class Use>
  INLINE void read(const Tensor& tensor, char* first, int count, int unit, Use use) {
    const int columns = static_cast<int>(tensor.shape[3]);
    const bool in_place = Products::serve(tensor.type) &&
                          tensor.strides[3] == size_of(tensor.type) && columns % kLanes<T> == 0;
    const int done = in_place ? count / unit * unit : 0;
    if (done) use({first, tensor.strides[2], done, columns}, 0, false);
    if (done < count)
      use(pack(tensor, first + done * tensor.strides[2], count - done, unit), done, true);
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
  Part parts_[kMostRows / kLanes<T>];
  int part_count_ = 0;
  BlockPlace place_{};
  KeyRun runs_[kKeyTile + 1];  // this tile's, then the first of the next
  int tile_runs_ = 0, known_runs_ = 0;
  ScoreRows<T> scores_;
  Buffer<T> queries_;           // [part][column][row], or for blocks [run of columns][row][column]
  Buffer<T> spare_;             // for rows that cannot be read in place
  Buffer<T> sums_, tile_sums_;  // [row][column]
};

}  // namespace attention
