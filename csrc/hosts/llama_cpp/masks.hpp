// A node's mask, made ready once for all the layers that share it.
//
// ggml adds a float16 mask to the scores. Where several sequences share one cache, a node may also
// list the cache's rows for each of them, and column j of the mask then speaks of row rows[j].
#pragma once

#include <vector>

#include "hosts/llama_cpp/arrays.hpp"

namespace attention::llama_cpp {

class GraphMask {
 public:
  explicit GraphMask(const ggml::Node& node);
  ~GraphMask() { ca_free_mask(&visible); }
  GraphMask(const GraphMask&) = delete;

  bool is_for(const ggml::Node& node) const { return origin_ == origin_of(node); }

  Index keys;
  ca_array visible{};
  ca_array bias{};  // absent if the mask holds only 0 and -infinity
  // The listed rows are too scattered to be read in place, so the columns still go by the list.
  bool needs_gather = false;

 private:
  struct Origin {
    const ggml::Node *mask, *rows;
    Index sequences, heads, queries, columns;  // 1 where one row of the mask serves all
    bool operator==(const Origin&) const = default;
  };
  static Origin origin_of(const ggml::Node& node);

  ca_array spell_out(const ca_array& mask, const ggml::Node* rows);
  void lower(const ca_array& mask);

  Origin origin_;
  std::vector<std::uint16_t> copy_;
};

// A sequence's rows of the cache. A negative one is padding, which the mask hides.
inline const std::int32_t* rows_of(const ggml::Node& rows, Index sequence) {
  return reinterpret_cast<const std::int32_t*>(rows.data + sequence * rows.strides[1]);
}

}  // namespace attention::llama_cpp
