// The main loop for a block of very few rows. They would leave most lanes of a panel empty, so here
// the keys lie across the lanes. Decode is bound by memory: it reads K and V in place, a run of 32
// keys at a time, and prefetches the next run at the pace at which it reads this one.
//
// Where the heads of a token lie side by side, one head's keys are a slow read: a few hundred bytes
// from every page. A block then holds a group of KV heads, which all read one run before the next.
//
// P, the product's class, works on one KV head, and provides:
//
//   Sum                                  the type of the sums
//   static serves(call, place)
//   P(call, scores, sums)                `scores` later holds the weights; `sums` are one tile's
//   take_queries(rows, queries)          as [column][lane]
//   score(run, ahead)
//   weigh_values(run, is_first, ahead)   hidden ones too, whose weights are 0
//   weigh_visible_values(place, tile)    again, for when a hidden value may have spoilt the sums
#pragma once

#include <vector>

#include "kernel/blocks.hpp"
#include "kernel/forward_block.hpp"
#include "kernel/product.hpp"
#include "tiles/score_rows.hpp"

namespace attention::ISA {

// The runs of a tile, in the order in which they are read: its K, its V, the next tile's K.
class TileRuns {
 public:
  void move_to(const Call& call, const BlockPlace& place, TileKeys keys, TileKeys next) {
    known_ = 0;
    const auto note = [&](KeyRun run) { runs_[known_++] = run; };
    for_each_run<kRunKeys>(call, place, keys, note);
    size_ = known_;
    next.end = std::min(next.end, next.begin + 1);  // one run
    for_each_run<kRunKeys>(call, place, next, note);
    const Source& source = call.source;
    if (keys.tile % kWarmTiles == 0 && known_ > size_ && !source.pages) {
      const int steps = kWarmTiles * kKeyTile / (source.k.in_blocks() ? kBlockKeys : 1);
      warm_tlb(runs_[size_].k, source.k.strides[2], steps);
      warm_tlb(runs_[size_].v, source.v.strides[2], steps);
    }
  }

  int size() const { return size_; }
  const KeyRun& operator[](int index) const { return runs_[index]; }

  // What to prefetch during that step, for so many heads.
  INLINE RunPrefetch ahead_of(int step, const Source& source, int heads) const {
    if (++step < size_) return {runs_[step].k, source.k, heads};
    step = std::min(step - size_, known_ - 1);
    return step < size_ ? RunPrefetch(runs_[step].v, source.v, heads)
                        : RunPrefetch(runs_[step].k, source.k, heads);
  }

 private:
  static constexpr int kWarmTiles = 4;  // measured best

  KeyRun runs_[kKeyTile + 1];
  int size_ = 0, known_ = 0;
};

template <class P>
class alignas(kCacheLine) Decode final : public KeyLoop, public InArena {
  using T = typename P::Sum;

 public:
  explicit Decode(ForwardBlock<T>& block)
      : call_(block.call),
        block_(block),
        panels_(block.panels),
        stride_(padded<T>(call_.value_dim())) {
    const Index most = std::min<Index>(panels_.capacity(), most_heads_in_group(call_));
    heads_.reserve(most);
    while (std::ssize(heads_) < most) heads_.push_back(std::make_unique<Head>(call_, stride_));
  }

  void start() override {
    rows_ = panels_.place().rows;
    for_each_head([&](int i, Head& head) {
      head.scores.set_rows(rows_);
      head.product.take_queries(rows_, block_.queries[i]);
      fill(head.sums.get(), rows_ * stride_, T(0));
    });
  }

  void attend_segment(TileKeys& keys, Following) override {
    for (const Index end = end_of_segment(keys.tile); keys.tile < end;) {
      const TileKeys next = panels_.next_keys(keys.tile + 1);
      attend_tile(keys, next);
      keys = next;
    }
    for_each_head([&](int i, Head& head) { hand_over(head.sums, block_.segment.values(i)); });
  }

 private:
  struct Head : InArena {
    Head(const Call& call, int stride)
        : sums(ScoreRows<T>::kMostRows * stride),
          tile_sums(ScoreRows<T>::kMostRows * stride),
          product(call, scores, {tile_sums, stride}) {}

    ScoreRows<T> scores;
    Buffer<T> sums, tile_sums;  // [row][column]
    T rescale[kPanel<T>];
    P product;
  };

