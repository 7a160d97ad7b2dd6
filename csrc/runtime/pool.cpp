// The library's own threads.

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif

#include "runtime/threads.hpp"

namespace attention {
namespace {

class PoolThread {
 public:
  ~PoolThread() {
    announce(kDismissed);
    thread_.join();
  }

  void offer(Job job, void* argument, int number) {
    job_ = job;
    argument_ = argument;
    number_ = number;
    announce(kOffered);
  }

  // A short call does not wait for a thread that is still waking.
  void withdraw_or_wait() {
    State offered = kOffered;
    if (state_.compare_exchange_strong(offered, kIdle)) return;
    while (state_ != kIdle) std::this_thread::yield();
  }

 private:
  enum State { kIdle, kOffered, kWorking, kDismissed };
  // Waking takes longer than a decode step, so a thread stays up for the next one.
  static constexpr std::chrono::milliseconds kStaysAwake{1};

  void announce(State state) {
    {
      const std::lock_guard lock(mutex_);
      state_ = state;
    }
    bell_.notify_one();
  }

  void serve() {
    using Clock = std::chrono::steady_clock;
    for (auto bedtime = Clock::now() + kStaysAwake; state_ != kDismissed;) {
      if (State offered = kOffered; state_.compare_exchange_strong(offered, kWorking)) {
        job_(argument_, number_);
        state_ = kIdle;
      } else if (Clock::now() < bedtime) {
        std::this_thread::yield();
        continue;
      } else if (std::unique_lock lock(mutex_); state_ == kIdle) {
        bell_.wait(lock);
      }
      bedtime = Clock::now() + kStaysAwake;
    }
  }

  Job job_ = nullptr;
  void* argument_ = nullptr;
  int number_ = 0;
  std::atomic<State> state_{kIdle};
  std::mutex mutex_;
  std::condition_variable bell_;
  std::thread thread_{&PoolThread::serve, this};
};

// A call takes threads for itself and puts them back, so calls from several threads run at once.
class Pool {
 public:
  static Pool& instance() {
    // Never destroyed: a daemon thread may be in a call at exit.
    alignas(Pool) static char memory[sizeof(Pool)];
    static Pool& pool = *new (memory) Pool;
    return pool;
  }

  void run(int threads, Job job, void* argument) {
    std::list<PoolThread> helpers = take(threads - 1);
    int number = 0;
    for (PoolThread& helper : helpers) helper.offer(job, argument, ++number);
    job(argument, 0);
    for (PoolThread& helper : helpers) helper.withdraw_or_wait();
    const std::lock_guard lock(mutex_);
    idle_.splice(idle_.begin(), helpers);
  }

 private:
  Pool() {
#ifndef _WIN32
    // A fork copies no threads, so the idle ones end first.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(), instance().idle_.clear(); }, unlock, unlock);
#endif
  }

  std::list<PoolThread> take(std::size_t count) {
    std::list<PoolThread> taken;
    {
      const std::lock_guard lock(mutex_);
      while (taken.size() < count && !idle_.empty())
        taken.splice(taken.end(), idle_, idle_.begin());
    }
    try {
      while (taken.size() < count) taken.emplace_back();
    } catch (const std::exception&) {  // the system has no more threads; fewer give the same bits
    }
    return taken;
  }

  std::mutex mutex_;
  std::list<PoolThread> idle_;
};

}  // namespace

void run_on_pool(void*, std::int32_t threads, Job job, void* argument) noexcept {
  Pool::instance().run(threads, job, argument);
}

int allowed_cpus() {
#ifdef __linux__
  if (cpu_set_t cpus; !sched_getaffinity(0, sizeof cpus, &cpus)) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace attention
