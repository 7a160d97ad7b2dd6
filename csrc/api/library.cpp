// The functions of causal_attention.h. No exception gets past them.

#include <cstdio>

#include "api/dense_mask.hpp"
#include "api/expect.hpp"
#include "api/instruction_sets.hpp"
#include "runtime/processor.hpp"
#include "runtime/scheduler.hpp"
#include "runtime/threads.hpp"

namespace attention {
namespace {

constexpr int kMostThreads = 1024;

thread_local Outcome last_failure;
thread_local unsigned products_run;

void attempt(Outcome& outcome, FunctionRef<void()> work) noexcept {
  const auto fail = [&](ca_status status, const char* message) {
    outcome.status = status;
    std::snprintf(outcome.message, sizeof outcome.message, "%s", message);
  };
  try {
    outcome.status = CA_OK;
    work();
  } catch (const Stopped&) {
    fail(CA_STOPPED, "the call was stopped");
  } catch (const std::invalid_argument& fault) {
    fail(CA_INVALID, fault.what());
  } catch (const std::exception&) {  // bad_alloc, or a container's length_error
    fail(CA_NO_MEMORY, "there is not enough memory for the call");
  }
}

ca_status report(const Outcome& outcome) {
  if (outcome.status != CA_OK) last_failure = outcome;
  return outcome.status;
}

ca_status attempt(FunctionRef<void()> work) {
  Outcome outcome;
  attempt(outcome, work);
  return report(outcome);
}

ca_threads read_threads(const ca_threads* given) {
  ca_threads threads = given ? read_struct(given, "the threads") : ca_threads{};
  within(threads.count, threads.team ? 1 : 0, kMostThreads, "the count of threads");
  require(!threads.run || !threads.team, "the threads", "have both run and team; expected one");
  if (!threads.count) threads.count = std::min(allowed_cpus(), kMostThreads);
  if (threads.team) threads.run = run_on_team, threads.context = threads.team;
  if (!threads.run) threads.run = run_on_pool;
  return threads;
}

// Of a team, one thread runs `work`, and the others help with its passes.
ca_status on_threads(const ca_threads* given, FunctionRef<void(const Scheduler&)> work) {
  ca_threads threads;
  if (const ca_status status = attempt([&] { threads = read_threads(given); })) return status;
  Outcome outcome;
  const auto lead = [&] {
    attempt(outcome, [&] { work(Scheduler(threads, given ? given->context : nullptr)); });
  };
  threads.team ? meet(*threads.team, threads.count, outcome, lead) : lead();
  return report(outcome);
}

ca_status transfer(const ca_call* given, const ca_array* k, const ca_array* v,
                   const ca_array* first_keys, Index first_key, bool stores,
                   const ca_threads* threads) {
  return on_threads(threads, [&](const Scheduler& scheduler) {
    CheckedCall call;
    const Tokens tokens = check_transfer(given, *k, *v, *first_keys, first_key, stores, call);
    instruction_set().kernel.transfer(call, tokens, stores, scheduler);
  });
}

constexpr Private kPrivate{
    transfer,
    [](int place) {
      const InstructionSet* set = runnable_instruction_set(place);
      return set ? set->name : nullptr;
    },
    [](const char* name) { return attempt([&] { use_instruction_set(name); }); },
    [](int place) {
      const InstructionSet* set = runnable_instruction_set(0);
      return set ? set->kernel.product_name(place) : nullptr;
    },
    [] { return products_run; },
    [](bool is_on) { narrows_anyway = is_on; }};

}  // namespace
}  // namespace attention

using namespace attention;

ca_status ca_forward(const ca_call* given, const ca_threads* threads) {
  return on_threads(threads, [&](const Scheduler& scheduler) {
    CheckedCall call;
    check_forward(given, call);
    lower_masks(call, false, scheduler);
    products_run = instruction_set().kernel.forward(call, scheduler);
  });
}

ca_status ca_backward(const ca_call* given, const ca_gradients* wanted, const ca_threads* threads) {
  return on_threads(threads, [&](const Scheduler& scheduler) {
    CheckedCall call;
    const Gradients gradients = check_backward(given, wanted, call);
    lower_masks(call, bool(gradients.bias), scheduler);
    instruction_set().kernel.backward(call, gradients, scheduler);
  });
}

ca_status ca_lower_mask(const ca_array* mask, ca_array* lowered, const ca_threads* threads) {
  const ca_status status = on_threads(threads, [&](const Scheduler& scheduler) {
    require(lowered, "lowered", "is NULL");
    const Tensor dense = check_mask(mask);
    const auto [batch, heads, queries, keys] = dense.shape;
    *lowered = {new LoweredMask(lower_mask(dense, scheduler)),
                CA_LOWERED_MASK,
                {batch, heads, queries, keys},
                {}};
  });
  return status ? status : attempt([&] {  // left cleared, it would stand for no mask
    require(lowered && lowered->type == CA_LOWERED_MASK, "lowered",
            "differs among the team's threads; expected the same array from all");
  });
}

void ca_free_mask(ca_array* lowered) {
  if (!lowered || lowered->type != CA_LOWERED_MASK) return;
  delete static_cast<LoweredMask*>(lowered->data);
  *lowered = {};
}

ca_array ca_contiguous(const void* data, int32_t type, int64_t a, int64_t b, int64_t c, int64_t d) {
  ca_array array{const_cast<void*>(data), type, {a, b, c, d}, {}};
  if (type < 0 || type >= std::ssize(kTypes)) return array;  // for the checks to refuse
  std::copy_n(Tensor::contiguous(data, static_cast<Type>(type), a, b, c, d).strides, 4,
              array.strides);
  return array;
}

const char* ca_message(void) { return last_failure.message; }

const char* ca_version(void) { return CA_VERSION; }

const char* ca_instruction_set(void) {
  const char* name = nullptr;
  attempt([&] { name = instruction_set().name; });
  return name;
}

const void* ca_private(void) { return &kPrivate; }
