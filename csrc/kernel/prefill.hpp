// The main loop: FlashAttention's online softmax, laid out for a CPU's caches and registers.
//
// A row is one query of one head. A thread takes a block of up to 576 rows that share a KV head,
// and walks the keys in tiles of 128. It loads a tile once, and each panel of the block uses it in
// turn. A panel is three vectors of rows, so rows lie across the lanes and no step sums across
// them:
//
//   scores   = K q                             by the product
//   scores  += ALiBi and bias; hidden = -inf
//   weights  = exp(scores - running maximum)   and the running sum takes them in
//   sums     = sums * rescale + V^T weights    by the product
//
// A panel's scores stay in L1, and the block's q and sums in L2. K and V come from memory once for
// each block, and the next tile is prefetched during this one's arithmetic. A tile that no row sees
// is never touched.
//
// P, the product's class, provides:
//
//   Sum                                    the type of the sums
//   kSpeed                                 its multiply-adds in the time of one in floats
//   kExpTerms                              as `rough_exp_in_place` takes it
//   static serves(call, place)
//   P(call, panels)
//   take_queries(index, panel, queries)    one panel's, as [column][lane]
//   load_tile(place, keys)
//   score(scores, index, prefetch)         for the panel and the keys that `scores` is at
//   add_values(weights, sums, rescale, prefetch)
#pragma once

#include "kernel/forward_block.hpp"
#include "kernel/product.hpp"

namespace attention::ISA {

template <class P>
class alignas(kCacheLine) Prefill final : public KeyLoop, public InArena {
  using T = typename P::Sum;

 public:
  explicit Prefill(ForwardBlock<T>& block)
      : call_(block.call),
        block_(block),
        panels_(block.panels),
        scores_(block.scores),
        product_(call_, panels_.capacity()),
        prefetch_(call_, 2 * panels_.capacity() * kPanel<T>) {}

  void start() override {
    for (int i = 0; i < panels_.size(); ++i)
      product_.take_queries(i, panels_[i], block_.queries[i]);
  }

  void attend_segment(TileKeys& keys, Following following) override {
    block_.segment.clear_values(panels_);
    for (const Index end = end_of_segment(keys.tile); keys.tile < end;) {
      const TileKeys next = panels_.next_keys(keys.tile + 1);
      line_up(keys, next, next.tile == kNoTile ? following() : nullptr);
      attend_tile(keys);
      keys = next;
    }
  }

  // A second pass over the keys, now that each row's maximum and sum are known.
  void write_weights(Runner& runner) override {
    const Tensor& out = call_.out;
    for (int index = 0; index < panels_.size(); ++index) {
      const Panel<T>& panel = panels_[index];
      for (int lane = 0; lane < panel.rows; ++lane) {
        std::memset(out.at(panel.batch, panel.head[lane], panel.query[lane]), 0,
                    out.shape[3] * size_of(out.type));
      }
    }
    for (TileKeys all = panels_.next_keys(0); all.tile != kNoTile && !runner.should_stop();
         all = panels_.next_keys(all.tile + 1)) {
      score_panels(all, [&](int panel, TileKeys keys) {
        T inverse_sum[kPanel<T>] = {};
        for (int lane = 0; lane < panels_[panel].lanes(); lane += kLanes<T>) {
          const Vec<T> row_sum = block_.nonzero(load(block_.total.row_sum(panel) + lane));
          store(inverse_sum + lane, T(1) / (row_sum * static_cast<T>(1 - call_.dropout)));
        }
        scores_.normalise(block_.total.row_max(panel), inverse_sum);
        if (call_.dropout) scores_.apply_dropout();
        scores_.hide(scores_.cells, 0);  // a row that saw NaN is NaN throughout
        unpack_transposed<kPanel<T>>(scores_.at(keys.begin),
                                     PanelRows<T>(panels_[panel], out).keys(keys),
                                     [](Vec<T> weights, int) INLINE_LAMBDA { return weights; });
      });
    }
  }

 private:
  void attend_tile(TileKeys keys) {
    PartialSums<T>& sums = block_.segment;
    score_panels(keys, [&](int panel, TileKeys) {
      scores_.template update_softmax<P::kExpTerms>(sums.row_max(panel), sums.row_sum(panel),
                                                    rescale_);
      if (call_.dropout) scores_.apply_dropout();
      product_.add_values(scores_, sums.values(panel), rescale_, prefetch_);
    });
  }

  // Calls use(panel index, its keys) with the final scores of each panel that sees the tile.
  template <class Use>
  void score_panels(TileKeys all, Use use) {
    product_.load_tile(panels_.place(), all);
    for (int panel = 0; panel < panels_.size(); ++panel) {
      const TileKeys keys = panels_[panel].visible.keys_in(all.tile);
      if (keys.empty()) continue;
      scores_.move_to(panels_[panel], keys);
      product_.score(scores_, panel, prefetch_);
      scores_.adjust();
      use(panel, keys);
    }
  }

  // What comes after this tile: the next or, after the last, the output and the next block's start.
  void line_up(TileKeys keys, TileKeys next, const BlockPlace* following) {
    prefetch_.clear();
    line_up_keys(prefetch_, call_, panels_.place(), next);
    if (following && !call_.weights_only) {
      line_up_rows(prefetch_, call_, panels_.place(), call_.out);
      line_up_rows(prefetch_, call_, *following, call_.q);
      line_up_keys(prefetch_, call_, *following, likely_first_keys(call_, *following));
    }
    prefetch_.spread_over(panels_.vectors_in(keys.tile) * (call_.dim() + call_.value_dim()) /
                          (kWorkPerPrefetch * P::kSpeed));
  }

  const Call& call_;
  ForwardBlock<T>& block_;
  QueryBlock<T>& panels_;
  ScoreTile<T>& scores_;
  P product_;
  TilePrefetch prefetch_;
  T rescale_[kPanel<T>];
};

template <class P>
constexpr ForwardPass<typename P::Sum> kPrefill{
    P::serves, [](ForwardBlock<typename P::Sum>& block) -> std::unique_ptr<KeyLoop> {
      return std::make_unique<Prefill<P>>(block);
    }};

}  // namespace attention::ISA
