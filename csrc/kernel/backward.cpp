// Runs the backward pass: a task is a block, and blocks add to the gradients in a fixed order.

#include "kernel/blocks.hpp"
#include "kernel/passes.hpp"
#include "kernel/product.hpp"
#include "score_program.hpp"

namespace attention::ISA {
namespace {

// The blocks of one KV head stand in line, and add to each tile of dK and dV in the order of their
// ranks. That gives the same bits on every run, with no atomics on floats and no copy of dK for
// each thread.
class OrderedSums {
 public:
  OrderedSums(Index lines, Index blocks_each)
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

void clear_head(const Tensor& gradient, Index batch, Index head) {
  const Index rows = gradient.shape[2], bytes = gradient.shape[3] * size_of(gradient.type);
  const Index together = gradient.strides[2] == bytes ? rows : 1;
  for (Index row = 0; row < rows && bytes; row += together)
    std::memset(gradient.at(batch, head, row), 0, together * bytes);
}

// The shares largely cancel, so what each addition rounds away is summed too.
template <class T>
void sum_sinks(const Tensor& shares, const Tensor& total) {
  for (Index head = 0; head < shares.shape[1]; ++head) {
    double sum = 0, lost = 0;
    for (Index batch = 0; batch < shares.shape[0]; ++batch) {
      for (Index query = 0; query < shares.shape[2]; ++query) {
        const double share = shares.get<T>(batch, head, query), next = sum + share;
        lost += std::abs(sum) < std::abs(share) ? (share - next) + sum : (sum - next) + share;
        sum = next;
      }
    }
    total.set(static_cast<T>(std::isfinite(sum) ? sum + lost : sum), head);
  }
}

template <class T>
const BackwardPass& pass_for(const Call& call) {
  for (int index = 0;; ++index) {
    const BackwardPass* pass = products<T>()[index]->backward;
    if (pass && pass->serves(call)) return *pass;
  }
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
void run_blocks(const Call& call, const Gradients& gradients, const Scheduler& scheduler) {
  const auto clear = [&](Index head) {
    for (const Tensor& gradient : {gradients.k, gradients.v})
      clear_head(gradient, head / call.kv_heads(), head % call.kv_heads());
  };
  const ExpiryIndex expiry(call.bounds.expiry, call.source.keys);
  const Blocks<T> blocks(call, 40);  // they set the order of the sums, so they ignore the threads
  const Index heads = call.sequences() * call.kv_heads();
  if (!blocks.size()) {
    for (Index head = 0; head < heads; ++head) clear(head);
    return;
  }
  const int threads = std::min<Index>(threads_for<T>(call, scheduler), blocks.size());
  const Index blocks_each = blocks.size() / heads;
  std::vector<std::unique_ptr<GradientLoop>> loops(threads);
  for (auto& loop : loops)
    loop = pass_for<T>(call).make(call, gradients, expiry, blocks.most_panels());
  // Heads that share cells of the bias's gradient all stand in one line, like the blocks of one.
  // So do all that share a score program's tables. Blocks of one size then follow each other, since
  // each waits for the end of the last.
  const Tensor& bias = gradients.bias;
  const bool learns_tables = call.score_program && call.score_program->learns();
  const bool one_line =
      learns_tables ||
      (bias && (bias.shape[0] < call.q.shape[0] || bias.shape[1] < call.q.shape[1]));
  OrderedSums order(one_line ? 1 : heads, one_line ? blocks.size() : blocks_each);
  const auto task_at = [&](Index number) {
    return find_task(number, heads, blocks_each, learns_tables ? heads : one_line ? 1 : threads);
  };
  const auto place_of = [&](Task task) { return &blocks[task.head * blocks_each + task.block]; };
  scheduler.run(threads, blocks.size(), [&](Runner& runner, Index number) {
    const Task task = task_at(number);
    const Index line = one_line ? 0 : task.head, rank = one_line ? number : task.block;
    if (task.block == 0) clear(task.head);
    loops[runner.thread()]->run(
        *place_of(task),
        [&](Index tile) {
          return !runner.should_stop() &&
                 runner.wait_until([&] { return order.may_add(line, rank, tile); });
        },
        [&](Index tile) { order.pass(line, rank, tile); },
        [&]() -> const BlockPlace* {
          const Index next = runner.claim_next(number);
          return next < 0 ? nullptr : place_of(task_at(next));
        });
  });
}

template <class T>
void backward_as(const Call& call, Gradients gradients, const Scheduler& scheduler) {
  if (const Tensor& bias = gradients.bias) {
    constexpr Index kCellsPerThread = 1 << 18;  // fewer would not repay waking one
    const Index heads = bias.shape[0] * bias.shape[1];
    const Index most = std::min(heads, heads * bias.shape[2] * bias.shape[3] / kCellsPerThread);
    scheduler.run(scheduler.threads_for(most), heads, [&](Runner&, Index head) {
      clear_head(bias, head / bias.shape[1], head % bias.shape[1]);
    });
  }
  const Tensor sinks = gradients.sinks;
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Buffer<T> shares(sinks ? batch * heads * queries : 0);
  if (sinks) gradients.sinks = Tensor::contiguous(shares.get(), sinks.type, batch, heads, queries);
  run_blocks<T>(call, gradients, scheduler);
  if (sinks) sum_sinks<T>(gradients.sinks, sinks);
}

}  // namespace

void backward(const Call& call, const Gradients& gradients, const Scheduler& scheduler) {
  (call.q.type == Type::float64 ? backward_as<double> : backward_as<float>)(call, gradients,
                                                                            scheduler);
}

}  // namespace attention::ISA
