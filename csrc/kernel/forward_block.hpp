// What one thread holds of the block that it is at, whichever product multiplies for it.
#pragma once

#include <cmath>

#include "tiles/partial_sums.hpp"

namespace attention::ISA {

template <class T>
class alignas(kCacheLine) ForwardBlock {
 public:
  ForwardBlock(const Call& call, const ExpiryIndex& expiry, int capacity)
      : call(call),
        panels(call, expiry, capacity),
        queries(capacity, call.dim()),
        segment(capacity, call.value_dim()),
        total(capacity, call.value_dim()),
        scores(call),
        least_maxima_(capacity * kPanel<T>) {}

  void move_to(const BlockPlace& place) {
    panels.move_to(place);
    for (int i = 0; i < panels.size(); ++i) pack_queries(call, panels[i], queries[i]);
    has_least_maxima_ = false;
  }

  // A segment's values are for its loop to clear.
  void begin_segment() {
    segment.clear_stats(panels);
    for (int i = 0; i < panels.size() && has_least_maxima_; ++i)
      std::copy_n(least_maxima_ + i * kPanel<T>, panels[i].lanes(), segment.row_max(i));
  }

  // Values are summed before the division, so huge ones can overflow though their mean would not.
  // If a row's may have, this raises its maximum for a second pass, in which its weights add up to
  // less than 1.
  bool make_room(const PartialSums<T>& sums) {
    for (int i = 0; i < panels.size(); ++i) {
      for (int lane = 0; lane < panels[i].lanes(); lane += kLanes<T>) {
        Vec<T> zero_if_finite = {};
        for (int column = 0; column < call.value_dim(); ++column) {
          const Vec<T> value = load(sums.values(i) + column * kPanel<T> + lane);
          zero_if_finite = (Vec<T>)((Bits<T>)zero_if_finite | (Bits<T>)(value - value));
        }
        T* const least = least_maxima_ + i * kPanel<T> + lane;
        store(least, splat(kNoScore<T>));
        if (!any<T>((Bits<T>)zero_if_finite)) continue;
        for (int j = 0; j < kLanes<T>; ++j) {
          const T lse = sums.row_max(i)[lane + j] + std::log(sums.row_sum(i)[lane + j]);
          if (zero_if_finite[j] == 0 || !std::isfinite(lse)) continue;
          least[j] = lse + 1;
          has_least_maxima_ = true;
        }
      }
    }
    return has_least_maxima_;
  }

  // Only rows that had overflowed. Those that saw a NaN or an infinity keep their bits.
  void take_cured_rows(const PartialSums<T>& second, PartialSums<T>& sums) {
    for (int i = 0; i < panels.size(); ++i) {
      for (int lane = 0; lane < panels[i].rows; ++lane) {
        const int end = call.value_dim() * kPanel<T>;
        bool is_cured = false;
        for (int at = lane; at < end; at += kPanel<T>)
          is_cured |= !std::isfinite(sums.values(i)[at]) && std::isfinite(second.values(i)[at]);
        if (!is_cured) continue;
        for (int at = lane; at < end; at += kPanel<T>) sums.values(i)[at] = second.values(i)[at];
        sums.row_max(i)[lane] = second.row_max(i)[lane];
        sums.row_sum(i)[lane] = second.row_sum(i)[lane];
      }
    }
  }

  // Divides, and writes out, lse and stats.
  void write(PartialSums<T>& sums) {
    const T kept_share = static_cast<T>(1 - call.dropout);
    for (int index = 0; index < panels.size(); ++index) {
      const Panel<T>& panel = panels[index];
      if (call.sinks) sums.add_sinks(call.sinks, panel, index);
      const T *row_max = sums.row_max(index), *row_sum = sums.row_sum(index);
      for (int lane = 0; lane < panel.rows && (call.lse || call.stats); ++lane) {
        const Index head = panel.head[lane], query = panel.query[lane];
        if (call.lse)
          call.lse.set(row_max[lane] + std::log(row_sum[lane]), panel.batch, head, query);
        if (!call.stats) continue;
        call.stats.set(row_max[lane], panel.batch, head, query, 0);
        call.stats.set(row_sum[lane], panel.batch, head, query, 1);
      }
      T divisors[kPanel<T>];
      for (int lane = 0; lane < panel.lanes(); lane += kLanes<T>) {
        store(divisors + lane, nonzero(load(row_sum + lane)) * kept_share);
        if (is_quantised(call.source.v.type))
          rotate<kPanel<T>>(sums.values(index) + lane, call.value_dim(), true);
      }
      unpack_transposed<kPanel<T>>(
          sums.values(index), PanelRows<T>(panel, call.out).columns(0, call.value_dim()),
          [&](Vec<T> values, int row) INLINE_LAMBDA { return values / divisors[row]; });
    }
  }

  // A row that saw no key has a sum of 0, and gets zeros.
  static Vec<T> nonzero(Vec<T> row_sum) { return row_sum == 0 ? splat(T(1)) : row_sum; }

  const Call& call;
  QueryBlock<T> panels;
  PanelArrays<T> queries;  // times the scale
  PartialSums<T> segment, total;
  ScoreTile<T> scores;

 private:
  Buffer<T> least_maxima_;
  bool has_least_maxima_ = false;
};

}  // namespace attention::ISA
