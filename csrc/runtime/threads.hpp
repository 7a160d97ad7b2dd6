// The two ways to get threads that need no `ca_threads.run` from the caller. Each provides one.
#pragma once

#include "call.hpp"
#include "runtime/function_ref.hpp"

namespace attention {

using Job = void (*)(void* argument, std::int32_t thread);

// The CPUs that this process may use.
int allowed_cpus();

// The library's own threads. The caller is thread 0.
void run_on_pool(void* unused, std::int32_t threads, Job job, void* argument) noexcept;

struct Outcome {
  ca_status status;
  char message[252];
};

// `count` threads call this at about the same time. The first to come runs `lead`, and the others
// serve its calls of `run_on_team` until that has returned.
void meet(ca_team& team, int count, Outcome& outcome, FunctionRef<void()> lead) noexcept;
void run_on_team(void* team, std::int32_t threads, Job job, void* argument) noexcept;

}  // namespace attention
