// One tile of K and V as operands of a product: where they lie if possible, or else packed.
#pragma once

#include <cmath>
#include <optional>

#include "sources/key_blocks.hpp"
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
      stride_ = columns_ = rows.columns;
      finite_.reset();
    } else {
      first_ = packed_;
      stride_ = packed_stride<T>(rows.columns);
      finite_ = pack_rows(rows, packed_.get(), stride_);
    }
  }

  // `blocks[key]` is given for the first of `keys` in each block.
  void move_to(const BlockFormat& format, char* const* blocks, TileKeys keys) {
    keys_ = keys;
    stride_ = packed_stride<T>(format.dim());
    first_ = packed_ + keys.begin * stride_;
    columns_ = padded<T>(format.dim());
    finite_.reset();
    scaled_ = is_quantised(format.type());
    for (int key = keys.begin; key < keys.end; key += kBlockKeys - key % kBlockKeys) {
      const int first = key / kBlockKeys * kBlockKeys, end = std::min(keys.end - first, kBlockKeys);
      format.unpack(blocks[key], key - first, end, packed_ + first * stride_, stride_);
      if (scaled_) format.unpack_scales(blocks[key], scales_ + first);
    }
  }

  // By key, where the rows are integers.
  const T* scales() const { return scaled_ ? scales_ : nullptr; }

  bool are_finite() {
    if (!finite_) {
      finite_ = true;
      for (int key = keys_.begin; key < keys_.end && *finite_; ++key) {
        finite_ = scaled_ ? std::isfinite(scales_[key]) : all_finite(row(key), columns_);
      }
    }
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
  int stride_ = 0, columns_ = 0;
  bool scaled_ = false;
  T scales_[kKeyTile];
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
    if (call_.source.k.in_blocks()) {
      values_.move_to(BlockFormat(call_.source.v, false), current.v, keys);
      return keys_.move_to(BlockFormat(call_.source.k, true), current.k, keys);
    }
    values_.move_to(value_rows(current), keys, current.runs == 1);
    keys_.move_to(key_rows(current), keys, current.runs == 1);
  }

  void prefetch_next(TilePrefetch& prefetch) const {
    const Located& next = located_[now_ ^ 1];
    prefetch.restart();
    if (next.keys.empty()) return;
    if (call_.source.k.in_blocks()) {
      for (int key = next.keys.begin; key < next.keys.end; key += kBlockKeys - key % kBlockKeys) {
        prefetch.line_up(next.k[key], call_.source.k.block_bytes);
        prefetch.line_up(next.v[key], call_.source.v.block_bytes);
      }
      return;
    }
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
      for (int i = 0; i < (call_.source.k.in_blocks() ? 1 : run.count); ++i) {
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
