// The backward pass of one thread. With P the weights, recomputed from the saved maximum and sum:
//
//   dP = dO V^T    dS = P * (dP - delta)    dQ += dS K    dK += dS^T Q    dV += P^T dO
//
// where delta = dO . O - dlse for each row. A block owns its dQ, and adds to dK and dV in turn.
#pragma once

#include <cmath>

#include "tiles/score_tile.hpp"

namespace attention {

template <class T>
class alignas(kCacheLine) BackwardWorker {
 public:
  BackwardWorker(const Call& call, const Gradients& gradients, const ExpiryIndex& expiry,
                 int most_rows)
      : call_(call),
        gradients_(gradients),
        expiry_(expiry),
        block_(call, expiry, most_rows),
        key_stride_(packed_stride<T>(call.dim())),
        value_stride_(packed_stride<T>(call.value_dim())),
        queries_(block_.capacity(), call.dim()),
        grad_out_(block_.capacity(), call.value_dim()),
        grad_q_(block_.capacity(), call.dim()),
        query_rows_(block_.capacity() * kPanel<T> * key_stride_),
        grad_out_rows_(block_.capacity() * kPanel<T> * value_stride_),
        grad_k_(kKeyTile * key_stride_),
        grad_v_(kKeyTile * value_stride_),
        grad_bias_(gradients.bias ? block_.capacity() : 0, kKeyTile + kLanes<T>),
        stats_(block_.capacity()),
        tile_(call),
        weights_(call),
        prefetch_(call, 4 * (kKeyTile + most_rows)) {}

  // `take_turn(tile)` returns once this block may add to that tile, or false to give up.
  // `pass(tile)` is told that the block has done with all earlier tiles.
  // `following()` gives the block that this thread takes next, if that is known.
  template <class TakeTurn, class Pass, class Following>
  void run(const BlockPlace& place, TakeTurn take_turn, Pass pass, Following following) {
    const T scale = static_cast<T>(call_.scale);
    block_.move_to(place);
    for (int panel = 0; panel < block_.size(); ++panel) prepare(panel);
    for (TileKeys keys = block_.next_keys(0), next;; keys = next) {
      pass(keys.tile);
      if (keys.tile == kNoTile) break;
      next = block_.next_keys(keys.tile + 1);
      tile_.move_to(place, keys);
      line_up(keys, next, next.tile == kNoTile ? following() : nullptr);
      differentiate_tile(keys);
      if (!take_turn(keys.tile)) return;
      add_rows(grad_k_, key_stride_, keys, gradients_.k, scale);
      add_rows(grad_v_, value_stride_, keys, gradients_.v, 1);
      if (gradients_.bias) add_to_bias(keys.tile);
    }
    for (int panel = 0; panel < block_.size(); ++panel) {
      unpack_transposed<kPanel<T>>(grad_q_[panel],
                                   PanelRows<T>(block_[panel], gradients_.q).whole(),
                                   [=](Vec<T> sums, int) INLINE_LAMBDA { return sums * scale; });
    }
  }

 private:
  struct RowStats {
    T row_max[kPanel<T>], inverse_sum[kPanel<T>], delta[kPanel<T>], grad_lse[kPanel<T>];
    bool finite;    // whether the panel's q and dO are
    bool one_tile;  // whether all its keys lie in one
  };

  T* query_rows(int panel) const { return query_rows_ + panel * kPanel<T> * key_stride_; }
  T* grad_out_rows(int panel) const { return grad_out_rows_ + panel * kPanel<T> * value_stride_; }

