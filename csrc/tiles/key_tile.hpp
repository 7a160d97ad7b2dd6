// One tile of K and V as operands of a product: where they lie if possible, or else packed.
#pragma once

#include <optional>

#include "sources/key_runs.hpp"
#include "tiles/query_block.hpp"

namespace attention {

// The rows of K, or those of V.
template <class T>
class TileRows {
 public:
  using ByKey = Scalars<T, Index, Fixed<1>>;
  using ByColumn = Scalars<T, Fixed<1>, Index>;

  explicit TileRows(int columns) : packed_(kKeyTile * packed_stride<T>(columns)) {}

  // `rows` are those of `keys`.
  void move_to(const Rows& rows, TileKeys keys, bool one_run) {
    keys_ = keys;
    if (one_run && is_plain(rows)) {
      first_ = reinterpret_cast<const T*>(rows.starts[0]);
      stride_ = rows.columns;
      finite_.reset();
    } else {
      first_ = packed_;
      stride_ = packed_stride<T>(rows.columns);
      finite_ = pack_rows(rows, packed_.get(), stride_);
    }
  }

  bool are_finite() {
    if (!finite_) finite_ = all_finite(first_, keys_.count() * stride_);
    return *finite_;
  }

  // From key `begin` on, as an operand whose rows are keys or columns.
  ByKey by_key(int begin) const { return {row(begin), stride_, {}}; }
  ByColumn by_column(int begin) const { return {row(begin), {}, stride_}; }
  PackedVectors<T> vectors(int begin) const { return {row(begin), stride_}; }

 private:
  // In bytes. Longer rows fall in so few cache sets that packing pays.
  static constexpr int kLongestInPlace = 512;

  // Whole vectors of T, one straight after another.
  static bool is_plain(const Rows& rows) {
    return size_of(rows.tensor.type) == sizeof(T) && rows.vector_columns<T>() == rows.columns &&
           rows.tensor.strides[2] == rows.columns * rows.stride() &&
           rows.columns * sizeof(T) <= kLongestInPlace &&
           reinterpret_cast<std::uintptr_t>(rows.starts[0]) % sizeof(T) == 0;
  }

  const T* row(int key) const { return first_ + (key - keys_.begin) * stride_; }

  Buffer<T> packed_;
  const T* first_ = nullptr;
  int stride_ = 0;
  TileKeys keys_;
  std::optional<bool> finite_;
};

template <class T>
class KeyTile {
 public:
  explicit KeyTile(const Call& call) : call_(call), keys_(call.dim()), values_(call.value_dim()) {}

  TileRows<T>& keys() { return keys_; }
  TileRows<T>& values() { return values_; }

  // Moves to `keys`, and finds `next` too, for prefetching.
  void move_to(const BlockPlace& place, TileKeys keys, TileKeys next) {
    now_ ^= 1;
    Located& current = located_[now_];
    if (!current.is(place, keys)) locate(current, place, keys);
    locate(located_[now_ ^ 1], place, next);
    values_.move_to(value_rows(current), keys, current.runs == 1);
    keys_.move_to(key_rows(current), keys, current.runs == 1);
  }

  void prefetch_next(TilePrefetch& prefetch) const {
    const Located& next = located_[now_ ^ 1];
    prefetch.restart();
    if (next.keys.empty()) return;
    prefetch.line_up(key_rows(next));
    prefetch.line_up(value_rows(next));
  }

 private:
  struct Located {
    Index sequence = -1, kv_head = -1;
    TileKeys keys;
    int runs = 0;
    char *k[kKeyTile], *v[kKeyTile];

    bool is(const BlockPlace& place, TileKeys other) const {
      return sequence == place.sequence && kv_head == place.kv_head && keys.tile == other.tile &&
             keys.begin == other.begin && keys.end == other.end;
    }
  };

  void locate(Located& target, const BlockPlace& place, TileKeys keys) const {
    target.sequence = place.sequence;
    target.kv_head = place.kv_head;
    target.keys = keys;
    target.runs = 0;
    const Index k_stride = call_.source.k.strides[2], v_stride = call_.source.v.strides[2];
    for_each_run(call_, place, keys, [&](KeyRun run) {
      ++target.runs;
      for (int i = 0; i < run.count; ++i) {
        target.k[run.begin + i] = run.k + i * k_stride;
        target.v[run.begin + i] = run.v + i * v_stride;
      }
    });
  }

  Rows key_rows(const Located& tile) const {
    return {tile.k + tile.keys.begin, tile.keys.count(), call_.source.k, call_.dim()};
  }
  Rows value_rows(const Located& tile) const {
    return {tile.v + tile.keys.begin, tile.keys.count(), call_.source.v, call_.value_dim()};
  }

  const Call& call_;
  TileRows<T> keys_, values_;
  Located located_[2];
  int now_ = 0;
};

}  // namespace attention
