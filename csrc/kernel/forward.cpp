// Runs the forward pass: picks each block's product, and sums its segments in their fixed order.

#include "kernel/forward_block.hpp"
#include "kernel/forward_tasks.hpp"
#include "kernel/passes.hpp"
#include "kernel/product.hpp"
#include "kernel/segment_totals.hpp"

namespace attention::ISA {
namespace {

constexpr int kMostRoutes = 16;
constexpr auto kNoneFollows = []() -> const BlockPlace* { return nullptr; };

// A route is one pass of one product: its decode, or then its prefill.
template <class T>
const ForwardPass<T>* pass_of(int route) {
  const Product<T>& product = *products<T>()[route / 2];
  return route % 2 ? product.prefill : product.decode;
}

template <class T>
int route_for(const Call& call, const BlockPlace& place) {
  for (int route = 0;; ++route) {
    if (const auto* pass = pass_of<T>(route); pass && pass->serves(call, place)) return route;
  }
}

// One thread's share.
template <class T>
class Worker : public InArena {
 public:
  Worker(const Call& call, const ExpiryIndex& expiry, int panels, unsigned routes, Index slots)
      : block_(call, expiry, panels) {
    for (int route = 0; routes >> route; ++route) {
      if (routes >> route & 1) loops_[route] = pass_of<T>(route)->make(block_);
    }
    while (std::ssize(slots_) < slots)
      slots_.push_back(std::make_unique<Slot<T>>(panels, call.value_dim()));
  }

  void attend_block(const BlockPlace& place, Runner& runner, Following following) {
    start(place);
    if (sum_segments(runner, following)) finish(block_.total, runner);
  }

  void attend_segments(const BlockPlace& place, SegmentTask task, SegmentTotal<T>& total,
                       Runner& runner) {
    auto slot = slots_.end();
    const auto find_slot = [&] {
      slot = std::find_if(slots_.begin(), slots_.end(), [](auto& each) { return !each->taken; });
      return slot != slots_.end();
    };
    start(place);
    for (Index rank = task.first; rank < task.end; ++rank) {
      if (rank > task.first && runner.should_stop()) return;
      sum_segment(task.keys, kNoneFollows);
      if (!runner.wait_until(find_slot)) return;
      std::swap((*slot)->sums, block_.segment);
      if (total.add(rank, **slot, block_.panels)) finish(total.sums(), runner);
    }
  }

 private:
  void start(const BlockPlace& place) {
    block_.move_to(place);
    loop_ = loops_[route_for<T>(block_.call, place)].get();
    loop_->start();
  }

  void sum_segment(TileKeys& keys, Following following) {
    block_.begin_segment();
    loop_->attend_segment(keys, following);
  }

  // False if the call was stopped.
  bool sum_segments(Runner& runner, Following following) {
    TileKeys keys = block_.panels.next_keys(0);
    sum_segment(keys, following);
    std::swap(block_.total, block_.segment);
    while (keys.tile != kNoTile) {
      if (runner.should_stop()) return false;
      sum_segment(keys, following);
      block_.total.merge(block_.segment, block_.panels);
    }
    return true;
  }

  void finish(PartialSums<T>& sums, Runner& runner) {
    if (block_.make_room(sums)) {
      PartialSums<T> first(block_.panels.capacity(), block_.call.value_dim());
      std::swap(first, sums);
      if (!sum_segments(runner, kNoneFollows)) return;
      block_.take_cured_rows(block_.total, first);
      block_.write(first);
    } else {
      block_.write(sums);
    }
    if (block_.call.weights_only) loop_->write_weights(runner);
  }

  ForwardBlock<T> block_;
  std::unique_ptr<KeyLoop> loops_[kMostRoutes];
  KeyLoop* loop_ = nullptr;
  std::vector<std::unique_ptr<Slot<T>>> slots_;
};

template <class T>
unsigned forward_as(const Call& call, const Scheduler& scheduler) {
  const ExpiryIndex expiry(call.bounds.expiry, call.source.keys);
  const ForwardTasks<T> tasks(call, expiry, scheduler);
  const Index whole = tasks.whole.size();
  const int panels = tasks.whole.most_panels();

  // All memory is taken here, on the caller's thread and from its arena.
  unsigned routes = 0;
  for (Index i = 0; i < whole; ++i) routes |= 1u << route_for<T>(call, tasks.whole[i]);
  std::vector<std::unique_ptr<SegmentTotal<T>>> totals;
  for (const auto& [place, segments] : tasks.split) {
    routes |= 1u << route_for<T>(call, place);
    totals.push_back(std::make_unique<SegmentTotal<T>>(panels, call.value_dim(), segments));
  }
  const Index slots = totals.empty() ? 0 : 2 * tasks.most_segments_in_task();
  std::vector<std::unique_ptr<Worker<T>>> workers(tasks.threads);
  for (auto& worker : workers)
    worker = std::make_unique<Worker<T>>(call, expiry, panels, routes, slots);

  scheduler.run(tasks.threads, tasks.size(), [&](Runner& runner, Index index) {
    Worker<T>& worker = *workers[runner.thread()];
    if (index >= whole) {
      const SegmentTask& task = tasks.segments[index - whole];
      return worker.attend_segments(tasks.split[task.block].place, task, *totals[task.block],
                                    runner);
    }
    worker.attend_block(tasks.whole[index], runner, [&]() -> const BlockPlace* {
      const Index next = runner.claim_next(index);
      return 0 <= next && next < whole ? &tasks.whole[next] : nullptr;
    });
  });

  unsigned ran = 0;
  for (int route = 0; routes >> route; ++route)
    ran |= (routes >> route & 1) << place_in_table<T>(route / 2);
  return ran;
}

}  // namespace

unsigned forward(const Call& call, const Scheduler& scheduler) {
  Arena arena;
  return (call.q.type == Type::float64 ? forward_as<double> : forward_as<float>)(call, scheduler);
}

}  // namespace attention::ISA
