// The way into llama.cpp's programs, on Linux. `causal-attention --run` preloads this library, so
// their calls of ggml's scheduler come here first.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "hosts/llama_cpp/host.hpp"

namespace attention::llama_cpp {
namespace {

using Compute = int (*)(void* scheduler, void* graph);
constexpr char kCompute[] = "ggml_backend_sched_graph_compute",
               kComputeAsync[] = "ggml_backend_sched_graph_compute_async";

[[noreturn]] void refuse(const char* message) {
  std::fprintf(stderr, "causal-attention: error: %s\n", message);
  _exit(2);
}

struct Hook {
  Compute compute, compute_async;
  void* precision;

  // `address` lies in a library that is ggml, or links to it.
  explicit Hook(void* address) {
    static void* scope;
    Dl_info library;
    if (!dladdr(address, &library) || !(scope = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD)))
      refuse("cannot find ggml's library");
    const ggml::Find find = [](const char* name) { return dlsym(scope, name); };
    compute = reinterpret_cast<Compute>(find(kCompute));
    compute_async = reinterpret_cast<Compute>(find(kComputeAsync));

    const char *path = std::getenv("CAUSAL_ATTENTION_RUN_TALLY"),
               *level = std::getenv("CAUSAL_ATTENTION_RUN_PRECISION");
    const int file = path && level ? open(path, O_RDWR) : -1;
    void* const tally = mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (tally == MAP_FAILED) refuse("cannot open the file of counts; expected to run under --run");
    close(file);
    precision = reinterpret_cast<void*>(std::atol(level));
    if (const char* fault = causal_attention_bind(find, static_cast<Tally*>(tally))) refuse(fault);
  }
};

const Hook& hook(void* address) {
  static const Hook once(address);
  return once;
}

// So that an unknown release is refused at the start. A child that has no ggml is left alone.
__attribute__((constructor)) void start() {
  if (!std::getenv("CAUSAL_ATTENTION_RUN_TALLY")) return;
  if (void* const address = dlsym(RTLD_NEXT, kComputeAsync)) hook(address);
}

thread_local bool is_computing;  // ggml's one function may call the other

int offer_and_compute(Compute Hook::* function, void* caller, void* scheduler, void* graph) {
  const Hook& ours = hook(caller);
  if (is_computing) return (ours.*function)(scheduler, graph);
  for (int i = 0, nodes = ggml::library.count_nodes(graph); i < nodes; ++i)
    causal_attention_offer(ggml::library.node_at(graph, i), true, ours.precision);
  is_computing = true;
  struct Done {
    ~Done() { is_computing = false; }
  } done;
  return (ours.*function)(scheduler, graph);
}

}  // namespace

HOST_API int ggml_backend_sched_graph_compute(void* scheduler, void* graph) {
  return offer_and_compute(&Hook::compute, __builtin_return_address(0), scheduler, graph);
}

HOST_API int ggml_backend_sched_graph_compute_async(void* scheduler, void* graph) {
  return offer_and_compute(&Hook::compute_async, __builtin_return_address(0), scheduler, graph);
}

}  // namespace attention::llama_cpp
