// Runs a pass's tasks on the threads of a call.
//
// Threads claim tasks in ascending order. So the first unfinished task is always under way, a later
// one may wait for it, and no thread has to come at all, as long as one does.
#pragma once

#include <atomic>
#include <thread>

#include "call.hpp"
#include "runtime/function_ref.hpp"

namespace attention {

struct Stopped {};  // thrown once the caller's `stop` has ended a call

// Rounds to nearest and treats subnormals as zero while it lives. Real softmax weights are often
// subnormal, which is slow on many CPUs, and results must not depend on the caller's mode.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;

  void as_caller(FunctionRef<void()> function) const;

 private:
  std::uint64_t saved_;
};

// One thread at work on a pass.
class Runner {
 public:
  int thread() const { return thread_; }

  bool should_stop();

  // False if the call was stopped first.
  template <class Condition>
  bool wait_until(Condition condition) {
    while (!condition()) {
      if (should_stop()) return false;
      std::this_thread::yield();
    }
    return true;
  }

  // Claims this thread's next task early, so that it can be prefetched. Gives -1 for the last few,
  // which should go to whoever is free.
  Index claim_next(Index current);

 private:
  friend class Scheduler;
  struct Pass;

  Runner(Pass& pass, int thread) : pass_(pass), thread_(thread) {}
  Index claim();
  void serve();

  Pass& pass_;
  int thread_;
  Index claimed_ = -1;
  FloatMode mode_;
};

class Scheduler {
 public:
  // `threads` is checked, and has a count. `stop_context` goes to its `stop`.
  Scheduler(const ca_threads& threads, void* stop_context)
      : threads_(threads), stop_context_(stop_context) {}

  // As many as are allowed, if there is work for `most`.
  int threads_for(Index most) const {
    return static_cast<int>(std::clamp<Index>(most, 1, threads_.count));
  }

  void run(int threads, Index tasks, FunctionRef<void(Runner&, Index task)> work) const;

 private:
  friend class Runner;
  ca_threads threads_;
  void* stop_context_;
  FloatMode mode_;  // for what the call computes outside its passes
};

}  // namespace attention
