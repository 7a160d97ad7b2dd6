// The threads of one call: how they share its tasks, round, and stop for Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "call.hpp"
#include "passes/threads.hpp"
#include "simd/vectors.hpp"

namespace attention {

// Rounds to nearest and treats subnormals as zero while it lives. Real softmax weights are often
// subnormal, which is slow on many CPUs, and results must not depend on the caller's mode.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kOurs); }
  ~FloatMode() { write(saved_); }
  FloatMode(const FloatMode&) = delete;

  template <class Action>
  bool as_caller(Action action) const {
    write(saved_);
    const bool result = action();
    write(kOurs);
    return result;
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kOurs = 0x9fc0;  // MXCSR: FTZ, DAZ, all exceptions masked
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kOurs = 1 << 24;  // FPCR: FZ
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "causal-attention builds for x86-64 and AArch64"
#endif
  std::uint64_t saved_;
};

// A thread's next task. Looking at it early makes it this thread's.
class Claim {
 public:
  Claim(std::atomic<Index>& counter, Index tasks, int threads)
      : counter_(counter), tasks_(tasks), threads_(threads) {}

  // These give -1 for none. The last tasks are not shown, so that they go to whoever is free.
  Index peek_if_early(Index current) { return current + 2 * threads_ < tasks_ ? peek() : -1; }
  Index take() {
    const Index task = peek();
    task_ = -1;
    return task;
  }

 private:
  Index peek() {
    if (task_ < 0) task_ = counter_++;
    return task_ < tasks_ ? task_ : -1;
  }

  std::atomic<Index>& counter_;
  Index tasks_, threads_, task_ = -1;
};

// Thread 0 is the caller's, and the only one that looks for Ctrl-C.
class Team {
 public:
  Team(int threads, OpenMp openmp, std::function<bool()> interrupted)
      : threads_(threads), openmp_(openmp), interrupted_(std::move(interrupted)) {}

  int threads() const { return threads_; }
  void limit_threads(Index most) {
    threads_ = static_cast<int>(std::max<Index>(1, std::min<Index>(most, threads_)));
  }

  // Calls work(thread, task) for every task. It may also take the thread's Claim. Each thread's
  // tasks ascend, so the first unfinished one is always under way, and a later one may wait for it.
  template <class Work>
  void run(Index tasks, Work work) {
    struct alignas(kCacheLine) {  // apart from what the threads only read
      std::atomic<Index> next{0}, finished{0};
    } counts;
    auto serve = [&](int thread) {
      FloatMode mode;
      if (thread == 0) caller_mode_ = &mode;
      Index done = 0;
      Claim claim(counts.next, tasks, threads_);
      for (Index task; !should_stop(thread) && (task = claim.take()) >= 0; ++done) {
        if constexpr (std::is_invocable_v<Work, int, Index>) {
          work(thread, task);
        } else {
          work(thread, task, claim);
        }
      }
      counts.finished += done;
      if (thread == 0) wait_until(0, [&] { return counts.finished == tasks; });
    };
    if (threads_ == 1) return serve(0);
    if (openmp_) return openmp_.run(threads_, std::ref(serve));
    Pool::instance().run(threads_, std::ref(serve));
  }

  bool should_stop(int thread) {
    if (thread == 0 && !stopped() && Clock::now() >= next_poll_) {
      if (caller_mode_->as_caller(std::ref(interrupted_))) stopped_ = true;
      next_poll_ = Clock::now() + kPollInterval;
    }
    return stopped();
  }

  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

  // False if the call was interrupted first.
  template <class Condition>
  bool wait_until(int thread, Condition condition) {
    while (!condition()) {
      if (should_stop(thread)) return false;
      std::this_thread::yield();
    }
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // A poll takes the GIL, which a busy Python thread gives up only after 5 ms.
  static constexpr std::chrono::milliseconds kPollInterval{200};

  int threads_;
  OpenMp openmp_;
  std::function<bool()> interrupted_;
  const FloatMode* caller_mode_ = nullptr;
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::atomic<bool> stopped_{false};
};

}  // namespace attention