  template <class Use>
  INLINE void for_each_head(Use use) {
    for (int i = 0; i < panels_.size(); ++i) use(i, *heads_[i]);
  }

  INLINE KeyRun of_head(int i, const KeyRun& run) const {
    return {run.k + i * call_.source.k.strides[1], run.v + i * call_.source.v.strides[1], run.begin,
            run.count};
  }

  NOINLINE void attend_tile(TileKeys keys, TileKeys next) {
    runs_.move_to(call_, panels_.place(), keys, next);
    const int runs = runs_.size();
    const auto ahead_of = [&](int step) INLINE_LAMBDA {
      return runs_.ahead_of(step, call_.source, panels_.size());
    };
    for (int run = 0; run < runs; ++run) {
      RunPrefetch ahead = ahead_of(run);
      for_each_head([&](int i, Head& head)
                        INLINE_LAMBDA { head.product.score(of_head(i, runs_[run]), ahead); });
    }
    for_each_head([&](int i, Head& head) { update_softmax(i, head, keys, ahead_of(runs)); });
    for (int run = 0; run < runs; ++run) {
      RunPrefetch ahead = ahead_of(runs + run);
      for_each_head([&](int i, Head& head) INLINE_LAMBDA {
        head.product.weigh_values(of_head(i, runs_[run]), run == 0, ahead);
      });
    }
    for_each_head([&](int i, Head& head) { add_tile(i, head, keys); });
  }

  // The rarer steps go through a panel's tile, so that each is written once.
  void update_softmax(int index, Head& head, TileKeys keys, const RunPrefetch& ahead) {
    ScoreTile<T>& tile = block_.scores;
    const auto as_panel = [&](auto step) {
      head.scores.copy_to(tile);
      step();
      head.scores.copy_from(tile);
    };
    head.scores.move_to(keys);
    tile.move_to(panels_[index], keys);
    if (tile.adjusts_any()) as_panel([&] { tile.adjust(); });
    head.scores.update_softmax(block_.segment.row_max(index), block_.segment.row_sum(index),
                               head.rescale, ahead);
    if (call_.dropout) as_panel([&] { tile.apply_dropout(); });
  }

  void add_tile(int index, Head& head, TileKeys keys) {
    ScoreTile<T>& tile = block_.scores;
    if (tile.hides_any() && !all_finite(head.tile_sums.get(), stride_, rows_, stride_)) {
      tile.move_to(panels_[index], keys);
      if (call_.bias) tile.load_bias();
      head.scores.copy_to(tile);
      tile.hide(tile.cells, kHiddenWeight<T>);
      BlockPlace place = panels_.place();
      place.kv_head += index;
      head.product.weigh_visible_values(place, tile);
    }
    T *const sums = head.sums, *const tile_sums = head.tile_sums;
    for (int row = 0; row < rows_; ++row) {
      const Vec<T> rescale = splat(head.rescale[row]);
      for (int i = row * stride_, end = i + stride_; i < end; i += kLanes<T>)
        store(sums + i, fma(load(sums + i), rescale, load(tile_sums + i)));
    }
  }

  // Moves a segment's sums into a panel's layout, and starts afresh.
  void hand_over(T* sums, T* values) const {
    for (int row = 0; row < rows_; row += kLanes<T>) {
      for (int column = 0; column < stride_; column += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          square[i] = row + i < rows_ ? load(sums + (row + i) * stride_ + column) : Vec<T>{};
        }
        transpose<T>(square);
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          store(values + (column + i) * kPanel<T> + row, square[i]);
        }
      }
    }
    fill(sums, rows_ * stride_, T(0));
  }

  const Call& call_;
  ForwardBlock<T>& block_;
  QueryBlock<T>& panels_;
  int stride_, rows_ = 0;
  TileRuns runs_;
  std::vector<std::unique_ptr<Head>> heads_;
};

template <class P>
constexpr ForwardPass<typename P::Sum> kDecode{
    [](const Call& call, const BlockPlace& place) {
      return is_for_decode<typename P::Sum>(call, place.rows) && P::serves(call, place);
    },
    [](ForwardBlock<typename P::Sum>& block) -> std::unique_ptr<KeyLoop> {
      return std::make_unique<Decode<P>>(block);
    }};

}  // namespace attention::ISA
