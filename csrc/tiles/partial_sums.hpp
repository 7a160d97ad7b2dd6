// A block's attention over some of the keys, before the division: a value that merges.
#pragma once

#include "tiles/score_tile.hpp"

namespace attention::ISA {

template <class T>
class PartialSums {
 public:
  PartialSums(int panels, int value_dim)
      : columns_(padded<T>(value_dim)),
        values_(panels, value_dim),
        stats_(2 * panels * kPanel<T>) {}

  T* values(int panel) const { return values_[panel]; }  // weighted sums, [column][lane]
  T* row_max(int panel) const { return stats_.get() + 2 * panel * kPanel<T>; }
  T* row_sum(int panel) const { return row_max(panel) + kPanel<T>; }

  void clear_values(QueryBlock<T>& block) {
    for (int panel = 0; panel < block.size(); ++panel) fill(values(panel), values_.each(), T(0));
  }

  void clear_stats(QueryBlock<T>& block) {
    for (int panel = 0; panel < block.size(); ++panel) {
      fill(row_max(panel), kPanel<T>, kNoScore<T>);
      fill(row_sum(panel), kPanel<T>, T(0));
    }
  }

  // Exact when either side has seen no key, so it does not matter which empty segments are met.
  void merge(const PartialSums& later, QueryBlock<T>& block) {
    for (int panel = 0; panel < block.size(); ++panel) {
      for (int lane = 0; lane < block[panel].lanes(); lane += kLanes<T>) {
        const auto [ours, theirs] = merge_stats(panel, lane, load(later.row_max(panel) + lane),
                                                load(later.row_sum(panel) + lane));
        T* sums = values(panel) + lane;
        const T* others = later.values(panel) + lane;
        for (int i = 0; i < columns_ * kPanel<T>; i += kPanel<T>) {
          store(sums + i, fma(load(others + i), theirs, load(sums + i) * ours));
        }
      }
    }
  }

  // A sink is one more key, whose value is 0.
  void add_sinks(const Tensor& sinks, const Panel<T>& rows, int panel) {
    T logits[kPanel<T>];
    for (int lane = 0; lane < rows.lanes(); ++lane) {
      logits[lane] = scalar_at<T>(sinks, rows.head[lane]);
    }
    for (int lane = 0; lane < rows.lanes(); lane += kLanes<T>) {
      const Vec<T> ours = merge_stats(panel, lane, load(logits + lane), splat(T(1))).ours;
      T* sums = values(panel) + lane;
      for (int i = 0; i < columns_ * kPanel<T>; i += kPanel<T>)
        store(sums + i, load(sums + i) * ours);
    }
  }

 private:
  struct Factors {
    Vec<T> ours, theirs;
  };

  Factors merge_stats(int panel, int lane, Vec<T> other_max, Vec<T> other_sum) {
    T *maxima = row_max(panel) + lane, *sums = row_sum(panel) + lane;
    const Vec<T> joint = max(load(maxima), other_max);
    const Factors factors{exp<T>(load(maxima) - joint), exp<T>(other_max - joint)};
    store(maxima, joint);
    store(sums, fma(other_sum, factors.theirs, load(sums) * factors.ours));
    return factors;
  }

  int columns_;
  PanelArrays<T> values_;
  Buffer<T> stats_;
};

}  // namespace attention::ISA
