#include "api/dense_mask.hpp"

#include <optional>

#include "api/expect.hpp"
#include "key_set.hpp"
#include "runtime/scheduler.hpp"

namespace attention {
namespace {

// Reads up to a tile's keys of one row. Clears `is_mask` if a float neither shows nor hides.
using ReadKeys = KeySet (*)(const char* first, Index stride, int count, bool& is_mask);

// Word holds an element's bits, and `Hidden` is a float's -infinity. Compilers vectorise the loop.
template <class Word, Word Hidden>
KeySet read_keys(const char* first, Index stride, int count, bool& is_mask) {
  Word words[kMaskTile];
  if (count == kMaskTile && stride == sizeof(Word)) {
    std::memcpy(words, first, sizeof words);
  } else {
    for (int key = 0; key < kMaskTile; ++key)
      words[key] = key < count ? read_bytes<Word>(first + key * stride) : Hidden;
  }
  std::uint8_t shown[kMaskTile];
  Word other = 0;
  for (int key = 0; key < kMaskTile; ++key) {
    shown[key] = words[key] != Hidden;
    if (Hidden) other |= words[key] == Hidden ? 0 : static_cast<Word>(words[key] << 1);
  }
  is_mask &= !other;
  std::uint8_t bytes[sizeof(KeySet)];
  for (int i = 0; i < kMaskTile / 8; ++i)  // the product gathers eight low bits in its top byte
    bytes[i] = read_bytes<std::uint64_t>(shown + 8 * i) * 0x0102040810204080 >> 56;
  return std::bit_cast<KeySet>(bytes);
}

ReadKeys reader_of(Type type) {
  if (type == Type::boolean) return read_keys<std::uint8_t, 0>;
  if (type == Type::float16) return read_keys<std::uint16_t, 0xfc00>;
  if (type == Type::bfloat16) return read_keys<std::uint16_t, 0xff80>;
  if (type == Type::float32) return read_keys<std::uint32_t, 0xff800000>;
  return read_keys<std::uint64_t, 0xfff0000000000000>;
}

// With room for every tile to be partial. Pages that none is put in are never touched.
class TileTable {
 public:
  TileTable(LoweredMask& mask, Index* kinds, const Index (&shape)[4], Index rows) : mask_(mask) {
    const Index most = shape[0] * shape[1] * shape[2] * shape[3] + 2;
    mask.tiles = Tensor::contiguous(kinds, Type::int64, shape[0], shape[1], shape[2], shape[3]);
    mask.bytes.reset(new char[most * rows * sizeof(KeySet)]);
    mask.bits = Tensor::contiguous(mask.bytes.get(), Type::uint8, most, rows, sizeof(KeySet));
    for (Index row = 0; row < rows; ++row) {
      mask.bits.set(KeySet{}, kEmptyTile, row);
      mask.bits.set(~KeySet{}, kFullTile, row);
    }
  }
  ~TileTable() { mask_.bits.shape[0] = used_; }

  // The kind of a tile whose first `count` rows are these.
  Index add(const KeySet* rows, Index count) {
    KeySet any, all = ~KeySet{};
    for (Index row = 0; row < count; ++row) any = any | rows[row], all = all & rows[row];
    if (any.empty() || (~all).empty()) return any.empty() ? kEmptyTile : kFullTile;
    const Index kind = used_++;
    for (Index row = 0; row < mask_.bits.shape[1]; ++row)
      mask_.bits.set(row < count ? rows[row] : KeySet{}, kind, row);
    return kind;
  }

 private:
  LoweredMask& mask_;
  std::atomic<Index> used_{2};
};

// Where one row's keys begin and end, and how many it shows.
struct Outline {
  Index start = 0, stop = 0, count = 0;

