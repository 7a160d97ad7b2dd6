// The queries of one task, in panels that lie across the vector lanes.
//
// The heads that share a KV head are neighbouring rows, so K and V are read once for the group.
#pragma once

#include <vector>

#include "simd/packing.hpp"
#include "sources/key_runs.hpp"
#include "sources/quantise.hpp"
#include "tiles/dropout.hpp"
#include "tiles/vector_ranges.hpp"

namespace attention::ISA {

// Scratch arrays hold a panel transposed: [key or column][kPanel].
template <class T>
constexpr int kPanel = kTileVectors * kLanes<T>;

template <class T>
using PanelVectors = PackedVectors<T, Fixed<kPanel<T>>>;
template <class T, Into How>
using PanelResult = Result<T, How, Fixed<kPanel<T>>>;

// Lanes past the last row repeat it, so they widen no range and need no special case.
template <class T>
struct Panel {
  int rows, vectors;
  Index batch;
  Index query[kPanel<T>], head[kPanel<T>];
  Index start[kPanel<T>], stop[kPanel<T>], position[kPanel<T>];
  T slope[kPanel<T>];
  std::uint32_t dropout_start[kPanel<T>], dropout_salt[kPanel<T>];
  VisibleKeys visible;
  Index first_seen[kTileVectors], end_seen[kTileVectors];  // by some lane of each vector

  Panel() {}  // NOLINT: left uninitialised, since a small call uses few lanes

  int lanes() const { return vectors * kLanes<T>; }

  void find_visible(const Call& call, const ExpiryIndex& expiry) {
    visible = VisibleKeys(expiry, batch, call.bounds.kept, query[0], query[rows - 1]);
    for (int v = 0; v < vectors; ++v) {
      Span span;
      for (int lane = v * kLanes<T>; lane < std::min(rows, (v + 1) * kLanes<T>); ++lane)
        span.include(start[lane], stop[lane], call.bounds.kept);
      visible.include(span);
      first_seen[v] = call.bounds.kept ? 0 : span.any_begin;
      end_seen[v] = span.any_end;
    }
    if (!call.bounds.tiles) return;
    const auto [first, last] = std::minmax_element(head, head + rows);
    visible.narrow_to({call.bounds, batch, *first, *last, query[0], query[rows - 1]});
  }

  VectorRanges ranges_in(TileKeys keys) const {
    constexpr int kLeastKeys = 8;  // keys; fewer would not fill a register tile
    VectorRanges ranges{vectors, {}};
    int *const begins = ranges.edges, *const ends = begins + vectors;
    for (int v = 0, end = 0; v < vectors; ++v) {
      end = std::max(end, keys.relative(end_seen[v]) - keys.begin);
      ends[v] = std::min((end + kLeastKeys - 1) / kLeastKeys * kLeastKeys, keys.count());
    }
    ends[vectors - 1] = keys.count();
    for (int v = vectors - 1, begin = ends[0]; v > 0; --v) {
      begin = std::clamp(keys.relative(first_seen[v]) - keys.begin, 0, begin);
      begins[v] = begin == keys.count() ? begin : begin / kLeastKeys * kLeastKeys;
    }
    return ranges;
  }
};

// A panel's rows of a tensor that is indexed (batch, head, query, ...).
template <class T>
class PanelRows {
 public:
  PanelRows(const Panel<T>& panel, const Tensor& tensor) : count_(panel.rows), tensor_(tensor) {
    for (int lane = 0; lane < panel.lanes(); ++lane) {
      starts_[lane] = tensor.at(panel.batch, panel.head[lane], panel.query[lane]);
    }
  }

  Rows columns(Index first, int count) const { return {starts_, count_, tensor_, count, first}; }
  Rows keys(TileKeys keys) const { return columns(keys.first_key() + keys.begin, keys.count()); }
  Rows whole() const { return columns(0, static_cast<int>(tensor_.shape[3])); }

 private:
  char* starts_[kPanel<T>];
  int count_;
  const Tensor& tensor_;
};

template <class T>
class QueryBlock {
 public:
  QueryBlock(const Call& call, const ExpiryIndex& expiry, int panels)
      : call_(call), expiry_(expiry), panels_(panels) {}

  int capacity() const { return static_cast<int>(panels_.size()); }
  int size() const { return size_; }
  Panel<T>& operator[](int index) { return panels_[index]; }
  const BlockPlace& place() const { return place_; }

  void move_to(const BlockPlace& place) {
    place_ = place;
    size_ = 0;
    for (Index kv_head = place.kv_head; kv_head < place.kv_head + place.kv_heads; ++kv_head) {
      for (int row = 0; row < place.rows; row += panels_[size_++].rows) {
        Panel<T>& panel = panels_[size_];
        panel.vectors = next_width(whole_vectors<T>(place.rows - row));
        panel.rows = std::min(place.rows - row, panel.lanes());
        describe_lanes(panel, kv_head, place.first_row + row);
      }
    }
  }

  // The first tile from `tile` on that some panel sees, with the keys that any of them needs.
  TileKeys next_keys(Index tile) const {
    TileKeys all{kNoTile, kKeyTile, 0};
    const int size = place_.kv_heads > 1 ? 1 : size_;  // a head group's panels see the same keys
    for (int i = 0; i < size; ++i)
      all.tile = std::min(all.tile, panels_[i].visible.next_tile(tile));
    for (int i = 0; i < size && all.tile != kNoTile; ++i) {
      const TileKeys keys = panels_[i].visible.keys_in(all.tile);
      if (keys.empty()) continue;
      all.begin = std::min(all.begin, keys.begin);
      all.end = std::max(all.end, keys.end);
    }
    return all;
  }

