// Decode on an integer cache, which multiplies the integers as they are stored. Widening them to
// floats would leave it bound by arithmetic. q and the weights are rounded to 16 bits, which adds a
// hundredth of an 8-bit cache's own error.

#include "kernel/decode.hpp"

#if defined(ISA_NEON)
#include "products/integers_arm.hpp"
#else
#include "products/integers_kernels.hpp"
#endif

namespace attention::ISA {
namespace {

// The two micro-kernels for a stored type and a count of rows.
struct IntegerKernels {
  using Function = void (*)(const EvenRows&, const Factors&, const FloatSums&, RunPrefetch&);
  Function by_step = nullptr, by_key = nullptr;

  static IntegerKernels of(Type type, int rows) {
    if (type == Type::int8) return of<Type::int8>(rows);
    if (type == Type::int4) return of<Type::int4>(rows);
    return type == Type::q8_0 ? of<Type::q8_0>(rows) : of<Type::q4_0>(rows);
  }

 private:
  template <Type Stored>
  static IntegerKernels of(int rows) {
    IntegerKernels found;
    with_constant<kMostKernelRows>(rows, [&](auto count) {
      const auto take = [&]<class Kernel>(Kernel) {
        found.by_step = Kernel::by_step;
        if constexpr (is_grouped(Stored)) found.by_key = Kernel::by_key;
      };
      has_vnni() ? take(IntegerKernel<Stored, count.value, kMayHaveVnni>())
                 : take(IntegerKernel<Stored, count.value, false>());
    });
    return found;
  }
};

class IntegerDecodeProduct {
 public:
  using Sum = float;

  // A prompt's last block may be short too, but how it is cut depends on the threads.
  static bool serves(const Call& call, const BlockPlace& place) {
    const Type k = call.source.k.type, v = call.source.v.type;
    return call.precision != CA_PRECISION_HIGHEST && multiplies_integers() &&
           ((is_quantised(k) && is_quantised(v)) || (is_grouped(k) && is_grouped(v))) &&
           call.dim() <= kMostSteps && call.value_dim() % kLeastColumns == 0 &&
           place.rows == call.queries(place.sequence) * call.group();
  }

  IntegerDecodeProduct(const Call& call, ScoreRows<float>& scores,
                       Result<float, Into::overwrite> sums)
      : call_(call),
        scores_(scores),
        sums_(sums),
        key_format_(call.source.k, true),
        value_format_(call.source.v, false),
        centre_(key_format_),
        queries_(kMostRows * kFactorStride),
        weights_(kMostRows * kFactorStride),
        spare_(in_blocks()
                   ? 0
                   : kRunKeys * std::max(call.source.k.row_bytes(), call.source.v.row_bytes())) {}

  void take_queries(int rows, const float* queries) {
    rows_ = rows, floats_ = queries;
    const int parts = ceil_div(rows, kMostKernelRows), each = ceil_div(rows, parts);
    part_count_ = 0;
    for (int first = 0; first < rows; first += each) {
      const int count = std::min(each, rows - first);
      parts_[part_count_++] = {first, IntegerKernels::of(call_.source.k.type, count),
                               IntegerKernels::of(call_.source.v.type, count)};
    }
    for (int lane = 0; lane < rows; lane += kWidth)
      round_queries(lane, std::min(rows - lane, kWidth));
  }

  INLINE void score(const KeyRun& run, RunPrefetch& ahead) {
    const int first_key = in_blocks() ? run.begin / kBlockKeys * kBlockKeys : run.begin;
    const EvenRows keys = in_blocks() ? key_format_.rows(run.k, 0, call_.dim())
                                      : whole_run(call_.source.k, run.k, run.count);
    for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
      const Factors queries{queries_ + part.first * kFactorStride, query_units_ + part.first};
      const FloatSums sums{scores_.at(part.first, first_key), ScoreRows<float>::kStride, false};
      (in_blocks() ? part.of_keys.by_step : part.of_keys.by_key)(keys, queries, sums, own);
    });
    if (!in_blocks()) return;
    centre_.move_to(run.k);
    scores_.scale_block(first_key, key_format_.scales(run.k));
    scores_.add_centre(first_key, centre_, floats_);
  }

  INLINE void weigh_values(const KeyRun& run, bool is_first, RunPrefetch& ahead,
                           bool nan_safe = false) {
    const auto weigh = [&](const EvenRows& values, int column) INLINE_LAMBDA {
      for_each_part(ahead, [&](const Part& part, RunPrefetch& own) INLINE_LAMBDA {
        const Factors weights{weights_ + part.first * kFactorStride, weight_units_ + part.first};
        const FloatSums sums{sums_.data + part.first * sums_.stride + column, sums_.stride,
                             !is_first};
        part.of_values.by_step(values, weights, sums, own);
      });
    };
    Vec<float> scales[kRunVectors];
    if (in_blocks()) {
      const int lane = run.begin % kBlockKeys;
      UNROLL for (int i = 0; i < kRunVectors; ++i) {
        scales[i] = load_as<float, BFloat>(value_format_.scales(run.v) + 2 * i * kWidth);
      }
      round_weights(run.begin - lane, lane, lane + run.count, scales, nan_safe);
      return weigh(value_format_.rows(run.v, 0, kBlockKeys), 0);
    }
    EvenRows group = whole_run(call_.source.v, run.v, run.count);
    group.columns = kGroupColumns;
    for (int column = 0; column < call_.value_dim(); column += kGroupColumns) {
      UNROLL for (int i = 0; i < kRunVectors; ++i) {
        scales[i] = load_group_scales(group.first + i * kWidth * group.stride, group.stride);
      }
      round_weights(run.begin, 0, run.count, scales, nan_safe);
      weigh({group.first + kGroupScaleBytes, group.stride, group.count, group.columns}, column);
      group.first += group_bytes(call_.source.v.type);
    }
  }

