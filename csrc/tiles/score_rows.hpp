// The scores of a few rows against one key tile, with the keys across the lanes. A ScoreTile would
// leave most lanes empty, and take the room in L1 that K and V need.
#pragma once

#include "sources/run_prefetch.hpp"
#include "tiles/score_tile.hpp"

namespace attention::ISA {

template <class T>
class alignas(kCacheLine) ScoreRows {
 public:
  static constexpr int kMostRows = kPanel<T>;
  // Rows of q share it, so that one product serves both. The last keys' vectors may overrun.
  static constexpr int kStride = kDimRun + kCacheLine / sizeof(T);
  static_assert(kStride >= kKeyTile + 2 * kLanes<T>);

  ScoreRows() {}  // NOLINT: left uninitialised

  void clear(int first, int rows) {
    for (int row = first; row < first + rows; ++row)
      fill(at(row, 0), kKeyTile + 2 * kLanes<T>, T(0));
  }

  T* at(int row, int key) { return cells_ + row * kStride + key; }

  void set_rows(int rows) { rows_ = rows; }
  void move_to(TileKeys keys) { keys_ = keys; }

  // The block of keys from `first` on, times their bfloat16 scales.
  INLINE void scale_block(int first, const char* scales) {
    Vec<T> factors[kBlockKeys / kLanes<T>];
    UNROLL for (int i = 0; i < kBlockKeys / kLanes<T>; ++i) factors[i] =
        load_as<T, BFloat>(scales + 2 * i * kLanes<T>);
    for (T* cells = at(0, first); cells < at(rows_, 0); cells += kStride) {
      UNROLL for (int i = 0; i < kBlockKeys / kLanes<T>; ++i) {
        store(cells + i * kLanes<T>, load(cells + i * kLanes<T>) * factors[i]);
      }
    }
  }

  // Adds q . centre to the scores of that block's centred keys. `queries` is a panel's.
  INLINE void add_centre(int first, const Centre<T>& centre, const T* queries) {
    Bits<T> is_plain[kBlockKeys / kLanes<T>];
    UNROLL for (int i = 0; i < kBlockKeys / kLanes<T>; ++i) {
      is_plain[i] = (Bits<T>)(load_as<T, Int8>(centre.centred() + i * kLanes<T>) == 0);
    }
    for (int lane = 0; lane < rows_; lane += kLanes<T>) {
      T dots[kLanes<T>];
      store(dots, centre.template dot<kPanel<T>>(queries + lane));
      for (int row = lane; row < std::min(rows_, lane + kLanes<T>); ++row) {
        UNROLL for (int i = 0; i < kBlockKeys / kLanes<T>; ++i) {
          T* const cells = at(row, first + i * kLanes<T>);
          store(cells, load(cells) + (Vec<T>)((Bits<T>)splat(dots[row - lane]) & ~is_plain[i]));
        }
      }
    }
  }

  NOINLINE void copy_to(Tile<T>& tile) {
    for_each_square([&](Vec<T>(&square)[kLanes<T>], int row, int key) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load(at(std::min(row + i, rows_ - 1), key));
      }
      transpose<T>(square);
      UNROLL for (int i = 0; i < kLanes<T>; ++i) store(tile.at(key + i, row), square[i]);
    });
  }

  NOINLINE void copy_from(Tile<T>& tile) {
    for_each_square([&](Vec<T>(&square)[kLanes<T>], int row, int key) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = load(tile.at(key + i, row));
      transpose<T>(square);
      UNROLL for (int i = 0; i < kLanes<T>; ++i) store(at(row + i, key), square[i]);
    });
  }

  // ScoreTile::update_softmax, bit for bit. `ahead` keeps the memory busy meanwhile.
  void update_softmax(T* row_max, T* row_sum, T* rescale, const RunPrefetch& ahead) {
    for (int row = 0; row < rows_; row += kLanes<T>)
      update_vector_of_rows(row, row_max + row, row_sum + row, rescale + row, ahead);
  }

 private:
  static constexpr int kKeysAtOnce = kBatch * kLanes<T>;

  template <class Move>
  INLINE void for_each_square(Move move) {
    for (int row = 0; row < rows_; row += kLanes<T>) {
      for (int key = keys_.begin; key < keys_.end; key += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        move(square, row, key);
      }
    }
  }

  NOINLINE void update_vector_of_rows(int first, T* row_max, T* row_sum, T* rescale,
                                      const RunPrefetch& given) {
    RunPrefetch ahead = given;
    const int rows = std::min(rows_ - first, kLanes<T>);
    const int begin = keys_.begin / kKeysAtOnce * kKeysAtOnce;
    const int end = static_cast<int>(ceil_div(keys_.end, kKeysAtOnce)) * kKeysAtOnce;
    Vec<T> maxima[kLanes<T>];
    // Opaque, or this becomes a string instruction, which is slow to start.
    UNROLL for (int i = 0; i < kLanes<T>; ++i) * opaque(maxima + i) = Vec<T>{};
    for (int row = 0; row < rows; ++row) {
      T* const cells = at(first + row, 0);
      std::fill(cells + begin, cells + keys_.begin, -kInfinity<T>);
      std::fill(cells + keys_.end, cells + end, -kInfinity<T>);
      maxima[row] = column_max<kLanes<T>>(cells + begin, cells + end, splat(row_max[row]));
    }
    transpose<T>(maxima);
    Vec<T> new_max = maxima[0];
    UNROLL for (int i = 1; i < kLanes<T>; ++i) new_max = max(new_max, maxima[i]);
    store(rescale, exp<T>(load(row_max) - new_max));
    store(row_max, new_max);

    T batch_sums[kLanes<T>][kKeyTile / kBatch];
    for (int row = 0; row < rows; ++row) {
      T* const cells = at(first + row, 0);
      exp_in_batches(cells + begin, cells + end, row_max[row], batch_sums[row], ahead);
    }
    T sums[kLanes<T>] = {};
    for (int row = 0; row < rows; ++row) {  // apart from the loop above, so that the rows overlap
      T sum = 0;
      for (int i = 0; i < (end - begin) / kBatch; i += kLanes<T>) {
        UNROLL for (int j = 0; j < kLanes<T>; ++j) sum += batch_sums[row][i + j];
      }
      sums[row] = sum;
    }
    store(row_sum, fma(load(row_sum), load(rescale), load(sums)));
  }

  // `pair_sums` keeps within four lanes, which leaves the batches' sums transposed.
  static constexpr unsigned lane_of_batch(int batch) {
    constexpr int kQuads = std::max(kLanes<T> / 4, 1);
    return batch % kQuads * 4 + batch / kQuads;
  }

  static INLINE void exp_in_batches(T* scores, const T* end, T shift, T* sums, RunPrefetch& ahead) {
    for (; scores < end; scores += kKeysAtOnce, sums += kLanes<T>) {
      ahead.keep_up<T, 2 * kKeysAtOnce>();
      Batch<T> x;
      UNROLL for (int i = 0; i < kBatch; ++i) x[i] = load(scores + i * kLanes<T>);
      exp_in_place<T>(x, splat(shift));
      UNROLL for (int i = 0; i < kBatch; ++i) store(scores + i * kLanes<T>, x[i]);
      const Vec<T> mixed = pair_sums<T>(pair_sums<T>(x[0], x[1]), pair_sums<T>(x[2], x[3]));
      store(sums,
            shuffle<lane_of_batch, T>(mixed, mixed, std::make_integer_sequence<int, kLanes<T>>()));
    }
  }

  T cells_[kMostRows * kStride];
  int rows_ = 0;
  TileKeys keys_;
};

}  // namespace attention::ISA
