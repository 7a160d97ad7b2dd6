// One call as the kernel sees it. api/checks.cpp has matched every array to the others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "causal_attention.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")  // only for loops of a constant length

namespace attention {

using Index = std::int64_t;

constexpr int kCacheLine = 64;
constexpr int kBlockKeys = 32;  // of our caches; sources/key_blocks.hpp

enum class Type : std::int32_t {
  absent = CA_ABSENT,
  float64 = CA_FLOAT64,
  float32 = CA_FLOAT32,
  float16 = CA_FLOAT16,
  bfloat16 = CA_BFLOAT16,
  int64 = CA_INT64,
  int32 = CA_INT32,
  boolean = CA_BOOL,
  lowered_mask = CA_LOWERED_MASK,
  q8_0 = CA_Q8_0,
  q4_0 = CA_Q4_0,
  uint8,  // the rest are private: bytes, and the integers of our caches
  int8,
  int4,
};

struct TypeInfo {
  const char* name;
  int bits;
};
constexpr TypeInfo kTypes[] = {{"absent", 0},   {"float64", 64},  {"float32", 32},
                               {"float16", 16}, {"bfloat16", 16}, {"int64", 64},
                               {"int32", 32},   {"bool", 8},      {"a lowered mask", 0},
                               {"q8_0", 8},     {"q4_0", 4},      {"uint8", 8},
                               {"int8", 8},     {"int4", 4}};

constexpr const char* name_of(Type type) { return kTypes[static_cast<int>(type)].name; }
constexpr int bits_of(Type type) { return kTypes[static_cast<int>(type)].bits; }
constexpr int size_of(Type type) { return bits_of(type) / 8; }
constexpr bool is_float(Type type) { return Type::float64 <= type && type <= Type::bfloat16; }
constexpr bool is_integer(Type type) { return type == Type::int64 || type == Type::int32; }
constexpr bool is_quantised(Type type) { return type == Type::int8 || type == Type::int4; }

// ggml's types. A group is a float16 scale and then its integers. Byte i of a q4_0 group holds
// element i in its low half and element i + 16 in its high half, each plus 8.
constexpr bool is_grouped(Type type) { return type == Type::q8_0 || type == Type::q4_0; }
constexpr int kGroupColumns = 32, kGroupScaleBytes = 2;
constexpr int group_bytes(Type type) {
  return kGroupScaleBytes + kGroupColumns * bits_of(type) / 8;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Not by memcpy, which GCC 14 turns into two loads for 16 bytes.
template <class Value>
INLINE Value read_bytes(const void* source) {
  struct __attribute__((packed, may_alias)) Loose {
    Value value;
  };
  return static_cast<const Loose*>(source)->value;
}

// Four axes, at any alignment. Strides are in bytes, and 0 on an axis of length 1.
struct Tensor {
  char* data = nullptr;
  Type type = Type::absent;
  Index shape[4] = {1, 1, 1, 1};
  Index strides[4] = {};

  static Tensor contiguous(const void* data, Type type, Index a, Index b = 1, Index c = 1,
                           Index d = 1) {
    Tensor tensor{static_cast<char*>(const_cast<void*>(data)), type, {a, b, c, d}};
    tensor.strides[3] = d == 1 ? 0 : size_of(type);
    std::uint64_t stride = tensor.row_bytes();  // may wrap, for lengths that the checks refuse
    for (int axis = 2; axis >= 0; stride *= tensor.shape[axis--]) {
      tensor.strides[axis] = tensor.shape[axis] == 1 ? 0 : stride;
    }
    return tensor;
  }

  explicit operator bool() const { return type != Type::absent; }
  bool is_empty() const { return !(shape[0] && shape[1] && shape[2] && shape[3]); }

  // Of the last axis, if it has no gaps.
  Index row_bytes() const {
    const std::uint64_t columns = shape[3];
    return is_grouped(type) ? columns / kGroupColumns * group_bytes(type) : columns * size_of(type);
  }
  bool has_dense_rows() const { return is_grouped(type) || strides[3] == size_of(type); }

  char* at(Index a, Index b = 0, Index c = 0, Index d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }

  template <class Value, class... Indices>
  Value get(Indices... indices) const {
    Value value;
    std::memcpy(&value, at(indices...), sizeof value);
    return value;
  }

  template <class... Indices>
  Index integer(Indices... indices) const {
    return type == Type::int64 ? get<Index>(indices...) : get<std::int32_t>(indices...);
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
    return array ? array.integer(batch, query) : query + shift;
  }
};

// Query i of a batch row sees key j when
//
//   (start(i) <= j or j < kept) and j < stop(i) and i < expiry[j]
//
// and, if there is a table of `tiles`, the pair's bit is set. key_set.hpp describes that table.
struct Bounds {
  PerQuery start, stop;
  PerQuery position;  // where the query stands, for ALiBi and dropout
  Index kept = 0;
  Tensor expiry;
  Tensor tiles, bits;

  bool differ_by_head() const { return tiles.shape[1] > 1; }
};

// K or V, (slabs, KV heads, rows, dim). A slab is a batch row or a page. In a cache of our own the
// rows lie in blocks, and strides[2] is then from one block to the next.
struct Stored : Tensor {
  Index block_bytes = 0, matrix_bytes = 0;  // see BlockSize

  bool in_blocks() const { return block_bytes; }
  int dim() const { return static_cast<int>(shape[3]); }
  // Where a row begins, or the block that holds it.
  char* find(Index slab, Index head, Index row) const {
    return at(slab, head, in_blocks() ? row / kBlockKeys : row);
  }
};

// The sizes of a block of K or of V. sources/key_blocks.hpp describes it.
struct BlockSize {
  int rows, columns;
  Index stride, matrix_bytes, bytes;

  BlockSize(const Stored& stored, bool of_keys)
      : rows(of_keys ? stored.dim() : kBlockKeys),
        columns(of_keys ? kBlockKeys : stored.dim()),
        stride(ceil_div(columns * bits_of(stored.type), 8)),
        matrix_bytes(rows * stride),
        bytes(matrix_bytes) {
    if (is_quantised(stored.type)) bytes += 2 * kBlockKeys + (of_keys ? 2 * rows + kBlockKeys : 0);
  }
};

// Where key j lies: in row j, in a page, or, past the first `kept`, `dropped` rows earlier.
struct Source {
  Stored k, v;
  Index keys = 0, kept = 0, dropped = 0;
  Tensor pages, page_starts, query_starts;
};

struct ScoreProgram;

struct Call {
  Tensor q, out, lse, stats;
  Tensor alibi, sinks, bias;
  bool slopes_scale_bias = false;  // ggml's ALiBi, whose bias holds minus the distances
  const ScoreProgram* score_program = nullptr;  // the last step to a score
  Bounds bounds;
  Source source;
  double scale = 1, softcap = 0, dropout = 0;
  std::uint64_t seed = 0;
  bool weights_only = false;             // `out` gets the weights, and V has no columns
  int precision = CA_PRECISION_HIGHEST;  // never AUTO

  Type sum_type() const { return q.type == Type::float64 ? Type::float64 : Type::float32; }
  int dim() const { return static_cast<int>(q.shape[3]); }
  int value_dim() const { return static_cast<int>(source.v.shape[3]); }
  Index kv_heads() const { return source.k.shape[1]; }
  Index group() const { return q.shape[1] / kv_heads(); }

  // A sequence is a batch row, or one of several packed along the queries of a single row.
  Index sequences() const {
    return source.query_starts ? source.query_starts.shape[0] - 1 : q.shape[0];
  }
  Index batch_row(Index sequence) const { return source.query_starts ? 0 : sequence; }
  Index first_query(Index sequence) const {
    return source.query_starts ? source.query_starts.integer(sequence) : 0;
  }
  Index queries(Index sequence) const {
    return source.query_starts ? first_query(sequence + 1) - first_query(sequence) : q.shape[2];
  }
};

// What backward adds to a Call, whose `out` and `stats` it reads.
struct Gradients {
  Tensor out, lse;              // given
  Tensor q, k, v, sinks, bias;  // computed
};

// Some tokens of each of a call's sequences, laid out as its q is, and where they go in its source.
struct Tokens {
  Tensor k, v;
  PerQuery first_keys;  // its one query stands for the sequence
};

class Scheduler;

// The kernel, built for one instruction set.
struct Kernel {
  // Returns a bit for each product that it ran, by its place in `product_name`.
  unsigned (*forward)(const Call&, const Scheduler&);
  void (*backward)(const Call&, const Gradients&, const Scheduler&);
  void (*transfer)(const Call&, const Tokens&, bool stores, const Scheduler&);
  const char* (*product_name)(int place);  // null past the last
};

}  // namespace attention
