// Matches every array's type and lengths to the call, so that no mistake in Python can make the
// kernel reach out of bounds. Users get their errors earlier, from _plan/checks.py.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "sources/key_blocks.hpp"
#include "sources/tile_bits.hpp"

namespace attention {

constexpr Index kMostDim = 1024;

inline void require(bool holds, const char* name, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("the kernel's ") + name + " " + fault);
}

// What one array must be like. One that is `optional` and absent passes everything.
class Expect {
 public:
  using Lengths = std::initializer_list<Index>;
  static constexpr Index kAny = -1;

  Expect(const Tensor& tensor, const char* name, bool optional = false)
      : tensor_(tensor), name_(name) {
    require(tensor || optional, name, "is missing");
  }

  const Expect& of(Type type) const { return that(tensor_.type == type, "has the wrong type"); }
  const Expect& of_floats() const { return that(is_float(tensor_.type), "has the wrong type"); }

  // The first `broadcast` axes may have length 1 instead.
  const Expect& shaped(Lengths lengths, int broadcast = 0) const {
    bool fits = tensor_.axes == static_cast<int>(lengths.size());
    int axis = 0;
    for (const Index length : lengths) {
      const Index found = tensor_.shape[axis];
      fits &= length == kAny || found == length || (found == 1 && axis < broadcast);
      ++axis;
    }
    return that(fits, "has the wrong shape");
  }

  const Expect& contiguous_from(int first_axis) const {
    bool fits = true, empty = false;
    Index stride = size_of(tensor_.type);
    for (int axis = 3; axis >= 0; stride *= tensor_.shape[axis--]) {
      fits &= axis < first_axis || tensor_.shape[axis] == 1 || tensor_.strides[axis] == stride;
      empty |= tensor_.shape[axis] == 0;
    }
    return that(fits || empty, "is not contiguous");
  }

  // Running totals from 0 to `total`.
  void rises_to(Index total) const {
    of(Type::int64).shaped({kAny}).that(tensor_.shape[0] > 0, "is empty");
    if (!tensor_) return;
    bool fits = tensor_.get<Index>(0) == 0 && tensor_.get<Index>(tensor_.shape[0] - 1) == total;
    for (Index i = 1; i < tensor_.shape[0]; ++i) {
      fits &= tensor_.get<Index>(i - 1) <= tensor_.get<Index>(i);
    }
    that(fits, "does not rise from 0 to the total");
  }

  const Expect& that(bool holds, const char* fault) const {
    require(holds || !tensor_, name_, fault);
    return *this;
  }

 private:
  const Tensor& tensor_;
  const char* name_;
};

constexpr bool kOptional = true;

inline void check_blocks(const Tensor& bytes, const Stored& stored, bool of_keys) {
  constexpr Index any = Expect::kAny;
  require(is_float(stored.type) || is_quantised(stored.type), "blocks", "have the wrong type");
  require(1 <= stored.dim() && stored.dim() <= kMostDim, "blocks", "have a dim out of range");
  Expect(bytes, "array of blocks")
      .of(Type::uint8)
      .shaped({any, any, any, BlockFormat(stored, of_keys).bytes()})
      .contiguous_from(3);
}

inline void check_tiles(const Call& call) {
  const Tensor &tiles = call.bounds.tiles, &bits = call.bounds.bits;
  if (!tiles) return;
  const auto [batch, heads, queries, dim] = call.q.shape;
  Expect(tiles, "table of tiles")
      .of(Type::int64)
      .shaped({batch, heads, ceil_div(queries, kMaskTile), ceil_div(call.source.keys, kMaskTile)},
              2)
      .contiguous_from(0);
  Expect(bits, "array of bits")
      .of(Type::uint8)
      .shaped({Expect::kAny, std::min<Index>(queries, kMaskTile), sizeof(KeySet)})
      .contiguous_from(2);
  const Index count = tiles.shape[0] * tiles.shape[1] * tiles.shape[2] * tiles.shape[3];
  bool fits = true;
  for (Index i = 0; i < count; ++i) {
    Index kind;
    std::memcpy(&kind, tiles.data + i * sizeof kind, sizeof kind);
    fits &= 0 <= kind && kind < bits.shape[0];
  }
  require(fits, "table of tiles", "points outside its bits");
}

