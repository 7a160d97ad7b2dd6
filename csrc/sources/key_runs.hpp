// Where keys and their values lie: in an array, a windowed cache or pages.
#pragma once

#include "simd/vectors.hpp"
#include "sources/visible_keys.hpp"

namespace attention::ISA {

// A block: some rows of one KV head. A row is one query of one of the heads that share it. Decode
// may take the same rows of several neighbouring KV heads, which is then a head group.
struct BlockPlace {
  Index sequence, kv_head, first_row;
  int rows, kv_heads = 1;
};

// Keys [begin, begin + count) of a tile, whose rows follow each other at the tensors' strides.
// In a source of blocks they lie in one, from its key `begin % kBlockKeys` on.
struct KeyRun {
  char *k, *v;
  int begin, count;
};

// Calls use(run) over `keys`, in order. No run crosses a multiple of `Most`.
template <int Most = kKeyTile, class Use>
INLINE void for_each_run(const Call& call, const BlockPlace& place, TileKeys keys, Use use) {
  const Source& source = call.source;
  for (int key = keys.begin; key < keys.end;) {
    Index slab = place.sequence, row = keys.first_key() + key;
    Index count = std::min(keys.end - key, Most - key % Most);
    if (source.k.in_blocks()) count = std::min<Index>(count, kBlockKeys - key % kBlockKeys);
    if (source.pages) {
      const Index page_size = source.k.shape[2];
      slab = source.pages.integer(source.page_starts.integer(slab) + row / page_size);
      row %= page_size;
      count = std::min(count, page_size - row);
    } else if (row < source.kept) {
      count = std::min(count, source.kept - row);
    } else if (row < source.dropped) {
      row = 0;  // dropped, hence hidden, so any row will do
      if (!source.k.in_blocks()) count = 1;
    } else {
      row -= source.dropped;
    }
    use(KeyRun{source.k.find(slab, place.kv_head, row), source.v.find(slab, place.kv_head, row),
               key, static_cast<int>(count)});
    key += static_cast<int>(count);
  }
}

}  // namespace attention::ISA
