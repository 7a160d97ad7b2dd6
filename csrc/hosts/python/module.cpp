// Python's host: reads the arguments of _backends/cpu.py into a ca_call, and runs it without the
// GIL.

#include <chrono>
#include <optional>

#include "api/private.hpp"
#include "hosts/openmp.hpp"
#include "hosts/python/programs.hpp"  // Python.h must come first

namespace attention {
namespace {

using python::item;

const Private& library() { return *static_cast<const Private*>(ca_private()); }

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

struct PythonCall : ca_call {
  Arrays arrays;
  Extras extras;
  std::optional<PythonScoreProgram> program;

  PythonCall(Object queries, Object source, Object share) : ca_call{}, arrays(share) {
    size = sizeof(ca_call), reserved = &extras;
    q = arrays.read(queries);
    k = read_stored(FIELD(source, k), extras.k_blocks);
    v = read_stored(FIELD(source, v), extras.v_blocks);
    const Object placement = FIELD(source, placement);
    if (placement == Py_None) return;
    extras.keys = as<Index>(FIELD(placement, keys));
    extras.kept = as<Index>(FIELD(placement, kept));
    extras.dropped = as<Index>(FIELD(placement, dropped));
    pages = arrays.read(FIELD(placement, pages));
    page_starts = arrays.read(FIELD(placement, page_starts));
    query_starts = arrays.read(FIELD(placement, query_starts));
  }

  void read_plan(Object plan, Object bounds) {
    const Object options = FIELD(plan, options);
    alibi = arrays.read(FIELD(options, alibi));
    sinks = arrays.read(FIELD(options, sinks));
    bias = arrays.read(FIELD(options, bias));
    scale = &(scale_ = as<double>(FIELD(options, scale)));
    softcap = as<double>(FIELD(options, softcap));
    extras.dropout = as<double>(FIELD(options, dropout));
    if (extras.dropout) extras.seed = as<std::uint64_t>(FIELD(options, seed));
    extras.weights_only = as<bool>(FIELD(plan, weights_only));
    if (const Object given = FIELD(plan, score_program); given != Py_None) {
      const Type sums = q.type == CA_FLOAT64 ? Type::float64 : Type::float32;
      extras.score_program = &program.emplace(given, sums);
    }
    read_bounds(bounds);
  }

 private:
  // An array, or else `Blocks`.
  ca_array read_stored(Object given, Extras::Blocks& blocks) {
    if (!PyTuple_Check(given)) return arrays.read(given);
    blocks = {type_named(as<std::string>(FIELD(given, element))), as<Index>(FIELD(given, dim))};
    return arrays.read(FIELD(given, data), PyBUF_STRIDES | PyBUF_WRITABLE);
  }

  void read_bounds(Object bounds) {
    keep_first = as<Index>(FIELD(bounds, kept));
    extras.expiry = arrays.read(FIELD(bounds, expiry));
    extras.tiles = arrays.read(FIELD(bounds, tiles));
    extras.bits = arrays.read(FIELD(bounds, bits));
    if (!PyLong_Check(FIELD(bounds, start))) {
      start = arrays.read(FIELD(bounds, start));
      stop = arrays.read(FIELD(bounds, stop));
      extras.position = arrays.read(FIELD(bounds, position));
      return;
    }
    const Index position = as<Index>(FIELD(bounds, position));
    const Index rows = k.shape[2] * (extras.k_blocks.dim ? kBlockKeys : 1);
    shift = position - ((extras.keys < 0 ? rows : extras.keys) - q.shape[2]);
    window = position - as<Index>(FIELD(bounds, start)) + 1;
    ahead = as<Index>(FIELD(bounds, stop)) - position - 1;
  }

  double scale_;
};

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

OpenMp read_openmp(Object given, int threads) {
  if (given == Py_None) return {};
  OpenMp openmp;
  const auto point = []<class Function>(Function*& function, Object address) {
    function = reinterpret_cast<Function*>(as<std::uint64_t>(address));
  };
  point(openmp.gnu_parallel, FIELD(given, gnu_parallel));
  point(openmp.llvm_fork, FIELD(given, llvm_fork));
  point(openmp.llvm_set_threads, FIELD(given, llvm_set_threads));
  point(openmp.llvm_thread, FIELD(given, llvm_thread));
  int (*team_size)();
  point(team_size, FIELD(given, team_size));
  openmp.team = std::max(threads, team_size ? team_size() : 0);
  return openmp;
}

// The thread that called from Python, while it is away.
struct Caller {
  using Clock = std::chrono::steady_clock;
  // Taking the GIL can cost 5 ms, if another thread holds it.
  static constexpr std::chrono::milliseconds kBetweenLooks{200};

  OpenMp openmp;
  PyThreadState* state = PyEval_SaveThread();
  std::thread::id id = std::this_thread::get_id();
  Clock::time_point next_look = Clock::now() + kBetweenLooks;

