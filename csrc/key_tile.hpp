// Finds one tile of K and V, in an array, a windowed cache or pages, and packs it when asked.
#pragma once

#include "query_block.hpp"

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
    lookahead.line_up({next.k + next.keys.begin, next.keys.count(), call_.k, call_.dim()});
    lookahead.line_up({next.v + next.keys.begin, next.keys.count(), call_.v, call_.value_dim()});
  }

  // Prefetches `count` rows from `first` on, in the order: this K, this V, the next K.
  void prefetch_rows(int first, int count, Lookahead& lookahead) const {
    const Located &now = located_[now_], &next = located_[now_ ^ 1];
    const auto line_up = [&](char* const* rows, TileKeys keys, const Tensor& tensor) {
      const int begin = std::max(first, 0), end = std::min(first + count, keys.count());
      if (begin < end) lookahead.line_up({rows + keys.begin + begin, end - begin, tensor, 0});
      first -= keys.count();
    };
    lookahead.restart();
    line_up(now.k, now.keys, call_.k);
    line_up(now.v, now.keys, call_.v);
    line_up(next.k, next.keys, call_.k);
  }

  Rows key_rows(int begin, int end) const {
    return {located_[now_].k + begin, end - begin, call_.k, call_.dim()};
  }
  Rows value_rows(int begin, int end) const {
    return {located_[now_].v + begin, end - begin, call_.v, call_.value_dim()};
  }

  // Each tells whether all that it packed is finite.
  bool pack_keys() {
    const TileKeys keys = located_[now_].keys;
    return pack_rows(key_rows(keys.begin, keys.end), packed_key(keys.begin), key_stride_);
  }
  bool pack_values() {
    const TileKeys keys = located_[now_].keys;
    return pack_rows(value_rows(keys.begin, keys.end), packed_value(keys.begin), value_stride_);
  }

  T* packed_key(int key) const { return packed_keys_.get() + key * key_stride_; }
  T* packed_value(int key) const { return packed_values_.get() + key * value_stride_; }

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
    const Storage& storage = call_.storage;
    target.sequence = place.sequence;
    target.kv_head = place.kv_head;
    target.keys = keys;
    for (int key = keys.begin; key < keys.end;) {
      // Find the run of keys that lie one after another.
      Index slab = place.sequence, row = keys.first_key() + key, run = keys.end - key;
      if (storage.pages) {
        const Index page_size = call_.k.shape[2];
        slab = storage.pages.get<Index>(place.sequence, row / page_size);
        row %= page_size;
        run = std::min(run, page_size - row);
      } else if (row < storage.kept) {
        run = std::min(run, storage.kept - row);
      } else if (row < storage.dropped) {
        row = 0, run = 1;  // dropped, hence hidden, so any row will do
      } else {
        row -= storage.dropped;
      }
      char *k = call_.k.at(slab, place.kv_head, row), *v = call_.v.at(slab, place.kv_head, row);
      const Index k_stride = call_.k.strides[2], v_stride = call_.v.strides[2];
      for (Index i = 0; i < run; ++i, ++key) {
        target.k[key] = k + i * k_stride;
        target.v[key] = v + i * v_stride;
      }
    }
  }

  const Call& call_;
  int key_stride_, value_stride_;
  Buffer<T> packed_keys_, packed_values_;
  Located located_[2];
  int now_ = 0;
};

}  // namespace attention
