// The backward pass of one thread. With W the weights, recomputed from the saved maximum and sum:
//
//   dW = dO V^T    dS = W * (dW - delta)    dQ += dS K    dK += dS^T Q    dV += W^T dO
//
// where delta = dO . O - dlse for each row. A block owns its dQ, and adds to dK and dV in turn.
//
// P, the product's class, provides what prefill.hpp asks for up to `score`, and:
//
//   static serves(call)
//   take_grad_out(index, panel, rows, grad_out)            dO where it lies, and as [column][lane]
//   find_grad_weights(weights, target, index, prefetch)    dW
//   add_to_grad_v(weights, index, sums, prefetch)
//   add_to_grad_k(weights, grad_scores, index, sums, prefetch), and add_to_grad_q alike
//
// In these three, hidden pairs hold kHiddenWeight. The sums of dK and dV are a tile's packed rows.
#pragma once

#include <cmath>

#include "kernel/product.hpp"
#include "tiles/score_tile.hpp"

namespace attention::ISA {

template <class P>
class alignas(kCacheLine) Backward final : public GradientLoop {
  using T = typename P::Sum;

 public:
  // `gradients.sinks` is (batch, heads, queries) here: each query's share.
  Backward(const Call& call, const Gradients& gradients, const ExpiryIndex& expiry, int panels)
      : call_(call),
        gradients_(gradients),
        expiry_(expiry),
        block_(call, expiry, panels),
        key_stride_(packed_stride<T>(call.dim())),
        value_stride_(packed_stride<T>(call.value_dim())),
        queries_(panels, call.dim()),
        grad_out_(panels, call.value_dim()),
        grad_q_(panels, call.dim()),
        grad_k_(kKeyTile * key_stride_),
        grad_v_(kKeyTile * value_stride_),
        grad_bias_(gradients.bias ? panels : 0, kKeyTile + kLanes<T>),
        stats_(panels),
        product_(call, panels),
        weights_(call),
        prefetch_(call, 4 * (kKeyTile + panels * kPanel<T>)) {}

  void run(const BlockPlace& place, FunctionRef<bool(Index)> take_turn,
           FunctionRef<void(Index)> pass, Following following) override {
    // Such a bias takes shares from every tile, so it has one turn, after all of theirs.
    const bool bias_by_row = gradients_.bias && gradients_.bias.shape[3] == 1;
    const T scale = static_cast<T>(call_.scale);
    block_.move_to(place);
    for (int panel = 0; panel < block_.size(); ++panel) prepare(panel);
    for (TileKeys keys = block_.next_keys(0), next; keys.tile != kNoTile; keys = next) {
      pass(keys.tile);
      next = block_.next_keys(keys.tile + 1);
      product_.load_tile(place, keys);
      line_up(keys, next, next.tile == kNoTile ? following() : nullptr);
      differentiate_tile(keys);
      if (!take_turn(keys.tile)) return;
      add_rows(grad_k_, key_stride_, keys, gradients_.k, scale);
      add_rows(grad_v_, value_stride_, keys, gradients_.v, 1);
      if (gradients_.bias) bias_by_row ? sum_bias_by_row(keys.tile) : add_to_bias(keys.tile);
    }
    if (bias_by_row || (call_.score_program && call_.score_program->learns())) {
      pass(kNoTile - 1);
      if (!take_turn(kNoTile - 1)) return;
      bias_by_row ? add_rows_to_bias() : weights_.interpreter->hand_in();
    }
    pass(kNoTile);
    for (int panel = 0; panel < block_.size(); ++panel) {
      unpack_transposed<kPanel<T>>(grad_q_[panel],
                                   PanelRows<T>(block_[panel], gradients_.q).whole(),
                                   [=](Vec<T> sums, int) INLINE_LAMBDA { return sums * scale; });
    }
  }

 private:
  struct RowStats {
    T row_max[kPanel<T>], inverse_sum[kPanel<T>], delta[kPanel<T>], grad_lse[kPanel<T>];
    T grad_bias[kPanel<T>];  // where the bias is one number for all keys
    bool one_tile;           // whether all its keys lie in one
  };

