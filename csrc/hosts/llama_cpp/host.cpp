#include "hosts/llama_cpp/host.hpp"

#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "api/private.hpp"
#include "hosts/llama_cpp/graph_run.hpp"

namespace attention::llama_cpp {
namespace {

using ggml::library;
using ggml::Node;

Tally* tally;

// The parameters of a node that is ours. llama.cpp reuses graphs, so it stays ours.
struct Claim {
  ggml::CustomParameters custom;
  ggml::ScoreParameters score;
  std::int32_t precision, tally_line;
};
static_assert(sizeof(Claim) <= sizeof Node::parameters);

// ALiBi's, as in its paper: a geometric series, and past a power of two every other term of the
// series with half the step.
std::vector<float> slopes_of(Index heads, float max_bias) {
  const Index whole = std::bit_floor(static_cast<std::uint64_t>(heads));
  std::vector<float> slopes(heads);
  for (Index head = 0; head < heads; ++head) {
    const double steps = head < whole ? head + 1 : head - whole + 0.5;
    slopes[head] = static_cast<float>(std::exp2(-max_bias * steps / whole));
  }
  return slopes;
}

// All but the mask.
struct NodeCall : ca_call {
  NodeCall(const Node& node, const Claim& claim) : ca_call{}, given_scale(claim.score.scale) {
    size = sizeof(ca_call);
    q = array_of(*node.inputs[ggml::kQ]);
    k = array_of(*node.inputs[ggml::kK]);
    v = array_of(*node.inputs[ggml::kV]);
    if (node.inputs[ggml::kRows]) {  // all sequences read one cache
      k.shape[0] = v.shape[0] = q.shape[0];
      k.strides[0] = v.strides[0] = 0;
    }
    out = array_of(node);
    std::swap(out.shape[1], out.shape[2]);
    std::swap(out.strides[1], out.strides[2]);
    if (const Node* const given = node.inputs[ggml::kSinks])
      sinks = ca_contiguous(given->data, type_of(*given), given->shape[0], 1, 1, 1);
    ahead = CA_ALL;
    scale = &given_scale;
    softcap = std::abs(claim.score.softcap);
    precision = claim.precision;
  }
  NodeCall(const NodeCall&) = delete;

