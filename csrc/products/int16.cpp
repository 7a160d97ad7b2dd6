// Prefill in pairs of 16-bit integers. What cannot be rounded well goes the exact way, cell by
// cell or key by key, so that no row changes the result of a query that does not see it.

#include "kernel/prefill.hpp"
#include "products/floats.hpp"
#include "products/int16_operands.hpp"

namespace attention::ISA {
namespace {

// Turns an integer sum into a float: a score, or one more term of a rescaled sum of values.
template <bool Scores>
struct PairResult {
  float* data;
  const float* lane_units;
  const float* factors;  // each row's unit, or each lane's rescaling

  INLINE PairResult from(Index row, int vector) const {
    const int lane = vector * kWidth;
    return {data + row * kPanel<float> + lane, lane_units + lane, factors + (Scores ? row : lane)};
  }

  template <int Rows, int Vectors>
  INLINE void warm() const {
    if (!Scores) PanelResult<float, Into::add>{data}.template warm<Rows, Vectors>();
  }

  INLINE void finish(Index row, Index vector, Vec<Pair> sum) const {
    float* target = data + row * kPanel<float> + vector * kWidth;
    const Vec<float> value =
        __builtin_convertvector(sum, Vec<float>) * load(lane_units + vector * kWidth);
    store(target, Scores ? value * factors[row]
                         : fma(load(target), load(factors + vector * kWidth), value));
  }
};

class Int16Product {
 public:
  using Sum = float;
  static constexpr int kSpeed = 2;

  // Fewer rows would not repay rounding K and V. The choice is a sequence's own, whatever the batch
  // and the threads.
  static bool serves(const Call& call, const BlockPlace& place) {
    constexpr Index kLeastRows = 192, kLeastDims = 64;
    return call.precision == CA_PRECISION_HIGH && pairs_are_faster() && !call.weights_only &&
           call.dim() + call.value_dim() >= kLeastDims &&
           call.queries(place.sequence) * call.group() >= kLeastRows;
  }

  Int16Product(const Call& call, int panels)
      : call_(call),
        floats_(call, panels),
        key_stride_(packed_stride<Pair>(pairs_in(call.dim()))),
        value_stride_(packed_stride<Pair>(call.value_dim())),
        queries_(panels, pairs_in(call.dim())),
        query_units_(panels),
        keys_(kKeyTile * key_stride_),
        values_(kKeyTile / 2 * value_stride_),
        weights_(kKeyTile / 2 * kPanel<float>),
        exact_(call) {}

  void take_queries(int index, const Panel<float>& panel, const float* floats) {
    floats_.take_queries(index, panel, floats);
    round_queries(floats, panel.lanes(), call_.dim(), queries_[index], query_units_[index]);
  }

  void load_tile(const BlockPlace& place, TileKeys keys) {
    floats_.load_tile(place, keys);
    KeyTile<float>& tile = floats_.tile();
    round_keys(tile.keys(), keys, call_.dim(), keys_, key_stride_, key_units_);
    key_range_ = {key_units_ + keys.begin, key_units_ + keys.end};
    unrounded_count_ = round_values(tile.values(), keys, call_.value_dim(), values_, value_stride_,
                                    value_peaks_, unrounded_);
  }

