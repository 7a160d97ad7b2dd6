// An operand of a narrow product: floats, rounded and packed so that each 32-bit lane holds several
// steps of a sum. A lane's *unit* is what its integer 1 stands for.
//
// F, the format, provides:
//
//   kSteps                       elements in a lane
//   kIsFloat                     if so, nothing is scaled or centred, and the next three are unused
//   most(side), offset(side)     the largest integer, and what is added to it when it is stored
//   kLongest                     the longest that a lane may be, so that no sum overflows; 0 is any
//   pack(bits)                   one vector from the bits of kSteps rounded ones
#pragma once

#include <functional>

#include "simd/pairs.hpp"
#include "tiles/key_tile.hpp"

namespace attention::ISA {

using Packed = std::int32_t;

// The left operand is broadcast. Weights are a right one that keeps account of what rounding loses.
enum class Side { left, right, weights };

// A bit for each lane of a panel.
using LaneSet = std::uint64_t;

INLINE LaneSet lanes_where(Vec<Packed> is_true, int first) {
  const auto bits = is_true & (splat(1) << lane_numbers());
  return LaneSet(across_lanes(bits, std::bit_or<>())[0]) << first;
}

template <class F, Side Which>
class Rounded {
 public:
  // Lanes lie in strips, each [word][lane], so that a register tile reads straight through one.
  static constexpr int kStrip = Which == Side::left ? kWidth : kPanel<float>;

  Rounded(int steps, int lanes)
      : steps_(ceil_div(steps, kBatch) * kBatch),
        lanes_(ceil_div(lanes, kStrip) * kStrip),
        data_(words() * lanes_),
        floats_(2 * lanes_) {}

  int words() const { return steps_ / F::kSteps; }
  Packed* at(int lane) const { return data_ + lane / kStrip * kStrip * words() + lane % kStrip; }
  float* units() const { return floats_; }
  // A left lane's sum of integers. For a right one, what each of its integers lacks on average:
  // the product of the two undoes the offset, and gives lost weight to the mean of the values.
  float* terms() const { return floats_ + lanes_; }

  // One vector of lanes, from read(step), which gives zeros up to a whole batch of steps. A lane
  // that is not finite, or too large for its sums to be scaled safely, gets an infinite unit.
  template <class Read>
  INLINE void round(int lane, Read read) {
    if constexpr (F::kIsFloat) {
      put(lane, read, splat(1.0f));
    } else {
      constexpr bool kIsSigned = F::most(Which) == F::most(Side::left);
      Vec<float> peak = {}, total = {};
      Batch<float> squares = {};
      for (int step = 0; step < steps_; step += kBatch) {
        Batch<float> x;
        UNROLL for (int i = 0; i < kBatch; ++i) x[i] = read(step + i);
        if (Which == Side::weights || !F::kLongest) total += sum_of(x);
        UNROLL for (int i = 0; i < kBatch; ++i) {
          if (F::kLongest) squares[i] = fma(x[i], x[i], squares[i]);
          if (kIsSigned) x[i] = magnitude<float>(x[i]);
        }
        peak = max(peak, max(max(x[0], x[1]), max(x[2], x[3])));
      }
      Vec<float> unit = max(splat(1e-37f), peak * (1 / F::most(Which)));
      if constexpr (F::kLongest > 0) {
        const Vec<float> at_most = peak * std::sqrt(float(steps_));  // where the squares underflow
        const Vec<float> length = peak < 1e-15f ? at_most : square_root(sum_of(squares));
        unit = max(unit, length * (1 / F::kLongest));
      }
      const Vec<float> nan_if_any = total + sum_of(squares);
      unit = ((peak < 1e17f) & (nan_if_any == nan_if_any)) ? unit : splat(kInfinity<float>);
      put(lane, read, unit, total);
    }
  }

