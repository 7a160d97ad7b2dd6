// The two kinds of product of a whole tile with a panel. Each rounds an operand on first use.
#pragma once

#include <optional>

#include "products/narrow/multiply.hpp"

namespace attention::ISA {

// The vectors from the first to the last that holds one of these lanes.
inline VectorSpan span_of(LaneSet lanes) {
  return {std::countr_zero(lanes) / kWidth, (int(std::bit_width(lanes)) + kWidth - 1) / kWidth};
}

// Each row of a tile times each lane of a panel: K q, or V dO.
//
// Many models' keys share a large offset, which softmax ignores and rounding does not. So the rows
// are rounded less their mean, whose own product is taken in floats.
template <class F>
class TileDots {
 public:
  // A panel's floats are its stored elements times `scale`.
  TileDots(const TileRows<float>& tile, int dim, int panels, float scale = 1)
      : tile_(tile),
        dim_(dim),
        scale_(scale),
        rows_(dim),
        mean_(padded<float>(dim)),
        rotated_(F::kRotates ? padded<float>(dim) * kWidth : 0) {
    panels_.reserve(panels);
    while (std::ssize(panels_) < panels) panels_.push_back({{dim, kPanel<float>}});
  }

  void take_panel(int index, const Panel<float>& panel, const float* floats) {
    panels_[index].floats = floats, panels_[index].unrounded_lanes = panel.lanes();
  }
  void forget_tile() { coarsest_.reset(); }

  // The root mean square of what rounding adds to a vector of lanes' products. It is not finite
  // where an operand is not.
  Vec<float> error(int index, int lane) {
    if (!coarsest_) round_tile();
    if (panels_[index].unrounded_lanes) round_panel(panels_[index]);
    // Each operand's errors, of 1/12 in the mean square, meet the other's length. Elements are
    // typically under 0.4 of the largest.
    float length = 0.4f * F::most(Side::left) * std::sqrt(float(dim_));
    if (F::kLongest) length = std::min(length, F::kLongest);
    return load(panels_[index].rounded.units() + lane) * (*coarsest_ * 0.41f * length);
  }

  // After `error`.
  void multiply(int index, VectorSpan span, float* cells, TilePrefetch& prefetch) {
    float of_mean[kPanel<float>] = {};
    for (int lane = span.first * kWidth; lane < span.end * kWidth && centres(); lane += kWidth) {
      store(of_mean + lane,
            dot_with_centre<kPanel<float>>(panels_[index].floats + lane, mean_.get(), dim_));
    }
    multiply_narrow(rows_, kKeyTile, panels_[index].rounded, span,
                    NarrowResult<false>{cells, kPanel<float>, of_mean}, prefetch);
  }

 private:
  struct Lanes {
    Rounded<F, Side::right> rounded;
    const float* floats = nullptr;  // [column][lane]
    int unrounded_lanes = 0;
  };

  // An integer cache is centred and rotated already.
  bool centres() const { return !F::kIsFloat && !tile_.scales(); }

  NOINLINE void round_tile() {
    const FloatRows rows(tile_);
    float* const mean = mean_;
    for (int column = 0; column < dim_; column += kWidth) {
      Batch<float> sums = {};
      for (int row = 0; row < kKeyTile && centres(); row += kBatch) {
        UNROLL for (int i = 0; i < kBatch; ++i) sums[i] += rows(row + i, column);
      }
      store(mean + column, sum_of(sums) * (1.0f / kKeyTile));
    }
    coarsest_ = rows_.take(
        rows, [=](Vec<float> x, int column) INLINE_LAMBDA { return x - load(mean + column); });
  }

  NOINLINE void round_panel(Lanes& panel) {
    for (int lane = 0; lane < panel.unrounded_lanes; lane += kWidth) {
      const float* first = panel.floats + lane;
      int stride = kPanel<float>;
      if (F::kRotates && centres()) {
        for (int column = 0; column < padded<float>(dim_); ++column)
          store(rotated_ + column * kWidth, load(first + column * stride));
        rotate<kWidth>(rotated_.get(), dim_);
        first = rotated_, stride = kWidth;
      }
      const auto read = [=](int column) INLINE_LAMBDA { return load(first + column * stride); };
      F::kIsFloat ? panel.rounded.put(lane, read, splat(scale_)) : panel.rounded.round(lane, read);
    }
    panel.unrounded_lanes = 0;
  }

  const TileRows<float>& tile_;
  int dim_;
  float scale_;
  RoundedRows<F> rows_;
  Buffer<float> mean_, rotated_;
  std::optional<float> coarsest_;
  std::vector<Lanes> panels_;
};

// The sum of a tile's rows under each lane's weights: of V under the weights, or of K under dS.
template <class F>
class TileSums {
 public:
  TileSums(const TileRows<float>& tile, int columns)
      : tile_(tile), rows_(kKeyTile, columns), weights_(kKeyTile, kPanel<float>) {}

  void forget_tile() { is_fit_.reset(); }
  int columns() const { return rows_.columns(); }

  // Returns those of `lanes` that it has rounded well.
  NOINLINE LaneSet take_weights(const float* cells, LaneSet lanes) {
    if (!lanes) return 0;
    if (!is_fit_) is_fit_ = rows_.take(FloatRows(tile_));
    if (!*is_fit_) return 0;
    const float* const sizes = rows_.sizes();
    LaneSet fine = 0;
    const VectorSpan span = span_of(lanes);
    for (int lane = span.first * kWidth; lane < span.end * kWidth; lane += kWidth) {
      weights_.round(lane, [=](int key) INLINE_LAMBDA {
        const Vec<float> weight = load(cells + key * kPanel<float> + lane);
        return F::kIsFloat ? weight : weight * sizes[key];
      });
      if (F::kIsFloat) continue;
      fine |= lanes_where((load(weights_.units() + lane) <
                           kInfinity<float>)&(magnitude<float>(weights_.lost(lane)) <= kMostLost),
                          lane);
    }
    return F::kIsFloat ? lanes : lanes & fine;
  }

  void add(VectorSpan span, float* sums, const float* rescale, TilePrefetch& prefetch) {
    multiply_narrow(rows_, columns(), weights_, span,
                    NarrowResult<true>{sums, kPanel<float>, rescale}, prefetch);
  }

 private:
  // In units. By chance a tile loses 3.3. It loses more where many weights round the same way.
  static constexpr float kMostLost = F::kSteps == 2 ? 14 : 20;

  const TileRows<float>& tile_;
  BalancedRows<F, Side::left> rows_;
  Rounded<F, Side::weights> weights_;
  std::optional<bool> is_fit_;
};

}  // namespace attention::ISA
