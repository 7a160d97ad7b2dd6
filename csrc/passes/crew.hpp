// The workers of one thread, and their way through the keys.
//
// Usually there is one. Where the heads of a token lie side by side in K and V, one head's rows
// are a slow read: a few hundred bytes from every page. Decode then takes neighbouring heads
// together, a worker each, and all read one run of keys before any reads the next.
#pragma once

#include "passes/forward.hpp"
#include "passes/tasks.hpp"

namespace attention {

template <class T>
class Crew {
 public:
  static int size_for(const Call& call, const Blocks& blocks) {
    constexpr Index kMostBytes = 4096;  // of a token; two runs of them must stay in L2
    if (blocks.most_rows() > Decoder<T>::most_rows(call) || call.weights_only) return 1;
    if (call.bounds.differ_by_head()) return 1;  // all follow the first one's keys
    Index heads = call.kv_heads();
    for (const Stored* stored : {&call.source.k, &call.source.v}) {
      const Index row_bytes = stored->shape[3] * stored->strides[3];
      if (stored->in_blocks() || row_bytes <= 0 || stored->strides[1] != row_bytes) return 1;
      heads = std::clamp<Index>(kMostBytes / row_bytes, 1, heads);
    }
    while (call.kv_heads() % heads) --heads;
    return static_cast<int>(heads);
  }

  Crew(const Call& call, const ExpiryIndex& expiry, int most_rows, int size)
      : call_(call), workers_(make_several<ForwardWorker<T>>(size, call, expiry, most_rows)) {}

  ForwardWorker<T>& operator[](int member) { return *workers_[member]; }

  void start(const BlockPlace* places) {
    for (auto& worker : workers_) worker->start(*places++);
  }

  // Attends to the segment that `keys` lies in, and leaves `keys` on the next live tile.
  // `following()` gives the block that this thread takes next, if that is known.
  template <class Following>
  void attend_segment(TileKeys& keys, Following following) {
    ForwardWorker<T>& lead = *workers_[0];
    const Index segment = keys.tile / kSegmentTiles;
    for (auto& worker : workers_) worker->begin_segment();
    while (keys.tile != kNoTile && keys.tile / kSegmentTiles == segment) {
      const TileKeys next = lead.block().next_keys(keys.tile + 1);
      if (lead.is_decoding()) {
        decode_tile(keys, next);
      } else {
        lead.prefill_tile(keys, next, next.tile == kNoTile ? following() : nullptr);
      }
      keys = next;
    }
    for (auto& worker : workers_) worker->end_segment();
  }

  template <class ShouldStop, class Following>
  void attend_all(ShouldStop should_stop, Following following) {
    TileKeys keys = workers_[0]->block().next_keys(0);
    attend_segment(keys, following);
    for (auto& worker : workers_) std::swap(worker->total(), worker->segment());
    while (keys.tile != kNoTile) {
      if (should_stop()) return;
      attend_segment(keys, following);
      for (auto& worker : workers_) worker->total().merge(worker->segment(), worker->block());
    }
    for (auto& worker : workers_) worker->finish(worker->total());
    if (call_.weights_only) workers_[0]->write_weights(should_stop);
  }

 private:
  NOINLINE void decode_tile(TileKeys keys, TileKeys next) {
    for (auto& worker : workers_) worker->begin_decode(keys, next);
    const Decoder<T>& lead = workers_[0]->decoder();
    const int runs = lead.runs(), heads = static_cast<int>(workers_.size());
    for (int run = 0; run < runs; ++run) {
      RunPrefetch ahead = lead.ahead_of(run, heads);
      for (auto& worker : workers_) worker->decoder().score(run, ahead);
    }
    for (auto& worker : workers_) worker->decode_softmax(lead.ahead_of(runs, heads));
    for (int run = 0; run < runs; ++run) {
      RunPrefetch ahead = lead.ahead_of(runs + run, heads);
      for (auto& worker : workers_) worker->decoder().weigh_values(run, ahead);
    }
    for (auto& worker : workers_) worker->end_decode(keys);
  }

  const Call& call_;
  std::vector<std::unique_ptr<ForwardWorker<T>>> workers_;
};

}  // namespace attention