  double given_scale;
};

void attend(const Node& node, const Claim& claim, GraphRun& run, int thread, int threads) {
  NodeCall call(node, claim);
  Extras extras;
  std::vector<float> slopes;
  if (node.inputs[ggml::kMask]) {
    const GraphMask& mask = run.mask_for(node);
    call.mask = mask.visible, call.bias = mask.bias;
    call.k.shape[2] = call.v.shape[2] = mask.keys;
    if (mask.needs_gather) run.gather(node, call, thread, threads);
  }
  if (call.bias.type != CA_ABSENT && claim.score.max_bias > 0) {
    slopes = slopes_of(call.q.shape[1], claim.score.max_bias);
    call.alibi = ca_contiguous(slopes.data(), CA_FLOAT32, 1, call.q.shape[1], 1, 1);
    extras.slopes_scale_bias = true;
    call.reserved = &extras;
  }
  const ca_threads team = threads_of(threads, &run.team);
  check(ca_forward(&call, &team));
}

// A node has no way to fail. ggml's own end the process if they run out of memory, and so must we.
void compute(Node* node, int thread, int threads, void* run) try {
  using Clock = std::chrono::steady_clock;
  const auto claim = read_bytes<Claim>(node->parameters);
  const Clock::time_point start = thread ? Clock::time_point() : Clock::now();
  attend(*node, claim, *static_cast<GraphRun*>(run), thread, threads);
  if (thread) return;
  Tally::Line& line = tally->lines[claim.tally_line];
  line.nanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
  ++line.calls;
} catch (const std::exception& fault) {
  std::fprintf(stderr, "causal-attention: error: llama.cpp's attention failed: %s\n", fault.what());
  std::abort();
}

// Beside a GPU, the CPU's results lie in that device's pinned memory, such as "CUDA_Host".
bool is_on_the_cpu(const Node& node) {
  const std::string_view name = library.buffer_name(node.buffer);
  return library.is_in_host_memory(node.buffer) &&
         (name.starts_with("CPU") || name.ends_with("_Host"));
}

bool has_unknown_parts(const Node& node) {
  const auto is_set = [](auto part) { return bool(part); };
  return std::any_of(node.inputs + ggml::kRows + library.has_rows, std::end(node.inputs), is_set) ||
         std::any_of(node.parameters + ggml::kKnownWords, std::end(node.parameters), is_set);
}

// Empty if we serve the node. Only shapes and types count, since the data is not there yet.
std::string reason_to_pass_on(const Node& node, const Claim& claim) {
  if (!node.buffer) return "the graph was not allocated beforehand";
  if (!is_on_the_cpu(node)) return std::string("it runs on ") + library.buffer_name(node.buffer);
  if (has_unknown_parts(node)) return "an option that is newer than this release";
  for (const ggml::Input input : {ggml::kK, ggml::kV}) {
    if (type_of(*node.inputs[input]) == CA_ABSENT)
      return std::string("a cache of type ") + library.type_name(node.inputs[input]->type);
  }
  if (const Node* const mask = node.inputs[ggml::kMask]; mask && mask->type != ggml::kF16)
    return std::string("a mask of type ") + library.type_name(mask->type);
  NodeCall trial(node, claim);  // with no queries, the library only checks it
  trial.q.shape[2] = trial.out.shape[2] = 0;
  const ca_threads alone = threads_of(1, nullptr);
  return ca_forward(&trial, &alone) == CA_OK ? "" : ca_message();
}

std::string shape_of(const Node& node) {
  const Node &q = *node.inputs[ggml::kQ], &k = *node.inputs[ggml::kK], &v = *node.inputs[ggml::kV];
  return std::string(q.shape[1] == 1 ? "decode, " : "prefill, ") + std::to_string(q.shape[2]) +
         "/" + std::to_string(k.shape[2]) + " heads of " + std::to_string(q.shape[0]) + ", K " +
         library.type_name(k.type) + ", V " + library.type_name(v.type);
}

void pass_on(std::string_view reason) { ++tally->lines[tally->line_for(false, reason)].calls; }

void offer(Node& node, int precision) {
  // With flash attention off, attention is a softmax with a mask.
  if (node.op == library.softmax && node.inputs[1]) return pass_on("flash attention is off");
  Claim claim;
  if (node.op == library.flash_attention) {
    claim = {{compute, ggml::kAllThreads, nullptr},
             read_bytes<ggml::ScoreParameters>(node.parameters),
             precision,
             0};
    if (const std::string reason = reason_to_pass_on(node, claim); !reason.empty())
      return pass_on(reason);
    claim.tally_line = tally->line_for(true, shape_of(node));
  } else {
    if (node.op != library.custom) return;
    claim = read_bytes<Claim>(node.parameters);
    if (claim.custom.compute != compute) return;
  }
  // The thread that shows us the nodes goes on to compute them, before it shows us any more.
  static thread_local GraphRun run;
  run.reset();
  claim.custom.argument = &run;
  node.op = library.custom;
  std::memcpy(node.parameters, &claim, sizeof claim);
}

}  // namespace
}  // namespace attention::llama_cpp

using namespace attention;

const char* causal_attention_bind(ggml::Find find, Tally* tally) {
  static std::string message;
  llama_cpp::tally = tally;
  if (!ca_instruction_set()) return ca_message();
  const char* const difference = ggml::bind(find);
  if (!difference) return nullptr;
  message = std::string("causal-attention ") + ca_version() +
            " does not know this release of llama.cpp, as " + difference +
            "; expected one from August 2025 or later, or else a newer causal-attention";
  return message.c_str();
}

bool causal_attention_offer(ggml::Node* node, bool, void* precision) {
  llama_cpp::offer(*node, static_cast<int>(reinterpret_cast<std::intptr_t>(precision)));
  return false;
}
