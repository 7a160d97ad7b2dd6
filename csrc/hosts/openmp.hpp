// Lends the library the threads of an OpenMP runtime that the process has already loaded.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

namespace attention {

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
  int team = 0;  // the most threads that any region of this process is known to take

  explicit operator bool() const { return gnu_parallel || llvm_fork; }

  // As `ca_threads.run`, with the caller as thread 0. GNU's runtime ends the workers that a region
  // leaves out, and starts them again for the next, so every region takes the whole team.
  void run(std::int32_t threads, void (*job)(void*, std::int32_t), void* argument) const noexcept {
    struct Region {
      void (*job)(void*, std::int32_t);
      void* argument;
      int threads;
      std::thread::id caller = std::this_thread::get_id();
      std::atomic<int> helpers{0};

      static void enter(void* address) noexcept {
        Region& region = *static_cast<Region*>(address);
        const int thread = std::this_thread::get_id() == region.caller ? 0 : ++region.helpers;
        if (thread < region.threads) region.job(region.argument, thread);
      }
    } region{job, argument, threads};
    if (gnu_parallel && !llvm_fork)
      return gnu_parallel(Region::enter, &region, std::max(threads, team), 0);
    static Place place;
    llvm_set_threads(&place, llvm_thread(&place), threads);
    llvm_fork(&place, 1, [](int*, int*, void* address) { Region::enter(address); }, &region);
  }
};

}  // namespace attention
