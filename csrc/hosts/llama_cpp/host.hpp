// llama.cpp's attention on the C library.
//
// Just before ggml computes a graph, we are shown its nodes: through llama.cpp's `cb_eval`, or by
// preload.cpp. A FLASH_ATTN_EXT node that we serve becomes a CUSTOM one, which ggml's own threads
// then compute through `ca_forward`. Any other stays as it is, and is counted with the reason.
#pragma once

#include "hosts/llama_cpp/ggml.hpp"
#include "hosts/tally.hpp"

#ifdef _WIN32
#define HOST_API extern "C" __declspec(dllexport)
#else
#define HOST_API extern "C" __attribute__((visibility("default")))
#endif

// Comes first. Returns null, or why we cannot run.
HOST_API const char* causal_attention_bind(attention::ggml::Find find, attention::Tally* tally);

// A `cb_eval`, whose user data is a ca_precision. It answers that it needs no node's result.
HOST_API bool causal_attention_offer(attention::ggml::Node* node, bool, void* precision);
