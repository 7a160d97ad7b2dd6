#include "runtime/scheduler.hpp"

#include <exception>
#include <utility>

#include "runtime/scratch.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attention {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kOurMode = 0x9fc0;  // MXCSR: FTZ, DAZ, all exceptions masked
std::uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kOurMode = 1 << 24;  // FPCR: FZ
std::uint64_t read_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "causal-attention builds for x86-64 and AArch64"
#endif

}  // namespace

FloatMode::FloatMode() : saved_(read_mode()) { write_mode(kOurMode); }
FloatMode::~FloatMode() { write_mode(saved_); }

void FloatMode::as_caller(FunctionRef<void()> function) const {
  write_mode(saved_);
  function();
  write_mode(kOurMode);
}

struct Runner::Pass {
  const Scheduler& scheduler;
  int threads;
  Index tasks;
  FunctionRef<void(Runner&, Index)> work;
  std::atomic<bool> stopped{false};
  std::exception_ptr failure{};
  alignas(kCacheLine) std::atomic<Index> next{0};  // apart from what the threads only read
  std::atomic<Index> finished{0};
};

bool Runner::should_stop() {
  if (pass_.stopped.load(std::memory_order_relaxed)) return true;
  const Scheduler& scheduler = pass_.scheduler;
  const auto stop = scheduler.threads_.stop;
  bool stops = false;
  if (stop) mode_.as_caller([&] { stops = stop(scheduler.stop_context_); });
  return stops && (pass_.stopped = true);
}

Index Runner::claim() {
  if (claimed_ < 0) claimed_ = pass_.next++;
  return claimed_ < pass_.tasks ? claimed_ : -1;
}

Index Runner::claim_next(Index current) {
  return current + 2 * pass_.threads < pass_.tasks ? claim() : -1;
}

void Runner::serve() {
  Index done = 0;
  try {
    for (; claim() >= 0 && !should_stop(); ++done) pass_.work(*this, std::exchange(claimed_, -1));
  } catch (const std::exception&) {
    if (!pass_.stopped.exchange(true)) pass_.failure = std::current_exception();
  }
  pass_.finished += done;
  // Python can look for Ctrl-C only on the caller's thread, so that one keeps asking to the end.
  if (thread_ == 0) wait_until([&] { return pass_.finished == pass_.tasks; });
}

void Scheduler::run(int threads, Index tasks, FunctionRef<void(Runner&, Index)> work) const {
  Runner::Pass pass{*this, threads, tasks, work};
  const auto job = [](void* argument, std::int32_t thread) {
    auto& pass = *static_cast<Runner::Pass*>(argument);
    if (0 <= thread && thread < pass.threads) Runner(pass, thread).serve();
  };
  mode_.as_caller([&] {
    if (threads > 1) {
      const Arena::Use none(nullptr);  // while it waits, the executor may serve other calls here
      threads_.run(threads_.context, threads, job, &pass);
    }
    if (pass.finished < tasks) job(&pass, 0);
  });
  if (pass.failure) std::rethrow_exception(pass.failure);
  if (pass.stopped) throw Stopped();
}

}  // namespace attention
