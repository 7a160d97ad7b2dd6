// The forward pass of one thread: score a tile, hide, update the softmax, add the values.
#pragma once

#include <cmath>

#include "passes/decode.hpp"
#include "tiles/pair_tile.hpp"
#include "tiles/partial_sums.hpp"

namespace attention {

template <class T>
class alignas(kCacheLine) ForwardWorker {
 public:
  ForwardWorker(const Call& call, const ExpiryIndex& expiry, int most_rows)
      : call_(call),
        block_(call, expiry, most_rows),
        queries_(block_.capacity(), call.dim()),
        segment_(block_.capacity(), call.value_dim()),
        total_(block_.capacity(), call.value_dim()),
        tile_(call),
        scores_(call),
        decoder_(call),
        prefetch_(call, 2 * most_rows) {
    if (kSingle && call.may_use_pairs) pairs_ = std::make_unique<PairTile>(call, block_.capacity());
  }

  QueryBlock<T>& block() { return block_; }

  void start(const BlockPlace& place) {
    block_.move_to(place);
    in_pairs_ = kSingle && PairTile::serves(call_, place.sequence);
    for (int panel = 0; panel < block_.size(); ++panel) {
      pack_queries(call_, block_[panel], queries_[panel]);
      if constexpr (kSingle) {
        if (in_pairs_) pairs_->take_queries(panel, block_[panel], queries_[panel]);
      }
    }
    decoding_ = !in_pairs_ && place.rows <= Decoder<T>::most_rows(call_) && decoder_.can_read() &&
                !call_.weights_only;
    if (decoding_) decoder_.start(place, queries_[0]);
  }

  bool is_decoding() const { return decoding_; }
  Decoder<T>& decoder() { return decoder_; }
  PartialSums<T>& segment() { return segment_; }
  PartialSums<T>& total() { return total_; }

  // The decoder sums the values in arrays of its own.
  void begin_segment() { decoding_ ? segment_.clear_stats(block_) : segment_.clear(block_); }
  void end_segment() {
    if (decoding_) decoder_.end_segment(segment_.values(0));
  }

  // `following` is the block that this thread takes next, if this tile is the last and that is
  // known.
  void prefill_tile(TileKeys all, TileKeys next, const BlockPlace* following) {
    line_up(all, next, following);
    tile_.move_to(block_.place(), all);
    if constexpr (kSingle) {
      if (in_pairs_) pairs_->move_to(tile_, all);
    }
    score_panels(all.tile, [&](int panel, TileKeys keys) {
      scores_.adjust();
      scores_.update_softmax(segment_.row_max(panel), segment_.row_sum(panel), rescale_);
      if (call_.dropout) scores_.apply_dropout();
      if (const T* scales = tile_.values().scales()) scores_.scale_by_key(scales);
      if constexpr (kSingle) {
        if (in_pairs_) {
          if (tile_.values().scales()) scores_.hide(scores_.cells, 0);  // a scale may be NaN
          return pairs_->add_values(scores_, block_[panel], keys, segment_.values(panel), rescale_,
                                    prefetch_);
        }
      }
      const bool careful = scores_.hides_any() && !tile_.values().are_finite();
      if (careful) scores_.hide(scores_.cells, kHiddenWeight<T>);
      scores_.add_weighed(scores_, tile_.values(), call_.value_dim(), careful,
                          PanelResult<T, Into::rescale>{segment_.values(panel), {}, rescale_},
                          prefetch_);
    });
  }

  // Decode's three steps on a tile. Between them, the decoder multiplies with K and then with V.
  void begin_decode(TileKeys keys, TileKeys next) {
    scores_.move_to(block_[0], keys);
    decoder_.move_to(keys, next);
  }

  void decode_softmax(const RunPrefetch& ahead) {
    ScoreRows<T>& rows = decoder_.scores();
    const auto as_panel = [&](auto step) {
      rows.copy_to(scores_);
      step();
      rows.copy_from(scores_);
    };
    if (scores_.adjusts_any()) as_panel([&] { scores_.adjust(); });
    rows.update_softmax(segment_.row_max(0), segment_.row_sum(0), rescale_, ahead);
    if (call_.dropout) as_panel([&] { scores_.apply_dropout(); });
  }

  void end_decode(TileKeys keys) {
    if (scores_.hides_any() && !decoder_.tile_sums_are_finite()) weigh_visible_values(keys);
    decoder_.end_tile(rescale_);
  }

