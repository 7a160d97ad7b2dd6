// How the rows of a call are cut into blocks.
#pragma once

#include "runtime/scheduler.hpp"
#include "tiles/query_block.hpp"

namespace attention::ISA {

// Past so many rows a panel is faster, though it pays for its empty lanes and for unpacking a
// cache.
template <class T>
bool is_for_decode(const Call& call, Index rows) {
  return rows <= kLanes<T> * (call.source.k.in_blocks() ? 5 : 3) / 2 && !call.weights_only;
}

// How many KV heads decode may read together. It gains only where they lie side by side.
inline Index most_heads_in_group(const Call& call) {
  constexpr Index kMostBytes = 4096;           // of a token; two runs of them must stay in L2
  if (call.bounds.differ_by_head()) return 1;  // all follow the first one's keys
  Index heads = call.kv_heads();
  for (const Stored* stored : {&call.source.k, &call.source.v}) {
    const Index row_bytes = stored->has_dense_rows() ? stored->row_bytes() : 0;
    if (stored->in_blocks() || row_bytes <= 0 || stored->strides[1] != row_bytes) return 1;
    heads = std::clamp<Index>(kMostBytes / row_bytes, 1, heads);
  }
  return heads;
}

// As many as the call has work for.
template <class T>
int threads_for(const Call& call, const Scheduler& scheduler) {
  constexpr double kWorkPerThread = 5e5;  // multiply-adds: 15 microseconds, to repay waking one
  const double rows = static_cast<double>(call.q.shape[0] * call.q.shape[1] * call.q.shape[2]);
  const double lanes = static_cast<double>(call.sequences() * call.kv_heads() * kLanes<T>);
  const double work = std::max(rows, lanes) * static_cast<double>(call.source.keys) *
                      (call.dim() + call.value_dim());
  return scheduler.threads_for(static_cast<Index>(std::min(work / kWorkPerThread, 1e6)));
}

// The rows of every KV head, cut into blocks. Later queries see more keys, so they go first.
template <class T>
class Blocks {
 public:
  // A small call is still cut into about `least` blocks, of two panels or more.
  Blocks(const Call& call, int least, int heads_in_group = 1) {
    // More rows share each loaded tile; past this much q and output, L2 misses undo the gain.
    constexpr Index kBlockBytes = 384 << 10, kMostRows = 576;
    const Index row_bytes = (call.dim() + call.value_dim()) * sizeof(T);
    const Index all_rows = call.q.shape[0] * call.q.shape[1] * call.q.shape[2];
    Index size = std::min({kBlockBytes / row_bytes, kMostRows, all_rows / least});
    size = std::max<Index>(size / kPanel<T>, 2) * kPanel<T>;

    places_.reserve(call.sequences() * call.kv_heads() / heads_in_group);
    for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
      const Index rows = call.queries(sequence) * call.group();
      for (Index kv_head = 0; kv_head < call.kv_heads(); kv_head += heads_in_group) {
        for (Index block = ceil_div(rows, size) - 1; block >= 0; --block) {
          const int count = static_cast<int>(std::min(size, rows - block * size));
          places_.push_back({sequence, kv_head, block * size, count, heads_in_group});
          most_panels_ = std::max<int>(most_panels_, ceil_div(count, kPanel<T>) * heads_in_group);
        }
      }
    }
  }

  Index size() const { return std::ssize(places_); }
  const BlockPlace& operator[](Index block) const { return places_[block]; }
  std::vector<BlockPlace>& places() { return places_; }
  int most_panels() const { return most_panels_; }

 private:
  std::vector<BlockPlace> places_;
  int most_panels_ = 0;
};

}  // namespace attention::ISA
