// One tile of K and V as operands of a product: where they lie if possible, or else packed.
#pragma once

#include <cmath>
#include <optional>

#include "sources/centres.hpp"
#include "sources/key_runs.hpp"
#include "tiles/query_block.hpp"

namespace attention::ISA {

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
    columns_ = padded<T>(format.dim());
    finite_.reset();
    scaled_ = is_quantised(format.type());
    if (is_plain(format, blocks, keys)) {
      stride_ = columns_;
      first_ = reinterpret_cast<const T*>(blocks[keys.begin]) + keys.begin % kBlockKeys * stride_;
      return;
    }
    stride_ = packed_stride<T>(format.dim());
    first_ = packed_ + keys.begin * stride_;
    for (int key = keys.begin; key < keys.end; key += kBlockKeys - key % kBlockKeys) {
      const int first = key / kBlockKeys * kBlockKeys, end = std::min(keys.end - first, kBlockKeys);
      format.unpack(blocks[key], key - first, end, packed_ + first * stride_, stride_);
      if (scaled_) format.unpack_scales(blocks[key], scales_ + first);
    }
  }

  // By key, where the rows are integers.
  const T* scales() const { return scaled_ ? scales_ : nullptr; }

  bool are_finite() {
    if (!finite_ && scaled_) {
      finite_ = std::all_of(scales_ + keys_.begin, scales_ + keys_.end,
                            [](T scale) { return std::isfinite(scale); });
    }
    if (!finite_) finite_ = all_finite(first_, columns_, keys_.count(), stride_);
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
    return rows.stride() == sizeof(T) && rows.tensor.strides[2] == rows.columns * rows.stride() &&
           can_stay(rows.tensor.type, rows.columns, rows.starts[0]);
  }

  static bool is_plain(const BlockFormat& format, char* const* blocks, TileKeys keys) {
    if (format.of_keys() || !can_stay(format.type(), format.dim(), blocks[keys.begin]))
      return false;
    for (int key = keys.begin, next; (next = (key / kBlockKeys + 1) * kBlockKeys) < keys.end;
         key = next) {
      if (blocks[next] != blocks[key] + format.bytes()) return false;
    }
    return true;
  }

  static bool can_stay(Type type, int columns, const char* first) {
    return size_of(type) == sizeof(T) && columns % kLanes<T> == 0 &&
           columns * sizeof(T) <= kLongestInPlace &&
           reinterpret_cast<std::uintptr_t>(first) % sizeof(T) == 0;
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
  explicit KeyTile(const Call& call)
      : call_(call), keys_(call.dim()), values_(call.value_dim()), centre_({call.source.k, true}) {}

  TileRows<T>& keys() { return keys_; }
  TileRows<T>& values() { return values_; }

  // That of the block which holds `key`, if keys are integers.
  const Centre<T>& centre_for(int key) {
    centre_.move_to(key_blocks_[key / kBlockKeys]);
    return centre_;
  }

  void move_to(const BlockPlace& place, TileKeys keys) {
    const Source& source = call_.source;
    const bool in_blocks = source.k.in_blocks();
    char *k[kKeyTile], *v[kKeyTile];
    int runs = 0;
    for_each_run(call_, place, keys, [&](KeyRun run) {
      ++runs;
      key_blocks_[run.begin / kBlockKeys] = run.k;
      const Index k_stride = source.k.strides[2], v_stride = source.v.strides[2];
      for (int i = 0; i < (in_blocks ? 1 : run.count); ++i) {
        k[run.begin + i] = run.k + i * k_stride;
        v[run.begin + i] = run.v + i * v_stride;
      }
    });
    if (in_blocks) {
      values_.move_to(BlockFormat(source.v, false), v, keys);
      keys_.move_to(BlockFormat(source.k, true), k, keys);
    } else {
      values_.move_to({v + keys.begin, keys.count(), source.v, call_.value_dim()}, keys, runs == 1);
      keys_.move_to({k + keys.begin, keys.count(), source.k, call_.dim()}, keys, runs == 1);
    }
  }

 private:
  const Call& call_;
  TileRows<T> keys_, values_;
  Centre<T> centre_;
  char* key_blocks_[kKeyTile / kBlockKeys];
};

inline void line_up_keys(TilePrefetch& prefetch, const Call& call, const BlockPlace& place,
                         TileKeys keys) {
  for (const Stored* stored : {&call.source.k, &call.source.v}) {
    for_each_run(call, place, keys, [&](KeyRun run) {
      const char* first = stored == &call.source.k ? run.k : run.v;
      stored->in_blocks() ? prefetch.line_up(first, stored->block_bytes)
                          : prefetch.line_up(first, run.count, *stored);
    });
  }
}

}  // namespace attention::ISA