  void prepare(int index) {
    Panel<T>& panel = block_[index];
    RowStats& stats = stats_[index];
    const PanelRows<T> grad_out(panel, gradients_.out);
    pack_queries(call_, panel, queries_[index]);
    fill(grad_q_[index], grad_q_.each(), T(0));
    stats.finite = pack_rows(PanelRows<T>(panel, call_.q).whole(), query_rows(index), key_stride_);
    stats.finite &=
        pack_rows(grad_out.columns(0, call_.value_dim()), grad_out_rows(index), value_stride_);

    T incoming[kPanel<T>];  // 0 for a row that no gradient reaches
    sum_deltas(index, grad_out, incoming);
    for (int lane = 0; lane < panel.lanes(); ++lane) {
      const Index batch = panel.batch, head = panel.head[lane], query = panel.query[lane];
      const T grad_lse = gradients_.lse ? gradients_.lse.get<T>(batch, head, query) : 0;
      const T row_sum = call_.stats.get<T>(batch, head, query, 1);
      stats.row_max[lane] = call_.stats.get<T>(batch, head, query, 0);
      stats.inverse_sum[lane] = row_sum == 0 ? 0 : 1 / row_sum;
      stats.grad_lse[lane] = grad_lse;
      stats.delta[lane] -= grad_lse;
      // Such a row is padding, and may hold NaN. Hiding its keys keeps that out of dK and dV.
      const bool unreached = incoming[lane] == 0 && grad_lse == 0;
      if (unreached) panel.stop[lane] = 0;
      if (!call_.sinks) continue;
      const T sink = scalar_at<T>(call_.sinks, head);
      const T weight = std::exp(sink - stats.row_max[lane]) * stats.inverse_sum[lane];
      gradients_.sinks.set(unreached ? 0 : -weight * stats.delta[lane], batch, head, query);
    }
    panel.find_reach(call_, expiry_);
    const Index first_tile = panel.reach.next_tile(0);
    stats.one_tile = first_tile != kNoTile && panel.reach.next_tile(first_tile + 1) == kNoTile;
  }

  // Sums dO . O, and packs dO on the way, unless it is as wide as the keys.
  void sum_deltas(int index, const PanelRows<T>& grad_out, T* incoming) {
    const Panel<T>& panel = block_[index];
    const PanelRows<T> out(panel, call_.out);
    T* delta = stats_[index].delta;
    fill(delta, kPanel<T>, T(0));
    fill(incoming, kPanel<T>, T(0));
    for (Index first = 0; first < call_.out.shape[3]; first += kKeyTile) {
      const int columns = static_cast<int>(std::min<Index>(kKeyTile, call_.out.shape[3] - first));
      T* grads = call_.weights_only ? grad_scores_.at(0) : grad_out_[index] + first * kPanel<T>;
      pack_transposed<kPanel<T>>(grad_out.columns(first, columns), grads);
      pack_transposed<kPanel<T>>(out.columns(first, columns), weights_.at(0));
      for (int lane = 0; lane < panel.lanes(); lane += kLanes<T>) {
        Vec<T> sum = load(delta + lane), size = load(incoming + lane);
        for (int column = 0; column < columns; ++column) {
          const Vec<T> grad = load(grads + column * kPanel<T> + lane);
          const Vec<T> value = load(weights_.at(column, lane));
          // The gradient of a hidden weight, as from log(0), must not count.
          sum = fma(value == 0 ? value : grad, value, sum);
          size += magnitude<T>(grad);
        }
        store(delta + lane, sum);
        store(incoming + lane, size);
      }
    }
  }

  // The sums that this tile adds to, and the next tile or, after the last, the next block's start.
  void line_up(TileKeys keys, TileKeys next, const BlockPlace* following) {
    const BlockPlace& place = block_.place();
    prefetch_.clear();
    line_up_sums(place, keys);
    tile_.line_up(prefetch_, place, next);
    if (following && !call_.weights_only) {
      line_up_rows(prefetch_, call_, place, gradients_.q);
      for (const Tensor* rows : {&call_.q, &gradients_.out, &call_.out})
        line_up_rows(prefetch_, call_, *following, *rows);
      tile_.line_up(prefetch_, *following, likely_first_keys(call_, *following));
    }
    const int columns = 3 * call_.dim() + 2 * call_.value_dim();  // of the five products
    prefetch_.spread_over(block_.vectors_in(keys.tile) * columns / kWorkPerPrefetch);
  }

