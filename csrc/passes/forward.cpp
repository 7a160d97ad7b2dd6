// Cuts the forward pass into tasks and runs them on the team's threads.

#include <deque>

#include "passes/crew.hpp"
#include "passes/segment_totals.hpp"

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

// With too few blocks to share out evenly, a task is a few segments of one crew's blocks.
struct SegmentTask {
  Index block, first, end, segments;
  TileKeys keys;
};

template <class T>
class Forward {
 public:
  Forward(const Call& call, Team& team)
      : call_(call),
        team_(team),
        expiry_(call.bounds.expiry, call.source.keys),
        blocks_(Blocks::cut<T>(call, team, 4 * team.threads(), 2)),
        crew_(Crew<T>::size_for(call, blocks_)) {
    const Index whole = blocks_.size() / crew_;
    const bool uneven = whole % team.threads() || call.sequences() > 1;
    const bool is_long = call.source.keys > kSegmentTiles * kKeyTile && !call.weights_only;
    if (team.threads() > 1 && uneven && whole < 8 * team.threads() && is_long) {
      cut_segments();
    } else if (crew_ == 1) {
      blocks_.balance_the_end(team.threads());
    }
    team.limit_threads(tasks_.empty() ? whole : tasks_.size());
  }

  void run() {
    const auto crews =
        make_several<Crew<T>>(team_.threads(), call_, expiry_, blocks_.most_rows(), crew_);
    if (!tasks_.empty()) return run_segments(crews);
    team_.run(blocks_.size() / crew_, [&](int thread, Index task, Claim& claim) {
      const auto following = [&]() -> const BlockPlace* {
        const Index next = claim.peek_if_early(task);
        return next < 0 ? nullptr : &blocks_[next];
      };
      crews[thread]->start(&blocks_[task * crew_]);
      crews[thread]->attend_all([&] { return team_.should_stop(thread); }, following);
    });
  }

  std::vector<Index> task_sizes() const {
    QueryBlock<T> block(call_, expiry_, blocks_.most_rows());
    std::vector<Index> sizes;
    for (Index index = 0; tasks_.empty() && index < blocks_.size(); index += crew_) {
      block.move_to(blocks_[index]);
      sizes.push_back(work_in(block, block.next_keys(0)));
    }
    for (const SegmentTask& task : tasks_) {
      block.move_to(blocks_[task.block]);
      const Index end = task.end == task.segments ? kNoTile : find_segments(block)[task.end].tile;
      sizes.push_back(work_in(block, task.keys, end));
    }
    return sizes;
  }

 private:
  int panels() const { return static_cast<int>(ceil_div(blocks_.most_rows(), kPanel<T>)); }
  // A task starts with nothing prefetched, which tells only where rows are few.
  Index most_segments() const { return panels() <= 2 && crew_ == 1 ? 4 : 1; }

  void cut_segments() {
    QueryBlock<T> block(call_, expiry_, blocks_.most_rows());
    for (Index index = 0; index < blocks_.size(); index += crew_) {
      block.move_to(blocks_[index]);
      const std::vector<TileKeys> segments = find_segments(block);
      const Index count = segments.size();
      for (Index first = 0, end; first < count; first = end) {
        // They shrink towards the end, so that the threads finish together.
        const Index share = (count - first) * blocks_.size() / (2 * team_.threads());
        end = std::min(count, first + std::clamp<Index>(share, 1, most_segments()));
        tasks_.push_back({index, first, end, count, segments[first]});
      }
    }
    // Threads then mostly work on different blocks, and few segments wait for their turn.
    std::stable_sort(tasks_.begin(), tasks_.end(),
                     [](auto& a, auto& b) { return a.first < b.first; });
  }

  void run_segments(const std::vector<std::unique_ptr<Crew<T>>>& crews) {
    std::deque<SegmentTotal<T>> totals;
    for (Index index = 0; index < blocks_.size(); ++index) {  // each crew's first task is in front
      totals.emplace_back(panels(), call_.value_dim(), tasks_[index / crew_].segments);
    }
    std::vector<std::deque<Slot<T>>> slots(team_.threads());
    for (auto& own : slots) {
      for (Index i = 0; i < 2 * most_segments() * crew_; ++i)
        own.emplace_back(panels(), call_.value_dim());
    }
    team_.run(tasks_.size(), [&](int thread, Index index) {
      SegmentTask task = tasks_[index];
      Crew<T>& crew = *crews[thread];
      auto slot = slots[thread].end();
      const auto find_slot = [&] {
        slot = std::find_if(slots[thread].begin(), slots[thread].end(),
                            [](auto& each) { return !each.taken; });
        return slot != slots[thread].end();
      };
      crew.start(&blocks_[task.block]);
      for (Index rank = task.first; rank < task.end; ++rank) {
        crew.attend_segment(task.keys, [] { return nullptr; });
        for (int member = 0; member < crew_; ++member) {
          if (!team_.wait_until(thread, find_slot)) return;
          SegmentTotal<T>& total = totals[task.block + member];
          std::swap(slot->sums, crew[member].segment());
          if (total.add(rank, *slot, crew[member].block())) crew[member].finish(total.sums());
        }
      }
    });
  }

  const Call& call_;
  Team& team_;
  const ExpiryIndex expiry_;
  Blocks blocks_;
  const int crew_;                  // how many neighbouring blocks a thread takes together
  std::vector<SegmentTask> tasks_;  // none where a task is a crew's whole blocks
};

}  // namespace

void forward(const Call& call, Team& team) {
  Arena arena;
  call.q.type == Type::float64 ? Forward<double>(call, team).run()
                               : Forward<float>(call, team).run();
}

std::vector<Index> forward_task_sizes(const Call& call, Team& team) {
  return Forward<float>(call, team).task_sizes();
}

}  // namespace attention
