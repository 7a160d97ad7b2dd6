// Cuts a call into tasks and runs them on the team's threads.

#include <deque>

#include "backward.hpp"
#include "forward.hpp"
#include "segment_totals.hpp"
#include "team.hpp"

namespace attention {
namespace {

// More rows share each packed key tile; past this much q and output, L2 misses undo the gain.
constexpr int kBlockBytes = 384 << 10;
constexpr int kMostBlockRows = 576;
// In multiply-adds: about 15 microseconds, below which waking a thread gains nothing.
constexpr double kWorkPerThread = 5e5;

// The rows of every KV head, cut into blocks. Later queries see more keys, so they go first.
class Blocks {
 public:
  // A small call is still cut into about `least` blocks.
  template <class T>
  static Blocks plan(const Call& call, Team& team, int least) {
    const Index dims = call.dim() + call.value_dim();
    const double rows = static_cast<double>(call.q.shape[0] * call.q.shape[1] * call.q.shape[2]);
    const double lanes = static_cast<double>(call.sequences() * call.kv_heads() * kLanes<T>);
    const double work = std::max(rows, lanes) * static_cast<double>(call.storage.keys * dims);
    team.limit_threads(static_cast<Index>(std::min(work / kWorkPerThread, 1e6)));

    Index size = std::min<Index>(kBlockBytes / (dims * sizeof(T)), kMostBlockRows);
    size = std::min(size, static_cast<Index>(rows) / least);
    return Blocks(call, std::max<Index>(size / kPanel<T>, 2) * kPanel<T>);
  }

  Index size() const { return static_cast<Index>(places_.size()); }
  const BlockPlace& operator[](Index block) const { return places_[block]; }
  int most_rows() const { return most_rows_; }

 private:
  Blocks(const Call& call, Index size) {
    for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
      const Index rows = call.queries(sequence) * call.group();
      for (Index kv_head = 0; kv_head < call.kv_heads(); ++kv_head) {
        for (Index block = ceil_div(rows, size) - 1; block >= 0; --block) {
          const int count = static_cast<int>(std::min(size, rows - block * size));
          places_.push_back({sequence, kv_head, block * size, count});
          most_rows_ = std::max(most_rows_, count);
        }
      }
    }
  }

  std::vector<BlockPlace> places_;
  int most_rows_ = 0;
};

// Built by the caller's thread, where running out of memory can be reported.
template <class Worker, class... Arguments>
auto make_workers(const Team& team, const Arguments&... arguments) {
  std::vector<std::unique_ptr<Worker>> workers;
  for (int i = 0; i < team.threads(); ++i)
    workers.push_back(std::make_unique<Worker>(arguments...));
  return workers;
}

// The first keys of each segment that a block sees.
template <class T>
std::vector<TileKeys> find_segments(const QueryBlock<T>& block) {
  std::vector<TileKeys> segments{block.next_keys(0)};  // if there are none, it has zeros to write
  while (segments.back().tile != kNoTile) {
    const TileKeys next =
        block.next_keys((segments.back().tile / kSegmentTiles + 1) * kSegmentTiles);
    if (next.tile == kNoTile) break;
    segments.push_back(next);
  }
  return segments;
}

// With too few blocks to share out evenly, a task is a few segments of one block.
template <class T>
void forward_by_segments(const Call& call, const ExpiryIndex& expiry, const Blocks& blocks,
                         Team& team) {
  struct Task {
    Index block, first, end;
    TileKeys keys;
  };
  QueryBlock<T> block(call, expiry, blocks.most_rows());
  const int panels = block.capacity();
  // A task starts with nothing prefetched, which tells only where rows are few.
  const Index most_segments = panels <= 2 ? 4 : 1;
  std::vector<Task> tasks;
  std::deque<SegmentTotal<T>> totals;
  for (Index index = 0; index < blocks.size(); ++index) {
    block.move_to(blocks[index]);
    const std::vector<TileKeys> segments = find_segments(block);
    const Index count = segments.size();
    totals.emplace_back(panels, call.value_dim(), count);
    for (Index first = 0, end; first < count; first = end) {
      // They shrink towards the end, so that the threads finish together.
      const Index share = (count - first) * blocks.size() / (2 * team.threads());
      end = std::min(count, first + std::clamp<Index>(share, 1, most_segments));
      tasks.push_back({index, first, end, segments[first]});
    }
  }
  // Threads then mostly work on different blocks, and few segments wait for their turn.
  std::stable_sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.first < b.first; });

  team.limit_threads(tasks.size());
  const auto workers = make_workers<ForwardWorker<T>>(team, call, expiry, blocks.most_rows());
  std::vector<std::deque<Slot<T>>> slots(team.threads());
  for (auto& own : slots) {
    for (Index i = 0; i < 2 * most_segments; ++i) own.emplace_back(panels, call.value_dim());
  }
  team.run(tasks.size(), [&](int thread, Index index) {
    Task task = tasks[index];
    ForwardWorker<T>& worker = *workers[thread];
    SegmentTotal<T>& total = totals[task.block];
    auto slot = slots[thread].end();
    const auto find_slot = [&] {
      slot = std::find_if(slots[thread].begin(), slots[thread].end(),
                          [](auto& each) { return !each.taken; });
      return slot != slots[thread].end();
    };
    worker.start(blocks[task.block]);
    for (Index rank = task.first; rank < task.end && team.wait_until(thread, find_slot); ++rank) {
      std::swap(slot->sums, worker.attend_segment(task.keys));
      if (total.add(rank, *slot, worker.block())) worker.finish(total.sums());
    }
  });
}