  void line_up_sums(const BlockPlace& place, TileKeys keys) {
    for (const Tensor* total : {&gradients_.k, &gradients_.v}) {
      prefetch_.line_up(total->at(place.sequence, place.kv_head, keys.first_key() + keys.begin),
                        keys.count(), *total);
    }
  }

  void differentiate_tile(TileKeys all) {
    fill(grad_k_ + all.begin * key_stride_, all.count() * key_stride_, T(0));
    fill(grad_v_ + all.begin * value_stride_, all.count() * value_stride_, T(0));
    for (int index = 0; index < block_.size(); ++index) {
      const TileKeys keys = block_[index].reach.keys_in(all.tile);
      if (keys.empty()) continue;
      differentiate_scores(index, keys);
      const bool careful =
          weights_.hides_any() && !(tile_.keys().are_finite() && stats_[index].finite);
      accumulate(index, keys, careful);
    }
  }

  // Leaves P, after dropout, in `weights_` and dS in `grad_scores_`.
  void differentiate_scores(int index, TileKeys keys) {
    const Panel<T>& panel = block_[index];
    weights_.move_to(panel, keys);
    weights_.score(tile_.keys(), queries_[index], prefetch_);
    weights_.adjust(&cap_slopes_);
    weights_.normalise(stats_[index].row_max, stats_[index].inverse_sum);
    if (call_.weights_only) {
      pack_transposed<kPanel<T>>(PanelRows<T>(panel, gradients_.out).keys(keys),
                                 grad_scores_.at(keys.begin));
    } else {
      grad_scores_.set_to_dots(keys.begin, weights_.stairs(), call_.value_dim(),
                               tile_.values().by_key(keys.begin), grad_out_[index], prefetch_);
    }
    if (call_.dropout) {
      through_softmax<true>(index, keys);
    } else {
      through_softmax<false>(index, keys);
    }
    weights_.hide(weights_.cells, kHiddenWeight<T>);
    weights_.hide(grad_scores_.cells, kHiddenWeight<T>);
    if (gradients_.bias) weights_.hide(grad_bias_[index], 0);
  }

  template <bool Dropout>
  NOINLINE void through_softmax(int index, TileKeys keys) {
    const Bits<T> gain = (Bits<T>)splat(static_cast<T>(1 / (1 - call_.dropout)));
    const bool capped = call_.softcap;
    T* const grad_bias = gradients_.bias ? grad_bias_[index] : nullptr;
    for (int lane = 0; lane < block_[index].lanes(); lane += kLanes<T>) {
      const DropoutDraws<T> draws = weights_.dropout_draws(lane);
      const auto dropout_factor = [&](int key) INLINE_LAMBDA {
        return (Vec<T>)(gain & draws.survivors(keys.first_key() + key));
      };
      Vec<T> delta = load(stats_[index].delta + lane);
      if (stats_[index].one_tile) {
        // With few keys, dP - delta nearly cancels. Summing delta as P . dP, which is possible
        // here, makes the rounding errors of dP cancel too.
        Vec<T> direct = {}, share = {};
        for (int key = keys.begin; key < keys.end; ++key) {
          const Vec<T> weight = load(weights_.at(key, lane));
          Vec<T> grad = load(grad_scores_.at(key, lane));
          if constexpr (Dropout) grad *= dropout_factor(key);
          direct = fma(weight == 0 ? weight : grad, weight, direct);
          share += weight;
        }
        // In a ring, other calls hold the rest of the row.
        const T whole = 1 - 4 * std::numeric_limits<T>::epsilon();
        delta = share >= whole ? direct - load(stats_[index].grad_lse + lane) : delta;
      }
      for (int key = keys.begin; key < keys.end; ++key) {
        const Vec<T> weight = load(weights_.at(key, lane));
        Vec<T> grad = load(grad_scores_.at(key, lane));
        if constexpr (Dropout) {
          const Vec<T> factor = dropout_factor(key);
          store(weights_.at(key, lane), weight * factor);
          grad *= factor;
        }
        grad = weight * (grad - delta);
        if (grad_bias) store(grad_bias + key * kPanel<T> + lane, grad);
        store(grad_scores_.at(key, lane), capped ? grad * load(cap_slopes_.at(key, lane)) : grad);
      }
    }
  }