  NOINLINE void weigh_visible_values(const BlockPlace& place, ScoreTile<float>& weights) {
    scores_.copy_from(weights);
    for_each_run<kRunKeys>(call_, place, weights.keys(), [&](KeyRun run) {
      RunPrefetch same(run.v, call_.source.v, 1);
      weigh_values(run, run.begin == weights.keys().begin, same, true);
    });
  }

 private:
  static constexpr int kMostRows = ScoreRows<float>::kMostRows, kRunVectors = kRunKeys / kWidth;

  struct Part {
    int first;
    IntegerKernels of_keys, of_values;
  };

  bool in_blocks() const { return call_.source.k.in_blocks(); }

  template <class Use>
  INLINE void for_each_part(RunPrefetch& ahead, Use use) const {
    share_prefetch(parts_, part_count_, ahead, use);
  }

  // The micro-kernels take all 32 rows of a run, so a shorter one is filled up with zeros.
  INLINE EvenRows whole_run(const Stored& stored, const char* first, int count) {
    if (count == kRunKeys) return {first, stored.strides[2], count, stored.dim()};
    const Index bytes = stored.row_bytes();
    for (int row = 0; row < count; ++row)
      std::memcpy(spare_ + row * bytes, first + row * stored.strides[2], bytes);
    std::memset(spare_ + count * bytes, 0, (kRunKeys - count) * bytes);
    return {spare_, bytes, kRunKeys, stored.dim()};
  }

  void round_queries(int lane, int rows) {
    const auto at = [&](int column) { return load(floats_ + column * kPanel<float> + lane); };
    Vec<Pair> peak = {};
    for (int column = 0; column < call_.dim(); ++column) peak = larger_size(peak, at(column));
    const Vec<float> unit = unit_for((Vec<float>)peak), factor = 1 / unit;
    store(query_units_ + lane, unit);
    const Type type = call_.source.k.type;
    for (int place = 0; place < call_.dim() + call_.dim() % 2; ++place) {
      const Shorts<float> rounded = place < call_.dim()
                                        ? round_to_shorts(at(column_at(place, type)), factor)
                                        : Shorts<float>{};
      for (int row = 0; row < rows; ++row)
        queries_[(lane + row) * kFactorStride + place] = rounded[row];
    }
  }

  // Those of 32 keys from `first_key` on, each times its scale. Only [begin, end) of them count.
  INLINE void round_weights(int first_key, int begin, int end, const Vec<float>* scales,
                            bool nan_safe) {
    const bool is_plain = end - begin == kRunKeys && !nan_safe;
    for (int row = 0; row < rows_; ++row) {
      Vec<float> weighed[kRunVectors];
      Vec<Pair> peak = {};
      UNROLL for (int i = 0; i < kRunVectors; ++i) {
        const Vec<float> weight = load(scores_.at(row, first_key + i * kWidth));
        weighed[i] = weight * scales[i];
        if (!is_plain) {
          const Vec<Pair> key = lane_numbers() + i * kWidth;
          const auto is_shown = (Vec<Pair>)weight != (Vec<Pair>)splat(kHiddenWeight<float>);
          weighed[i] = (begin <= key) & (key < end) & is_shown ? weighed[i] : Vec<float>{};
        }
        peak = larger_size(peak, weighed[i]);
      }
      const Vec<float> unit = unit_for((Vec<float>)across_lanes(peak, larger)), factor = 1 / unit;
      weight_units_[row] = unit[0];
      UNROLL for (int i = 0; i < kRunVectors; ++i) {
        const Shorts<float> rounded = round_to_shorts(weighed[i], factor);
        std::memcpy(weights_ + row * kFactorStride + i * kWidth, &rounded, sizeof rounded);
      }
    }
  }

  // As integers, sizes keep their order, and NaN is the greatest.
  static INLINE Vec<Pair> larger_size(Vec<Pair> size, Vec<float> x) {
    return larger(size, (Vec<Pair>)magnitude<float>(x));
  }
  static INLINE Vec<Pair> larger(Vec<Pair> a, Vec<Pair> b) { return a > b ? a : b; }

  static INLINE Vec<float> unit_for(Vec<float> peak) {
    return max(splat(1e-37f), peak * (1 / kMostFactor));
  }

  const Call& call_;
  ScoreRows<float>& scores_;
  Result<float, Into::overwrite> sums_;
  BlockFormat key_format_, value_format_;
  Centre<float> centre_;
  Part parts_[ceil_div(kMostRows, kMostKernelRows)];
  int part_count_ = 0, rows_ = 0;
  const float* floats_ = nullptr;  // q, as [column][lane]
  Buffer<std::uint16_t> queries_, weights_;
  float query_units_[kMostRows], weight_units_[kMostRows];
  Buffer<char> spare_;
};

}  // namespace

extern constinit const Product<float> kIntegers{"integers", &kDecode<IntegerDecodeProduct>, nullptr,
                                                nullptr};

}  // namespace attention::ISA