  void include(KeySet keys, Index first_key) {
    if (keys.empty()) return;
    if (!count) start = first_key + keys.begin();
    stop = first_key + keys.end();
    count += keys.size();
  }
};

// Sets start and stop around the heads' outlines, which are (batch, heads, queries).
void enclose(const std::vector<Outline>& outlines, Index heads, LoweredMask& mask) {
  const Index queries = mask.start.shape[1];
  mask.is_exact = true;
  for (Index batch = 0; batch < mask.start.shape[0]; ++batch) {
    for (Index query = 0; query < queries; ++query) {
      Outline all;
      for (Index head = 0; head < heads; ++head) {
        const Outline& own = outlines[(batch * heads + head) * queries + query];
        if (!own.count) continue;
        all = {all.count ? std::min(all.start, own.start) : own.start, std::max(all.stop, own.stop),
               all.count + own.count};
      }
      mask.start.set(all.start, batch, query);
      mask.stop.set(all.stop, batch, query);
      mask.is_exact &= all.count == heads * (all.stop - all.start);
    }
  }
}

// A task reads one row of tiles. It goes through a few tiles of each query in turn: the CPU's
// prefetcher needs long runs, and the bits must stay in L1.
std::optional<LoweredMask> lower(const Tensor& dense, const Scheduler& scheduler) {
  constexpr Index kTilesAtOnce = 8, kElementsPerThread = 1 << 18;
  const Index batch = dense.shape[0], heads = dense.shape[1], queries = dense.shape[2],
              keys = dense.shape[3];
  const Index bands = ceil_div(queries, kMaskTile), tiles = ceil_div(keys, kMaskTile);
  const ReadKeys read = reader_of(dense.type);
  bool begins_as_mask = true;  // most biases are told apart here, before any memory is taken
  if (!dense.is_empty())
    read(dense.data, dense.strides[3], std::min<Index>(keys, kMaskTile), begins_as_mask);
  if (!begins_as_mask) return {};

  LoweredMask mask;
  mask.integers.resize(2 * batch * queries + batch * heads * bands * tiles);
  mask.start = Tensor::contiguous(mask.integers.data(), Type::int64, batch, queries);
  mask.stop =
      Tensor::contiguous(mask.integers.data() + batch * queries, Type::int64, batch, queries);
  std::vector<Outline> outlines(batch * heads * queries);
  std::atomic<bool> is_mask{true};
  {
    TileTable table(mask, mask.integers.data() + 2 * batch * queries, {batch, heads, bands, tiles},
                    std::min<Index>(queries, kMaskTile));
    const Index tasks = batch * heads * bands;
    const int threads =
        scheduler.threads_for(std::min(tasks, batch * heads * queries * keys / kElementsPerThread));
    scheduler.run(threads, tasks, [&](Runner&, Index task) {
      const Index row = task / bands / heads, head = task / bands % heads, band = task % bands;
      const Index first = band * kMaskTile, rows = std::min<Index>(queries - first, kMaskTile);
      Outline* const outline = &outlines[task / bands * queries + first];
      KeySet found[kTilesAtOnce][kMaskTile];
      for (Index tile = 0; tile < tiles && is_mask; tile += kTilesAtOnce) {
        const Index count = std::min(kTilesAtOnce, tiles - tile);
        bool fits = true;
        for (Index query = 0; query < rows; ++query) {
          for (Index i = 0, key = tile * kMaskTile; i < count; ++i, key += kMaskTile) {
            found[i][query] = read(dense.at(row, head, first + query, key), dense.strides[3],
                                   std::min<Index>(keys - key, kMaskTile), fits);
            outline[query].include(found[i][query], key);
          }
        }
        if (!fits) is_mask = false;
        for (Index i = 0; i < count; ++i)
          mask.tiles.set(table.add(found[i], rows), row, head, band, tile + i);
      }
    });
  }
  if (!is_mask) return {};
  enclose(outlines, heads, mask);
  return mask;
}

// The pairs that both tables show.
void intersect_tiles(const LoweredMask& other, CheckedCall& call) {
  Bounds& bounds = call.bounds;
  Index shape[4];
  for (int axis = 0; axis < 4; ++axis)
    shape[axis] = std::max(bounds.tiles.shape[axis], other.tiles.shape[axis]);
  const Index rows = std::max(bounds.bits.shape[1], other.bits.shape[1]);
  LoweredMask& both = call.masks.emplace_front();
  both.integers.resize(shape[0] * shape[1] * shape[2] * shape[3]);
  {
    TileTable table(both, both.integers.data(), shape, rows);
    for (Index i = 0; i < std::ssize(both.integers); ++i) {
      const auto kind_in = [&](const Tensor& tiles) {
        const Index band = i / shape[3], head = band / shape[2];
        return tiles.integer(head / shape[1], head % shape[1], band % shape[2], i % shape[3]);
      };
      const Index ours = kind_in(bounds.tiles), theirs = kind_in(other.tiles);
      if (ours == kEmptyTile || theirs == kEmptyTile) continue;
      KeySet found[kMaskTile];
      for (Index row = 0; row < rows; ++row)
        found[row] = bounds.bits.get<KeySet>(ours, row) & other.bits.get<KeySet>(theirs, row);
      both.integers[i] = table.add(found, rows);
    }
  }
  bounds.tiles = both.tiles, bounds.bits = both.bits;
}

void narrow_to(const LoweredMask& mask, CheckedCall& call) {
  Bounds& bounds = call.bounds;
  const auto narrowed = [&](const PerQuery& bound, const Tensor& limit, auto pick) -> PerQuery {
    const Index rows = std::max(bound.array.shape[0], limit.shape[0]), queries = call.q.shape[2];
    const Tensor both = call.new_integers(rows, queries);
    for (Index row = 0; row < rows; ++row) {
      for (Index query = 0; query < queries; ++query)
        both.set(pick(bound(row, query), limit.integer(row, query)), row, query);
    }
    return {both};
  };
  bounds.start =
      narrowed(bounds.start, mask.start, [](Index a, Index b) { return std::max(a, b); });
  bounds.stop = narrowed(bounds.stop, mask.stop, [](Index a, Index b) { return std::min(a, b); });
  if (mask.is_exact && !bounds.kept) return;  // no start hides a kept key
  if (bounds.tiles) return intersect_tiles(mask, call);
  bounds.tiles = mask.tiles, bounds.bits = mask.bits;
}

// Along the keys it is spelled out. Any other axis that only repeats is read once.
Tensor for_keys(Tensor dense, Index keys) {
  for (int axis = 0; axis < 3; ++axis) {
    if (!dense.strides[axis]) dense.shape[axis] = 1;
  }
  dense.shape[3] = keys;
  return dense;
}

}  // namespace

LoweredMask lower_mask(const Tensor& mask, const Scheduler& scheduler) {
  std::optional<LoweredMask> lowered =
      lower(mask.is_empty() ? mask : for_keys(mask, mask.shape[3]), scheduler);
  require(lowered.has_value(), "mask",
          "holds floats other than 0 and -infinity; expected such to be given as the bias");
  return std::move(*lowered);
}

void lower_masks(CheckedCall& call, bool keeps_bias, const Scheduler& scheduler) {
  const Index keys = call.source.keys;
  if (call.q.is_empty() || !keys) return;
  if (call.mask.type == Type::lowered_mask) {
    narrow_to(*reinterpret_cast<const LoweredMask*>(call.mask.data), call);
  } else if (call.mask) {
    narrow_to(call.masks.emplace_front(lower_mask(for_keys(call.mask, keys), scheduler)), call);
  }
  if (!call.bias || keeps_bias) return;
  if (std::optional<LoweredMask> lowered = lower(for_keys(call.bias, keys), scheduler)) {
    narrow_to(call.masks.emplace_front(std::move(*lowered)), call);
    call.bias = {};
  }
}

}  // namespace attention
