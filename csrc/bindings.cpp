// Reads the arguments of _cpu.py into a Call, and runs it without the GIL.

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <exception>

#include "team.hpp"

namespace nb = nanobind;

namespace attention {
namespace {

// Holds the buffers of one call. The buffer protocol, unlike DLPack, describes unaligned and
// read-only arrays, and bfloat16 too as long as no format is asked for.
class Views {
 public:
  Views() {}  // NOLINT: the views are filled as they are used
  Views(const Views&) = delete;
  ~Views() {
    while (count_) PyBuffer_Release(&views_[--count_]);
  }

  Tensor operator()(nb::handle array) {
    Tensor tensor;
    if (array.is_none()) return tensor;
    Py_buffer& view = views_.at(count_);
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES)) throw nb::python_error();
    ++count_;
    tensor.data = static_cast<char*>(view.buf);
    if (view.itemsize == 8) tensor.type = Type::float64;
    if (view.itemsize == 2) {
      const bool half = nb::cast<const char*>(array.attr("dtype").attr("char"))[0] == 'e';
      tensor.type = half ? Type::float16 : Type::bfloat16;
    }
    for (int axis = 0; axis < std::min(view.ndim, 4); ++axis) {
      tensor.shape[axis] = view.shape[axis];
      tensor.strides[axis] = view.shape[axis] == 1 ? 0 : view.strides[axis];
    }
    return tensor;
  }

  // A fresh result takes a page fault every 4 KiB. NumPy asks for huge pages; PyTorch and XLA do
  // not.
  Tensor result(nb::handle array) {
    const Tensor tensor = (*this)(array);
#ifdef MADV_HUGEPAGE
    constexpr std::uintptr_t kHugePage = 2 << 20;
    const std::uintptr_t bytes = tensor ? views_[count_ - 1].len : 0;
    if (bytes >= 2 * kHugePage) {
      const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(tensor.data) % kHugePage;
      madvise(tensor.data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
#endif
    return tensor;
  }

  PerQuery per_query(nb::handle value) {
    if (PyLong_Check(value.ptr())) return {{}, nb::cast<Index>(value)};
    return {(*this)(value)};
  }

 private:
  std::array<Py_buffer, 24> views_;
  int count_ = 0;
};

Call read_call(Views& views, nb::handle q, nb::handle k, nb::handle v, nb::handle problem,
               nb::handle bounds) {
  Call call;
  call.q = views(q);
  call.k = views(k);
  call.v = views(v);
  call.alibi = views(problem.attr("alibi"));
  call.sinks = views(problem.attr("sinks"));
  call.bias = views(problem.attr("bias"));
  call.scale = nb::cast<double>(problem.attr("scale"));
  call.softcap = nb::cast<double>(problem.attr("softcap"));
  call.dropout = nb::cast<double>(problem.attr("dropout"));
  if (call.dropout) call.seed = nb::cast<std::uint64_t>(problem.attr("seed"));
  call.weights_only = nb::cast<bool>(problem.attr("weights_only"));
  call.bounds = {views.per_query(bounds.attr("start")), views.per_query(bounds.attr("stop")),
                 views.per_query(bounds.attr("position")), nb::cast<Index>(bounds.attr("kept")),
                 views(bounds.attr("expiry"))};
  call.storage.keys = call.k.shape[2];
  if (const nb::object storage = problem.attr("storage"); !storage.is_none()) {
    call.storage = {nb::cast<Index>(storage.attr("keys")), nb::cast<Index>(storage.attr("kept")),
                    nb::cast<Index>(storage.attr("dropped")), views(storage.attr("pages")),
                    views(storage.attr("query_starts"))};
  }
  return call;
}

// Python ends a daemon thread that asks for the GIL at exit by unwinding its stack, which would
// abort the process from inside OpenMP or nanobind. Such a thread sleeps until the end instead.
void take_gil(PyThreadState* state) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) pause();
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.unwound = false;
}

template <class Work>
void run_without_gil(int threads, Work work) {
  PyThreadState* state = PyEval_SaveThread();
  Team team(threads, [state] {
    take_gil(state);
    const bool interrupted = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return interrupted;
  });
  std::exception_ptr failure;
  try {
    work(team);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  take_gil(state);
  if (failure) std::rethrow_exception(failure);
  if (team.stopped()) throw nb::python_error();
}

void run_forward(nb::handle q, nb::handle k, nb::handle v, nb::handle problem, nb::handle bounds,
                 nb::tuple results, int threads) {
  Views views;
  Call call = read_call(views, q, k, v, problem, bounds);
  call.out = views.result(results[0]);
  call.lse = views(results[1]);
  call.stats = views(results[2]);
  run_without_gil(threads, [&](Team& team) { forward(call, team); });
}

void run_backward(nb::handle q, nb::handle k, nb::handle v, nb::handle problem, nb::handle bounds,
                  nb::tuple saved, nb::tuple incoming, nb::tuple outgoing, int threads) {
  Views views;
  Call call = read_call(views, q, k, v, problem, bounds);
  call.out = views(saved[0]);
  call.stats = views(saved[1]);
  const Gradients gradients{views(incoming[0]),        views(incoming[1]),
                            views.result(outgoing[0]), views.result(outgoing[1]),
                            views.result(outgoing[2]), views(outgoing[3])};
  run_without_gil(threads, [&](Team& team) { backward(call, gradients, team); });
}

nb::list runnable_builds() {
  nb::list builds;
#if defined(PORTABLE_LANES16)
  builds.append("lanes16");
#elif defined(__aarch64__)
  builds.append("neon");
#else
  builds.append("baseline");
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return builds;
  builds.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    builds.append("avx512");
  }
#endif
  return builds;
}

}  // namespace
}  // namespace attention

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)  // expands the name first

DEFINE_MODULE(KERNEL_MODULE, module) {
  module.def("forward", attention::run_forward);
  module.def("backward", attention::run_backward);
  module.def("runnable_builds", attention::runnable_builds);
#ifdef _OPENMP
  module.attr("threaded") = true;
  // A child would wait for ever on workers that fork did not copy, so they are let go first.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
#else
  module.attr("threaded") = false;
#endif
}
