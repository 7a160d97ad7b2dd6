#include "hosts/llama_cpp/masks.hpp"

#include "key_set.hpp"

namespace attention::llama_cpp {
namespace {

constexpr std::uint16_t kHidden = 0xfc00;  // -infinity

// To copy a key and read it again costs about as much as to pass over so many hidden ones.
constexpr Index kGatherCost = 3;
// A gather copies a shared prompt once for each sequence. It may take this many rows, or twice the
// cache's own.
constexpr Index kGatherRows = 8192;

// Row `number` of a mask that has so many heads. A shorter axis of the mask repeats.
const std::uint16_t* row_of(const ca_array& mask, Index heads, Index number) {
  const Index queries = mask.shape[2], head = number / queries;
  return reinterpret_cast<const std::uint16_t*>(
      static_cast<const char*>(mask.data) + head / heads % mask.shape[0] * mask.strides[0] +
      head % heads % mask.shape[1] * mask.strides[1] + number % queries * mask.strides[2]);
}

// How many of the cache's first rows hold all the listed ones. 0 if a gather is quicker, or is
// needed because a list does not rise and so may name a row twice.
Index span_in_place(const ggml::Node& rows) {
  Index span = 0, listed = 0, tiles = 0;
  for (Index sequence = 0; sequence < rows.shape[1]; ++sequence) {
    const std::int32_t* const list = rows_of(rows, sequence);
    Index last = -1;
    for (Index column = 0; column < rows.shape[0]; ++column) {
      if (list[column] < 0) continue;
      if (list[column] <= last) return 0;
      tiles += last < 0 || list[column] / kMaskTile != last / kMaskTile;
      last = list[column];
      ++listed;
    }
    span = std::max(span, last + 1);
  }
  if (rows.shape[0] * rows.shape[1] > std::max(kGatherRows, 2 * span)) return span;
  // The kernel trims each sequence's first and last tile.
  return (tiles - 2 * rows.shape[1]) * kMaskTile <= kGatherCost * listed ? span : 0;
}

}  // namespace

GraphMask::Origin GraphMask::origin_of(const ggml::Node& node) {
  const ggml::Node &q = *node.inputs[ggml::kQ], &mask = *node.inputs[ggml::kMask];
  const ggml::Node* const rows = node.inputs[ggml::kRows];
  return {&mask,
          rows,
          mask.shape[3] == 1 && !rows ? 1 : q.shape[3],
          mask.shape[2] == 1 ? 1 : q.shape[2],
          q.shape[1],
          rows ? rows->shape[0] : node.inputs[ggml::kK]->shape[1]};
}

GraphMask::GraphMask(const ggml::Node& node) : origin_(origin_of(node)) {
  ca_array mask = array_of(*origin_.mask);
  mask.shape[2] = origin_.queries;  // less the padding
  mask.shape[3] = origin_.columns;
  const Index span = origin_.rows ? span_in_place(*origin_.rows) : 0;
  keys = span ? span : origin_.columns;
  needs_gather = origin_.rows && !span;
  const bool repeats = mask.shape[0] != origin_.sequences || mask.shape[1] != origin_.heads;
  lower(span || repeats ? spell_out(mask, span ? origin_.rows : nullptr) : mask);
}

// A copy with its repeats written out and, given `rows`, with a column for each row of the cache.
ca_array GraphMask::spell_out(const ca_array& mask, const ggml::Node* rows) {
  const Index per_sequence = origin_.heads * origin_.queries;
  copy_.assign(origin_.sequences * per_sequence * keys, kHidden);
  for (Index number = 0; number < origin_.sequences * per_sequence; ++number) {
    const std::uint16_t* const row = row_of(mask, origin_.heads, number);
    const std::int32_t* const list = rows ? rows_of(*rows, number / per_sequence) : nullptr;
    std::uint16_t* const target = copy_.data() + number * keys;
    for (Index column = 0, columns = origin_.columns; column < columns; ++column) {
      if (const Index key = list ? list[column] : column; key >= 0) target[key] = row[column];
    }
  }
  return ca_contiguous(copy_.data(), CA_FLOAT16, origin_.sequences, origin_.heads, origin_.queries,
                       keys);
}

// On one thread, as llama.cpp has just written the mask on one.
void GraphMask::lower(const ca_array& mask) {
  const ca_threads alone = threads_of(1, nullptr);
  if (const ca_status status = ca_lower_mask(&mask, &visible, &alone); status != CA_INVALID)
    return check(status);
  bias = mask;
  const Index count = mask.shape[0] * mask.shape[1] * mask.shape[2];
  std::vector<std::uint8_t> shown(count * keys);
  for (Index number = 0; number < count; ++number) {
    const std::uint16_t* const row = row_of(mask, mask.shape[1], number);
    std::transform(row, row + keys, shown.data() + number * keys,
                   [](std::uint16_t bits) { return bits != kHidden; });
  }
  const ca_array booleans =
      ca_contiguous(shown.data(), CA_BOOL, mask.shape[0], mask.shape[1], mask.shape[2], keys);
  check(ca_lower_mask(&booleans, &visible, &alone));
}

}  // namespace attention::llama_cpp