  // Likewise, with a given unit.
  template <class Read>
  INLINE void put(int lane, Read read, Vec<float> unit, Vec<float> total = Vec<float>{}) {
    const Vec<float> factor = 1 / unit, rounder = splat(0x1.8p23f);  // leaves an integer's bits
    Words<float> sum = {};
    Packed* target = at(lane);
    for (int step = 0, end = steps_; step < end; step += kBatch) {
      Words<float> bits[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const Vec<float> x = read(step + i);
        bits[i] = (Words<float>)(F::kIsFloat ? x * factor : fma(x, factor, rounder + kOffset));
      }
      sum += sum_of(bits);
      UNROLL for (int i = 0; i < kBatch; i += F::kSteps, target += kStrip)
          store(target, (Vec<Packed>)F::pack(bits + i));
    }
    sum -= (Words<float>)rounder * steps_;
    const Vec<float> stored = __builtin_convertvector((Vec<Packed>)sum, Vec<float>);
    store(units() + lane, unit);
    if (F::kIsFloat) return;
    store(terms() + lane, Which == Side::left    ? stored
                          : Which == Side::right ? splat(-kOffset)
                                                 : (total * factor - stored) / float(steps_));
  }

  // Of weights: how many units rounding has lost in all.
  Vec<float> lost(int lane) const { return (load(terms() + lane) + kOffset) * float(steps_); }

 private:
  static constexpr float kOffset = F::offset(Which);

  int steps_, lanes_;
  Buffer<Packed> data_;
  Buffer<float> floats_;
};

// Rows of floats, padded with zeros to whole vectors.
struct FloatRows {
  const float* first;
  Index stride;
  const float* scales = nullptr;  // if the rows are a cache's integers

  FloatRows(const float* first, Index stride) : first(first), stride(stride) {}
  explicit FloatRows(const TileRows<float>& tile)
      : first(tile.by_key(0).data), stride(tile.by_key(0).row_stride), scales(tile.scales()) {}

  INLINE Vec<float> operator()(int row, int column) const {
    return load(first + row * stride + column);
  }
};

// A tile's rows, to be summed along their columns, with a unit for each row.
template <class F>
class RoundedRows : public Rounded<F, Side::left> {
 public:
  explicit RoundedRows(int columns)
      : Rounded<F, Side::left>(columns, kKeyTile),
        columns_(columns),
        transposed_(padded<float>(columns) * kWidth) {}

  // Takes change(vector, its first column). Returns the largest unit, or 0 if nothing was rounded.
  template <class Change>
  NOINLINE float take(const FloatRows rows, Change change) {
    float* const cells = transposed_;
    const auto read = [=](int column) INLINE_LAMBDA { return load(cells + column * kWidth); };
    Vec<float> coarsest = {};
    for (int row = 0; row < kKeyTile; row += kWidth) {
      for (int column = 0; column < columns_; column += kWidth) {
        Vec<float> square[kWidth];
        UNROLL for (int i = 0; i < kWidth; ++i) square[i] = change(rows(row + i, column), column);
        transpose<float>(square);
        UNROLL for (int i = 0; i < kWidth; ++i) store(cells + (column + i) * kWidth, square[i]);
      }
      if (rows.scales) {
        this->put(row, read, splat(1.0f));
        store(this->units() + row, load(rows.scales + row));
        continue;
      }
      if (F::kRotates) rotate<kWidth>(cells, columns_);
      this->round(row, read);
      coarsest = max(coarsest, load(this->units() + row));
    }
    return F::kIsFloat ? 0 : across_lanes(coarsest, max<Vec<float>>)[0];
  }

 private:
  int columns_;
  Buffer<float> transposed_;
};

// Rows to be summed under weights. Both rows and columns may differ greatly in size, so each row is
// divided by a size, which its weight takes up, and each column has a unit.
template <class F, Side Which>
class BalancedRows : public Rounded<F, Which> {
 public:
  BalancedRows(int rows, int columns)
      : Rounded<F, Which>(rows, columns),
        rows_(rows),
        columns_(padded<float>(columns)),
        inverse_typical_(columns_) {}

  const float* sizes() const { return sizes_; }
  int columns() const { return columns_; }