  void score(ScoreTile<float>& scores, int index, TilePrefetch& prefetch) {
    const Panel<float>& panel = scores.panel();
    TileKeys keys = scores.keys();
    const QueryUnits& units = query_units_[index];
    if (units.range.least * key_range_.least > kMostUnit)
      return floats_.score(scores, index, prefetch);
    multiply_pairs(
        {keys.count(), panel.vectors, pairs_in(call_.dim())}, keys_ + keys.begin * key_stride_,
        Index{key_stride_}, Fixed<1>(), queries_[index],
        PairResult<true>{scores.at(keys.begin), units.lanes, key_units_ + keys.begin}, prefetch);
    if (floats_.tile().keys().scales()) floats_.add_centres(scores, index);
    if (units.range.most * key_range_.most <= kMostUnit) return;

    const auto is_coarse = [&](int key) {
      return !(units.range.most * std::abs(key_units_[key]) <= kMostUnit);
    };
    while (!keys.empty() && !is_coarse(keys.begin)) ++keys.begin;
    while (!keys.empty() && !is_coarse(keys.end - 1)) --keys.end;
    if (keys.empty()) return;
    exact_.move_to(panel, keys);
    floats_.score(exact_, index, prefetch);
    for (int lane = 0; lane < panel.lanes(); lane += kWidth) {
      for (int key = keys.begin; key < keys.end; ++key) {
        const auto is_fine = load(units.lanes + lane) * std::abs(key_units_[key]) <= kMostUnit;
        store(scores.at(key, lane),
              is_fine ? load(scores.at(key, lane)) : load(exact_.at(key, lane)));
      }
    }
  }

  void add_values(ScoreTile<float>& weights, float* sums, const float* rescale,
                  TilePrefetch& prefetch) {
    const Panel<float>& panel = weights.panel();
    const TileKeys keys = weights.keys();
    const TileRows<float>& rows = floats_.tile().values();
    if (rows.scales()) {
      weights.scale_by_key(rows.scales());
      weights.hide(weights.cells, 0);  // a scale may be NaN
    }
    float units[kPanel<float>];
    with_constant<kTileVectors>(panel.vectors, [&](auto vectors) {
      round_weights<vectors.value>(weights.cells, keys, value_peaks_, weights_, units);
    });
    const int first = keys.begin / 2, steps = (keys.end + 1) / 2 - first;
    multiply_pairs({call_.value_dim(), panel.vectors, steps}, values_ + first * value_stride_,
                   Fixed<1>(), Index{value_stride_}, weights_ + first * kPanel<float>,
                   PairResult<false>{sums, units, rescale}, prefetch);
    if (unrounded_count_) weights.hide(weights.cells, kHiddenWeight<float>);
    for (const int* key = unrounded_; key < unrounded_ + unrounded_count_; ++key) {
      if (*key < keys.begin || *key >= keys.end) continue;
      multiply<Skip::hidden_vectors>({call_.value_dim(), panel.vectors, 1}, rows.by_column(*key),
                                     weights.vectors(*key), PanelResult<float, Into::add>{sums},
                                     prefetch);
    }
  }

 private:
  // A score errs by about 19,000 times the product of its two units: up to here, by 8e-4.
  static constexpr float kMostUnit = 4.2e-8f;

  template <class RowStride, class StepStride, class Target>
  static void multiply_pairs(Extent extent, const Pair* scalars, RowStride row, StepStride step,
                             const Pair* vectors, Target result, TilePrefetch& prefetch) {
    const PackedVectors<Pair, Fixed<kPanel<float>>> panel{vectors};
    if (kVectorBytes == 64 || has_vnni()) {
      multiply(extent, Scalars<Pair, RowStride, StepStride, kMayHaveVnni>{scalars, row, step},
               panel, result, prefetch);
    } else {
      multiply(extent, Scalars<Pair, RowStride, StepStride>{scalars, row, step}, panel, result,
               prefetch);
    }
  }

  const Call& call_;
  FloatProduct<float> floats_;
  int key_stride_, value_stride_;
  PanelArrays<Pair> queries_;
  std::vector<QueryUnits> query_units_;
  Buffer<Pair> keys_, values_, weights_;
  float key_units_[kKeyTile + kWidth], value_peaks_[kKeyTile + kWidth];
  UnitRange key_range_;
  int unrounded_[kKeyTile], unrounded_count_ = 0;  // rows of V
  ScoreTile<float> exact_;
};

}  // namespace

extern constinit const Product<float> kInt16{"int16", nullptr, &kPrefill<Int16Product>, nullptr};

}  // namespace attention::ISA
