// Cuts the backward pass into tasks and runs them on the team's threads.

#include "passes/backward.hpp"

#include "passes/tasks.hpp"

namespace attention {
namespace {

// The blocks of one KV head stand in line, and add to each tile of dK and dV in the order of their
// ranks. That gives the same bits on every run, with no atomics on floats and no copy of dK for
// each thread.
class Turns {
 public:
  Turns(Index lines, Index blocks_each)
      : blocks_each_(blocks_each), passed_(lines * blocks_each), finished_(lines) {}

  // The block has done with all tiles before `tile`.
  void pass(Index line, Index rank, Index tile) {
    passed_[line * blocks_each_ + rank].tile.store(tile, std::memory_order_release);
  }

  bool may_add(Index line, Index rank, Index tile) {
    const Index known = finished_[line];
    Index finished = known;
    for (Index earlier = known; earlier < rank; ++earlier) {
      const Index passed = passed_[line * blocks_each_ + earlier].tile;
      if (passed <= tile) return false;
      if (passed == kNoTile && earlier == finished) ++finished;
    }
    if (finished != known) finished_[line] = finished;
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

// The blocks set the order in which dK and dV are summed, so they ignore the thread count.
template <class T>
Blocks cut_blocks(const Call& call, Team& team) {
  return Blocks::cut<T>(call, team, 40, 2);
}

struct Task {
  Index head, block;
};

// `together` heads at a time: enough that threads seldom wait, and few enough to stay in cache.
Task find_task(Index number, Index heads, Index blocks_each, Index together) {
  const Index first_head = number / (together * blocks_each) * together;
  const Index wave = std::min(together, heads - first_head),
              within = number - first_head * blocks_each;
  return {first_head + within % wave, within / wave};
}

template <class T>
void backward_as(const Call& call, const Gradients& gradients, Team& team) {
  const auto clear = [&](Index head) {
    for (const Tensor& gradient : {gradients.k, gradients.v}) {
      clear_head(gradient, head / call.kv_heads(), head % call.kv_heads());
    }
  };
  const ExpiryIndex expiry(call.bounds.expiry, call.source.keys);
  const Blocks blocks = cut_blocks<T>(call, team);
  const Index heads = call.sequences() * call.kv_heads();
  if (!blocks.size()) {
    for (Index head = 0; head < heads; ++head) clear(head);
    return;
  }
  team.limit_threads(blocks.size());
  const Index blocks_each = blocks.size() / heads;
  const auto workers =
      make_several<BackwardWorker<T>>(team.threads(), call, gradients, expiry, blocks.most_rows());
  // Heads that share cells of the bias's gradient all stand in one line, like the blocks of one.
  const Tensor& bias = gradients.bias;
  const bool one_line =
      bias && (bias.shape[0] < call.q.shape[0] || bias.shape[1] < call.q.shape[1]);
  Turns turns(one_line ? 1 : heads, one_line ? blocks.size() : blocks_each);
  const Index together = one_line ? 1 : team.threads();
  team.run(blocks.size(), [&](int thread, Index task, Claim& claim) {
    const Task found = find_task(task, heads, blocks_each, together);
    const Index head = found.head, block = found.block;
    const Index line = one_line ? 0 : head, rank = one_line ? task : block;
    if (block == 0) clear(head);
    workers[thread]->run(
        blocks[head * blocks_each + block],
        [&](Index tile) {
          return !team.should_stop(thread) &&
                 team.wait_until(thread, [&] { return turns.may_add(line, rank, tile); });
        },
        [&](Index tile) { turns.pass(line, rank, tile); },
        [&]() -> const BlockPlace* {
          const Index next = claim.peek_if_early(task);
          if (next < 0) return nullptr;
          const Task found = find_task(next, heads, blocks_each, together);
          return &blocks[found.head * blocks_each + found.block];
        });
  });
}

}  // namespace

void backward(const Call& call, const Gradients& gradients, Team& team) {
  if (call.q.type == Type::float64) return backward_as<double>(call, gradients, team);
  backward_as<float>(call, gradients, team);
}

std::vector<Index> backward_task_sizes(const Call& call, Team& team) {
  const ExpiryIndex expiry(call.bounds.expiry, call.source.keys);
  const Blocks blocks = cut_blocks<float>(call, team);
  const Index heads = call.sequences() * call.kv_heads();
  QueryBlock<float> block(call, expiry, blocks.most_rows());
  std::vector<Index> sizes;
  for (Index number = 0; number < blocks.size(); ++number) {
    const Task task = find_task(number, heads, blocks.size() / heads, team.threads());
    block.move_to(blocks[task.head * (blocks.size() / heads) + task.block]);
    sizes.push_back(work_in(block, block.next_keys(0)));
  }
  return sizes;
}

}  // namespace attention
