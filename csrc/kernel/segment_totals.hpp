// Merges segments that threads finish in any order, in the order in which one thread would have.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "tiles/partial_sums.hpp"

namespace attention::ISA {

// Holds a finished segment until its turn, so that its thread can go on.
template <class T>
struct Slot {
  Slot(int panels, int value_dim) : sums(panels, value_dim) {}

  PartialSums<T> sums;
  std::atomic<bool> taken{false};
};

// The sums of one block over all its segments.
template <class T>
class SegmentTotal {
 public:
  SegmentTotal(int panels, int value_dim, Index segments)
      : sums_(panels, value_dim), waiting_(segments) {}

  PartialSums<T>& sums() { return sums_; }

  // Takes `slot` until it is merged. True once every segment is.
  bool add(std::size_t rank, Slot<T>& slot, QueryBlock<T>& block) {
    const std::lock_guard lock(mutex_);
    slot.taken = true;
    waiting_[rank] = &slot;
    if (rank == 0) sums_.clear_stats(block), sums_.clear_values(block);
    for (; merged_ < waiting_.size() && waiting_[merged_]; ++merged_) {
      sums_.merge(waiting_[merged_]->sums, block);
      waiting_[merged_]->taken = false;
    }
    return merged_ == waiting_.size();
  }

 private:
  std::mutex mutex_;
  PartialSums<T> sums_;
  std::vector<Slot<T>*> waiting_;
  std::size_t merged_ = 0;
};

}  // namespace attention::ISA