  void prepare(int index) {
    Panel<T>& panel = block_[index];
    RowStats& stats = stats_[index];
    const PanelRows<T> grad_out(panel, gradients_.out);
    pack_queries(call_, panel, queries_[index]);
    fill(grad_q_[index], grad_q_.each(), T(0));
    fill(stats.grad_bias, kPanel<T>, T(0));

    T incoming[kPanel<T>];  // 0 for a row that no gradient reaches
    sum_deltas(index, grad_out, incoming);
    product_.take_queries(index, panel, queries_[index]);
    product_.take_grad_out(index, panel, grad_out.columns(0, call_.value_dim()), grad_out_[index]);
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
      if (!gradients_.sinks) continue;
      const T sink = scalar_at<T>(call_.sinks, head);
      const T weight = std::exp(sink - stats.row_max[lane]) * stats.inverse_sum[lane];
      gradients_.sinks.set(unreached ? 0 : -weight * stats.delta[lane], batch, head, query);
    }
    panel.find_visible(call_, expiry_);
    const Index first_tile = panel.visible.next_tile(0);
    stats.one_tile = first_tile != kNoTile && panel.visible.next_tile(first_tile + 1) == kNoTile;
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
    line_up_keys(prefetch_, call_, place, next);
    if (following && !call_.weights_only) {
      line_up_rows(prefetch_, call_, place, gradients_.q);
      for (const Tensor* rows : {&call_.q, &gradients_.out, &call_.out})
        line_up_rows(prefetch_, call_, *following, *rows);
      line_up_keys(prefetch_, call_, *following, likely_first_keys(call_, *following));
    }
    const int columns = 3 * call_.dim() + 2 * call_.value_dim();  // of the five products
    prefetch_.spread_over(block_.vectors_in(keys.tile) * columns / (kWorkPerPrefetch * P::kSpeed));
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
      const TileKeys keys = block_[index].visible.keys_in(all.tile);
      if (keys.empty()) continue;
      differentiate_scores(index, keys);
      product_.add_to_grad_v(weights_, index, grad_v_, prefetch_);
      product_.add_to_grad_k(weights_, grad_scores_, index, grad_k_, prefetch_);
      product_.add_to_grad_q(weights_, grad_scores_, index, grad_q_[index], prefetch_);
    }
  }

  // Leaves W, after dropout, in `weights_` and dS in `grad_scores_`.
  void differentiate_scores(int index, TileKeys keys) {
    const Panel<T>& panel = block_[index];
    weights_.move_to(panel, keys);
    product_.score(weights_, index, prefetch_);
    weights_.adjust(&saved_);
    weights_.template normalise<P::kExpTerms>(stats_[index].row_max, stats_[index].inverse_sum);
    if (call_.weights_only) {
      pack_transposed<kPanel<T>>(PanelRows<T>(panel, gradients_.out).keys(keys),
                                 grad_scores_.at(keys.begin));
    } else {
      product_.find_grad_weights(weights_, grad_scores_, index, prefetch_);
    }
    if (call_.dropout) {
      through_softmax<true>(index, keys);
    } else {
      through_softmax<false>(index, keys);
    }
    weights_.hide(weights_.cells, kHiddenWeight<T>);
    if (weights_.interpreter) {
      weights_.interpreter->run(call_.score_program->backward, panel, keys,
                                {saved_.cells, grad_scores_.cells, weights_.cells});
    }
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
        // With few keys, dW - delta nearly cancels. Summing delta as W . dW, which is possible
        // here, makes the rounding errors of dW cancel too.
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
        store(grad_scores_.at(key, lane), capped ? grad * load(saved_.at(key, lane)) : grad);
      }
    }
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

  void sum_bias_by_row(Index tile) {
    for (int index = 0; index < block_.size(); ++index) {
      const TileKeys keys = block_[index].visible.keys_in(tile);
      for (int lane = 0; lane < block_[index].lanes(); lane += kLanes<T>) {
        Vec<T> sum = {};
        for (int key = keys.begin; key < keys.end; ++key)
          sum += load(grad_bias_[index] + key * kPanel<T> + lane);
        store(stats_[index].grad_bias + lane, load(stats_[index].grad_bias + lane) + sum);
      }
    }
  }

  void add_rows_to_bias() {
    for (int index = 0; index < block_.size(); ++index) {
      const Panel<T>& panel = block_[index];
      for (int lane = 0; lane < panel.rows; ++lane) {
        *reinterpret_cast<T*>(gradients_.bias.at(
            panel.batch, panel.head[lane], panel.query[lane])) += stats_[index].grad_bias[lane];
      }
    }
  }

  // Along an axis that the bias was broadcast over, the stride is 0 and the shares add up.
  NOINLINE void add_to_bias(Index tile) {
    const Tensor& total = gradients_.bias;
    for (int index = 0; index < block_.size(); ++index) {
      const Panel<T>& panel = block_[index];
      const TileKeys keys = panel.visible.keys_in(tile);
      for (int lane = 0; lane < panel.rows; lane += kLanes<T>) {
        for (int key = keys.begin; key < keys.end; key += kLanes<T>) {
          Vec<T> square[kLanes<T>];
          UNROLL for (int i = 0; i < kLanes<T>; ++i) {
            square[i] = load(grad_bias_[index] + (key + i) * kPanel<T> + lane);
          }
          transpose<T>(square);
          const int count = std::min(kLanes<T>, keys.end - key);
          for (int i = 0; i < std::min(kLanes<T>, panel.rows - lane); ++i) {
            T* target = reinterpret_cast<T*>(total.at(
                panel.batch, panel.head[lane + i], panel.query[lane + i], keys.first_key() + key));
            if (count == kLanes<T>) {
              store(target, load(target) + square[i]);
            } else {
              for (int j = 0; j < count; ++j) target[j] += square[i][j];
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
  Buffer<T> grad_k_, grad_v_;  // this block's share for one tile
  PanelArrays<T> grad_bias_;   // likewise
  std::vector<RowStats> stats_;
  P product_;
  ScoreTile<T> weights_;
  Tile<T> grad_scores_, saved_;  // see ScoreTile::adjust
  TilePrefetch prefetch_;
};

template <class P>
constexpr BackwardPass kBackward{
    P::serves,
    [](const Call& call, const Gradients& gradients, const ExpiryIndex& expiry,
       int panels) -> std::unique_ptr<GradientLoop> {
      return std::make_unique<Backward<P>>(call, gradients, expiry, panels);
    }};

}  // namespace attention::ISA