template <class T>
void forward_as(const Call& call, Team& team) {
  const ExpiryIndex expiry(call.bounds.expiry, call.storage.keys);
  const Blocks blocks = Blocks::plan<T>(call, team, 4 * team.threads());
  const bool uneven = blocks.size() % team.threads() || call.sequences() > 1;
  if (team.threads() > 1 && uneven && blocks.size() < 8 * team.threads() &&
      call.storage.keys > kSegmentTiles * kKeyTile && !call.weights_only) {
    return forward_by_segments<T>(call, expiry, blocks, team);
  }
  team.limit_threads(blocks.size());
  const auto workers = make_workers<ForwardWorker<T>>(team, call, expiry, blocks.most_rows());
  team.run(blocks.size(), [&](int thread, Index block) {
    workers[thread]->start(blocks[block]);
    workers[thread]->attend_all([&] { return team.should_stop(thread); });
  });
}

// The blocks of one KV head add to each tile of dK and dV in the order of their ranks. That gives
// the same bits on every run, with no atomics on floats and no copy of dK for each thread.
class Turns {
 public:
  Turns(Index heads, Index blocks_each)
      : blocks_each_(blocks_each), passed_(heads * blocks_each), finished_(heads) {}

  // The block has done with all tiles before `tile`.
  void pass(Index head, Index rank, Index tile) {
    passed_[head * blocks_each_ + rank].tile.store(tile, std::memory_order_release);
  }

  bool may_add(Index head, Index rank, Index tile) {
    const Index known = finished_[head];
    Index finished = known;
    for (Index earlier = known; earlier < rank; ++earlier) {
      const Index passed = passed_[head * blocks_each_ + earlier].tile;
      if (passed <= tile) return false;
      if (passed == kNoTile && earlier == finished) ++finished;
    }
    if (finished != known) finished_[head] = finished;
    return true;
  }

 private:
  struct alignas(kCacheLine) Progress {
    std::atomic<Index> tile{0};
  };
  Index blocks_each_;
  std::vector<Progress> passed_;
  std::vector<std::atomic<Index>> finished_;  // so many first ranks, at least, are wholly done
};

void clear_head(const Tensor& gradient, Index batch, Index kv_head) {
  const Index bytes = gradient.shape[2] * gradient.shape[3] * size_of(gradient.type);
  if (bytes) std::memset(gradient.at(batch, kv_head), 0, bytes);
}

template <class T>
void backward_as(const Call& call, const Gradients& gradients, Team& team) {
  const auto clear = [&](Index head) {
    for (const Tensor& gradient : {gradients.k, gradients.v}) {
      clear_head(gradient, head / call.kv_heads(), head % call.kv_heads());
    }
  };
  const ExpiryIndex expiry(call.bounds.expiry, call.storage.keys);
  // The blocks set the order in which dK and dV are summed, so they ignore the thread count.
  const Blocks blocks = Blocks::plan<T>(call, team, 16);
  const Index heads = call.sequences() * call.kv_heads();
  if (!blocks.size()) {
    for (Index head = 0; head < heads; ++head) clear(head);
    return;
  }
  team.limit_threads(blocks.size());
  const Index blocks_each = blocks.size() / heads;
  const auto workers =
      make_workers<BackwardWorker<T>>(team, call, gradients, expiry, blocks.most_rows());
  Turns turns(heads, blocks_each);
  team.run(blocks.size(), [&](int thread, Index task) {
    // A few heads at a time: enough that threads seldom wait, and few enough to stay in cache.
    const Index first_head = task / (team.threads() * blocks_each) * team.threads();
    const Index wave = std::min<Index>(team.threads(), heads - first_head);
    const Index within = task - first_head * blocks_each;
    const Index head = first_head + within % wave, rank = within / wave;
    if (rank == 0) clear(head);
    workers[thread]->run(
        blocks[head * blocks_each + rank],
        [&](Index tile) {
          return !team.should_stop(thread) &&
                 team.wait_until(thread, [&] { return turns.may_add(head, rank, tile); });
        },
        [&](Index tile) { turns.pass(head, rank, tile); });
  });
}

}  // namespace

void forward(const Call& call, Team& team) {
  call.q.type == Type::float64 ? forward_as<double>(call, team) : forward_as<float>(call, team);
}

void backward(const Call& call, const Gradients& gradients, Team& team) {
  if (call.q.type == Type::float64) return backward_as<double>(call, gradients, team);
  backward_as<float>(call, gradients, team);
}

}  // namespace attention
