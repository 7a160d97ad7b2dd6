/* Preloaded into llama.cpp's test-backend-ops, which compares ggml's CPU back end with its own
 * reference. It offers us the nodes of the first alone, and says for each whether we took it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggml-cpu.h"

const char* causal_attention_bind(void* (*find)(const char*), void* tally);
bool causal_attention_offer(struct ggml_tensor* node, bool ask, void* precision);

static void* find(const char* name) { return dlsym(RTLD_DEFAULT, name); }

__attribute__((constructor)) static void start(void) {
  if (causal_attention_bind(find, calloc(1, 1 << 20))) abort();
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph* graph, struct ggml_cplan* plan) {
  for (int i = 0; !plan->use_ref && i < ggml_graph_n_nodes(graph); ++i) {
    struct ggml_tensor* node = ggml_graph_node(graph, i);
    if (node->op != GGML_OP_FLASH_ATTN_EXT) continue;
    causal_attention_offer(node, true, (void*)atol(getenv("PRECISION")));
    printf("%s\n", node->op == GGML_OP_CUSTOM ? "[served]" : "[passed on]");
  }
  return ((__typeof__(&ggml_graph_compute))dlsym(RTLD_NEXT, "ggml_graph_compute"))(graph, plan);
}