  // A second pass over the keys, now that each row's maximum and sum are known.
  template <class ShouldStop>
  void write_weights(ShouldStop should_stop) {
    const Tensor& out = call_.out;
    for (int index = 0; index < block_.size(); ++index) {
      const Panel<T>& panel = block_[index];
      for (int lane = 0; lane < panel.rows; ++lane) {
        std::memset(out.at(panel.batch, panel.head[lane], panel.query[lane]), 0,
                    out.shape[3] * size_of(out.type));
      }
    }
    for (TileKeys all = block_.next_keys(0); all.tile != kNoTile && !should_stop();
         all = block_.next_keys(all.tile + 1)) {
      tile_.move_to(block_.place(), all);
      score_panels(all.tile, [&](int panel, TileKeys keys) {
        T inverse_sum[kPanel<T>];
        for (int lane = 0; lane < block_[panel].lanes(); lane += kLanes<T>) {
          const Vec<T> row_sum = nonzero(load(total_.row_sum(panel) + lane));
          store(inverse_sum + lane, T(1) / (row_sum * static_cast<T>(1 - call_.dropout)));
        }
        scores_.adjust();
        scores_.normalise(total_.row_max(panel), inverse_sum);
        if (call_.dropout) scores_.apply_dropout();
        scores_.hide(scores_.cells, 0);  // a row that saw NaN is NaN throughout
        unpack_transposed<kPanel<T>>(scores_.at(keys.begin),
                                     PanelRows<T>(block_[panel], out).keys(keys),
                                     [](Vec<T> weights, int) INLINE_LAMBDA { return weights; });
      });
    }
  }

  void finish(PartialSums<T>& total) {
    const T kept_share = static_cast<T>(1 - call_.dropout);
    for (int index = 0; index < block_.size(); ++index) {
      const Panel<T>& panel = block_[index];
      if (call_.sinks) total.add_sinks(call_.sinks, panel, index);
      const T *row_max = total.row_max(index), *row_sum = total.row_sum(index);
      for (int lane = 0; lane < panel.rows && (call_.lse || call_.stats); ++lane) {
        const Index head = panel.head[lane], query = panel.query[lane];
        if (call_.lse)
          call_.lse.set(row_max[lane] + std::log(row_sum[lane]), panel.batch, head, query);
        if (!call_.stats) continue;
        call_.stats.set(row_max[lane], panel.batch, head, query, 0);
        call_.stats.set(row_sum[lane], panel.batch, head, query, 1);
      }
      T divisors[kPanel<T>];
      for (int lane = 0; lane < panel.lanes(); lane += kLanes<T>) {
        store(divisors + lane, nonzero(load(row_sum + lane)) * kept_share);
        if (is_quantised(call_.source.v.type))
          rotate<kPanel<T>>(total.values(index) + lane, call_.value_dim(), true);
      }
      unpack_transposed<kPanel<T>>(
          total.values(index), PanelRows<T>(panel, call_.out).columns(0, call_.value_dim()),
          [&](Vec<T> sums, int row) INLINE_LAMBDA { return sums / divisors[row]; });
    }
  }

 private:
  static constexpr bool kSingle = std::is_same_v<T, float>;

  static Vec<T> nonzero(Vec<T> row_sum) { return row_sum == 0 ? splat(T(1)) : row_sum; }

  void score(int panel, TileKeys keys) {
    if constexpr (kSingle) {
      if (in_pairs_)
        return pairs_->score(scores_, panel, block_[panel], keys, queries_[panel], prefetch_);
    }
    scores_.score(tile_.keys(), queries_[panel], prefetch_);
  }

  // Calls use(panel index, keys) with the raw scores of each panel that sees the tile.
  template <class Use>
  void score_panels(Index tile, Use use) {
    for (int panel = 0; panel < block_.size(); ++panel) {
      const TileKeys keys = block_[panel].reach.keys_in(tile);
      if (keys.empty()) continue;
      scores_.move_to(block_[panel], keys);
      score(panel, keys);
      use(panel, keys);
    }
  }

  // What comes after this tile: the next or, after the last, the output and the next block's start.
  void line_up(TileKeys keys, TileKeys next, const BlockPlace* following) {
    prefetch_.clear();
    tile_.line_up(prefetch_, block_.place(), next);
    if (following && !call_.weights_only) {
      line_up_rows(prefetch_, call_, block_.place(), call_.out);
      line_up_rows(prefetch_, call_, *following, call_.q);
      tile_.line_up(prefetch_, *following, likely_first_keys(call_, *following));
    }
    prefetch_.spread_over(block_.vectors_in(keys.tile) * (call_.dim() + call_.value_dim()) /
                          (kWorkPerPrefetch << in_pairs_));
  }

  // Decode's careful product, for when a hidden value may have spoilt the plain one.
  void weigh_visible_values(TileKeys keys) {
    decoder_.scores().copy_to(scores_);
    scores_.hide(scores_.cells, kHiddenWeight<T>);
    tile_.move_to(block_.place(), keys);
    multiply<Skip::hidden_scalars>(
        {block_[0].rows, whole_vectors<T>(call_.value_dim()), keys.count()},
        scores_.by_lane(keys.begin), tile_.values().vectors(keys.begin), decoder_.tile_sums(),
        prefetch_);
  }

  const Call& call_;
  QueryBlock<T> block_;
  PanelArrays<T> queries_;
  PartialSums<T> segment_, total_;
  KeyTile<T> tile_;
  ScoreTile<T> scores_;
  Decoder<T> decoder_;
  TilePrefetch prefetch_;
  T rescale_[kPanel<T>];
  std::unique_ptr<PairTile> pairs_;
  bool decoding_ = false, in_pairs_ = false;
};

}  // namespace attention
