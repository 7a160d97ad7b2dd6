#include "hosts/llama_cpp/ggml.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <string_view>

namespace attention::ggml {
namespace {

using Length = std::int64_t;

struct Memory {
  std::size_t bytes;
  void* address;
  bool without_data;
};

// What only the self-test calls.
struct Builders {
  void* (*open)(Memory);
  void (*close)(void*);
  Node* (*tensor)(void*, Type, Length, Length, Length, Length);
  Node* (*attention)(void*, Node*, Node*, Node*, Node*, float, float, float);
  Node* (*attention_on_rows)(void*, Node*, Node*, Node*, Node*, Node*, float, float, float);
  void (*add_sinks)(Node*, Node*);
  Node* (*custom)(void*, Type, Length, Length, Length, Length, Node**, int,
                  decltype(CustomParameters::compute), int, void*);
  Node* (*softmax)(void*, Node*, Node*, float, float);
  void* (*data_of)(const Node*);
  const char* (*op_name)(std::int32_t);
};

template <class Value, std::size_t Size>
bool begins_with(const Value (&values)[Size], std::initializer_list<Value> expected) {
  return std::equal(expected.begin(), expected.end(), values);
}

// No pointer that is read from a node is followed, since it may be something else.
const char* self_test(const Builders& build, void* memory) {
  Node* const q = build.tensor(memory, kF32, 32, 3, 4, 1);
  if (q->type != kF32 || !begins_with<Length>(q->shape, {32, 3, 4, 1}) ||
      !begins_with<Length>(q->strides, {4, 128, 384, 1536}) || q->data != build.data_of(q)) {
    return "its tensors are laid out in another way";
  }
  if (library.row_bytes(kQ8_0, 32) != 34 || library.row_bytes(kQ4_0, 32) != 18)
    return "its quantised types have other sizes";

  // Older releases want the mask padded to 64 queries.
  Node *k = build.tensor(memory, kF16, 32, 5, 2, 1), *v = build.tensor(memory, kF16, 16, 5, 2, 1),
       *mask = build.tensor(memory, kF16, 5, 64, 1, 1),
       *sinks = build.tensor(memory, kF32, 4, 1, 1, 1);
  const ScoreParameters score{0.25f, 8, 30};
  const auto is_named = [&](const Node* node, std::string_view name) {
    return build.op_name(node->op) == name;
  };
  Node* const attention =
      build.attention(memory, q, k, v, mask, score.scale, score.max_bias, score.softcap);
  build.add_sinks(attention, sinks);
  if (!begins_with(attention->inputs, {q, k, v, mask, sinks}) ||
      !begins_with<Length>(attention->shape, {16, 4, 3, 1}) ||
      std::memcmp(attention->parameters, &score, sizeof score) ||
      !is_named(attention, "FLASH_ATTN_EXT")) {
    return "its attention operator is laid out in another way";
  }
  library.flash_attention = attention->op;

  if ((library.has_rows = build.attention_on_rows)) {
    Node* const rows = build.tensor(memory, kI32, 5, 1, 1, 1);
    const Node* const node = build.attention_on_rows(memory, q, k, v, mask, rows, 1, 0, 0);
    if (node->op != attention->op || node->inputs[kRows] != rows)
      return "its attention over listed rows is laid out in another way";
  }

  const CustomParameters given{[](Node*, int, int, void*) {}, kAllThreads, memory};
  const Node* const custom = build.custom(memory, kF32, 1, 1, 1, 1, nullptr, 0, given.compute,
                                          given.threads, given.argument);
  CustomParameters found;
  std::memcpy(&found, custom->parameters, sizeof found);
  if (found.compute != given.compute || found.threads != given.threads ||
      found.argument != given.argument || !is_named(custom, "CUSTOM")) {
    return "its custom operator is laid out in another way";
  }
  library.custom = custom->op;
  library.softmax = build.softmax(memory, q, nullptr, 1, 0)->op;
  return nullptr;
}

}  // namespace

const char* bind(Find find) {
  static char missing[80];
  missing[0] = 0;
  const auto need = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(find(name));
    if (!function) std::snprintf(missing, sizeof missing, "it has no %s", name);
  };
  need(library.count_nodes, "ggml_graph_n_nodes");
  need(library.node_at, "ggml_graph_node");
  need(library.type_name, "ggml_type_name");
  need(library.row_bytes, "ggml_row_size");
  need(library.buffer_name, "ggml_backend_buffer_name");
  need(library.is_in_host_memory, "ggml_backend_buffer_is_host");
  Builders build;
  need(build.open, "ggml_init");
  need(build.close, "ggml_free");
  need(build.tensor, "ggml_new_tensor_4d");
  need(build.attention, "ggml_flash_attn_ext");
  need(build.add_sinks, "ggml_flash_attn_ext_add_sinks");
  need(build.custom, "ggml_custom_4d");
  need(build.softmax, "ggml_soft_max_ext");
  need(build.data_of, "ggml_get_data");
  need(build.op_name, "ggml_op_name");
  if (missing[0]) return missing;
  build.attention_on_rows =
      reinterpret_cast<decltype(build.attention_on_rows)>(find("ggml_flash_attn_ext_rows"));

  void* const memory = build.open({1 << 16, nullptr, false});
  const char* const difference = self_test(build, memory);
  build.close(memory);
  return difference;
}

}  // namespace attention::ggml