inline void check_bounds(const Call& call) {
  const Index batch = call.q.shape[0], queries = call.q.shape[2], far = Index{1} << 62;
  for (const PerQuery* bound : {&call.bounds.start, &call.bounds.stop, &call.bounds.position}) {
    Expect(bound->array, "bound", kOptional).of(Type::int64).shaped({batch, queries}, 1);
    require(-far <= bound->shift && bound->shift <= far, "bound", "is out of range");
  }
  require(call.bounds.kept >= 0, "count of kept keys", "is negative");
  Expect(call.bounds.expiry, "expiry", kOptional)
      .of(Type::int64)
      .shaped({batch, call.source.keys}, 1);
  check_tiles(call);
}

// `end_of(sequence)` is where the keys that the call reaches end.
template <class EndOf>
void check_pages(const Call& call, EndOf end_of) {
  const Source& source = call.source;
  const Tensor& starts = source.page_starts;
  Expect(source.pages, "page table").of(Type::int64).shaped({Expect::kAny});
  Expect(starts, "page_starts").shaped({call.sequences() + 1}).rises_to(source.pages.shape[0]);
  for (Index i = 0; i < source.pages.shape[0]; ++i) {
    const Index page = source.pages.get<Index>(i);
    require(0 <= page && page < source.k.shape[0], "page table", "points outside the pool");
  }
  for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
    const Index pages = starts.get<Index>(sequence + 1) - starts.get<Index>(sequence);
    require(end_of(sequence) <= pages * source.k.shape[2], "call",
            "reaches past a sequence's pages");
  }
}

inline void check_source(const Call& call) {
  constexpr Index any = Expect::kAny;
  const Source& source = call.source;
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Index slabs = source.k.shape[0], kv_heads = source.k.shape[1], rows = source.k.shape[2];
  Expect(call.q, "q")
      .of_floats()
      .shaped({any, any, any, any})
      .that(1 <= dim && dim <= kMostDim, "has a dim out of range");
  Expect(source.k, "k")
      .shaped({any, any, any, dim})
      .that(kv_heads && heads % kv_heads == 0, "has the wrong heads");
  Expect(source.v, "v")
      .shaped({slabs, kv_heads, any, any})
      .that(source.v.shape[3] <= kMostDim, "has a dim out of range");
  require(source.v.shape[2] == rows, "v", "has other rows than k");
  require(source.k.in_blocks()
              ? source.v.in_blocks()
              : is_float(source.k.type) && is_float(source.v.type) && !source.v.in_blocks(),
          "k or v", "has the wrong type");
  require(source.keys >= 0 && source.kept >= 0 && source.dropped >= 0, "placement", "is negative");
  require(!source.k.in_blocks() || (source.kept | source.dropped) % kBlockKeys == 0, "placement",
          "splits a block");
  Expect(source.query_starts, "query_starts", kOptional)
      .that(batch == 1, "needs a batch of one")
      .rises_to(queries);
  if (source.pages) return;
  const Index needed = std::max(
      {std::min(source.kept, source.keys), source.keys - source.dropped, Index{source.keys > 0}});
  require(slabs == call.sequences() && needed <= rows, "k", "is smaller than its placement");
}