  // Only it can look for Ctrl-C.
  bool is_interrupted() {
    if (std::this_thread::get_id() != id || Clock::now() < next_look) return false;
    take_gil(state);
    const bool interrupted = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    next_look = Clock::now() + kBetweenLooks;
    return interrupted;
  }
};

template <class Work>
ca_status without_gil(int count, Object runtime, Work work) {
  Caller caller{read_openmp(runtime, count)};
  ca_threads threads{sizeof threads, count, nullptr, nullptr, nullptr, &caller};
  threads.stop = [](void* own) -> int { return static_cast<Caller*>(own)->is_interrupted(); };
  if (caller.openmp) {
    threads.run = [](void* own, std::int32_t n, void (*job)(void*, std::int32_t), void* argument) {
      static_cast<Caller*>(own)->openmp.run(n, job, argument);
    };
  }
  const ca_status status = work(&threads);
  take_gil(caller.state);
  return status;
}

void raise_unless_ok(ca_status status) {
  if (status == CA_STOPPED) throw Raised();
  if (status != CA_OK)
    python::refuse(status == CA_INVALID ? PyExc_ValueError : PyExc_MemoryError, ca_message());
}

void forward(Object plan, Object bounds, Object q, Object source, Object results, int threads,
             Object openmp, Object share, int precision) {
  PythonCall call(q, source, share);
  call.read_plan(plan, bounds);
  call.out = call.arrays.result(item(results, 0));
  call.lse = call.arrays.result(item(results, 1));
  call.stats = call.arrays.result(item(results, 2));
  call.precision = precision;
  raise_unless_ok(
      without_gil(threads, openmp, [&](auto* lent) { return ca_forward(&call, lent); }));
  if (call.program && call.program->has_failed)
    python::refuse(PyExc_IndexError, "the score program has failed on a visible pair");
}

void backward(Object plan, Object bounds, Object q, Object source, Object saved, Object incoming,
              Object outgoing, int threads, Object openmp, Object share, int precision) {
  PythonCall call(q, source, share);
  Arrays& arrays = call.arrays;
  call.read_plan(plan, bounds);
  call.precision = precision;
  call.out = arrays.read(item(saved, 0));
  call.stats = arrays.read(item(saved, 1));
  const ca_gradients gradients{sizeof gradients,
                               arrays.read(item(incoming, 0)),
                               arrays.read(item(incoming, 1)),
                               arrays.result(item(outgoing, 0)),
                               arrays.result(item(outgoing, 1)),
                               arrays.result(item(outgoing, 2)),
                               arrays.result(item(outgoing, 3)),
                               arrays.result(item(outgoing, 4))};
  raise_unless_ok(without_gil(threads, openmp,
                              [&](auto* lent) { return ca_backward(&call, &gradients, lent); }));
}

void transfer(Object source, Object k, Object v, Object first_keys, bool stores, int threads,
              Object openmp, Object share) {
  PythonCall call(k, source, share);
  Arrays& arrays = call.arrays;
  const ca_array keys = stores ? call.q : arrays.result(k),
                 values = stores ? arrays.read(v) : arrays.result(v);
  const bool are_alike = PyLong_Check(first_keys);
  const ca_array firsts = are_alike ? ca_array{} : arrays.read(first_keys);
  const Index first = are_alike ? as<Index>(first_keys) : 0;
  raise_unless_ok(without_gil(threads, openmp, [&](auto* lent) {
    return library().transfer(&call, &keys, &values, &firsts, first, stores, lent);
  }));
}

// (start, stop, tiles, bits, is_exact), each array as (bytes, shape). None for floats that do more
// than hide.
Owned lower_mask(Object dense, int threads, Object openmp, Object share) {
  Arrays arrays(share);
  const ca_array given = arrays.read(dense);
  ca_array lowered{};
  const std::unique_ptr<ca_array, void (*)(ca_array*)> guard(&lowered, ca_free_mask);
  const ca_status status = without_gil(
      threads, openmp, [&](auto* lent) { return ca_lower_mask(&given, &lowered, lent); });
  if (status == CA_INVALID && is_float(static_cast<Type>(given.type)))
    return own(Py_NewRef(Py_None));
  raise_unless_ok(status);
  const auto copy = [](const Tensor& tensor) {
    const auto [a, b, c, d] = tensor.shape;
    const Owned bytes =
        own(PyBytes_FromStringAndSize(tensor.data, a * b * c * d * size_of(tensor.type)));
    return own(Py_BuildValue("O(LLLL)", bytes.get(), a, b, c, d));
  };
  const LoweredMask& mask = *static_cast<const LoweredMask*>(lowered.data);
  return own(Py_BuildValue("OOOOi", copy(mask.start).get(), copy(mask.stop).get(),
                           copy(mask.tiles).get(), copy(mask.bits).get(), mask.is_exact));
}

Owned names(const char* (*name_at)(int), std::uint64_t chosen = ~0ull) {
  Owned list = own(PyList_New(0));
  for (int place = 0; const char* name = name_at(place); ++place) {
    if (chosen >> place & 1) python::append(list, own(PyUnicode_FromString(name)));
  }
  return list;
}

Owned instruction_set() {
  const char* name = ca_instruction_set();
  raise_unless_ok(name ? CA_OK : CA_INVALID);
  return own(PyUnicode_FromString(name));
}
Owned instruction_sets() { return names(library().instruction_set); }
void use_instruction_set(std::string name) {
  raise_unless_ok(library().use_instruction_set(name.c_str()));
}
Owned products() { return names(library().product); }
Owned products_run() { return names(library().product, library().products_run()); }
Owned score_operations() {
  return names([](int place) { return kOperationNames[place]; });
}
void narrow_anyway(bool is_on) { library().narrow_anyway(is_on); }

}  // namespace
}  // namespace attention

#define METHOD(name) python::method<attention::name>(#name)
PYTHON_MODULE(_kernel, METHOD(forward), METHOD(backward), METHOD(transfer), METHOD(lower_mask),
              METHOD(instruction_set), METHOD(instruction_sets), METHOD(use_instruction_set),
              METHOD(products), METHOD(products_run), METHOD(narrow_anyway),
              METHOD(score_operations))
