// Where keys and their values lie: in an array, a windowed cache or pages.
#pragma once

#include "query_block.hpp"

namespace attention {

// Keys [begin, begin + count) of a tile, whose rows follow each other at the tensors' strides.
struct KeyRun {
  char *k, *v;
  int begin, count;
};

// Calls use(run) over `keys`, in order. No run crosses a multiple of `Most`.
template <int Most = kKeyTile, class Use>
INLINE void for_each_run(const Call& call, const BlockPlace& place, TileKeys keys, Use use) {
  const Storage& storage = call.storage;
  for (int key = keys.begin; key < keys.end;) {
    Index slab = place.sequence, row = keys.first_key() + key;
    Index count = std::min(keys.end - key, Most - key % Most);
    if (storage.pages) {
      const Index page_size = call.k.shape[2];
      slab = storage.pages.get<Index>(place.sequence, row / page_size);
      row %= page_size;
      count = std::min(count, page_size - row);
    } else if (row < storage.kept) {
      count = std::min(count, storage.kept - row);
    } else if (row < storage.dropped) {
      row = 0, count = 1;  // dropped, hence hidden, so any row will do
    } else {
      row -= storage.dropped;
    }
    use(KeyRun{call.k.at(slab, place.kv_head, row), call.v.at(slab, place.kv_head, row), key,
               static_cast<int>(count)});
    key += static_cast<int>(count);
  }
}

}  // namespace attention
