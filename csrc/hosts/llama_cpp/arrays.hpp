// ggml's tensors as the C library's arrays.
#pragma once

#include <stdexcept>

#include "call.hpp"
#include "hosts/llama_cpp/ggml.hpp"

namespace attention::llama_cpp {

// CA_ABSENT for one that the kernel does not read.
constexpr ca_type type_of(const ggml::Node& tensor) {
  switch (tensor.type) {
    case ggml::kF32:
      return CA_FLOAT32;
    case ggml::kF16:
      return CA_FLOAT16;
    case ggml::kBF16:
      return CA_BFLOAT16;
    case ggml::kQ8_0:
      return CA_Q8_0;
    case ggml::kQ4_0:
      return CA_Q4_0;
    default:
      return CA_ABSENT;
  }
}

inline ca_array array_of(const ggml::Node& tensor) {
  ca_array array{tensor.data, type_of(tensor), {}, {}};
  std::reverse_copy(tensor.shape, tensor.shape + 4, array.shape);
  std::reverse_copy(tensor.strides, tensor.strides + 4, array.strides);
  return array;
}

inline ca_threads threads_of(int count, ca_team* team) {
  return {sizeof(ca_threads), count, nullptr, team, nullptr, nullptr};
}

inline void check(ca_status status) {
  if (status != CA_OK) throw std::runtime_error(ca_message());
}

}  // namespace attention::llama_cpp
