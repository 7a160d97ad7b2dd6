// One tile of K and V, packed when asked.
#pragma once

#include "key_runs.hpp"

namespace attention {

template <class T>
class KeyTile {
 public:
  explicit KeyTile(const Call& call)
      : call_(call),
        key_stride_(packed_stride<T>(call.dim())),
        value_stride_(packed_stride<T>(call.value_dim())),
        packed_keys_(kKeyTile * key_stride_),
        packed_values_(kKeyTile * value_stride_) {}

  // Moves to `keys`, and finds `next` too, for prefetching.
  void move_to(const BlockPlace& place, TileKeys keys, TileKeys next) {
    now_ ^= 1;
    Located& current = located_[now_];
    if (!current.is(place, keys)) locate(current, place, keys);
    locate(located_[now_ ^ 1], place, next);
  }

  void prefetch_next(Lookahead& lookahead) const {
    const Located& next = located_[now_ ^ 1];
    lookahead.restart();
    if (next.keys.empty()) return;
    lookahead.line_up(key_rows(next));
    lookahead.line_up(value_rows(next));
  }

  // Each tells whether all that it packed is finite.
  bool pack_keys() {
    const Located& now = located_[now_];
    return pack_rows(key_rows(now), packed_key(now.keys.begin), key_stride_);
  }
  bool pack_values() {
    const Located& now = located_[now_];
    return pack_rows(value_rows(now), packed_value(now.keys.begin), value_stride_);
  }

  // The packed tile from key `begin` on, as an operand whose rows are keys or columns.
  using ByKey = Scalars<T, Index, Fixed<1>>;
  using ByColumn = Scalars<T, Fixed<1>, Index>;
  ByKey keys_by_key(int begin) const { return {packed_key(begin), key_stride_, {}}; }
  ByColumn keys_by_column(int begin) const { return {packed_key(begin), {}, key_stride_}; }
  ByKey values_by_key(int begin) const { return {packed_value(begin), value_stride_, {}}; }
  ByColumn values_by_column(int begin) const { return {packed_value(begin), {}, value_stride_}; }
  PackedVectors<T> value_vectors(int begin) const { return {packed_value(begin), value_stride_}; }

 private:
  struct Located {
    Index sequence = -1, kv_head = -1;
    TileKeys keys;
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
    const Index k_stride = call_.k.strides[2], v_stride = call_.v.strides[2];
    for_each_run(call_, place, keys, [&](KeyRun run) {
      for (int i = 0; i < run.count; ++i) {
        target.k[run.begin + i] = run.k + i * k_stride;
        target.v[run.begin + i] = run.v + i * v_stride;
      }
    });
  }

  Rows key_rows(const Located& tile) const {
    return {tile.k + tile.keys.begin, tile.keys.count(), call_.k, call_.dim()};
  }
  Rows value_rows(const Located& tile) const {
    return {tile.v + tile.keys.begin, tile.keys.count(), call_.v, call_.value_dim()};
  }

  T* packed_key(int key) const { return packed_keys_.get() + key * key_stride_; }
  T* packed_value(int key) const { return packed_values_.get() + key * value_stride_; }

  const Call& call_;
  int key_stride_, value_stride_;
  Buffer<T> packed_keys_, packed_values_;
  Located located_[2];
  int now_ = 0;
};

}  // namespace attention
