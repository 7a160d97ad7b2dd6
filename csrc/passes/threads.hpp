// Where a call's threads come from: the process's OpenMP runtime, or else a pool of our own.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace attention {

// Takes a thread's number. Only thread 0, the caller's, is sure to come.
using Job = std::function<void(int)>;

// The entry points that compilers call for `#pragma omp parallel`, found by _backends/openmp.py.
struct OpenMp {
  struct Place {  // in the source, for diagnostics
    int reserved = 0, flags = 2, more_reserved[2] = {};
    const char* text = ";unknown;unknown;0;0;;";
  };

  void (*gnu_parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  void (*llvm_fork)(Place*, int arguments, void (*)(int*, int*, void*), ...) = nullptr;
  void (*llvm_set_threads)(Place*, int thread, int threads) = nullptr;
  int (*llvm_thread)(Place*) = nullptr;

  explicit operator bool() const { return gnu_parallel || llvm_fork; }

  void run(int threads, const Job& job) const noexcept {
    struct Region {
      const Job& job;
      std::thread::id caller = std::this_thread::get_id();
      std::atomic<int> helpers{0};

      static void enter(void* address) noexcept {
        Region& region = *static_cast<Region*>(address);
        region.job(std::this_thread::get_id() == region.caller ? 0 : ++region.helpers);
      }
    } region{job};
    if (gnu_parallel) return gnu_parallel(Region::enter, &region, threads, 0);
    static Place place;
    llvm_set_threads(&place, llvm_thread(&place), threads);
    llvm_fork(&place, 1, [](int*, int*, void* address) { Region::enter(address); }, &region);
  }
};

class Worker {
 public:
  ~Worker() {
    announce(kDismissed);
    thread_.join();
  }

  void offer(const Job& job, int number) {
    job_ = &job;
    number_ = number;
    announce(kOffered);
  }

  // A short call does not wait for a worker that is still waking.
  void withdraw_or_wait() {
    State offered = kOffered;
    if (state_.compare_exchange_strong(offered, kIdle)) return;
    while (state_ != kIdle) std::this_thread::yield();
  }

 private:
  enum State { kIdle, kOffered, kWorking, kDismissed };
  // Waking takes longer than a decode step, so a worker stays up for the next one.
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
        (*job_)(number_);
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

  const Job* job_ = nullptr;
  int number_ = 0;
  std::atomic<State> state_{kIdle};
  std::mutex mutex_;
  std::condition_variable bell_;
  std::thread thread_{&Worker::serve, this};
};

// A call takes workers for itself and puts them back, so calls from several threads run at once.
class Pool {
 public:
  static Pool& instance() {
    static Pool& pool = *new Pool;  // never destroyed: a daemon thread may be in a call at exit
    return pool;
  }

  void run(int threads, const Job& job) noexcept {
    std::list<Worker> helpers = take(threads - 1);
    int number = 0;
    for (Worker& helper : helpers) helper.offer(job, ++number);
    job(0);
    for (Worker& helper : helpers) helper.withdraw_or_wait();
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

  std::list<Worker> take(std::size_t count) {
    std::list<Worker> taken;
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
  std::list<Worker> idle_;
};

}  // namespace attention
