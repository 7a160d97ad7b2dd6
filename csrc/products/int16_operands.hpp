// Rounds q, K, V and the weights to pairs of 16-bit integers. A row's integers depend on that row
// alone, and its *unit* is what 1 stands for.
#pragma once

#include "tiles/key_tile.hpp"

namespace attention::ISA {

// Columns one vector apart form a pair, so that no lane has to move.
constexpr int pairs_in(int columns) {
  return static_cast<int>(ceil_div(columns, 2 * kWidth)) * kWidth;
}

// The size of some rows: one lane each, or one row across the lanes.
struct Extents {
  Vec<float> peak = {}, squares = {};

  INLINE void include(Vec<float> x) {
    peak = max(peak, magnitude<float>(x));
    squares = fma(x, x, squares);
  }

  // For q and K. No row is longer than 46,000 units, so no dot product passes 2^31. A row that
  // cannot be rounded gets infinity.
  Vec<float> unit_by_length() const {
    Vec<float> length;
    for (int i = 0; i < kWidth; ++i) length[i] = __builtin_sqrtf(squares[i]);
    const Vec<float> unit = max(max(splat(1e-15f), peak / 32767), length / 46000);
    return squares < kInfinity<float> ? unit : splat(kInfinity<float>);
  }
};

// Those of the keys from `first` on, a lane each. The last key stands in for any past it.
INLINE Extents measure_rows(const TileRows<float>& rows, int first, int end, int columns) {
  Vec<float> peaks[kWidth], squares[kWidth];
  for (int i = 0; i < kWidth; i += 4) {
    Extents each[4];
    const float* starts[4];
    UNROLL for (int j = 0; j < 4; ++j) starts[j] =
        rows.by_key(std::min(first + i + j, end - 1)).data;
    for (int column = 0; column < columns; column += kWidth) {
      UNROLL for (int j = 0; j < 4; ++j) each[j].include(load(starts[j] + column));
    }
    UNROLL for (int j = 0; j < 4; ++j) peaks[i + j] = each[j].peak,
                                                 squares[i + j] = each[j].squares;
  }
  transpose<float>(peaks);
  transpose<float>(squares);
  Extents all;
  UNROLL for (int i = 0; i < kWidth; ++i) all.peak = max(all.peak, peaks[i]),
                                          all.squares += squares[i];
  return all;
}

// The least and the greatest magnitude of some units.
struct UnitRange {
  float least = kInfinity<float>, most = 0;

