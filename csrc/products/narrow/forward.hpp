// Prefill in products narrower than floats.
//
// A query takes a tile in narrow products only if it sees all 128 keys. Scales and means may then
// come from the whole tile, and yet no hidden key changes a bit. Every other tile, and whatever
// would round badly, goes the exact way. That is decided lane by lane, since which queries share a
// panel depends on the threads.
//
// Besides what rounded.hpp and multiply.hpp ask for, F provides:
//
//   static serves(call)
//   kExpTerms                 so many that exp errs less than the weights' rounding
//   kRotates                  whether q and K are rotated first, as in sources/quantise.hpp
//   most_score_error(call)    as a root mean square
#pragma once

#include "products/floats.hpp"
#include "products/narrow/tile_products.hpp"

namespace attention::ISA {

template <class F, class Exact = FloatProduct<float>>
class NarrowProduct {
 public:
  using Sum = float;
  static constexpr int kSpeed = F::kSteps, kExpTerms = F::kExpTerms;

  // Fewer rows would not repay rounding K and V. The choice is a sequence's own, whatever the batch
  // and the threads.
  static bool serves(const Call& call, const BlockPlace& place) {
    constexpr Index kLeastRows = 192, kLeastDims = 64;
    return F::serves(call) && !call.weights_only && !call.score_program &&
           call.source.keys >= kKeyTile && call.dim() + call.value_dim() >= kLeastDims &&
           call.queries(place.sequence) * call.group() >= kLeastRows;
  }

  NarrowProduct(const Call& call, int panels)
      : call_(call),
        exact_(call, panels),
        scores_(exact_.tile().keys(), call.dim(), panels, static_cast<float>(call.scale)),
        values_(exact_.tile().values(), call.value_dim()),
        spare_(padded<float>(std::max({kKeyTile, call.dim(), call.value_dim()})) * kPanel<float>) {}

  void take_queries(int index, const Panel<float>& panel, const float* floats) {
    exact_.take_queries(index, panel, floats);
    scores_.take_panel(index, panel, floats);
  }

  void load_tile(const BlockPlace& place, TileKeys keys) {
    exact_.load_tile(place, keys);
    scores_.forget_tile(), values_.forget_tile();
  }

  void score(ScoreTile<float>& scores, int index, TilePrefetch& prefetch) {
    const auto exact = [&] { exact_.score(scores, index, prefetch); };
    whole_ = lanes_that_see_all(scores);
    const float most = F::most_score_error(call_);
    const LaneSet served =
        among(whole_, [&](int lane) { return scores_.error(index, lane) <= most; });
    if (!served) return exact();
    float* const cells = served == all_lanes(scores) ? scores.cells : spare_.get();
    scores_.multiply(index, span_of(served), cells, prefetch);
    if (exact_.tile().keys().scales()) exact_.add_centres(scores, cells, index);
    if (cells == spare_) complete(scores, served, scores.cells, kKeyTile, exact);
  }

  void add_values(ScoreTile<float>& weights, float* sums, const float* rescale,
                  TilePrefetch& prefetch) {
    add_weighed(weights, weights, values_, sums, rescale, prefetch,
                [&] { exact_.add_values(weights, sums, rescale, prefetch); });
  }

 protected:
  static LaneSet all_lanes(const ScoreTile<float>& at) {
    return (LaneSet{1} << at.panel().lanes()) - 1;
  }

  // Those of `lanes` that pass test(first lane of a vector).
  template <class Test>
  static LaneSet among(LaneSet lanes, Test test) {
    if (!lanes) return 0;
    LaneSet passed = 0;
    const VectorSpan span = span_of(lanes);
    for (int lane = span.first * kWidth; lane < span.end * kWidth; lane += kWidth)
      passed |= lanes_where(test(lane), lane);
    return lanes & passed;
  }

  void add_weighed(ScoreTile<float>& at, const Tile<float>& weights, TileSums<F>& rows, float* sums,
                   const float* rescale, TilePrefetch& prefetch, FunctionRef<void()> exact) {
    const LaneSet served = rows.take_weights(weights.cells, whole_);
    if (!served) return exact();
    if (served == all_lanes(at)) return rows.add(span_of(served), sums, rescale, prefetch);
    std::copy_n(sums, rows.columns() * kPanel<float>, spare_.get());
    rows.add(span_of(served), spare_, rescale, prefetch);
    complete(at, served, sums, rows.columns(), exact);
  }

  // `exact` writes the other lanes of `result`, [row][lane]. The served ones are in `spare_`.
  NOINLINE void complete(ScoreTile<float>& at, LaneSet served, float* result, int rows,
                         FunctionRef<void()> exact) {
    const VectorSpan rest = span_of(all_lanes(at) & ~served);
    at.keep_vectors(rest.first, rest.end);
    exact();
    at.move_to(at.panel(), at.keys());
    for (int lane = 0; lane < at.panel().lanes(); lane += kWidth) {
      const Packed bits = served >> lane & ((1 << kWidth) - 1);
      const auto is_served = (splat(bits) >> lane_numbers() & 1) != 0;
      for (int cell = lane; bits && cell < rows * kPanel<float>; cell += kPanel<float>)
        store(result + cell, is_served ? load(spare_ + cell) : load(result + cell));
    }
  }

  const Call& call_;
  Exact exact_;
  TileDots<F> scores_;
  TileSums<F> values_;
  Buffer<float> spare_;
  LaneSet whole_ = 0;  // of the panel that was scored last

 private:
  NOINLINE LaneSet lanes_that_see_all(ScoreTile<float>& scores) {
    const Panel<float>& panel = scores.panel();
    if (scores.keys().count() < kKeyTile) return 0;
    LaneSet lanes = all_lanes(scores);
    // A query whose own key ends the tile would be the only one of its vector to see all of it.
    const Index end = scores.keys().first_key() + kKeyTile;
    for (int lane = 0; lane < panel.lanes(); ++lane) {
      if (panel.stop[lane] != end) continue;
      lanes &= ~(LaneSet{call_.bounds.position(panel.batch, panel.query[lane]) == end - 1} << lane);
    }
    if (!scores.hides_any()) return lanes;
    fill(spare_.get(), kKeyTile * kPanel<float>, 0.0f);
    if (call_.bias) scores.load_bias();
    scores.hide(spare_, 1);
    return among(lanes, [&](int lane) {
      const float* first = spare_ + lane;
      return column_max<kPanel<float>>(first, first + kKeyTile * kPanel<float>, Vec<float>{}) == 0;
    });
  }
};

}  // namespace attention::ISA
