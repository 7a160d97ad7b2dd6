// Shares the forward pass out among threads, by the size of its parts.
//
// A task is a whole block where that is small enough to balance. A larger block is split along the
// keys (split-K, as in FlashDecoding), into tasks of a few segments.
#pragma once

#include "kernel/blocks.hpp"

namespace attention::ISA {

// Segments [first, end) of those that one of the split blocks sees. They begin with `keys`.
struct SegmentTask {
  Index block, first, end;
  TileKeys keys;
};

struct SplitBlock {
  BlockPlace place;
  Index segments;
};

template <class T>
class ForwardTasks {
 public:
  ForwardTasks(const Call& call, const ExpiryIndex& expiry, const Scheduler& scheduler)
      : threads(threads_for<T>(call, scheduler)),
        whole(call, 4 * scheduler.threads_for(kNoTile), heads_in_group(call, threads)) {
    if (threads > 1 && call.source.keys > kSegmentKeys && !call.weights_only)
      split_large(call, expiry);
    if (threads > 1) balance_the_end();
    threads = static_cast<int>(std::clamp<Index>(size(), 1, threads));
  }

  // The whole blocks come first, since the others are the finer.
  Index size() const { return whole.size() + std::ssize(segments); }

  // A task starts with nothing prefetched, which tells only where rows are few.
  Index most_segments_in_task() const {
    return whole.most_panels() <= 2 && split[0].place.kv_heads == 1 ? 4 : 1;
  }

  int threads;
  Blocks<T> whole;
  std::vector<SplitBlock> split;
  std::vector<SegmentTask> segments;

 private:
  static constexpr Index kSegmentKeys = kSegmentTiles * kKeyTile;

  // The largest group that leaves the threads an even share.
  static int heads_in_group(const Call& call, int threads) {
    Index heads = most_heads_in_group(call);
    for (Index sequence = 0; sequence < call.sequences() && heads > 1; ++sequence) {
      if (!is_for_decode<T>(call, call.queries(sequence) * call.group())) return 1;
    }
    for (; heads > 1; --heads) {
      if (call.kv_heads() % heads) continue;
      const Index groups = call.sequences() * call.kv_heads() / heads;
      if (groups % threads == 0 || groups * ceil_div(call.source.keys, kSegmentKeys) >= 4 * threads)
        break;
    }
    return static_cast<int>(heads);
  }

  static double likely_work(const Call& call, const BlockPlace& place) {
    const auto [start, stop] = likely_keys(call, place);
    const Index keys = stop - start + std::min(start, call.bounds.kept);
    return static_cast<double>(keys) * padded<T>(place.rows);
  }

  // The first keys of each segment that a block sees.
  static std::vector<TileKeys> find_segments(const QueryBlock<T>& block) {
    std::vector<TileKeys> found;
    for (TileKeys keys = block.next_keys(0); keys.tile != kNoTile;
         keys = block.next_keys(end_of_segment(keys.tile))) {
      found.push_back(keys);
    }
    return found;
  }

  void split_large(const Call& call, const ExpiryIndex& expiry) {
    const bool is_uneven = whole.size() % threads || call.sequences() > 1;
    double large = 0;  // of a few uneven blocks, all are
    if (!is_uneven || whole.size() >= 8 * threads) {
      if (call.sequences() == 1) return;  // its heads are alike
      for (const BlockPlace& place : whole.places()) large += likely_work(call, place);
      large /= 4 * threads;
    }
    QueryBlock<T> block(call, expiry, whole.most_panels());
    std::vector<std::vector<TileKeys>> firsts;
    std::erase_if(whole.places(), [&](const BlockPlace& place) {
      if (large && likely_work(call, place) <= large) return false;
      block.move_to(place);
      std::vector<TileKeys> found = find_segments(block);
      if (found.size() < 2) return false;
      split.push_back({place, std::ssize(found)});
      firsts.push_back(std::move(found));
      return true;
    });
    for (Index index = 0; index < std::ssize(split); ++index) {
      const Index count = split[index].segments;
      for (Index first = 0, end; first < count; first = end) {
        // They shrink towards the end, so that the threads finish together.
        const Index share = (count - first) * std::ssize(split) / (2 * threads);
        end = std::min(count, first + std::clamp<Index>(share, 1, most_segments_in_task()));
        segments.push_back({index, first, end, firsts[index][first]});
      }
    }
    // Threads then mostly work on different blocks, and few segments wait for their turn.
    std::stable_sort(segments.begin(), segments.end(),
                     [](auto& a, auto& b) { return a.first < b.first; });
  }

  // The last head's longest block would start too late for the others to balance it. So the last
  // blocks, a few for each thread, go in order of their length.
  void balance_the_end() {
    std::vector<BlockPlace>& places = whole.places();
    if (places.empty() || places[0].first_row == 0) return;
    std::stable_sort(places.end() - std::min<Index>(whole.size(), 8 * threads), places.end(),
                     [](auto& a, auto& b) { return a.first_row > b.first_row; });
  }
};

}  // namespace attention::ISA
