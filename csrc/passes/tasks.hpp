// How the rows of a call are shared out among threads.
#pragma once

#include "passes/team.hpp"
#include "tiles/query_block.hpp"

namespace attention {

// More rows share each packed key tile; past this much q and output, L2 misses undo the gain.
constexpr int kBlockBytes = 384 << 10;
constexpr int kMostBlockRows = 576;
// In multiply-adds: about 15 microseconds, below which waking a thread gains nothing.
constexpr double kWorkPerThread = 5e5;

// The rows of every KV head, cut into blocks. Later queries see more keys, so they go first.
class Blocks {
 public:
  // A small call is still cut into about `least` blocks, of `least_panels` or more.
  template <class T>
  static Blocks cut(const Call& call, Team& team, int least, int least_panels) {
    const Index dims = call.dim() + call.value_dim();
    const double rows = static_cast<double>(call.q.shape[0] * call.q.shape[1] * call.q.shape[2]);
    const double lanes = static_cast<double>(call.sequences() * call.kv_heads() * kLanes<T>);
    const double work = std::max(rows, lanes) * static_cast<double>(call.source.keys * dims);
    team.limit_threads(static_cast<Index>(std::min(work / kWorkPerThread, 1e6)));

    Index size = std::min<Index>(kBlockBytes / (dims * sizeof(T)), kMostBlockRows);
    size = std::min(size, static_cast<Index>(rows) / least);
    return Blocks(call, std::max<Index>(size / kPanel<T>, least_panels) * kPanel<T>);
  }

  Index size() const { return static_cast<Index>(places_.size()); }
  const BlockPlace& operator[](Index block) const { return places_[block]; }
  int most_rows() const { return most_rows_; }

  // The last head's longest block would start too late for the others to balance it. So the last
  // blocks, a few for each thread, go in order of their length.
  void balance_the_end(int threads) {
    if (threads == 1 || places_.empty() || places_[0].first_row == 0) return;
    const auto first = places_.end() - std::min<Index>(size(), 8 * threads);
    std::stable_sort(first, places_.end(),
                     [](auto& a, auto& b) { return a.first_row > b.first_row; });
  }

 private:
  Blocks(const Call& call, Index size) {
    places_.reserve(call.sequences() * call.kv_heads());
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
auto make_several(int count, const Arguments&... arguments) {
  std::vector<std::unique_ptr<Worker>> workers;
  workers.reserve(count);
  for (int i = 0; i < count; ++i) workers.push_back(std::make_unique<Worker>(arguments...));
  return workers;
}

// A block's work from `keys` up to `end_tile`, in vectors of scores.
template <class T>
Index work_in(const QueryBlock<T>& block, TileKeys keys, Index end_tile = kNoTile) {
  Index work = 0;
  for (; keys.tile < end_tile; keys = block.next_keys(keys.tile + 1))
    work += block.vectors_in(keys.tile);
  return work;
}

}  // namespace attention
