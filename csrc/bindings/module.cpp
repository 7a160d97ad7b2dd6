// Reads the arguments of _backends/cpu.py into a Call, and runs it without the GIL.

#include <pthread.h>
#include <unistd.h>

#include <exception>

#include "bindings/arrays.hpp"
#include "bindings/checks.hpp"
#include "passes/team.hpp"

namespace attention {
namespace {

Py_ssize_t index_of(nb::handle tuple, const char* field) {
  return nb::cast<Py_ssize_t>(tuple.attr("_fields").attr("index")(field));
}

// A field of a named tuple. Its place is looked up once, which tells in a small call.
#define FIELD(owner, name)                                                 \
  [&]() -> nb::handle {                                                    \
    static const Py_ssize_t index = index_of(owner, #name);                \
    if (PyObject* item = PyTuple_GetItem(owner.ptr(), index)) return item; \
    throw nb::python_error();                                              \
  }()

PerQuery read_per_query(Arrays& arrays, nb::handle value) {
  if (PyLong_Check(value.ptr())) return {{}, nb::cast<Index>(value)};
  return {arrays.read(value)};
}

// An array, or else `Blocks`.
Stored read_stored(Arrays& arrays, nb::handle given, bool of_keys) {
  if (!PyTuple_Check(given.ptr())) return {arrays.read(given)};
  const Tensor bytes = arrays.read(FIELD(given, data), PyBUF_STRIDES | PyBUF_WRITABLE);
  Stored stored{bytes};
  stored.type = type_named(nb::cast<const char*>(FIELD(given, element)));
  stored.shape[2] *= kBlockKeys;
  stored.shape[3] = nb::cast<int>(FIELD(given, dim));
  check_blocks(bytes, stored, of_keys);
  stored.block_bytes = bytes.shape[3];
  return stored;
}

Source read_source(Arrays& arrays, nb::handle given) {
  Source source;
  source.k = read_stored(arrays, FIELD(given, k), true);
  source.v = read_stored(arrays, FIELD(given, v), false);
  source.keys = source.k.shape[2];
  if (const nb::handle placement = FIELD(given, placement); !placement.is_none()) {
    source.keys = nb::cast<Index>(FIELD(placement, keys));
    source.kept = nb::cast<Index>(FIELD(placement, kept));
    source.dropped = nb::cast<Index>(FIELD(placement, dropped));
    source.pages = arrays.read(FIELD(placement, pages));
    source.page_starts = arrays.read(FIELD(placement, page_starts));
    source.query_starts = arrays.read(FIELD(placement, query_starts));
  }
  return source;
}

Call read_call(Arrays& arrays, nb::handle plan, nb::handle bounds, nb::handle q,
               nb::handle source) {
  const nb::handle options = FIELD(plan, options);
  Call call;
  call.q = arrays.read(q);
  call.source = read_source(arrays, source);
  call.alibi = arrays.read(FIELD(options, alibi));
  call.sinks = arrays.read(FIELD(options, sinks));
  call.bias = arrays.read(FIELD(options, bias));
  call.scale = nb::cast<double>(FIELD(options, scale));
  call.softcap = nb::cast<double>(FIELD(options, softcap));
  call.dropout = nb::cast<double>(FIELD(options, dropout));
  if (call.dropout) call.seed = nb::cast<std::uint64_t>(FIELD(options, seed));
  call.weights_only = nb::cast<bool>(FIELD(plan, weights_only));
  call.bounds = {read_per_query(arrays, FIELD(bounds, start)),
                 read_per_query(arrays, FIELD(bounds, stop)),
                 read_per_query(arrays, FIELD(bounds, position)),
                 nb::cast<Index>(FIELD(bounds, kept)),
                 arrays.read(FIELD(bounds, expiry)),
                 arrays.read(FIELD(bounds, tiles)),
                 arrays.read(FIELD(bounds, bits))};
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

void run_forward(nb::handle plan, nb::handle bounds, nb::handle q, nb::handle source,
                 nb::tuple results, int threads, nb::handle share, bool may_use_pairs) {
  Arrays arrays(share);
  Call call = read_call(arrays, plan, bounds, q, source);
  call.out = arrays.result(results[0]);
  call.lse = arrays.result(results[1]);
  call.stats = arrays.result(results[2]);
  call.may_use_pairs = may_use_pairs;
  check_forward(call);
  run_without_gil(threads, [&](Team& team) { forward(call, team); });
}

void run_backward(nb::handle plan, nb::handle bounds, nb::handle q, nb::handle source,
                  nb::tuple saved, nb::tuple incoming, nb::tuple outgoing, int threads,
                  nb::handle share) {
  Arrays arrays(share);
  Call call = read_call(arrays, plan, bounds, q, source);
  call.out = arrays.read(saved[0]);
  call.stats = arrays.read(saved[1]);
  const Gradients gradients{arrays.read(incoming[0]),   arrays.read(incoming[1]),
                            arrays.result(outgoing[0]), arrays.result(outgoing[1]),
                            arrays.result(outgoing[2]), arrays.result(outgoing[3]),
                            arrays.result(outgoing[4])};
  check_backward(call, gradients);
  run_without_gil(threads, [&](Team& team) { backward(call, gradients, team); });
}

void run_transfer(nb::handle source, nb::handle k, nb::handle v, nb::handle first_keys, bool stores,
                  int threads, nb::handle share) {
  Arrays arrays(share);
  const Tokens tokens{stores ? arrays.read(k) : arrays.result(k),
                      stores ? arrays.read(v) : arrays.result(v),
                      read_per_query(arrays, first_keys)};
  Call call;
  call.q = tokens.k;
  call.source = read_source(arrays, source);
  check_transfer(call, tokens, stores);
  run_without_gil(threads,
                  [&](Team& team) { (stores ? store_tokens : fetch_tokens)(call, tokens, team); });
}

// For the benchmarks: how many of the threads a pass would use, and the work of each of its tasks.
nb::tuple task_sizes(nb::handle plan, nb::handle bounds, nb::handle q, nb::handle source,
                     bool is_backward, int threads) {
  Arrays arrays{nb::none()};
  const Call call = read_call(arrays, plan, bounds, q, source);
  check_inputs(call);
  Team team(threads, {});
  nb::list sizes;
  for (const Index size : (is_backward ? backward_task_sizes : forward_task_sizes)(call, team))
    sizes.append(size);
  return nb::make_tuple(team.threads(), sizes);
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
  module.def("transfer", attention::run_transfer);
  module.def("task_sizes", attention::task_sizes);
  module.def("runnable_builds", attention::runnable_builds);
  module.def("avoid_openmp", [] { attention::openmp_is_stale = true; });
#ifdef _OPENMP
  module.attr("threaded") = true;
  // A child would wait for ever on workers that fork did not copy, so they are let go first.
  pthread_atfork(
      [] {
        if (!attention::openmp_is_stale) omp_pause_resource_all(omp_pause_soft);
      },
      nullptr, nullptr);
#else
  module.attr("threaded") = false;
#endif
}
