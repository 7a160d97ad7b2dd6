// The backward pass in narrow products, by the rules of forward.hpp. It scores as that does, so the
// weights that it finds again add up to 1.
#pragma once

#include "products/narrow/forward.hpp"

namespace attention::ISA {

template <class F>
class NarrowGradientProduct : public NarrowProduct<F, FloatGradientProduct<float>> {
  using Base = NarrowProduct<F, FloatGradientProduct<float>>;
  using Base::exact_, Base::whole_, Base::spare_, Base::all_lanes;

 public:
  static bool serves(const Call& call) { return Base::serves(call, {}); }

  NarrowGradientProduct(const Call& call, int panels)
      : Base(call, panels),
        grad_weights_(exact_.tile().values(), call.value_dim(), panels),
        keys_(exact_.tile().keys(), call.dim()),
        cells_(kPanel<float>) {
    queries_.reserve(panels), grad_out_.reserve(panels);
    for (int i = 0; i < panels; ++i)
      queries_.emplace_back(call.dim()), grad_out_.emplace_back(call.value_dim());
  }

  void take_grad_out(int index, const Panel<float>& panel, const Rows& rows, const float* floats) {
    exact_.take_grad_out(index, panel, rows, floats);
    grad_weights_.take_panel(index, panel, floats);
    queries_[index].is_fit.reset(), grad_out_[index].is_fit.reset();
  }

  void load_tile(const BlockPlace& place, TileKeys keys) {
    Base::load_tile(place, keys);
    grad_weights_.forget_tile(), keys_.forget_tile();
  }

  // A large channel of V may meet a small one of dO, and the keys with the weight may have the
  // small values, as an attention sink does. So the error is judged against the result that counts.
  void find_grad_weights(ScoreTile<float>& weights, Tile<float>& target, int index,
                         TilePrefetch& prefetch) {
    constexpr float kMostError = 6e-4f;  // of the lane's mean |dW| under its weights
    const auto exact = [&] { exact_.find_grad_weights(weights, target, index, prefetch); };
    const auto error = [&](int lane) { return grad_weights_.error(index, lane); };
    LaneSet served = Base::among(whole_, [&](int lane) { return error(lane) < kInfinity<float>; });
    if (!served) return exact();
    grad_weights_.multiply(index, span_of(served), target.cells, prefetch);
    served = Base::among(served, [&](int lane) {
      const Vec<float> least = error(lane) * (1 / kMostError);
      Batch<float> spare = {};
      for (int key = 0; key < kKeyTile; key += kBatch) {
        UNROLL for (int i = 0; i < kBatch; ++i) {
          const Vec<float> size = magnitude<float>(load(target.at(key + i, lane)));
          spare[i] = fma(load(weights.at(key + i, lane)), size - least, spare[i]);
        }
      }
      return sum_of(spare) >= 0;
    });
    if (served == all_lanes(weights)) return;
    std::copy_n(target.cells, kKeyTile * kPanel<float>, spare_.get());
    Base::complete(weights, served, target.cells, kKeyTile, exact);
  }

  void add_to_grad_v(ScoreTile<float>& weights, int index, float* sums, TilePrefetch& prefetch) {
    if (!add_by_key(weights, weights, grad_out_[index], exact_.grad_out_rows(index), sums,
                    prefetch))
      exact_.add_to_grad_v(weights, index, sums, prefetch);
  }

  void add_to_grad_k(ScoreTile<float>& at, Tile<float>& grad_scores, int index, float* sums,
                     TilePrefetch& prefetch) {
    if (!add_by_key(at, grad_scores, queries_[index], exact_.query_rows(index), sums, prefetch))
      exact_.add_to_grad_k(at, grad_scores, index, sums, prefetch);
  }

  void add_to_grad_q(ScoreTile<float>& at, Tile<float>& grad_scores, int index, float* sums,
                     TilePrefetch& prefetch) {
    Base::add_weighed(at, grad_scores, keys_, sums, nullptr, prefetch,
                      [&] { exact_.add_to_grad_q(at, grad_scores, index, sums, prefetch); });
  }

 private:
  // A panel's q or dO.
  struct PanelOperand {
    explicit PanelOperand(int columns) : rounded(kPanel<float>, columns) {}
    BalancedRows<F, Side::right> rounded;
    std::optional<bool> is_fit;
  };

  // These sums go across the lanes, so they take a whole panel or none of it.
  bool add_by_key(const ScoreTile<float>& at, const Tile<float>& cells, PanelOperand& operand,
                  PackedVectors<float> rows, float* sums, TilePrefetch& prefetch) {
    if (whole_ != all_lanes(at) || at.panel().rows < kPanel<float>) return false;
    if (!operand.is_fit) operand.is_fit = operand.rounded.take({rows.data, rows.stride});
    if (!*operand.is_fit) return false;
    const float* const sizes = operand.rounded.sizes();
    const auto weigh = [=](Vec<float> x, int lane) INLINE_LAMBDA { return x * load(sizes + lane); };
    if (!(cells_.take({cells.cells, kPanel<float>}, weigh) < kInfinity<float>)) return false;
    multiply_narrow(cells_, kKeyTile, operand.rounded, {0, operand.rounded.columns() / kWidth},
                    NarrowResult<true>{sums, rows.stride, nullptr}, prefetch);
    return true;
  }

  TileDots<F> grad_weights_;
  TileSums<F> keys_;
  RoundedRows<F> cells_;
  std::vector<PanelOperand> queries_, grad_out_;
};

}  // namespace attention::ISA
