// Cuts the forward pass into tasks and runs them on the team's threads.

#include "passes/forward.hpp"

#include <deque>

#include "passes/segment_totals.hpp"
#include "passes/tasks.hpp"

namespace attention {
namespace {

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
  const ExpiryIndex expiry(call.bounds.expiry, call.source.keys);
  const Blocks blocks = Blocks::cut<T>(call, team, 4 * team.threads());
  const bool uneven = blocks.size() % team.threads() || call.sequences() > 1;
  if (team.threads() > 1 && uneven && blocks.size() < 8 * team.threads() &&
      call.source.keys > kSegmentTiles * kKeyTile && !call.weights_only) {
    return forward_by_segments<T>(call, expiry, blocks, team);
  }
  team.limit_threads(blocks.size());
  const auto workers = make_workers<ForwardWorker<T>>(team, call, expiry, blocks.most_rows());
  team.run(blocks.size(), [&](int thread, Index block) {
    workers[thread]->start(blocks[block]);
    workers[thread]->attend_all([&] { return team.should_stop(thread); });
  });
}

}  // namespace

void forward(const Call& call, Team& team) {
  Arena arena;
  call.q.type == Type::float64 ? forward_as<double>(call, team) : forward_as<float>(call, team);
}

}  // namespace attention
