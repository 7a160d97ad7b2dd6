// Reads the arguments of _backends/cpu.py into a Call, and runs it without the GIL.

#include <exception>

#include "bindings/arrays.hpp"  // Python.h must come first
#include "bindings/checks.hpp"
#include "passes/team.hpp"
#include "simd/pairs.hpp"

namespace attention {
namespace {

using python::item;

Py_ssize_t index_of(Object tuple, const char* field) {
  const Owned fields = own(PyObject_GetAttrString(tuple, "_fields"));
  return as<Index>(own(PyObject_CallMethod(fields.get(), "index", "s", field)).get());
}

// A field of a named tuple. Its place is looked up once, which tells in a small call.
#define FIELD(owner, name)                                  \
  [&] {                                                     \
    static const Py_ssize_t index = index_of(owner, #name); \
    return item(owner, index);                              \
  }()

PerQuery read_per_query(Arrays& arrays, Object value) {
  if (PyLong_Check(value)) return {{}, as<Index>(value)};
  return {arrays.read(value)};
}

// An array, or else `Blocks`.
Stored read_stored(Arrays& arrays, Object given, bool of_keys) {
  if (!PyTuple_Check(given)) return {arrays.read(given)};
  const Tensor bytes = arrays.read(FIELD(given, data), PyBUF_STRIDES | PyBUF_WRITABLE);
  Stored stored{bytes};
  stored.type = type_named(as<std::string>(FIELD(given, element)));
  stored.shape[2] *= kBlockKeys;
  stored.shape[3] = as<int>(FIELD(given, dim));
  check_blocks(bytes, stored, of_keys);
  stored.block_bytes = bytes.shape[3];
  return stored;
}

Source read_source(Arrays& arrays, Object given) {
  Source source;
  source.k = read_stored(arrays, FIELD(given, k), true);
  source.v = read_stored(arrays, FIELD(given, v), false);
  source.keys = source.k.shape[2];
  if (const Object placement = FIELD(given, placement); placement != Py_None) {
    source.keys = as<Index>(FIELD(placement, keys));
    source.kept = as<Index>(FIELD(placement, kept));
    source.dropped = as<Index>(FIELD(placement, dropped));
    source.pages = arrays.read(FIELD(placement, pages));
    source.page_starts = arrays.read(FIELD(placement, page_starts));
    source.query_starts = arrays.read(FIELD(placement, query_starts));
  }
  return source;
}

Call read_call(Arrays& arrays, Object plan, Object bounds, Object q, Object source) {
  const Object options = FIELD(plan, options);
  Call call;
  call.q = arrays.read(q);
  call.source = read_source(arrays, source);
  call.alibi = arrays.read(FIELD(options, alibi));
  call.sinks = arrays.read(FIELD(options, sinks));
  call.bias = arrays.read(FIELD(options, bias));
  call.scale = as<double>(FIELD(options, scale));
  call.softcap = as<double>(FIELD(options, softcap));
  call.dropout = as<double>(FIELD(options, dropout));
  if (call.dropout) call.seed = as<std::uint64_t>(FIELD(options, seed));
  call.weights_only = as<bool>(FIELD(plan, weights_only));
  call.bounds = {read_per_query(arrays, FIELD(bounds, start)),
                 read_per_query(arrays, FIELD(bounds, stop)),
                 read_per_query(arrays, FIELD(bounds, position)),
                 as<Index>(FIELD(bounds, kept)),
                 arrays.read(FIELD(bounds, expiry)),
                 arrays.read(FIELD(bounds, tiles)),
                 arrays.read(FIELD(bounds, bits))};
  return call;
}

// Python ends a daemon thread that asks for the GIL at exit by unwinding its stack, which would
// abort the process from inside OpenMP. Such a thread sleeps until the end instead.
void take_gil(PyThreadState* state) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.unwound = false;
}

OpenMp read_openmp(Object given) {
  if (given == Py_None) return {};
  OpenMp openmp;
  const auto point = []<class Function>(Function*& function, Object address) {
    function = reinterpret_cast<Function*>(as<std::uint64_t>(address));
  };
  point(openmp.gnu_parallel, FIELD(given, gnu_parallel));
  point(openmp.llvm_fork, FIELD(given, llvm_fork));
  point(openmp.llvm_set_threads, FIELD(given, llvm_set_threads));
  point(openmp.llvm_thread, FIELD(given, llvm_thread));
  return openmp;
}

template <class Work>
void run_without_gil(int threads, Object runtime, Work work) {
  const OpenMp openmp = read_openmp(runtime);
  PyThreadState* state = PyEval_SaveThread();
  Team team(threads, openmp, [state] {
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
  if (team.stopped()) throw Raised();
}

void run_forward(Object plan, Object bounds, Object q, Object source, Object results, int threads,
                 Object openmp, Object share, bool may_use_pairs) {
  Arrays arrays(share);
  Call call = read_call(arrays, plan, bounds, q, source);
  call.out = arrays.result(item(results, 0));
  call.lse = arrays.result(item(results, 1));
  call.stats = arrays.result(item(results, 2));
  call.may_use_pairs = may_use_pairs && pairs_are_faster();
  check_forward(call);
  run_without_gil(threads, openmp, [&](Team& team) { forward(call, team); });
}

void run_backward(Object plan, Object bounds, Object q, Object source, Object saved,
                  Object incoming, Object outgoing, int threads, Object openmp, Object share) {
  Arrays arrays(share);
  Call call = read_call(arrays, plan, bounds, q, source);
  call.out = arrays.read(item(saved, 0));
  call.stats = arrays.read(item(saved, 1));
  const Gradients gradients{arrays.read(item(incoming, 0)),   arrays.read(item(incoming, 1)),
                            arrays.result(item(outgoing, 0)), arrays.result(item(outgoing, 1)),
                            arrays.result(item(outgoing, 2)), arrays.result(item(outgoing, 3)),
                            arrays.result(item(outgoing, 4))};
  check_backward(call, gradients);
  run_without_gil(threads, openmp, [&](Team& team) { backward(call, gradients, team); });
}

void run_transfer(Object source, Object k, Object v, Object first_keys, bool stores, int threads,
                  Object openmp, Object share) {
  Arrays arrays(share);
  const Tokens tokens{stores ? arrays.read(k) : arrays.result(k),
                      stores ? arrays.read(v) : arrays.result(v),
                      read_per_query(arrays, first_keys)};
  Call call;
  call.q = tokens.k;
  call.source = read_source(arrays, source);
  check_transfer(call, tokens, stores);
  run_without_gil(threads, openmp,
                  [&](Team& team) { (stores ? store_tokens : fetch_tokens)(call, tokens, team); });
}

// For the benchmarks: how many of the threads a pass would use, and the work of each of its tasks.
Owned task_sizes(Object plan, Object bounds, Object q, Object source, bool is_backward,
                 int threads) {
  Arrays arrays{Py_None};
  const Call call = read_call(arrays, plan, bounds, q, source);
  check_inputs(call);
  Team team(threads, {}, {});
  const Owned sizes = own(PyList_New(0));
  for (const Index size : (is_backward ? backward_task_sizes : forward_task_sizes)(call, team))
    python::append(sizes, own(PyLong_FromLongLong(size)));
  return own(Py_BuildValue("iO", team.threads(), sizes.get()));
}

Owned instruction_sets() {
  Owned names = own(PyList_New(0));
  for (const char* name : runnable_builds()) python::append(names, own(PyUnicode_FromString(name)));
  return names;
}

}  // namespace
}  // namespace attention

PYTHON_MODULE(KERNEL_MODULE, python::method<attention::run_forward>("forward"),
              python::method<attention::run_backward>("backward"),
              python::method<attention::run_transfer>("transfer"),
              python::method<attention::task_sizes>("task_sizes"),
              python::method<attention::instruction_sets>("runnable_builds"))
