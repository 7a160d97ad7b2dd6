// Cuts a call into tasks and runs them on the team's threads.

#include <deque>

#include "backward.hpp"
#include "forward.hpp"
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

// With too few blocks to share out evenly, each segment of each block is a task. They merge into
// the block's total in order, as one thread would have.
template <class T>
void forward_by_segments(const Call& call, const ExpiryIndex& expiry, const Blocks& blocks,
                         Team& team) {
  struct Task {
    Index block, rank;
    TileKeys keys;
  };
  struct Total {
    Total(int panels, int value_dim) : sums(panels, value_dim) {}
    PartialSums<T> sums;
    Index segments = 0;
    std::atomic<Index> merged{0};
  };
  std::vector<Task> tasks;
  std::deque<Total> totals;
  QueryBlock<T> block(call, expiry, blocks.most_rows());
  for (Index index = 0; index < blocks.size(); ++index) {
    block.move_to(blocks[index]);
    Total& total = totals.emplace_back(block.size(), call.value_dim());
    TileKeys keys = block.next_keys(0);
    do {  // a block that sees nothing still has its zeros to write
      tasks.push_back({index, total.segments++, keys});
      if (keys.tile != kNoTile)
        keys = block.next_keys((keys.tile / kSegmentTiles + 1) * kSegmentTiles);
    } while (keys.tile != kNoTile);
  }
  // Threads then mostly work on different blocks, and seldom wait for their turn.
  std::stable_sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.rank < b.rank; });

  team.limit_threads(tasks.size());
  const auto workers = make_workers<ForwardWorker<T>>(team, call, expiry, blocks.most_rows());
  team.run(tasks.size(), [&](int thread, Index index) {
    Task task = tasks[index];
    Total& total = totals[task.block];
    ForwardWorker<T>& worker = *workers[thread];
    worker.start(blocks[task.block]);
    const PartialSums<T>& segment = worker.attend_segment(task.keys);
    if (!team.wait_until(thread, [&] { return total.merged == task.rank; })) return;
    if (task.rank == 0) total.sums.clear(worker.block());
    total.sums.merge(segment, worker.block());
    if (++total.merged == total.segments) worker.finish(total.sums);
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