  // How many vectors of scores its panels have in a tile.
  Index vectors_in(Index tile) const {
    Index vectors = 0;
    for (int i = 0; i < size_; ++i)
      vectors += panels_[i].vectors * std::max(panels_[i].visible.keys_in(tile).count(), 0);
    return vectors;
  }

 private:
  void look_up(const PerQuery& bound, const Panel<T>& panel, Index* target) const {
    const Vec<Index> keys = splat(call_.source.keys);
    for (int lane = 0, lanes = panel.lanes(); lane < lanes; lane += kLanes<Index>) {
      Vec<Index> value = load(panel.query + lane);
      if (bound.array) {
        UNROLL for (int i = 0; i < kLanes<Index>; ++i) value[i] =
            bound.array.integer(panel.batch, panel.query[lane + i]);
      } else {
        value += bound.shift;
      }
      store(target + lane, value < 0 ? 0 : value < keys ? value : keys);
    }
  }

  void describe_lanes(Panel<T>& panel, Index kv_head, Index first_row) const {
    const Bounds& bounds = call_.bounds;
    const Index group = call_.group();
    const Index batch = panel.batch = call_.batch_row(place_.sequence);
    const Index first_head = kv_head * group;
    const int lanes = panel.lanes(), rows = panel.rows;
    Index query = call_.first_query(place_.sequence) + first_row / group,
          member = first_row % group;
    for (int lane = 0; lane < lanes; ++lane) {
      panel.head[lane] = first_head + member;
      panel.query[lane] = query;
      if (lane + 1 < rows && ++member == group) member = 0, ++query;
    }
    look_up(bounds.start, panel, panel.start);
    look_up(bounds.stop, panel, panel.stop);
    for (int lane = 0; lane < lanes && (call_.alibi || call_.dropout); ++lane) {
      const Index head = panel.head[lane];
      panel.position[lane] = bounds.position(batch, panel.query[lane]);
      if (call_.alibi) {
        const bool same_head = lane && head == panel.head[lane - 1];
        panel.slope[lane] =
            same_head ? panel.slope[lane - 1] : scalar_at<T>(call_.alibi, batch, head);
      }
      if (call_.dropout) {
        const DropoutStream stream(call_.seed, place_.sequence, head, panel.position[lane]);
        panel.dropout_start[lane] = stream.start;
        panel.dropout_salt[lane] = stream.salt;
      }
    }
    panel.find_visible(call_, expiry_);
  }

  const Call& call_;
  const ExpiryIndex& expiry_;
  std::vector<Panel<T>> panels_;
  BlockPlace place_{};
  int size_ = 0;
};

// Lines up a block's rows of a tensor that is indexed (batch, head, query, ...).
inline void line_up_rows(TilePrefetch& prefetch, const Call& call, const BlockPlace& place,
                         const Tensor& tensor) {
  const Index group = call.group(), first = place.first_row / group;
  const Index count = ceil_div(place.first_row + place.rows, group) - first;
  const Index batch = call.batch_row(place.sequence);
  for (Index head = place.kv_head * group; head < (place.kv_head + 1) * group; ++head) {
    prefetch.line_up(tensor.at(batch, head, call.first_query(place.sequence) + first), count,
                     tensor);
  }
}

struct KeyRange {
  Index start, stop;
};

// The keys that a block is likely to see, from its first and last queries alone.
inline KeyRange likely_keys(const Call& call, const BlockPlace& place) {
  const Index batch = call.batch_row(place.sequence), first = call.first_query(place.sequence);
  const Index last = first + (place.first_row + place.rows - 1) / call.group();
  const Index stop = std::clamp<Index>(call.bounds.stop(batch, last), 0, call.source.keys);
  const Index start =
      std::clamp<Index>(call.bounds.start(batch, first + place.first_row / call.group()), 0, stop);
  return {start, stop};
}

inline TileKeys likely_first_keys(const Call& call, const BlockPlace& place) {
  const auto [start, stop] = likely_keys(call, place);
  const TileKeys tile{start / kKeyTile};
  return {tile.tile, tile.relative(start), tile.relative(stop)};
}

// One transposed array of `columns` for each panel of a block.
template <class T>
class PanelArrays {
 public:
  PanelArrays(int panels, int columns)
      : each_(padded<T>(columns) * kPanel<T>), data_(Index{panels} * each_) {}

  T* operator[](int panel) const { return data_.get() + Index{panel} * each_; }
  int each() const { return each_; }

 private:
  int each_;
  Buffer<T> data_;
};

// Writes q, with the scale folded in, and rotated as quantised keys are.
template <class T>
void pack_queries(const Call& call, const Panel<T>& panel, T* target) {
  pack_transposed<kPanel<T>>(PanelRows<T>(panel, call.q).whole(), target,
                             static_cast<T>(call.scale));
  for (int lane = 0; lane < panel.lanes() && is_quantised(call.source.k.type); lane += kLanes<T>) {
    rotate<kPanel<T>>(target + lane, call.dim());
  }
}

}  // namespace attention::ISA