inline void check_transfer(const Call& call, const Tokens& tokens, bool stores) {
  check_source(call);
  const Source& source = call.source;
  require(source.k.in_blocks(), "k", "is not in blocks");
  for (const auto& [theirs, ours] : {std::pair{&tokens.k, &source.k}, {&tokens.v, &source.v}}) {
    const Expect expect(*theirs, "tokens");
    expect.of_floats().shaped({call.q.shape[0], call.kv_heads(), call.q.shape[2], ours->dim()});
    if (is_float(ours->type)) expect.of(ours->type);
    if (is_quantised(ours->type) && !stores) expect.of(Type::float32).contiguous_from(3);
  }
  Expect(tokens.first_keys.array, "first keys", kOptional)
      .of(Type::int64)
      .shaped({call.sequences()});
  const auto end_of = [&](Index sequence) {
    return tokens.first_keys(sequence, 0) + call.queries(sequence);
  };
  for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
    const Index first = tokens.first_keys(sequence, 0);
    require(0 <= first && first <= source.keys - call.queries(sequence), "tokens",
            "lie outside the keys");
  }
  if (source.pages) check_pages(call, end_of);
}

inline void check_inputs(const Call& call) {
  check_source(call);
  check_bounds(call);
  const Source& source = call.source;
  const auto [batch, heads, queries, dim] = call.q.shape;
  const auto end_of = [&](Index sequence) {
    const Index row = call.source.query_starts ? 0 : sequence, first = call.first_query(sequence);
    Index end = 0;
    for (Index query = first; query < first + call.queries(sequence); ++query) {
      end = std::max(end, call.bounds.stop(row, query));
    }
    return std::min(end, call.source.keys);
  };
  if (source.pages) check_pages(call, end_of);
  Expect(call.alibi, "alibi", kOptional).of_floats().shaped({batch, heads}, 1);
  Expect(call.sinks, "sinks", kOptional).of_floats().shaped({heads});
  Expect(call.bias, "bias", kOptional).of_floats().shaped({batch, heads, queries, source.keys}, 4);
  require(0 <= call.dropout && call.dropout < 1, "dropout", "is out of range");
}

inline const Expect& shaped_like_out(const Expect& array, const Call& call) {
  const Index width = call.weights_only ? call.source.keys : call.value_dim();
  return array.shaped({call.q.shape[0], call.q.shape[1], call.q.shape[2], width});
}

inline void check_forward(const Call& call) {
  check_inputs(call);
  const auto [batch, heads, queries, dim] = call.q.shape;
  require(!call.weights_only || call.value_dim() == 0, "v", "must be empty for the weights");
  shaped_like_out(Expect(call.out, "out"), call).of(call.q.type).contiguous_from(3);
  Expect(call.lse, "lse", kOptional).of(call.sum_type()).shaped({batch, heads, queries});
  Expect(call.stats, "stats", kOptional).of(call.sum_type()).shaped({batch, heads, queries, 2});
}

inline void check_backward(const Call& call, const Gradients& gradients) {
  check_inputs(call);
  const Source& source = call.source;
  require(!source.pages && !source.query_starts && !source.k.in_blocks() &&
              source.keys == source.k.shape[2],
          "backward pass", "takes no placement");
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Type sums = call.sum_type();
  const auto sums_like = [&](const Expect& gradient, const Tensor& input) {
    const auto [a, b, c, d] = input.shape;
    gradient.of(sums).shaped({a, b, c, d}).contiguous_from(0);
  };
  shaped_like_out(Expect(call.out, "out"), call).of_floats();
  shaped_like_out(Expect(gradients.out, "grad_out"), call).of_floats();
  Expect(call.stats, "stats").of(sums).shaped({batch, heads, queries, 2});
  Expect(gradients.lse, "grad_lse", kOptional).of(sums).shaped({batch, heads, queries});
  Expect(gradients.q, "grad_q")
      .of(call.q.type)
      .shaped({batch, heads, queries, dim})
      .contiguous_from(3);
  sums_like(Expect(gradients.k, "grad_k"), source.k);
  sums_like(Expect(gradients.v, "grad_v"), source.v);
  Expect(gradients.sinks, "grad_sinks", !call.sinks).of(sums).shaped({batch, heads, queries});
  sums_like(Expect(gradients.bias, "grad_bias", kOptional), call.bias);
}

}  // namespace attention
