// One call as the kernel sees it. bindings/checks.hpp has matched every array to the others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace attention {

using Index = std::int64_t;

enum class Type { float64, float32, float16, bfloat16, int8, int4, int64, uint8 };

struct TypeInfo {
  const char* name;
  int bits;
};
constexpr TypeInfo kTypes[] = {{"float64", 64}, {"float32", 32}, {"float16", 16}, {"bfloat16", 16},
                               {"int8", 8},     {"int4", 4},     {"int64", 64},   {"uint8", 8}};

constexpr int bits_of(Type type) { return kTypes[static_cast<int>(type)].bits; }
constexpr int size_of(Type type) { return bits_of(type) / 8; }
constexpr bool is_float(Type type) { return type <= Type::bfloat16; }
constexpr bool is_quantised(Type type) { return type == Type::int8 || type == Type::int4; }

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Up to four axes, at any alignment. Strides are in bytes, and 0 on an axis of length 1.
struct Tensor {
  char* data = nullptr;
  Type type = Type::float32;
  int axes = -1;  // -1 for an array that was not given
  Index shape[4] = {1, 1, 1, 1};
  Index strides[4] = {};

  explicit operator bool() const { return axes >= 0; }

  char* at(Index a, Index b = 0, Index c = 0, Index d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }

  template <class Value, class... Indices>
  Value get(Indices... indices) const {
    Value value;
    std::memcpy(&value, at(indices...), sizeof value);
    return value;
  }

  template <class Value, class... Indices>
  void set(Value value, Indices... indices) const {
    std::memcpy(at(indices...), &value, sizeof value);
  }
};

// An integer for each query: from an array, or else the query's index plus a shift.
struct PerQuery {
  Tensor array;
  Index shift = 0;

  Index operator()(Index batch, Index query) const {
    return array ? array.get<Index>(batch, query) : query + shift;
  }
};

// See Bounds in _masks/bounds.py.
struct Bounds {
  PerQuery start, stop, position;
  Index kept = 0;
  Tensor expiry;
  Tensor tiles, bits;

  bool differ_by_head() const { return tiles.shape[1] > 1; }
};

// K or V, (slabs, KV heads, rows, dim). In a cache of our own it lies in blocks, which
// sources/key_blocks.hpp describes, and strides[2] is then from one block to the next.
struct Stored : Tensor {
  static constexpr int kBlockKeys = 32;
  Index block_bytes = 0;

  bool in_blocks() const { return block_bytes; }
  int dim() const { return static_cast<int>(shape[3]); }
  // Where a row begins, or the block that holds it.
  char* find(Index slab, Index head, Index row) const {
    return at(slab, head, in_blocks() ? row / kBlockKeys : row);
  }
};

// See Source and Placement in _call.py.
struct Source {
  Stored k, v;
  Index keys = 0, kept = 0, dropped = 0;
  Tensor pages, page_starts, query_starts;
};

struct Call {
  Tensor q, out, lse, stats;
  Tensor alibi, sinks, bias;
  Bounds bounds;
  Source source;
  double scale = 1, softcap = 0, dropout = 0;
  std::uint64_t seed = 0;
  bool weights_only = false;
  bool may_use_pairs = false;  // products in 16 bits

  Type sum_type() const { return q.type == Type::float64 ? Type::float64 : Type::float32; }
  int dim() const { return static_cast<int>(q.shape[3]); }
  int value_dim() const { return static_cast<int>(source.v.shape[3]); }
  Index kv_heads() const { return source.k.shape[1]; }
  Index group() const { return q.shape[1] / kv_heads(); }

  // A sequence is a batch row, or one of several packed along the queries of a single row.
  Index sequences() const {
    return source.query_starts ? source.query_starts.shape[0] - 1 : q.shape[0];
  }
  Index first_query(Index sequence) const {
    return source.query_starts ? source.query_starts.get<Index>(sequence) : 0;
  }
  Index queries(Index sequence) const {
    return source.query_starts ? first_query(sequence + 1) - first_query(sequence) : q.shape[2];
  }
};

// What backward adds to a Call, whose `out` and `stats` it reads.
struct Gradients {
  Tensor out, lse;              // incoming
  Tensor q, k, v, sinks, bias;  // outgoing; k, v and bias are contiguous
};

// Some tokens of each of a call's sequences, laid out as its q is, and where they go in its source.
struct Tokens {
  Tensor k, v;
  PerQuery first_keys;  // its one query stands for the sequence
};

class Team;

void store_tokens(const Call& call, const Tokens& tokens, Team& team);
void fetch_tokens(const Call& call, const Tokens& tokens, Team& team);

void forward(const Call& call, Team& team);
void backward(const Call& call, const Gradients& gradients, Team& team);

// The work of each task that a float32 pass would run, in their order. The team is cut to size.
std::vector<Index> forward_task_sizes(const Call& call, Team& team);
std::vector<Index> backward_task_sizes(const Call& call, Team& team);

}  // namespace attention