  void accumulate(int index, TileKeys keys, bool careful) {
    // sums[key] += the panel's `rows` under that key's `cells`
    const auto add_by_key = [&](Tile<T>& cells, const T* rows, T* sums, int columns, int stride) {
      weights_.stairs().for_each([&](int key, int count, int vector, int width) {
        const int lane = vector * kLanes<T>;
        const Extent extent{count, whole_vectors<T>(columns),
                            std::min(width * kLanes<T>, block_[index].rows - lane)};
        const auto scalars = cells.by_key(keys.begin + key, lane);
        const PackedVectors<T> vectors{rows + lane * stride, stride};
        const Result<T, Into::add> result{sums + (keys.begin + key) * stride, stride};
        careful ? multiply<Skip::hidden_scalars>(extent, scalars, vectors, result, prefetch_)
                : multiply(extent, scalars, vectors, result, prefetch_);
      });
    };
    add_by_key(weights_, grad_out_rows(index), grad_v_, call_.value_dim(), value_stride_);
    add_by_key(grad_scores_, query_rows(index), grad_k_, call_.dim(), key_stride_);
    weights_.add_weighed(grad_scores_, tile_.keys(), call_.dim(), careful,
                         PanelResult<T, Into::add>{grad_q_[index]}, prefetch_);
  }

  NOINLINE void add_rows(const T* sums, int stride, TileKeys keys, const Tensor& total,
                         T factor) const {
    const int columns = static_cast<int>(total.shape[3]);
    for (int key = keys.begin; key < keys.end; ++key) {
      const T* source = sums + key * stride;
      T* target = reinterpret_cast<T*>(
          total.at(block_.place().sequence, block_.place().kv_head, keys.first_key() + key));
      int column = 0;
      for (; column + kLanes<T> <= columns; column += kLanes<T>) {
        store(target + column, load(target + column) + load(source + column) * factor);
      }
      for (; column < columns; ++column) target[column] += source[column] * factor;
    }
  }

  // Along an axis that the bias was broadcast over, the stride is 0 and the shares add up.
  NOINLINE void add_to_bias(Index tile) {
    const Tensor& total = gradients_.bias;
    for (int index = 0; index < block_.size(); ++index) {
      const Panel<T>& panel = block_[index];
      const TileKeys keys = panel.reach.keys_in(tile);
      for (int lane = 0; lane < panel.rows; lane += kLanes<T>) {
        for (int key = keys.begin; key < keys.end; key += kLanes<T>) {
          Vec<T> square[kLanes<T>];
          UNROLL for (int i = 0; i < kLanes<T>; ++i) {
            square[i] = load(grad_bias_[index] + (key + i) * kPanel<T> + lane);
          }
          transpose<T>(square);
          const int count = std::min(kLanes<T>, keys.end - key), step = total.strides[3] != 0;
          for (int i = 0; i < std::min(kLanes<T>, panel.rows - lane); ++i) {
            T* target = reinterpret_cast<T*>(total.at(
                panel.batch, panel.head[lane + i], panel.query[lane + i], keys.first_key() + key));
            if (step && count == kLanes<T>) {
              store(target, load(target) + square[i]);
            } else {
              for (int j = 0; j < count; ++j) target[j * step] += square[i][j];
            }
          }
        }
      }
    }
  }

  const Call& call_;
  const Gradients& gradients_;
  const ExpiryIndex& expiry_;
  QueryBlock<T> block_;
  int key_stride_, value_stride_;
  PanelArrays<T> queries_, grad_out_, grad_q_;
  Buffer<T> query_rows_, grad_out_rows_;  // q and dO again, [row][column]
  Buffer<T> grad_k_, grad_v_;             // this block's share for one tile
  PanelArrays<T> grad_bias_;              // likewise
  std::vector<RowStats> stats_;
  KeyTile<T> tile_;
  ScoreTile<T> weights_;
  Tile<T> grad_scores_, cap_slopes_;
  TilePrefetch prefetch_;
};

}  // namespace attention
