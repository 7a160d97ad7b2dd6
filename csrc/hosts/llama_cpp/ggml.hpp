// The little that we use of ggml, llama.cpp's tensor library. It is found in the running process,
// so the wheel is built without it and serves more than one release.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attention::ggml {

// The GGUF format fixes these numbers.
enum Type : std::int32_t { kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ8_0 = 8, kI32 = 26, kBF16 = 30 };

enum Input { kQ, kK, kV, kMask, kSinks, kRows, kInputs = 10 };
constexpr int kParameterWords = 16;

// How a tensor begins. A node of a graph is the tensor that it computes. Axis 0 is the innermost.
struct Node {
  Type type;
  void* buffer;
  std::int64_t shape[4], strides[4];
  std::int32_t op;
  std::int32_t parameters[kParameterWords];
  std::int32_t flags;
  Node* inputs[kInputs];
  Node* viewed;
  std::size_t view_offset;
  char* data;
};

// The first parameters of FLASH_ATTN_EXT. Two hints follow, which change no result.
struct ScoreParameters {
  float scale, max_bias, softcap;
};
constexpr int kKnownWords = 5;

// The parameters of CUSTOM. Each of ggml's threads calls `compute`, and a barrier follows.
struct CustomParameters {
  void (*compute)(Node*, int thread, int threads, void* argument);
  int threads;
  void* argument;
};
constexpr int kAllThreads = -1;

struct Library {
  std::int32_t flash_attention, custom, softmax;  // operators, whose numbers vary by release
  bool has_rows;                                  // whether inputs[kRows] lists rows of the cache

  int (*count_nodes)(void* graph);
  Node* (*node_at)(void* graph, int index);
  const char* (*type_name)(Type);
  std::size_t (*row_bytes)(Type, std::int64_t elements);
  const char* (*buffer_name)(void* buffer);
  bool (*is_in_host_memory)(void* buffer);
};

inline Library library;

// Gives the address of one of ggml's functions, or null.
using Find = void* (*)(const char* name);

// Fills `library`, and checks all that this file says against nodes that ggml builds. Returns null,
// or what differs.
const char* bind(Find find);

}  // namespace attention::ggml