  UnitRange() = default;
  UnitRange(const float* first, const float* end) {
    for (; first < end; ++first) {
      const float size = std::isnan(*first) ? kInfinity<float> : std::abs(*first);
      least = std::min(least, size), most = std::max(most, size);
    }
  }
};

struct QueryUnits {
  float lanes[kPanel<float>];
  UnitRange range;
};

// From a panel's [column][lane] to [pair][lane].
inline void round_queries(const float* floats, int lanes, int dim, Pair* pairs, QueryUnits& units) {
  for (int lane = 0; lane < lanes; lane += kWidth) {
    const auto at = [&](int column) {
      return column < dim ? load(floats + column * kPanel<float> + lane) : Vec<float>{};
    };
    Extents extents;
    for (int column = 0; column < dim; ++column) extents.include(at(column));
    store(units.lanes + lane, extents.unit_by_length());
    const Vec<float> factor = 1 / load(units.lanes + lane);
    for (int pair = 0; pair < pairs_in(dim); ++pair) {
      const int column = pair + pair / kWidth * kWidth;
      store(pairs + pair * kPanel<float> + lane,
            round_to_pairs(at(column), factor, at(column + kWidth), factor));
    }
  }
  units.range = {units.lanes, units.lanes + lanes};
}

// To [key][pair].
NOINLINE inline void round_keys(const TileRows<float>& rows, TileKeys keys, int dim, Pair* pairs,
                                int stride, float* units) {
  for (int first = keys.begin; first < keys.end; first += kWidth) {
    const Vec<float> unit = measure_rows(rows, first, keys.end, dim).unit_by_length(),
                     factors = 1 / unit;
    store(units + first, unit);
    for (int key = first; key < std::min(first + kWidth, keys.end); ++key) {
      const float* row = rows.by_key(key).data;
      const Vec<float> factor = splat(factors[key - first]);
      for (int column = 0; column < dim; column += 2 * kWidth) {
        const Vec<float> high = column + kWidth < dim ? load(row + column + kWidth) : Vec<float>{};
        store(pairs + key * stride + column / 2,
              round_to_pairs(load(row + column), factor, high, factor));
      }
      if (rows.scales()) units[key] *= rows.scales()[key];
    }
  }
}

// A tile's weights add up to at most kMostWeight, and the product of the two stays below 2^31.
constexpr float kMostValue = 8191, kMostWeight = 262000;

// To [pair of keys][column], with each row's largest element, `peaks`, at kMostValue. A row that
// cannot be rounded gets a peak of 0, and is added to `unrounded`. Returns how many those are.
NOINLINE inline int round_values(const TileRows<float>& rows, TileKeys keys, int dim, Pair* pairs,
                                 int stride, float* peaks, int* unrounded) {
  float factors[kKeyTile + kWidth];
  int count = 0;
  for (int first = keys.begin; first < keys.end; first += kWidth) {
    const auto [peak, squares] = measure_rows(rows, first, keys.end, dim);
    const auto fits = squares < kInfinity<float> && peak > 1e-25f;
    store(peaks + first, fits ? peak : Vec<float>{});
    store(factors + first, fits ? kMostValue / peak : Vec<float>{});
    if (!any<float>((Bits<float>)~fits)) continue;
    for (int i = 0; i < std::min(kWidth, keys.end - first); ++i) {
      if (!fits[i] && !(peak[i] == 0 && squares[i] == 0)) unrounded[count++] = first + i;
    }
  }
  if (keys.begin % 2) peaks[keys.begin - 1] = factors[keys.begin - 1] = 0;
  peaks[keys.end] = factors[keys.end] = 0;
  for (int key = keys.begin / 2 * 2; key < keys.end; key += 2) {
    const float *low = rows.by_key(std::max(key, keys.begin)).data,
                *high = rows.by_key(std::min(key + 1, keys.end - 1)).data;
    const Vec<float> low_factor = splat(factors[key]), high_factor = splat(factors[key + 1]);
    for (int column = 0; column < dim; column += kWidth) {
      store(pairs + key / 2 * stride + column,
            round_to_pairs(load(low + column), low_factor, load(high + column), high_factor));
    }
  }
  return count;
}

// From [key][lane], each times its value's peak, to [pair of keys][lane]. The softmax has padded
// an odd end with zeros.
template <int Vectors>
NOINLINE void round_weights(const float* weights, TileKeys keys, const float* peaks, Pair* pairs,
                            float* units) {
  constexpr int kStride = kPanel<float>;
  const int begin = keys.begin / 2 * 2;
  const auto weighed = [&](int key, int v) INLINE_LAMBDA {
    return load(weights + key * kStride + v * kWidth) * peaks[key];
  };
  Vec<float> largest[Vectors] = {}, total[Vectors] = {}, factor[Vectors];
  for (int key = begin; key < keys.end; key += 2) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec<float> low = magnitude<float>(weighed(key, v)),
                       high = magnitude<float>(weighed(key + 1, v));
      largest[v] = max(largest[v], max(low, high));
      total[v] += low + high;
    }
  }
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const Vec<float> unit = max(max(splat(1e-34f), largest[v] / 32767), total[v] / kMostWeight);
    store(units + v * kWidth, unit / kMostValue);
    factor[v] = 1 / unit;
  }
  for (int key = begin; key < keys.end; key += 2) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(pairs + key / 2 * kStride + v * kWidth,
            round_to_pairs(weighed(key, v), factor[v], weighed(key + 1, v), factor[v]));
    }
  }
}

}  // namespace attention::ISA