  // False if no such scaling would round them well.
  NOINLINE bool take(const FloatRows rows) {
    float factors[kKeyTile];
    for (int row = 0; row < rows_; ++row) {
      sizes_[row] = rows.scales ? std::abs(rows.scales[row]) : 1;
      factors[row] = rows.scales ? std::copysign(1.0f, rows.scales[row]) : 1;
    }
    if (!F::kIsFloat && !rows.scales && !(measure_columns(rows) && measure_rows(rows, factors)))
      return false;
    for (int column = 0; column < columns_; column += kWidth) {
      const auto read = [&](int row) INLINE_LAMBDA { return rows(row, column) * factors[row]; };
      if (rows.scales) {  // -128 has no negative in 8 bits
        const Vec<float> most = splat(F::most(Which));
        this->put(column, [&](int row) INLINE_LAMBDA { return min(most, read(row)); }, splat(1.0f));
      } else {
        this->round(column, read);
      }
    }
    return all_finite(this->units(), columns_, 1, columns_);
  }

 private:
  // A column's typical size is the geometric mean of all but its zeros, which a few huge rows do
  // not sway. A float's bits are nearly its logarithm.
  bool measure_columns(const FloatRows rows) {
    constexpr int kShift = 8;  // so that a tile's logarithms add up within 31 bits
    Vec<Packed> is_tiny = {};
    for (int column = 0; column < columns_; column += kWidth) {
      Vec<Packed> logs = {}, count = {};
      for (int row = 0; row < rows_; row += kBatch) {
        Vec<Packed> log[kBatch], is_set[kBatch];
        UNROLL for (int i = 0; i < kBatch; ++i) {
          log[i] = (Vec<Packed>)magnitude<float>(rows(row + i, column)) >> kShift;
          is_set[i] = log[i] > 0;
        }
        logs += sum_of(log), count -= sum_of(is_set);
      }
      const Vec<float> mean = __builtin_convertvector(logs, Vec<float>) /
                              __builtin_convertvector(count > 0 ? count : 1, Vec<float>);
      const auto typical = (Vec<float>)(__builtin_convertvector(mean, Vec<Packed>) << kShift);
      is_tiny |= (count > 0) & (typical < 1e-25f);
      store(inverse_typical_ + column, count > 0 ? 1 / typical : Vec<float>{});
    }
    return !any<float>((Bits<float>)is_tiny);
  }

  // A row's size is its largest element, against the columns' typical ones. A few outliers would
  // leave the rest of it too few bits.
  bool measure_rows(const FloatRows rows, float* factors) {
    constexpr float kSmall = 1.0f / 64;  // of the largest; a Gaussian row has 3% below it
    // Gaussian rows have about 5. The error of a far larger one would swamp a channel in which it
    // happens to be small. Gradients, on the right, are judged as a whole and not by channel.
    constexpr float kMostSize = Which == Side::left ? 128 : 1e12f;
    Vec<Packed> is_fit = splat(-1);
    for (int first = 0; first < rows_; first += kWidth) {
      // Folds a vector's worth of rows, each into one lane.
      const auto fold = [&](auto take, auto join) INLINE_LAMBDA {
        Vec<float> square[kWidth] = {};
        for (int column = 0; column < columns_; column += kWidth) {
          const Vec<float> inverse = load(inverse_typical_ + column);
          UNROLL for (int i = 0; i < kWidth; ++i) square[i] =
              take(square[i], magnitude<float>(rows(first + i, column)) * inverse, first + i);
        }
        transpose<float>(square);
        UNROLL for (int i = kWidth - 1; i > 0; --i) square[i / 2] = join(square[i / 2], square[i]);
        return square[0];
      };
      const auto larger = [](Vec<float> a, Vec<float> b, auto...)
                              INLINE_LAMBDA { return max(a, b); };
      const Vec<float> peak = fold(larger, larger);
      store(sizes_ + first, peak);
      store(factors + first, peak == 0 ? peak : 1 / peak);
      const Vec<float> small = fold(
          [&](Vec<float> count, Vec<float> size, int row) INLINE_LAMBDA {
            return ((0 < size) & (size < sizes_[row] * kSmall)) ? count + 1 : count;
          },
          std::plus<>());
      is_fit &=
          ((peak == 0) | ((1e-12f < peak) & (peak < kMostSize))) & (3 * small <= float(columns_));
    }
    return !any<float>((Bits<float>)~is_fit);
  }

  int rows_, columns_;
  Buffer<float> inverse_typical_;
  float sizes_[kKeyTile];
};

}  // namespace attention::ISA
